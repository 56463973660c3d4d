"""Checks of the learner on a JAX mesh of 4 devices, in one process or several.

`python mesh_checks.py FOLDER NAME...` runs those checks. References are trained on one device.
"""

import contextlib
import gc
import sys
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import agnostic as ag
from distributed.jobs import start_jax
from support import fail_on_warnings

jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the time
start_jax()
RANK, RANKS = jax.process_index(), jax.process_count()
ALONE = ag.distributed.connect("single")
ADAMW = ag.optim.AdamW(1e-2, eps=1e-5, weight_decay=0.1)
nn = ag.nn


def mesh_of(kinds, shape=(4,), order=slice(None)):
    types = [{"a": AxisType.Auto, "e": AxisType.Explicit}[kind] for kind in kinds]
    devices = np.array(jax.devices())[order].reshape(shape)
    return Mesh(devices, ("x", "y")[: len(shape)], axis_types=tuple(types))


def put(x, mesh, spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)


def sharded(tree, mesh, specs):
    """A leaf without a spec is left on the default device."""
    return {k: put(x, mesh, specs[k]) if k in specs else jnp.asarray(x) for k, x in tree.items()}


def whole(x):
    if not isinstance(x, jax.Array) or x.is_fully_addressable:
        return np.asarray(x)
    return np.asarray(jax.device_put(x, NamedSharding(x.sharding.mesh, P())))


def assert_close(found, expected, tolerance=2e-5):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(whole(x), y, rtol=tolerance, atol=tolerance)


def assert_placed_as(found, given):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(given), strict=True):
        assert (x.sharding, x.committed) == (y.sharding, y.committed), (x.sharding, y.sharding)


def assert_same_run(found, expected, tolerance=2e-5):
    assert found.status == expected.status
    outcomes = [(x.model, x.buffers, x.history) for x in (found, expected)]
    assert_close(*outcomes, tolerance)


def fit(step, params, rule, data, *arguments, fitting=None, **options):
    learner = ag.train.Learner(step, params, rule, **options)
    return learner.fit(data, *arguments, renderer="silent", **fitting or {})


def alone(step, params, *arguments, buffers=None, **options):
    params, buffers = ag.convert((params, buffers), "jax")
    return fit(step, params, *arguments, buffers=buffers, communicator=ALONE, **options)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


# A small network, with dropout, a running mean and a stated weight

NET = {"w1": normal(0, 8, 16) / 3, "b1": normal(1, 16), "w2": normal(2, 16, 4) / 4}
NET["b2"] = normal(3, 4)
SPECS = {"w1": P("x"), "b1": P(), "w2": P(None, "x")}
MEAN = {"mean": np.zeros(16, np.float32), "count": np.zeros((), np.int32)}
X, Y = normal(4, 19, 8), normal(5, 19, 4)
LIST = [(X[at : at + 8], Y[at : at + 8]) for at in (0, 8, 16)]


def net_loss(params, batch, ctx):
    x, y = batch
    hidden = jnp.tanh(x @ params["w1"] + params["b1"])
    out = nn.dropout(hidden, 0.3, ctx.train, key=ctx.key) @ params["w2"] + params["b2"]
    counts, buffers = y > -1, ctx.buffers
    if buffers:
        buffers = {"mean": (buffers["mean"] + hidden.mean(0)) / 2, "count": buffers["count"] + 1}
    loss = ((out - y) ** 2 * counts).sum() / counts.sum()
    return loss, ag.train.Aux(buffers, weight=counts.sum())


class Watch(ag.train.Callback):
    def __init__(self):
        self.numbers = []

    def on_step(self, run):
        self.numbers.append([run.grad_norm, run.lr, run.metrics["loss"]])
        self.model = run.params, run.buffers


def full_run(train, params, buffers, data=LIST):
    """A run with most of the learner's options, which stops early. Also what a callback saw."""
    lr = ag.optim.schedules.ReduceOnPlateau(0.05, factor=0.5, patience=0, threshold=0.9)
    rule = ag.optim.Clip(ADAMW.replace(lr=lr), global_norm=1.0)
    callbacks = [watch := Watch(), ag.train.EarlyStopping(patience=2, min_delta=100)]
    fitting = {"valid": data, "callbacks": callbacks}
    result = train(net_loss, params, rule, data, 9, buffers=buffers, accumulate=2, fitting=fitting)
    assert (result.status, len(result.history)) == ("stopped", 3)
    assert watch.numbers[-1][1] < watch.numbers[0][1]
    return result, watch


def check_full_runs(meshes, data=LIST):
    expected, seen = full_run(alone, NET, MEAN, data)
    for mesh, specs, inside in meshes:
        given = sharded(NET, mesh, specs), sharded(MEAN, mesh, {"mean": P("x")})
        with jax.set_mesh(mesh) if inside else contextlib.nullcontext():
            result, watch = full_run(fit, *given, data)
        assert_same_run(result, expected)
        assert_close(watch.numbers, seen.numbers)
        assert_placed_as([(result.model, result.buffers), watch.model], [given, given])
        assert_close(given, (NET, MEAN), 0)


def options_follow_the_unsharded_run():
    square = {"w1": P("x", "y"), "b1": P("y"), "w2": P("y", None)}
    check_full_runs([(mesh_of("ee", (2, 2)), square, True)])


def every_kind_of_mesh():
    both = {"w1": P(("x", "y")), "w2": P(None, "y")}
    meshes = [(mesh_of(kind), SPECS, inside) for kind in "ae" for inside in (False, True)]
    meshes += [(mesh_of(kinds, (2, 2)), both, kinds == "ae") for kinds in ("aa", "ae", "ea")]
    check_full_runs(meshes)
    check_full_runs(meshes[1:3], ag.train.Batches((X, Y), 8))


def scatters_of_uneven_rows():
    """In short batches and after `[:-1]`. XLA's padding would count as token 0, which none has."""
    table = {"w": normal(6, 12, 8)}
    tokens = np.random.default_rng(0).integers(1, 12, (19, 5), np.int32)

    def loss(params, tokens, ctx):
        def embedded(carry, ids):
            return carry, jnp.sin(params["w"][ids]).mean()

        logits = params["w"][tokens[:-1]] @ params["w"].T
        tied = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, :, None], 2).mean()
        looped = jax.lax.scan(embedded, 0, tokens[1:].T)[1].mean()
        zeros = jnp.zeros(12).at[tokens[1:, 0]].add(1.0)[0]
        return embedded(0, tokens)[1] + looped - tied, ag.train.Aux(metrics={"zeros": zeros})

    rule, listed = ag.optim.SGD(0.5), [tokens[:8], tokens[16:]]
    cases = [("aa", P(None, "y"), listed), ("ee", P("x", "y"), ag.train.Batches(tokens, 8))]
    for kinds, spec, data in cases:
        given, fitting = sharded(table, mesh_of(kinds, (2, 2)), {"w": spec}), {"valid": data}
        expected = alone(loss, table, rule, data, 2, fitting=fitting)
        assert_same_run(fit(loss, given, rule, data, 2, fitting=fitting), expected)


def grouped_convolutions_and_overlapping_pools():
    """Rows that are replicated along an axis, and windows that reach across the parts."""
    params, x = {"kernel": normal(7, 3, 1, 8), "head": normal(8, 8, 4)}, normal(9, 14, 5, 8)

    def loss(params, x, ctx):
        layout = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": 8}
        y = jax.lax.conv_general_dilated(x, params["kernel"], (1,), "SAME", **layout)
        y = jax.lax.reduce_window(y, -jnp.inf, jax.lax.max, (3, 1, 1), (1, 1, 1), "SAME")
        return jnp.sin(y @ params["head"]).mean()

    rule, data = ag.optim.SGD(0.1), [x[:8], x[8:]]
    expected = alone(loss, params, rule, data, 2)
    given = sharded(params, mesh_of("aa", (2, 2)), {"head": P(None, "y")})
    for compile in True, False:
        assert_same_run(fit(loss, given, rule, data, 2, compile=compile), expected)


def work_is_divided_and_compiled_once():
    compiled, traces = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **more: compiled.append(more) if "backend_compile" in event else None
    )

    def loss(params, batch, ctx):
        jax.debug.inspect_array_sharding(batch[0], callback=traces.append)
        return net_loss(params, batch, ctx)

    class Steady(ag.train.Callback):
        def on_step(self, run):
            counts.append(len(compiled))
            assert not held or held.pop().is_deleted()
            held.append(learner._model.state().params["w1"])

    mesh, counts, held = mesh_of("a"), [], []
    buffers = sharded(MEAN, mesh, {"mean": P("x")})
    learner = ag.train.Learner(loss, sharded(NET, mesh, SPECS), ADAMW, buffers)
    learner.fit(LIST[:2], 2, callbacks=[Steady()], renderer="silent")
    assert learner.execution == "fused"
    assert len(set(counts)) == 1, compiled[counts[0] :]
    learner.fit(ag.train.Batches((X[:16], Y[:16]), 8), 3, renderer="silent")
    by_columns = put(X[:8], mesh, P(None, "x"))
    learner.fit([(by_columns, Y[:8])], 4, renderer="silent")
    assert [x.shard_shape((8, 8)) for x in traces] == [(2, 8), (2, 8), (8, 2)]


def code_that_states_its_shardings():
    mesh = mesh_of("e")

    def loss(params, batch, ctx):
        x = jax.reshard(batch[0], P("x"))
        assert jax.typeof(params["w1"]).sharding.spec == P("x", None)
        return jnp.mean(jnp.dot(x, params["w1"], out_sharding=P("x")) ** 2)

    def plain(params, batch, ctx):
        return jnp.mean((batch[0] @ params["w1"]) ** 2)

    params, data = {"w1": NET["w1"]}, [LIST[0], (put(X[8:16], mesh, P("x")), Y[8:16])]
    given = sharded(params, mesh, SPECS)
    result = fit(loss, given, ADAMW, data)
    assert_same_run(result, alone(plain, params, ADAMW, LIST[:2]))
    assert_placed_as(result.model, given)


class Halving(ag.train.TrainStep):
    def step(self, params, batch, ctx):
        run = ag.get_backend("jax").value_and_grad(lambda p: net_loss(p, batch, ctx)[0])
        return ag.train.TrainOutput(*run(params)[::-1])

    def optimize(self, optimizer, lr, grads):
        optimizer.step(jax.tree.map(lambda g: g / 2, grads))


def shard_map_reads_the_real_shardings():
    """With Auto axes each device would get the whole weight, and count it four times."""
    mesh, x = mesh_of("e"), normal(0, 4, 8)

    def loss(params, x, ctx=None):
        specs = jax.typeof(params["w"]).sharding.spec, P()
        summed = jax.shard_map(
            lambda w, x: jax.lax.psum((x @ w).sum(), "x"), mesh=mesh, in_specs=specs, out_specs=P()
        )
        return summed(params["w"], x)

    w = normal(1, 8, 8)
    given, rule = {"w": put(w, mesh, P(None, "x"))}, ag.optim.SGD(0.0)
    assert_close(fit(loss, given, rule, [x]).history[0]["loss"], (x @ w).sum())
    x, w = (a.astype(jnp.bfloat16).astype(np.float32) for a in (x, w))
    product = x @ w  # XLA may skip the rounding of the result
    sums = [a.astype(np.float32).sum() for a in (product, product.astype(jnp.bfloat16))]
    found = fit(loss, given, rule, [normal(0, 4, 8)], precision="bfloat16")
    assert found.history[0]["loss"] in [pytest.approx(a, 1e-5) for a in sums]


def custom_step():
    given = sharded(NET, mesh_of("e"), SPECS)
    result = fit(Halving(), given, ADAMW, LIST[:2], 2)
    assert_same_run(result, alone(Halving(), NET, ADAMW, LIST[:2], 2))
    assert_placed_as(result.model, given)


def other_rules_and_eager_steps():
    o, frozen = ag.optim, ag.optim.Groups(ADAMW, {"w2": "frozen"})
    rules = [
        o.SAM(ADAMW),
        o.LossScale(ADAMW),
        o.Average(ADAMW),
        o.Sophia(1e-3, estimator="hutchinson"),
        frozen,
    ]
    cases = [(net_loss, rule, {}) for rule in [*rules, o.Adafactor(), o.ScheduleFreeAdamW(1e-2)]]
    cases += [(step, ADAMW, {"compile": False}) for step in (net_loss, Halving())]
    cases += [(net_loss, ADAMW, {"precision": "float16"})]
    for step, rule, options in cases:
        options["fitting"], tolerance = (
            {"valid": LIST[:1]},
            2e-3 if "precision" in options else 2e-5,
        )
        expected = alone(step, NET, rule, LIST[:2], 2, **options)
        for kind in "ae":
            given = sharded(NET, mesh_of(kind), SPECS)
            result = fit(step, given, rule, LIST[:2], 2, **options)
            assert_same_run(result, expected, tolerance)
            assert_placed_as(result.model, given)


def sharded_data_and_resuming():
    mesh, folder = mesh_of("e"), Path(sys.argv[1]) / "run"
    given, arrays = sharded(NET, mesh, SPECS), (X[:16], Y[:16])
    data = ag.train.Batches(tuple(put(x, mesh, P("x")) for x in arrays), 8)
    fit(net_loss, given, ADAMW, data, 1, directory=folder)
    result = fit(net_loss, given, ADAMW, data, 2, directory=folder, fitting={"resume": True})
    assert_same_run(result, alone(net_loss, NET, ADAMW, ag.train.Batches(arrays, 8), 2))
    assert_placed_as(result.model, given)
    if RANKS == 1:  # the same values on one device are the same data, and others are not
        same, other = (ag.train.Batches((jnp.asarray(x), Y[:16]), 8) for x in (X[:16], X[1:17]))
        with jax.set_mesh(mesh):
            fit(net_loss, given, ADAMW, same, 2, directory=folder, fitting={"resume": True})
            with pytest.raises(ag.AgnosticError, match="other data"):
                fit(net_loss, given, ADAMW, other, 2, directory=folder, fitting={"resume": True})


def a_plain_model_takes_sharded_batches():
    batches = [tuple(put(x, mesh_of("a"), P("x")) for x in LIST[0])]
    assert_same_run(alone(net_loss, NET, ADAMW, batches), alone(net_loss, NET, ADAMW, LIST[:1]))


def models_of_the_manual():
    from benchmarks import nn_models

    for name in "convnet", "gpt", "lstm", "vae":
        params, loss = nn_models.model(name)
        data, rule = nn_models.batches(name, params, 2, rows=6, length=5), ag.optim.SGD(0.01)
        mesh = mesh_of("e")
        given = jax.tree.map(lambda x, m=mesh: put(x, m, P() if len(x) % 4 else P("x")), params)
        assert_same_run(fit(loss, given, rule, data), alone(loss, params, rule, data), 1e-4)


def refusals():
    given = sharded(NET, mesh_of("a"), SPECS)
    with pytest.raises(ag.AgnosticError, match="Leave out devices="):
        ag.train.Learner(net_loss, given, ADAMW, devices=["cpu"])
    with pytest.raises(ag.AgnosticError, match="Leave out phases="):
        ag.train.Learner(net_loss, given, ADAMW, phases=ag.phase.DeterministicPhaseConfig())
    other = given | {"w2": put(NET["w2"], mesh_of("aa", (2, 2)), P("y"))}
    with pytest.raises(ag.AgnosticError, match=r"one mesh, but 'params\.w1'.*'params\.w2'"):
        ag.train.Learner(net_loss, other, ADAMW)
    if RANKS > 1:
        odd = sharded(NET, mesh_of("a"), SPECS | {"w1": [P("x"), P(None, "x")][RANK]})
        with pytest.raises(ag.AgnosticError, match=r"the sharding of 'params\.w1' is"):
            ag.train.Learner(net_loss, odd, ADAMW)
        with pytest.raises(ag.AgnosticError, match=r"process . of 2 .* rank 0 of 1"):
            ag.train.Learner(net_loss, given, ADAMW, communicator=ALONE)


# Each process with its own loader


def own_loaders_are_joined():
    """Even parts, uneven ones, and a rank that has run out. Only rank 0's bias counts."""
    parts = [[slice(0, 4), slice(8, 14), slice(16, 19)], [slice(4, 8), slice(14, 16)]][RANK]
    own, fitting = [(X[at], Y[at]) for at in parts], {"valid": LIST}
    expected = alone(net_loss, NET, ADAMW, LIST, 2, fitting=fitting)
    given = sharded(NET | {"b2": NET["b2"] + RANK}, mesh_of("a"), SPECS)
    assert_same_run(fit(net_loss, given, ADAMW, own, 2, fitting={"valid": own}), expected)
    for steps in (2, 6):  # rank 1 resumes without a batch of its own
        fitting = {"steps": steps, "resume": True}
        found = fit(
            net_loss, given, ADAMW, own, directory=Path(sys.argv[1]) / "own", fitting=fitting
        )
    assert_close(found.model, expected.model)
    # They begin with one batch for all, within a group of accumulated gradients.
    joined = tuple(np.concatenate([x, x]) for x in LIST[0])
    expected = alone(net_loss, NET, ADAMW, [joined, *LIST], 2, accumulate=2)
    assert_same_run(fit(net_loss, given, ADAMW, [LIST[0], *own], 2, accumulate=2), expected)


def own_data_in_other_forms():
    expected = alone(net_loss, NET, ADAMW, LIST[:2], 2)
    rows = np.arange(16).reshape(2, 2, 4)[:, RANK]
    for mesh in mesh_of("e", order=slice(None, None, -1)), mesh_of("a"):
        given = sharded(NET, mesh, SPECS)
        own = X[rows.ravel()], Y[rows.ravel()]
        forms = [[(X[at], Y[at]) for at in rows], ag.train.Batches(own, 4, shuffle=False)]
        forms.append([tuple(put(x, mesh, P("x")) for x in batch) for batch in LIST[:2]])
        for data in forms:
            with jax.set_mesh(mesh):
                result = fit(net_loss, given, ADAMW, data, 2)
            assert_same_run(result, expected)


def batches_that_cannot_be_joined():
    def loss(params, batch, ctx):
        return jnp.mean((jnp.cumsum(batch[0], axis=0) @ params["w1"]) ** 2)

    mesh, x = mesh_of("a"), X[4 * RANK :][:4]
    learner = ag.train.Learner(loss, sharded({"w1": NET["w1"]}, mesh, SPECS), ADAMW)
    faults = {
        r"rank 0 has rows of float32\[3\] at .* rank 1 has rows of float32\[4\]": x[:, : 3 + RANK],
        "rank 0 has 0 at .* rank 1 has 1": RANK,
        "has 5 rows in a batch of 4": X[: 4 + RANK],
        "some arrays are global": put(X[:4], mesh, P()),
    }
    for message, other in faults.items():
        with pytest.raises(ag.AgnosticError, match=message):
            learner.fit([(x, other)], renderer="silent")
    with pytest.warns(UserWarning, match="time-major"):
        learner.fit([(x,)], renderer="silent")


# Llama

WORDS, WIDTH, HEADS = 64, 32, 4
TOKENS = list(np.random.default_rng(0).integers(0, WORDS, (4, 8, 9), np.int32))
SHAPES = {"embed": (WORDS, WIDTH), "head": (WORDS, WIDTH), "down": (WIDTH, 48)}
SHAPES |= {"q": (WIDTH, WIDTH), "o": (WIDTH, WIDTH), "k": (16, WIDTH), "v": (16, WIDTH)}
SHAPES |= {"gate": (48, WIDTH), "up": (48, WIDTH)}
LLAMA = {name: normal(at, *shape) / 8 for at, (name, shape) in enumerate(SHAPES.items())}
LLAMA |= {f"norm{at}": np.ones(WIDTH, np.float32) for at in range(3)}


def llama_loss(p, tokens, ctx=None):
    def heads(x):
        return x.reshape(*x.shape[:2], -1, WIDTH // HEADS).swapaxes(1, 2)

    def rotated(x):
        a, b = jnp.split(x, 2, axis=-1)
        angle = jnp.arange(x.shape[2])[:, None] * 1e4 ** -jnp.linspace(0, 1, 4, endpoint=False)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)

    x = nn.embedding(tokens[:, :-1], p["embed"])
    q, k, v = (heads(nn.linear(nn.rms_norm(x, (WIDTH,), p["norm0"]), p[at])) for at in "qkv")
    y = nn.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    x = x + nn.linear(y.swapaxes(1, 2).reshape(x.shape), p["o"])
    y = nn.rms_norm(x, (WIDTH,), p["norm1"])
    x = x + nn.linear(nn.silu(nn.linear(y, p["gate"])) * nn.linear(y, p["up"]), p["down"])
    logits = nn.linear(nn.rms_norm(x, (WIDTH,), p["norm2"]), p["head"])
    return nn.cross_entropy(logits.reshape(-1, WORDS), tokens[:, 1:].reshape(-1))


def by_optax(loss, params):
    import optax

    optimizer = optax.adamw(ADAMW.lr, eps=ADAMW.eps, weight_decay=ADAMW.weight_decay)

    @jax.jit
    def step(params, state, tokens):
        updates, state = optimizer.update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for tokens in TOKENS:
        params, state = step(params, state, tokens)
    return params


class Holding(ag.train.Callback):
    """The largest part that one device holds of any live array with the shape of a matrix."""

    def __init__(self, params):
        self.shapes, self.most = {x.shape for x in params.values() if x.ndim > 1}, 0

    def on_step(self, run):
        gc.collect()
        large = [x for x in jax.live_arrays() if x.shape in self.shapes]
        assert len(large) >= 2 * len(self.shapes)
        self.most = max(
            self.most, *[np.prod(x.sharding.shard_shape(x.shape)) / x.size for x in large]
        )


def check_llama(loss, params, rule, kind):
    given = sharded(params, mesh_of(kind), dict.fromkeys(params, P("x")))
    result = fit(loss, given, rule, TOKENS, fitting={"callbacks": [holding := Holding(params)]})
    assert holding.most == 1 / 4
    assert_placed_as(result.model, given)
    assert max(np.abs(whole(result.model[k]) - x).max() for k, x in params.items()) > 1e-2
    return result


def llama_with_adamw():
    result = check_llama(llama_loss, LLAMA, ADAMW, "a")
    assert_close(result.model, by_optax(llama_loss, LLAMA))


def llama_with_muon():
    rule = ag.optim.Muon(0.02)
    result = check_llama(llama_loss, LLAMA, rule, "e")
    assert_same_run(result, alone(llama_loss, LLAMA, rule, TOKENS))


def llama_of_transformers():
    import torch

    import agnostic_torch

    sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
    from gpu_check.llama import source

    file = Path(sys.argv[1]) / f"llama{RANK}.safetensors"
    example = torch.tensor(TOKENS[0][:, :-1]).long()
    agnostic_torch.export_model(source("cpu"), (example,)).save(file)
    model = ag.port.load_model(file, "numpy")
    buffers = ag.convert(model.buffers, "numpy")

    def loss(params, tokens, ctx=None):
        held = ag.convert(buffers, "jax")
        logits = model.apply(params, held, (tokens[:, :-1],), {}, train=False)[0]["logits"]
        return nn.cross_entropy(logits.reshape(-1, 256), tokens[:, 1:].reshape(-1))

    params = dict(model.params)
    for rule, kind in (ADAMW, "e"), (ag.optim.Muon(0.02), "a"):
        given = sharded(
            params,
            mesh_of(kind),
            {k: P(*[None] * (x.ndim - 1), "x") for k, x in params.items() if x.shape[-1] % 4 == 0},
        )
        result = fit(loss, given, rule, TOKENS)
        assert_same_run(result, alone(loss, params, rule, TOKENS), 1e-4)
        if rule is ADAMW:
            assert_close(result.model, by_optax(loss, params), 1e-4)


# Flax


def check_trainable(make, mesh):
    """`make(mesh)` gives a trainable, and a function that reads its module's kernel."""
    plain = make(None)[0]
    options = {"fitting": {"valid": LIST[:1]}}
    expected = alone(plain.loss_fn, plain.params, ADAMW, LIST[:2], buffers=plain.buffers, **options)
    model, kernel = make(mesh)
    before = kernel()
    assert not before.is_fully_replicated
    result = fit(model.loss_fn, model.params, ADAMW, LIST[:2], buffers=model.buffers, **options)
    assert_same_run(result, expected)
    for values in result, expected:
        model.assign(values.model, values.buffers)
        assert_placed_as(kernel(), before)
        assert_close(kernel(), next(x for x in jax.tree.leaves(expected.model) if x.ndim == 2))


def flax_modules():
    from flax import linen, nnx

    import agnostic_jax

    def of_nnx(mesh):
        init = nnx.initializers.lecun_normal()
        with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
            rngs, split = nnx.Rngs(0), nnx.with_partitioning(init, ("x", None))
            layer = nnx.Linear(8, 4, use_bias=False, kernel_init=split if mesh else init, rngs=rngs)
            module = nnx.Sequential(layer, nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs))
        model = agnostic_jax.trainable(module, lambda m, b, ctx: jnp.mean((m(b[0]) - b[1]) ** 2))
        return model, lambda: layer.kernel[...]

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            init = linen.with_partitioning(linen.initializers.lecun_normal(), ("x", None))
            x = linen.BatchNorm(not train)(linen.Dense(4, False, kernel_init=init)(x))
            return linen.Dropout(0.3, deterministic=not train)(x)

    def of_linen(mesh):
        variables = Net().init(jax.random.key(0), X, False)
        if mesh is not None:
            box = variables["params"]["Dense_0"]["kernel"]
            value = put(np.asarray(box.value), mesh, P("x", None))
            variables["params"]["Dense_0"]["kernel"] = box.replace_boxed(value)
        model = agnostic_jax.trainable(
            Net(), lambda m, b, ctx: jnp.mean((m(b[0], ctx.train) - b[1]) ** 2), variables
        )
        return model, lambda: variables["params"]["Dense_0"]["kernel"].value

    for make in of_nnx, of_linen:
        for kind in "ae":
            check_trainable(make, mesh_of(kind))


if __name__ == "__main__":
    fail_on_warnings()
    for name in sys.argv[2:]:
        try:
            globals()[name]()
            print(f"{name} passed on rank {RANK}", flush=True)
        except BaseException:
            print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
            if RANKS > 1:
                raise
