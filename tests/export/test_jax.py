"""Models from NNX, Linen, Equinox and plain functions, exported and run on every backend."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import agnostic as ag
from agnostic_jax import as_nnx, export_model, import_weights
from export import kit
from export.jax_models import (
    CASES,
    ConvNet,
    built,
    by_name,
    floats,
    initialised,
    quick_compiler,  # noqa: F401
)

KEY = jax.random.key(0)


@functools.cache
def exported(name):
    case = CASES[name]()
    return case, export_model(case.module, case.inputs(2, 5), **case.options)


@functools.cache
def expected(name, train):
    case = exported(name)[0]

    def loss(params, args):
        outputs, statistics = case.native(params, args, train)
        return kit.weighed(outputs), (outputs, by_name(statistics))

    grads, results = jax.jit(jax.grad(loss, has_aux=True))(case.params, case.inputs(3, 8))
    return *results, by_name(grads)


def trained(model, *args, seed=0):
    """The outputs of one call in training, on NumPy."""
    model = model.to("numpy")
    return model.apply(model.params, model.buffers, args, train=True, key=ag.random.key(seed))[0]


@pytest.mark.parametrize("name", CASES)
def test_a_model_matches_jax_at_other_sizes(name, be_or_mlx):
    case, model = exported(name)
    model, args = kit.reloaded(model, be_or_mlx), case.inputs(3, 8)
    for train in (False, True)[: 1 + bool(model.buffers)]:
        outputs, buffers, grads = kit.results(
            model, args, train=train, compiled=be_or_mlx.name == "jax"
        )
        theirs = expected(name, train)
        assert kit.gap(outputs, theirs[0]) < 1e-5
        assert kit.gap(buffers, theirs[1]) < 1e-5
        assert kit.gap(grads, theirs[2], together=True) < 1e-4


def test_a_batch_of_one_and_a_length_of_one_work():
    case, model = exported("linen transformer")
    native = jax.jit(lambda *args: case.native(case.params, args, False)[0])
    assert kit.gap(model.to("numpy")(*case.inputs(1, 1)), native(*case.inputs(1, 1))) < 1e-5


def test_layers_become_calls_of_ag_nn_in_their_scope():
    calls = {(x.op, x.layer) for x in exported("linen transformer")[1]._graph(False).walk()}
    assert calls >= {
        ("nn.embedding", "Embed_0"),
        ("nn.layer_norm", "Block_0.LayerNorm_0"),
        ("nn.rms_norm", "Block_0.RMSNorm_0"),
        ("nn.softmax", "Block_0.MultiHeadDotProductAttention_0"),
        ("nn.gelu", "Block_0"),
        ("nn.linear", "Block_0.Dense_1"),
    }
    for name, call in [
        ("nnx convnet", ("nn.conv_transpose2d", "up")),
        ("equinox mlp", ("nn.linear", "layers[1].layers[0]")),
    ]:
        assert call in {(x.op, x.layer) for x in exported(name)[1]._graph(False).walk()}


@pytest.mark.parametrize("name", CASES)
def test_the_source_text_gives_the_same_numbers(name):
    case, model = exported(name)
    model, scope = model.to("numpy"), {}
    exec(model.source(), scope)
    outputs = scope["apply"](model.params, model.buffers, case.inputs(3, 8))[0]
    assert kit.gap(outputs, expected(name, False)[0]) < 1e-5


# Training


def test_training_follows_a_native_loop_and_the_weights_go_back():
    case, model = exported("nnx convnet")
    batches = [(floats(4, 6, 6, 3) * (1 + step / 9), floats(4, 2)) for step in range(30)]

    @nnx.jit
    def step(module, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(x) - y) ** 2))(module)
        optimizer.update(module, grads)
        return loss

    def fitted(module):
        optimizer = nnx.Optimizer(module, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)
        return [step(module, optimizer, *batch) for batch in batches]

    native, wrapper, model = nnx.clone(case.module), as_nnx(model), model.to("numpy")
    losses = fitted(native)
    assert losses[-1] < losses[0] / 2
    np.testing.assert_allclose(fitted(wrapper), losses, rtol=1e-4)

    def loss(params, buffers, x, y):
        outputs, buffers = model.apply(params, buffers, (x,), train=True)
        return ag.nn.mse_loss(outputs, y), buffers

    optimizer, buffers = ag.optim.SGD(0.05, momentum=0.9).bind(model.params), model.buffers
    gradient = ag.get_backend("numpy").value_and_grad(loss, has_aux=True)
    for batch, theirs in zip(batches, losses, strict=True):
        (ours, buffers), grads = gradient(optimizer.params, buffers, *batch)
        optimizer.step(grads)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    model.params, model.buffers = optimizer.params, buffers
    weights = by_name(nnx.to_pure_dict(nnx.state(native, (nnx.Any(nnx.Param, nnx.BatchStat)))))
    for ported in model, wrapper.ported():
        module = built(ConvNet)
        assert import_weights(ported, module) is module
        found = by_name(nnx.to_pure_dict(nnx.state(module, nnx.Any(nnx.Param, nnx.BatchStat))))
        assert kit.gap(found, weights, together=True) < 1e-4


def test_as_nnx_runs_a_pytorch_model_in_both_modes():
    import torch

    import agnostic_torch

    torch.manual_seed(0)
    source = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5))
    module, x = as_nnx(agnostic_torch.export_model(source, (torch.randn(4, 8),))), floats(16, 8)
    call = nnx.jit(lambda module, x: module(x))
    first, second = call(module, x), call(module, x)
    assert 0.3 < np.mean((first == 0) != (second == 0)) < 0.7
    for _ in range(2):
        source(torch.from_numpy(x))
    assert module.buffers["0.num_batches_tracked"][...] == 2
    evaluated = source.eval()(torch.from_numpy(x)).detach()
    assert kit.gap(call(nnx.view(module, deterministic=True), x), evaluated) < 1e-5
    module.eval()
    assert kit.gap(call(module, x), evaluated) < 1e-5
    assert kit.gap(module.ported().to("numpy")(x), evaluated) < 1e-5


def test_weights_go_back_into_new_trees():
    for name in "linen transformer", "equinox mlp", "function lstm":
        case, model = exported(name)
        model = model.to("numpy")
        model.params = {k: x + 1 for k, x in model.params.items()}
        model.buffers = {k: x + 1 for k, x in model.buffers.items()}
        state = case.options.get("state")
        source = case.options.get("variables", case.options.get("params", case.module))
        new, old = (
            import_weights(model, source, state=state),
            source if state is None else (source, state),
        )
        assert jax.tree.structure(new) == jax.tree.structure(old)
        for x, y in zip(
            *[jax.tree.leaves(eqx.filter(z, eqx.is_array)) for z in (new, old)], strict=True
        ):
            np.testing.assert_array_equal(x, np.asarray(y) + 1)


def test_weights_of_another_model_change_nothing():
    module = built(lambda rngs: nnx.Linear(4, 2, rngs=rngs))
    kernel = module.kernel[...]
    with pytest.raises(ag.PortError, match=r"missing: 'conv\.bias'"):
        import_weights(exported("nnx convnet")[1], module)
    assert module.kernel[...] is kernel


def test_ties_and_frozen_weights_are_kept():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
            self.second.kernel, self.third = self.first.kernel, self.first

        def __call__(self, x):
            return self.third(self.second(self.first(x)))

    model = export_model(built(Tied), (floats(2, 3),), frozen=["second.bias"])
    assert (list(model.params), model.frozen) == (["first.bias", "first.kernel"], ("second.bias",))
    assert model.ties == {
        "second.kernel": "first.kernel",
        "third.bias": "first.bias",
        "third.kernel": "first.kernel",
    }
    assert import_weights(model, built(Tied)).first.bias.shape == (3,)

    layers = eqx.nn.Linear(3, 3, key=KEY), eqx.nn.Linear(3, 3, key=KEY)
    shared = eqx.nn.Shared(layers, lambda x: x[1].weight, lambda x: x[0].weight)
    model = export_model(lambda p, x: p()[1](p()[0](x)), (floats(2, 3),), params=shared, in_axes=0)
    assert model.ties == {"pytree[1].weight": "pytree[0].weight"}


# Modes and draws


class Told(linen.Module):
    @linen.compact
    def __call__(self, x, *, deterministic):
        return linen.Dropout(0.25)(x, deterministic)


class Built(linen.Module):
    training: bool

    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.25, rng_collection="noise")(x, not self.training)


class Odd(linen.Module):
    @linen.compact
    def __call__(self, x, noisy=False):
        return linen.Dropout(0.25)(x, not noisy)


class Streamed(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.25)

    def __call__(self, x, rngs):
        return self.dropout(x, rngs=rngs)


def dropped(x, key, train):
    return x * jax.random.bernoulli(key, 0.75, x.shape) / 0.75 if train else x


DROPOUTS = {
    "nnx": lambda x: export_model(nnx.Dropout(0.25, rngs=nnx.Rngs(0)), (x,)),
    "nnx in evaluation": lambda x: export_model(
        nnx.Dropout(0.25, deterministic=True, rngs=nnx.Rngs(0)), (x,)
    ),
    "nnx with rngs": lambda x: export_model(Streamed(), (x, nnx.Rngs(dropout=1))),
    "linen argument": lambda x: export_model(Told(), (x,), variables={}),
    "linen field": lambda x: export_model(Built(training=True).bind({}), (x,)),
    "linen told": lambda x: export_model(Odd(), (x,), variables={}, training={"noisy": True}),
    "equinox": lambda x: export_model(eqx.nn.Dropout(0.25, inference=True), (x,), in_axes=0),
    "equinox with a key for each example": lambda x: export_model(
        eqx.nn.Dropout(0.25), (x,), {"key": jax.random.split(KEY, len(x))}, in_axes=0
    ),
    "raw keys by name": lambda x: export_model(
        lambda x, rngs, train: dropped(x, rngs["dropout"], train),
        (x, {"dropout": jax.random.PRNGKey(1)}, False),
    ),
    "function": lambda x: export_model(dropped, (x, jax.random.PRNGKey(1), True)),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_runs_in_training_alone_and_draws_from_the_key(name):
    model, x = DROPOUTS[name](floats(2, 3)).to("numpy"), np.ones((40, 50), np.float32)
    np.testing.assert_array_equal(model(x), x)
    y = trained(model, x)
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3], rtol=1e-6)
    assert abs(np.mean(y == 0) - 0.25) < 0.04
    assert len(np.unique(y, axis=0)) == len(y)
    np.testing.assert_array_equal(trained(model, x), y)
    assert np.any(trained(model, x, seed=1) != y)


def test_a_mask_that_is_shared_along_an_axis_stays_so():
    dropout = nnx.Dropout(0.5, broadcast_dims=(1,), rngs=nnx.Rngs(0))
    y = trained(export_model(dropout, (floats(2, 3),)), np.ones((40, 50), np.float32))
    np.testing.assert_array_equal(np.unique(y, axis=0), [[0] * 50, [2] * 50])


def test_a_mode_that_cannot_be_set_is_refused():
    with pytest.raises(ag.PortError, match=r"(?s)'Dropout_0': Dropout.*training=\{"):
        export_model(Odd(), (floats(2, 3),), variables={})
    model = export_model(lambda x, noisy=False: x * 2, (floats(2, 3),))
    assert "Training computes what evaluation does" in str(model.report)


def test_the_training_flag_is_not_taken_as_an_input():
    model = DROPOUTS["function"](floats(2, 3))
    with pytest.raises(ag.PortError, match="'train' as False"):
        model(floats(2, 3), True)


def test_a_layer_that_is_held_in_evaluation_stays_so_and_the_source_is_unchanged():
    module = built(
        lambda rngs: nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    )
    module.train(), module.layers[0].eval()
    before = jax.tree.leaves(module), nnx.graphdef(module), type(module).__call__
    model = export_model(module, (floats(4, 3),))
    assert all(x is y for x, y in zip(jax.tree.leaves(module), before[0], strict=True))
    assert (nnx.graphdef(module), type(module).__call__) == before[1:]
    y = trained(model, floats(9, 3))
    np.testing.assert_allclose(y[y != 0], 2 * module.layers[0](floats(9, 3))[y != 0], rtol=1e-5)
    assert 0 < np.sum(y == 0) < y.size


def test_a_key_that_is_used_twice_gives_one_draw_and_others_differ(be_or_mlx):
    model = kit.reloaded(draws(), be_or_mlx)
    x = np.zeros((6, 500), np.float32)
    found = kit.arrays(
        model.apply({}, {}, ag.convert((x,), be_or_mlx), key=ag.random.key(0, be_or_mlx))[0]
    )
    assert kit.gap(found, kit.arrays(trained(model, x))) < 1e-5
    rows = {name: len(np.unique(x, axis=0)) for name, x in found.items()}
    assert rows == dict.fromkeys(found, 6) | {"shared": 1}
    assert np.array_equal(found["normal"], found["again"])
    assert abs(np.corrcoef(found["normal"].ravel(), found["other"].ravel())[0, 1]) < 0.06
    for name, mean, deviation in [
        ("normal", 0, 1),
        ("uniform", 3, 3**-0.5),
        ("truncated", 0, 0.5396),
        ("integers", 3, 2**0.5),
        ("gumbel", 0.5772, 1.2825),
    ]:
        assert (found[name].mean(), found[name].std()) == pytest.approx((mean, deviation), abs=0.07)


@functools.cache
def draws():
    def model(x, key):
        random, row = jax.random, x.shape[1:]
        keys = random.split(key, 8)
        return {
            "normal": random.normal(keys[0], x.shape),
            "again": random.normal(keys[0], x.shape),
            "other": random.normal(keys[1], x.shape),
            "uniform": random.uniform(keys[2], x.shape, minval=2, maxval=4),
            "truncated": random.truncated_normal(keys[3], -1, 1, x.shape),
            "integers": random.randint(keys[4], x.shape, 1, 6),
            "gumbel": jax.vmap(lambda k: random.gumbel(k, row))(random.split(keys[5], x.shape[0])),
            "shared": jax.lax.map(lambda y: y + random.normal(keys[6], row), x),
            "scanned": jax.lax.map(
                lambda k: random.normal(k, row), random.split(keys[7], x.shape[0])
            ),
            "carried": jax.lax.scan(
                lambda k, _: (random.split(k)[0], random.normal(k, row)), key, x
            )[1],
        }

    return export_model(model, (floats(2, 3),))


def test_stacked_layers_keep_their_own_statistics_and_masks():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.BatchNorm(not train, momentum=0.5)(linen.Dense(3)(x))
            return x, linen.Dropout(0.5, rng_collection="noise")(jnp.ones(64), not train)

    module = linen.scan(
        Layer,
        variable_axes={"params": 0, "batch_stats": 0},
        split_rngs={"params": False, "noise": True},
        in_axes=linen.broadcast,
        length=2,
    )()
    variables, x = initialised(module, floats(4, 3), False), floats(5, 3)
    model = export_model(module, (floats(4, 3), False), variables=variables).to("numpy")
    (y, masks), buffers = model.apply(
        model.params, model.buffers, (x,), train=True, key=ag.random.key(0)
    )
    native = jax.jit(
        lambda: module.apply(variables, x, True, rngs={"noise": KEY}, mutable="batch_stats")
    )
    (theirs, _), changed = native()
    assert kit.gap((y, buffers), (theirs, by_name(changed["batch_stats"]))) < 1e-5
    assert np.any(masks[0] != masks[1])


def test_a_function_may_have_state():
    def average(params, state, x):
        return x * params - state["mean"], {"mean": x.mean(0)}

    model = export_model(average, (floats(2, 3),), params=floats(3), state={"mean": floats(3) * 2})
    y, buffers = model.apply(model.params, model.buffers, (x := floats(5, 3),))
    assert kit.gap((y, buffers), average(floats(3), {"mean": floats(3) * 2}, x)) < 1e-5


def test_every_number_that_jax_would_train_is_a_parameter():
    def model(x, scale=1.0, params=None):
        return x * params["params"]["w"] * params["gain"] * scale + params["offset"]

    params = {"params": {"w": floats(3)}, "gain": floats(3), "offset": 0.5}
    ported = export_model(model, (floats(2, 3), 2.0), params=params)
    assert set(ported.params) == {"w", "gain", "offset"}
    back = import_weights(ported, params)
    assert kit.gap(ported(floats(4, 3)), model(floats(4, 3), 2.0, back)) < 1e-6


# Sizes


def strided(x):
    """A residual block whose two paths halve the length in different ways, and the way up."""
    y = x[..., None]
    for _ in range(2):
        y = linen.avg_pool(y, (3,), (2,), "SAME") + linen.avg_pool(y, (1,), (2,))
    return x + jnp.repeat(y[..., 0], 4, 1)


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda x: x + jnp.arange(8.0)[: x.shape[1]], 8, 9, "8 >= x_1"),
        (lambda x: x.reshape(x.shape[0], x.shape[1] // 2, 2).sum(-1), 6, 7, "x_1"),
        (lambda x: x.reshape(x.shape[0], -1, 2).sum(-1), 6, 7, "x_1"),
        (lambda x: x * 2 if x.shape[1] == 7 else x, 6, 7, "x_1 != 7"),
        (lambda x: x * 2 if x.shape[1] == 4 else x, 4, 5, "fixed at 4"),
        (lambda x: x * 2 if x.shape[1] % 11 else x, 6, 11, "x_1 % 11 != 0"),
        (lambda x: x * 2 if x.shape[1] in {11, 12} else x, 4, 11, "fixed at 4"),
        (lambda x: eqx.nn.MaxPool1d(3, 2, use_ceil=True)(x), 6, 7, "% 2 != 0"),
        (lambda x: x.reshape(len(x), -1, 1).squeeze(), 6, 1, "x_1 != 1"),
        (lambda x: jnp.pad(x, ((0, 0), (2, 1)), "reflect"), 3, 2, "x_1"),
        (strided, 12, 10, "x_1 % 4 == 0"),
        (lambda x: x * 2 if x.shape[1] > 5 else x, 5, 6, "x_1 <= 5"),
        (lambda x: sum(x[:, at] for at in range(x.shape[1])), 4, 5, "fixed at 4"),
    ],
)
def test_a_size_is_free_where_the_source_allows_and_else_an_error(function, good, bad, message):
    model = export_model(function, (floats(2, 4),)).to("numpy")
    assert kit.gap(model(floats(3, good)), function(floats(3, good))) < 1e-6
    with pytest.raises(ag.PortError, match=message):
        model(floats(3, bad))


# Bad input


class Solver(nnx.Module):
    def __call__(self, x):
        return jnp.linalg.cholesky(x.T @ x + jnp.eye(3)) * (2 if x.sum() > 0 else 1)


class Looping(nnx.Module):
    def __call__(self, x):
        return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x)


def test_all_that_is_unsupported_is_one_error_with_the_layers():
    with pytest.raises(ag.PortError, match="operations=") as raised:
        export_model(nnx.Sequential(Solver(), Looping(), Solver()), (floats(4, 3),))
    assert set(raised.value.problems) == {
        "'layers[0]', 'layers[2]': control flow that depends on values, in Python",
        "'layers[0]', 'layers[2]': cholesky",
        "'layers[1]': control flow that depends on values, in lax.while_loop",
    }


def test_a_refused_function_keeps_no_branch_that_the_export_took():
    function = jax.jit(lambda x: x if x.sum() > 0 else -x)
    with pytest.raises(ag.PortError):
        export_model(function, (floats(2, 3),))
    with pytest.raises(jax.errors.TracerBoolConversionError):
        function(floats(2, 3))


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 0], "depends on values"),
        (lambda x: x * float(x.sum()), "depends on values"),
        (clipped, "'clipped', whose gradient is not linear"),
        (lambda x: jax.random.normal(x[0, :2].astype("uint32")), "raw random key"),
        (lambda x, key: jax.random.bits(key, x.shape), "random bits"),
        (lambda x: jax.random.normal(jax.random.key(x.argmax())), "random_seed"),
        (lambda x: x @ x, "does not run on the example"),
        (jax.vmap(eqx.nn.Identity()), "in_axes=0"),
        (Odd(), "variables="),
        (3, "Expected a Flax or Equinox module"),
    ],
)
def test_what_cannot_be_exported_says_why(function, message):
    with pytest.raises(ag.PortError, match=message):
        export_model(function, (floats(2, 3),))


def test_a_registered_operation_is_used_and_checked():
    def model(x):
        return jax.lax.population_count((x > 0).astype(int) * 3)

    def count(x):
        return (x & 1) + (x >> 1)

    ported = export_model(model, (floats(2, 3),), operations={"population_count": count})
    assert kit.gap(ported.to("numpy")(floats(4, 5)), model(floats(4, 5))) == 0
    with pytest.raises(ag.PortError, match="differs from the source"):
        export_model(model, (floats(2, 3),), operations={"population_count": abs})
