"""Optimizers on a mesh of four JAX devices, against NumPy. Run as ``python FILE CHECK ...``."""

import contextlib
import copy
import functools
import math
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType

import agnostic as ag
import agnostic_jax
from agnostic import optim
from distributed.jobs import start_jax
from optim_support import assert_close
from support import fail_on_warnings

LEAVES = {
    "wide": ((32, 160), P("a", "b")),
    "tall": ((24, 16), P(None, ("a", "b"))),
    "norm": ((16,), P("a")),
    "norm2": ((16,), P("a")),
    "bias": ((16,), P()),
    "scale": ((), P()),
}
CLIPPED = optim.Clip(optim.AdamW(lr=0.01), global_norm=1.0)


def drawn(seed):
    rng = np.random.default_rng(seed)
    return {k: np.asarray(rng.normal(size=shape), "float32") for k, (shape, _) in LEAVES.items()}


@functools.cache
def mesh_of(kind, shape=(2, 2)):
    types = {"auto": "Auto Auto", "explicit": "Explicit Explicit", "mixed": "Auto Explicit"}[kind]
    return jax.make_mesh(shape, ("a", "b"), tuple(AxisType[x] for x in types.split()))


def put(tree, mesh, spec=None):
    def one(name, x):
        sharding = jax.NamedSharding(mesh, LEAVES[name][1] if spec is None else spec)
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return {name: None if x is None else one(name, x) for name, x in tree.items()}


def values(tree):
    def one(x):
        local = isinstance(x, np.ndarray) or x.is_fully_addressable or x.is_fully_replicated
        return np.array(x if local else process_allgather(x, tiled=True))

    return ag.tree.map(one, tree)


def shardings(tree):
    return {path: x.sharding for path, x in ag.tree.to_paths(tree).items()}


def reference(rule, steps):
    params = drawn(0)
    state = rule.init(params)
    for step in range(steps):
        params, state = rule.update(params, drawn(step + 1), state)
    return params, state


def assert_placed(params, state, mesh, exact=True):
    """Parameters and slots like them have the parameters' shardings, and no large slot is whole."""
    for name, (shape, spec) in LEAVES.items():
        wanted, slots = jax.NamedSharding(mesh, spec), state["leaves"].get(name, {})
        for x in [params[name], *slots.values()]:
            assert x.sharding.mesh == mesh, (name, x.sharding)
            if x.shape == shape and exact:
                assert x.sharding == wanted, (name, x.sharding)
            elif x.shape == shape:
                assert x.sharding.is_equivalent_to(wanted, x.ndim), (name, x.sharding)
            elif name == "wide" and x.size >= 1024:
                assert 4 * math.prod(x.sharding.shard_shape(x.shape)) == x.size, x.sharding
    assert all(x.sharding.mesh == mesh for x in state["shared"].values())


@contextlib.contextmanager
def no_compiling():
    events = []

    def listen(event, *args, **options):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [x for x in events if "backend_compile" in x]


def follows(rule, mesh, rtol=1e-4, **options):
    """A bound optimizer after three steps, which are those of NumPy."""
    opt = rule.bind(put(drawn(0), mesh), **options)
    first = shardings(opt.state)
    opt.step(put(drawn(1), mesh))
    with no_compiling():
        for step in (2, 3):
            opt.step(put(drawn(step), mesh))
    assert_placed(opt.params, opt.state, mesh)
    assert shardings(opt.state) == first
    assert_close(values(opt.params), reference(rule, 3)[0], rtol=rtol)
    return opt


def fused(kind):
    mesh = mesh_of(kind)
    opt, fourth = follows(CLIPPED, mesh), reference(CLIPPED, 4)
    assert opt.execution == "fused"
    saved, params = opt.state_dict(), ag.convert(opt.params, "jax")
    held = opt.params["wide"], opt.state["leaves"]["wide"]["m"]
    opt.step(put(drawn(4), mesh))
    assert all(x.is_deleted() for x in held)
    assert_placed(params, saved, mesh)
    assert_close(values((params, saved)), reference(CLIPPED, 3))

    host = values((params, saved))
    other = put(host[0], mesh_of("auto", (4, 1)), P())
    with jax.set_mesh(other["wide"].sharding.mesh):
        elsewhere = CLIPPED.bind(other, compile=False)
        elsewhere.load_state_dict(host[1])
    single = ag.convert(host, "jax")
    for given in [(params, saved), (single[0], host[1]), single, (other, elsewhere.state)]:
        opt.params, opt.state = given
        grads = put(drawn(4), mesh)
        with no_compiling():
            opt.step(grads)
        assert_placed(opt.params, opt.state, mesh)
        assert_close(values((opt.params, opt.state)), fourth)
    assert_close(values((params, saved, other)), (*host, host[0]), rtol=0)  # none was donated

    opt.step(put(drawn(5), mesh), finite=ag.get_backend("jax").asarray(False))
    assert_close(values(opt.params), fourth[0])
    opt.reset_state()
    assert_placed(opt.params, opt.state, mesh)


def gradients_elsewhere(kind):
    mesh, rule = mesh_of(kind), optim.SGD(0.1, 0.9)
    given = put(drawn(0), mesh)
    opt = rule.bind(given, donate=True)
    opt.step(put(drawn(1), mesh, P()))
    assert given["wide"].is_deleted()
    opt.step(put(drawn(2), mesh_of("auto", (4, 1))))
    opt.step(ag.tree.map(jnp.asarray, drawn(3)))
    if jax.process_count() == 1:
        opt.step(ag.convert(drawn(4), "jax", device="cpu:2"))
        with pytest.raises(ag.OptimError, match="is on a mesh, but its parameter is not"):
            rule.bind(ag.convert(drawn(0), "jax")).step(put(drawn(1), mesh))
    else:
        opt.step(put(drawn(4), mesh))
        with pytest.raises(ag.BackendError, match="sharded over several processes"):
            ag.convert(opt.params, "numpy")
    assert_placed(opt.params, opt.state, mesh)
    assert_close(values((opt.params, opt.state)), reference(rule, 4))


def matrices(kind):
    assert follows(optim.Muon(), mesh_of(kind)).execution == "compiled"


def quantized(kind):
    assert follows(optim.Quantized(optim.AdamW(), 16), mesh_of(kind)).execution == "fused"


def pure(kind, rule=optim.Average(optim.Adafactor(lr=0.01, momentum=0.9))):  # noqa: B008
    mesh, expected = mesh_of(kind), reference(rule, 1)
    params, grads = put(drawn(0), mesh), put(drawn(1), mesh, P())
    state = rule.init(params)
    assert_placed(params, state, mesh)
    for update, exact in (jax.jit(rule.update), False), (rule.update, True):
        stepped, new = update(params, grads, state)
        assert_placed(rule.eval_params(stepped, new), new, mesh, exact)
        assert_close(values(stepped), expected[0], rtol=1e-4)


def drop_in(kind):
    import optax

    mesh, tx = mesh_of(kind), optax.inject_hyperparams(adamw)(0.01)
    params = put(drawn(0), mesh)
    state = jax.jit(tx.init)(params)
    assert_placed(params, state.inner_state, mesh, exact=False)

    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = step(params, state, put(drawn(1), mesh))
    assert_placed(params, state.inner_state, mesh, exact=False)
    assert_close(values(params), reference(optim.AdamW(lr=0.01), 1)[0])


def adamw(learning_rate):
    return agnostic_jax.as_optax(optim.AdamW(lr=learning_rate))


def ported(kind):
    mesh, tx, (params, state) = mesh_of(kind), adamw(0.01), reference(optim.AdamW(lr=0.01), 2)
    options = {"tx": tx, "roles": {"wide": "array", "tall": "array"}}
    run = agnostic_jax.export_run(*ag.convert((params, state), "jax"), **options)
    blank = put(drawn(9), mesh), tx.init(put(drawn(9), mesh))
    blank = jax.eval_shape(lambda: blank) if kind == "explicit" else blank
    moved = agnostic_jax.import_run(run, *blank, **options)
    assert_placed(*moved, mesh, exact=kind != "explicit")
    assert_close(values(moved), (params, state), rtol=0)
    again = agnostic_jax.export_run(*moved, **options)
    np.testing.assert_equal(again, run)


def edited(kind):
    mesh, rule = mesh_of(kind), optim.Groups(optim.AdamW(lr=0.01), {"tall": "frozen"})
    ours, theirs = rule.bind(put(drawn(0), mesh)), rule.bind(drawn(0), compile=False)
    for opt, place in (ours, functools.partial(put, mesh=mesh)), (theirs, dict):
        opt.step(place(drawn(1)))
        opt._binding.set_rule(rule.replace(amsgrad=True))
        opt.params = ag.convert(drawn(5), opt._binding.backend)
        opt.step(place(drawn(2)))
    for opt in (ours, copy.deepcopy(ours)):
        assert_placed(opt.params, opt.state, mesh, exact=opt is ours)
        assert_close(values((opt.params, opt.state)), (theirs.params, theirs.state))
    if jax.process_count() == 1:
        read = type(ours).deserialize(ours.serialize(), compile=False)
        assert_close((read.params, read.state), values((ours.params, ours.state)), rtol=0)


def mixed_leaves(kind):
    """An array that is committed to no device joins the mesh, and one that is stays where it is."""
    mesh, expected = mesh_of(kind), reference(CLIPPED, 1)
    for place, path in (
        (jnp.asarray, "fused"),
        (lambda x: jax.device_put(x, jax.devices()[3]), "plain"),
    ):
        params, grads = [{**put(x, mesh), "bias": place(x["bias"])} for x in map(drawn, (0, 1))]
        opt = CLIPPED.bind(params)
        opt.load_state_dict(opt.state_dict())
        opt.step(grads)
        wanted = shardings(put(drawn(0), mesh) if path == "fused" else params)
        assert (opt.execution, shardings(opt.params)) == (path, wanted)
        assert opt.state["leaves"]["bias"]["m"].sharding == wanted["bias"]
        assert_close(values((opt.params, opt.state)), expected)


def second_order(kind):
    mesh, rule = mesh_of(kind), optim.LBFGS(max_iter=2, history_size=2)
    with pytest.raises(ag.BackendError, match="on a mesh with Explicit axes"):
        rule.bind(put(drawn(0), mesh_of("explicit"))).step(fn=lambda p: p["scale"] ** 2)
    opts = []
    for params, target in (
        [put(drawn(x), mesh) for x in (0, 1)],
        ag.convert([drawn(0), drawn(1)], "jax"),
    ):
        opts.append(rule.bind(params))
        opts[-1].step(fn=lambda p, y=target: sum(jnp.sum((p[k] - y[k]) ** 4) for k in y))
    assert_placed(opts[0].params, opts[0].state, mesh)
    assert_close(*values([opt.params for opt in opts]), rtol=1e-4)


def half_precision(kind):
    """With a tensor that has no gradient, a new rate, and edits through the optimizer's views."""
    mesh, found = mesh_of(kind), []
    for place in functools.partial(put, mesh=mesh), functools.partial(ag.convert, backend="jax"):
        half = [place(ag.convert(drawn(x), "numpy", dtype="bfloat16")) for x in range(4)]
        opt = optim.SGD(0.1, 0.9).bind(half[0])
        opt.step({**half[1], "norm2": None})
        opt.params, opt.lr = half[2], 0.2
        opt.clear_momentum()
        opt.step(half[3])
        found.append((opt.params, opt.state))
    assert_placed(*found[0], mesh)
    assert_close(*values([params for params, _ in found]))


def several_devices(kind):
    def spread(tree):
        return {k: jax.device_put(x, jax.devices()[len(k) % 2]) for k, x in tree.items()}

    opt = CLIPPED.bind(spread(drawn(0)))
    opt.step(spread(drawn(1)))
    assert (opt.execution, shardings(opt.params)) == ("plain", shardings(spread(drawn(0))))
    assert_close((opt.params, opt.state), reference(CLIPPED, 1))


def functions(kind):
    doubled = ag.get_backend("jax").custom_vjp(lambda x, y: (2 * x, None), lambda _, g: (g, None))
    gradient = ag.get_backend("jax").value_and_grad(lambda p: doubled(p["tall"], p["norm"]).sum())

    def results(tree):
        x, key = tree["tall"], ag.random.key(0, "jax")
        draws = ag.nn.dropout(x, key=key), ag.random.bernoulli(key, abs(x) / 9)
        return *draws, ag.nn.pad(x, (0, 0, 1, 2)), ag.special.logsumexp(x), gradient(tree)[1]

    expected, mesh = values(results(ag.convert(drawn(0), "jax"))), mesh_of(kind)
    with jax.set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext():
        found = results(put(drawn(0), mesh))
    assert found[0].sharding.shard_shape((24, 16)) == (24, 4)
    assert_close(values(found), expected)


def every_rule(kind):
    """The battery's rules and wrappers. Those that ask for advice on a layout take the default."""
    from optim.test_battery import DEFAULTS, WRAPPED

    wrapped = [x for x in WRAPPED if not isinstance(x, optim.Groups)]
    groups = optim.Groups(optim.Adam(lr=0.01), {"wide": optim.Muon(), "scale": "frozen"})
    narrow = optim.BFloat16State(optim.AdamW()), optim.Quantized(optim.Lion(), 4)
    for rule in [*DEFAULTS, *wrapped, groups, *narrow, optim.Quantized(optim.Muon())]:
        print(rule, flush=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(AdamMini|Sophia) was given no", RuntimeWarning)
            follows(rule, mesh_of(kind))


def main(checks):
    """Each is the name of a function and a kind of mesh. With ``:set`` that is the current mesh."""
    start_jax()
    fail_on_warnings()
    for name, kind, *current in [check.split(":") for check in checks]:
        print(name, kind, *current, flush=True)
        with jax.set_mesh(mesh_of(kind)) if current else contextlib.nullcontext():
            globals()[name](kind)


if __name__ == "__main__":
    main(sys.argv[1:])
