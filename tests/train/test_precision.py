"""`precision=` for portable losses, exported models and Flax."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import agnostic as ag
from agnostic import optim
from agnostic.errors import BackendError, DataError, OptimError
from agnostic.train import Aux, Learner, TrainOutput, TrainStep
from distributed.jobs import succeed
from support import BACKENDS, LONG, only_if_long

HALVES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
ULP = {"bfloat16": 2.0**-8, "float16": 2.0**-11}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def rounded(x, precision):
    return np.asarray(x).astype(HALVES[precision]).astype(np.float32)


def fit(learner, data, epochs=1, **options):
    return learner.fit(data, epochs, renderer="silent", **options)


def host(tree):
    return ag.convert(tree, "numpy")


# What is rounded


def results(be, forms, precision, compile=True):
    """What each of `forms(xp, w)` is inside a step, by way of buffers, which must stay float32."""
    w = be.asarray(normal(4, 4))
    shapes = forms(ag.get_backend("numpy"), host(w))

    def loss(w, batch, ctx):
        return be.xp.sum(w), Aux(buffers=forms(be, w))

    buffers = ag.convert({k: np.zeros_like(x) for k, x in shapes.items()}, be)
    rule = optim.LossScale(optim.SGD(lr=0.0), init_scale=1.0)
    learner = Learner(loss, w, rule, buffers, precision=precision, compile=compile)
    return host(fit(learner, [np.zeros(1, np.float32)]).buffers), shapes


def products(be, w):
    xp, nn, x = be.xp, ag.nn, be.xp.sin(w)
    image, kernel = xp.reshape(x, (1, 4, 2, 2)), xp.reshape(w, (4, 4, 1, 1))
    cell = {"weight_ih_l0": xp.concat([w] * 4), "weight_hh_l0": xp.concat([x] * 4)}
    return {
        "operator": x @ w,
        "vector": x @ w[0, :],
        "matmul": xp.matmul(x[None, ...], w),
        "linalg": xp.linalg.matmul(x, w),
        "tensordot": xp.tensordot(x, w, axes=1),
        "einsum": ag.special.einsum("ij,kj->ik", x, w),
        "linear": nn.linear(x, w),
        "conv": nn.conv2d(image, kernel),
        "conv_transpose": nn.conv_transpose2d(image, kernel),
        "attention": nn.scaled_dot_product_attention(x, w, w),
        "lstm": nn.lstm(x, cell)[0],
        "scan": be.scan(lambda h, _: (h @ w, None), x, length=2)[0],
        "cond": be.cond(w[0, 0] == w[0, 0], lambda h: h @ w, lambda h: h, x),
        "checkpoint": be.checkpoint(lambda h: h @ w)(x),
        "compiled": be.compile(xp.matmul)(x, w),
    }


def counting(be, w):
    xp = be.xp
    positions = xp.astype(xp.arange(1001), xp.float32) + 0 * w[0, 0]
    return {
        "angles": positions[:, None] @ w[:1, :],
        "einsum": ag.special.einsum("i,j->ij", positions, w[0, :]),
        "dot": positions @ xp.ones_like(positions),
        "count": xp.sum(xp.ones((1001,), dtype=(w @ w).dtype)),
        "softmax": ag.nn.softmax(w, 1),
        "norm": ag.nn.layer_norm(w, 4),
    }


@pytest.mark.parametrize(
    ("precision", "compile"), [("bfloat16", True), *LONG * [("float16", False)]]
)
def test_only_products_are_rounded(be_or_mlx, precision, compile):
    def forms(be, w):
        return {f"{f.__name__} {k}": x for f in (products, counting) for k, x in f(be, w).items()}

    found, exact = results(be_or_mlx, forms, precision, compile)
    for name, x in exact.items():
        error = np.abs(found[name] - x).max() / np.abs(x).max()
        low, high = (1 / 50, 6) if name.startswith("products") else (0, 1e-3)
        assert low <= error / ULP[precision] < high, name


def test_a_compiled_function_keeps_no_precision(be):
    times, w = be.compile(be.xp.matmul), be.asarray(normal(4, 4))
    learner = Learner(
        lambda w, batch, ctx: be.xp.sum(times(w, w)), w, optim.SGD(lr=0.0), precision="bfloat16"
    )
    fit(learner, [np.zeros(1, np.float32)])
    np.testing.assert_allclose(host(times(w, w)), host(w) @ host(w), atol=1e-5)


# Whole runs

PARAMS = {"w": normal(6, 16) / 3, "b": normal(16) / 3, "v": normal(16, 5) / 3}
DATA = [
    (normal(12, 6, seed=n), np.argmax(normal(12, 6, seed=n)[:, :5], 1).astype(np.int32))
    for n in range(30)
]


def mlp(p, batch, ctx):
    xp = ag.array_namespace(p["w"])
    return ag.nn.cross_entropy(xp.tanh(batch[0] @ p["w"] + p["b"]) @ p["v"], batch[1])


def learner_of(be, precision, *, scale=2.0**20, **options):
    rule = optim.Clip(optim.SGD(lr=0.3, momentum=0.5), global_norm=1.0)
    if precision == "float16":
        rule = optim.LossScale(rule, init_scale=scale)
    return Learner(mlp, ag.convert(PARAMS, be), rule, precision=precision, **options)


@pytest.fixture(scope="module", params=["float16", *LONG * ["bfloat16"]])
def by_hand(request):
    """A JAX loop with optax and its own casts and loss scale."""
    import jax
    import optax

    half, scale, skipped = request.param, 2.0**20 if request.param == "float16" else 1.0, 0
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.3, 0.5))

    def times(x, w):
        return (x.astype(half) @ w.astype(half)).astype("float32")

    def loss(p, x, y, scale):
        logits = times(jax.numpy.tanh(times(x, p["w"]) + p["b"]), p["v"])
        return scale * optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    params, state, gradient = PARAMS, rule.init(PARAMS), jax.jit(jax.grad(loss))
    for batch in DATA:
        grads = {
            k: np.asarray(g) / np.float32(scale) for k, g in gradient(params, *batch, scale).items()
        }
        if all(np.isfinite(g).all() for g in grads.values()):
            updates, state = rule.update(grads, state)
            params = optax.apply_updates(params, updates)
        else:
            scale, skipped = scale / 2, skipped + 1
    assert (skipped > 1) == (half == "float16")
    return half, params, skipped


def assert_near(found, expected, precision):
    for name, x in expected.items():
        assert host(found[name]).dtype == np.float32
        np.testing.assert_allclose(host(found[name]), x, rtol=0, atol=ULP[precision])


def test_a_run_follows_a_loop_with_optax(be_or_mlx, by_hand):
    precision, expected, skipped = by_hand
    result = fit(learner_of(be_or_mlx, precision, max_skipped=1), DATA)
    assert result.history[0]["skipped"] == skipped
    assert_near(result.model, expected, precision)


def test_a_run_resumes_on_another_backend_even_between_overflows(by_hand, tmp_path):
    precision, expected, _ = by_hand
    for steps, name in [(2, BACKENDS[0]), (len(DATA), BACKENDS[1 % len(BACKENDS)])]:
        learner = learner_of(name, precision, directory=tmp_path, save_every_steps=1)
        result = learner.fit(DATA, steps=steps, resume=True, renderer="silent")
        repository = ag.snapshot.Repository(tmp_path)
        assert np.isfinite(repository.metrics(steps).get("loss", 0.0))
    assert_near(result.model, expected, precision)


def test_an_overflow_leaves_the_rest_of_an_accumulated_group():
    """The second batch overflows, and the sum of the first was made at twice the later scale."""
    data = [np.full((2, 2), x, np.float32) for x in (1, 3000, 2, 4)]
    rule = optim.LossScale(optim.SGD(lr=1.0), init_scale=16.0)

    def loss(w, x, ctx):
        return ag.array_namespace(w).sum(x @ w)

    zeros = np.zeros((2, 2), np.float32)
    result = fit(Learner(loss, zeros, rule, precision="float16", accumulate=3), data)
    assert result.history[0]["skipped"] == 1
    np.testing.assert_allclose(result.model, -2 * (1 + 2 + 4) / 3)


@pytest.mark.parametrize(("bad", "steps"), [("loss", 3), ("gradient", 45)])
def test_a_run_that_no_scale_mends_still_stops(bad, steps):
    def loss(w, x, ctx):
        xp = ag.array_namespace(w)
        return xp.sum(xp.sqrt(w - (bad == "loss")))

    learner = Learner(
        loss, np.zeros(2, np.float32), optim.SGD(lr=1.0), precision="float16", max_skipped=3
    )
    with pytest.raises(OptimError, match="not finite"):
        fit(learner, [np.zeros(1, np.float32)] * steps)


def test_validation_is_in_half_precision_too(be):
    x, w = normal(3, 4), normal(4, 2)

    def loss(w, x, ctx):
        return be.xp.sum(x @ w)

    exact = (x @ w).sum()
    for compile in (True, False)[: 1 + (be.name != "numpy")]:  # whose own `@` is not ours
        learner = Learner(
            loss, be.asarray(w), optim.SGD(lr=0.0), precision="bfloat16", compile=compile
        )
        assert 1e-4 < abs(learner.evaluate([x])["loss"] - exact) < 0.05


def test_a_run_of_pytorch_goes_on_in_float16():
    import torch

    import agnostic_torch

    def loss(p, x, ctx):
        return ag.array_namespace(x).mean((x @ p["0"]["kernel"]) ** 2) / 64

    module, x = torch.nn.Sequential(torch.nn.Linear(6, 3, bias=False)), DATA[0][0]
    optimizer, runs = torch.optim.Adam(module.parameters(), 0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        (module(torch.tensor(x)).square().mean() / 64).backward()
        optimizer.step()
        runs.append(agnostic_torch.export_run(module, optimizer))
    params, _, rule = ag.port.unpack(runs[4])
    learner = Learner(loss, params, rule, precision="float16")
    ag.port.import_run(runs[4], learner)
    assert_near(fit(learner, [x] * 5).model["0"], ag.port.unpack(runs[9])[0]["0"], "float16")


class Own(TrainStep):
    def step(self, params, batch, ctx):
        loss, grads = ag.get_backend(ctx.key).value_and_grad(mlp)(params, batch, ctx)
        return TrainOutput(grads, loss)


class Doubling(Own):
    def optimize(self, optimizer, lr, grads):
        super().optimize(optimizer, 2 * lr, grads)


@pytest.mark.parametrize(("step", "lr"), [(Own(), 0.5), *LONG * [(Doubling(), 0.25)]])
def test_a_train_step_in_bfloat16(be, step, lr):
    def trained(step, lr, precision, be=be):
        learner = Learner(step, ag.convert(PARAMS, be), optim.SGD(lr=lr), precision=precision)
        return host(fit(learner, DATA[:1]).model)["w"]

    found = trained(step, lr, "bfloat16")
    np.testing.assert_allclose(
        found, trained(mlp, 0.5, "bfloat16", "numpy"), atol=ULP["bfloat16"] / 4
    )
    assert np.abs(found - trained(mlp, 0.5, "float32", "numpy")).max() > 1e-4


def test_refusals(monkeypatch):
    with pytest.raises(DataError, match="takes its own gradients"):
        Learner(Own(), PARAMS, optim.SGD(lr=1.0), precision="float16")
    with pytest.raises(DataError, match="'bfloat16', 'float16', 'float32' or None"):
        Learner(mlp, PARAMS, optim.SGD(lr=1.0), precision="bf16")
    monkeypatch.setattr(type(ag.get_backend("numpy")), "autocasts", False)
    with pytest.raises(BackendError, match="no mixed precision"):
        fit(learner_of("numpy", "bfloat16"), DATA)


# The work that is done


def jax_products(fn, w):
    """The dtypes of the operands of each product that `fn` makes."""
    import jax
    from jax.extend.core import jaxprs_in_params

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
                yield from (x.aval.dtype.name for x in eqn.invars)
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return set(walk(jax.make_jaxpr(fn)(w).jaxpr))


def test_on_jax_no_product_is_left_in_float32_forward_or_backward():
    import jax

    be, w = ag.get_backend("jax"), jax.numpy.asarray(normal(4, 4))

    def loss(w):
        return sum(x.sum() for name, x in products(be, w).items() if name != "vector")

    def rounding(fn):
        return be._autocast("bfloat16")(fn)

    for fn in jax.grad(rounding(loss)), jax.grad(rounding(jax.jit(loss))), rounding(jax.grad(loss)):
        assert jax_products(fn, w) == {"bfloat16"}
    assert jax_products(rounding(lambda w: jax.numpy.dot(w, w, precision="highest")), w) == {
        "float32"
    }


def test_on_torch_products_are_half_and_a_frozen_weight_is_not_copied():
    import torch
    from torch.profiler import profile

    def loss(p, x, ctx):
        xp, h = ag.array_namespace(x), x @ p
        frozen = ctx.buffers
        return xp.sum(h @ frozen + xp.matmul(h, frozen) + ag.nn.linear(h, frozen.mT))

    w, frozen = torch.ones(3, 5), torch.ones(5, 7, dtype=torch.bfloat16)
    learner = Learner(loss, w, optim.SGD(lr=0.0), frozen, precision="bfloat16", donate=True)
    fit(learner, [torch.ones(2, 3)] * 3)
    seen = []

    class Watch(ag.train.Callback):
        def on_start(self, run):
            self.profile = profile(record_shapes=True).__enter__()

        def on_step(self, run):
            self.profile.__exit__(None, None, None)
            seen.extend(self.profile.events())

    fit(learner, [torch.ones(2, 3)], 2, callbacks=[Watch()])
    assert {x for e in seen if e.name == "aten::mm" for x in e.input_dtypes} == {"c10::BFloat16"}
    copied = [sorted(e.input_shapes[0]) for e in seen if e.name == "aten::copy_"]
    assert [3, 5] in copied and [5, 7] not in copied


@pytest.mark.parametrize("kind", ["nnx", *LONG * ["linen"]])
def test_flax_models_follow_layers_that_compute_in_bfloat16(kind):
    """Each reference layer has Flax's own `dtype`, and hands on float32."""
    import jax
    from flax import linen, nnx

    import agnostic_jax

    class Nnx(nnx.Module):
        def __init__(self, dtype):
            options = {"use_bias": False, "dtype": dtype, "rngs": nnx.Rngs(0)}
            self.conv, self.head = nnx.Conv(2, 8, 3, **options), nnx.Linear(8, 5, **options)
            self.norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.head(nnx.relu(self.norm(self.conv(x).astype("float32"))).mean(1))

    class Linen(linen.Module):
        dtype: str | None

        @linen.compact
        def __call__(self, x):
            x = linen.Conv(8, 3, use_bias=False, dtype=self.dtype)(x).astype("float32")
            x = linen.relu(linen.BatchNorm(use_running_average=False)(x)).mean(1)
            return linen.remat(linen.Dense)(5, use_bias=False, dtype=self.dtype)(x)

    def loss(model, batch, ctx):
        return ag.nn.cross_entropy(model(batch[0].reshape(-1, 3, 2)).astype("float32"), batch[1])

    def trained(dtype, precision):
        module = Nnx(dtype) if kind == "nnx" else Linen(dtype)
        start = None if kind == "nnx" else module.init(jax.random.key(0), normal(1, 3, 2))
        it = agnostic_jax.trainable(module, loss, start)
        learner = Learner(
            it.loss_fn, it.params, optim.SGD(lr=0.25), it.buffers, precision=precision
        )
        result = fit(learner, DATA[:10])
        return np.concatenate([x.ravel() for x in ag.tree.leaves((result.model, result.buffers))])

    found = trained(None, "bfloat16")
    np.testing.assert_allclose(found, trained("bfloat16", None), atol=1e-6)
    assert np.abs(found - trained(None, None)).max() > 1e-4


@only_if_long
def test_an_exported_llama_keeps_its_positions_past_256(be):
    import torch
    import transformers

    import agnostic_torch

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, initializer_range=0.3, use_cache=False, **sizes
    )
    module, tokens = transformers.LlamaForCausalLM(config), torch.randint(20, (1, 700))
    with torch.no_grad():
        exact = module(tokens).logits.numpy()
        with torch.autocast("cpu"):
            theirs = np.abs(module(tokens).logits.float().numpy() - exact).mean()
    model = agnostic_torch.export_model(module, (tokens,)).to(be)

    def loss(params, batch, ctx):
        out, _ = model.apply(params, ctx.buffers, (batch[0],), {}, train=False)
        return be.xp.mean(be.xp.abs(out["logits"] - batch[1]))

    learner = Learner(loss, model.params, optim.SGD(lr=0.0), model.buffers, precision="bfloat16")
    ours = fit(learner, [(tokens.int().numpy(), exact)]).history[0]["loss"]
    assert theirs / 5 < ours < 1.5 * theirs


@only_if_long
def test_ranks_skip_the_same_steps_as_one_process():
    succeed("torch by hand", 2, str(Path(__file__).with_name("overflowing_ranks.py")))


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_keras_follows_its_own_mixed_policy():
    from keras_backends import keras_kit

    for precision in ["float16", *LONG * ["bfloat16"]]:
        keras_kit.check_precision(precision)


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_a_keras_softmax_keeps_its_logits():
    """From probabilities, which Keras clips, the loss would be at most 16.2."""
    import keras

    import agnostic_keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "softmax", use_bias=False)])
    model.set_weights([np.float32([[32, 0]])])
    loss = keras.losses.SparseCategoricalCrossentropy()
    own = agnostic_keras.trainable(model, lambda m, batch, ctx: loss(batch[1], m(batch[0])))
    learner = Learner(own.loss_fn, own.params, optim.SGD(0.1), own.buffers, precision="bfloat16")
    history = fit(learner, [(np.ones((1, 1), "f4"), np.ones(1, "i4"))]).history
    assert history[0]["loss"] == pytest.approx(32)
