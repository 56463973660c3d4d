"""The forms that the sparse products take on a GPU: their values, and that none adds atomically.

Each runs on the CPU, with only the adapter's question about the device answered otherwise.
"""

import os
import re
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import agnostic as ag
from agnostic.special import sampled_matmul, scatter_add, sparse_matmul
from agnostic.special._internal import pairwise_sums
from agnostic.vae import _batch, _decoders
from agnostic.vae._internal import DECODERS
from support import BACKENDS

LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"
FRAMEWORKS = [name for name in ("torch", "jax", "tensorflow") if name in BACKENDS]
ROWS, COLS, WIDTH = 5, 7, 3


def lower_as_for_a_gpu(monkeypatch):
    """JAX compiles our products for the CPU by the rule that it has for every other platform."""
    from jax._src.interpreters import mlir

    from agnostic_jax import _sparse

    monkeypatch.setattr(_sparse, "_only_cpus", lambda: False)
    for primitive in (_sparse._sparse, _sparse._sampled):
        monkeypatch.delitem(mlir._platform_specific_lowerings["cpu"], primitive)


def take_gpu_forms(name, monkeypatch):
    if name == "jax":
        lower_as_for_a_gpu(monkeypatch)
    elif name == "tensorflow":
        monkeypatch.setattr("agnostic_tensorflow._primitives._on_cpu", lambda x: False)
    else:
        from agnostic_torch import _primitives

        monkeypatch.setattr(_primitives, "_sorts_to_add", lambda x: True)
        for op in ("scatter_add", "sparse_matmul", "sampled_matmul"):
            native = getattr(_primitives, f"native_{op}")
            monkeypatch.setitem(ag.get_backend(name).primitives, op, native)


@pytest.fixture(params=FRAMEWORKS)
def gpu(request, monkeypatch):
    take_gpu_forms(request.param, monkeypatch)
    return ag.get_backend(request.param)


def problem(count=21, seed=0):
    """Entries in no order, with repeats, an empty row and column, and a run as of padding."""
    rng = np.random.default_rng(seed)
    rows, cols = (
        rng.choice([x for x in range(n) if x != 2], count).astype(np.int32) for n in (ROWS, COLS)
    )
    rows[-count // 3 :] = cols[-count // 3 :] = 0
    shapes = {"values": (count,), "a": (ROWS, WIDTH), "b": (COLS, WIDTH)}
    return rows, cols, {k: rng.normal(size=x).astype(np.float32) for k, x in shapes.items()}


def products(x, rows, cols):
    return {
        "sparse": sparse_matmul(rows, cols, x["values"], x["b"], ROWS),
        "sampled": sampled_matmul(rows, cols, x["a"], x["b"]),
        "scatter": scatter_add(x["values"], rows, ROWS),
    }


def squares(x, rows, cols):
    xp = ag.array_namespace(rows)
    return sum(xp.sum(y * y) for y in products(x, rows, cols).values()) / 2


def by_scipy(x, rows, cols):
    """`products`, and the gradient of `squares`."""

    def matrix(values):
        return sparse.coo_array((values, (rows, cols)), (ROWS, COLS))

    values, a, b = (x[name].astype(np.float64) for name in ("values", "a", "b"))
    product, sampled, sums = matrix(values) @ b, (a @ b.T)[rows, cols], matrix(values).sum(axis=1)
    return {"sparse": product, "sampled": sampled, "scatter": sums}, {
        "values": (product @ b.T)[rows, cols] + sums[rows],
        "a": matrix(sampled) @ b,
        "b": matrix(values).T @ product + matrix(sampled).T @ a,
    }


def derivatives(be, x, rows, cols):
    """The products, the gradient, and the Hessian times `x`."""
    gradient = be.value_and_grad(squares)(x, rows, cols)[1]
    return products(x, rows, cols), gradient, be.hvp(squares, x, x, rows, cols)


def assert_close(found, expected):
    found = ag.tree.to_paths(ag.convert(found, "numpy"))
    for path, x in ag.tree.to_paths(expected).items():
        assert found[path].dtype == np.float32
        assert_allclose(found[path], x, rtol=0, atol=1e-5 * np.abs(x).max(initial=0), err_msg=path)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 8, 9, 64, 1001])
@pytest.mark.parametrize("size", [1, 6, 300])
def test_pairwise_sums_take_each_term_once(count, size):
    rng = np.random.default_rng(count)
    indices, values = rng.integers(0, size, count), rng.integers(-(2**40), 2**40, (count, 2, 3))
    expected = np.zeros((size, 2, 3), np.int64)
    np.add.at(expected, indices, values)
    counts = np.bincount(indices, minlength=size)
    found = pairwise_sums(ag.get_backend("numpy").xp, values, indices, counts)
    assert_array_equal(found, expected)


def test_an_infinite_term_spoils_only_its_own_row():
    values, indices = np.array([1, np.inf, 2, np.nan, 4, 8]), np.array([0, 1, 2, 3, 4, 2])
    found = pairwise_sums(ag.get_backend("numpy").xp, values, indices, np.bincount(indices))
    assert_array_equal(found, [1, np.inf, 10, np.nan, 4])


@pytest.mark.parametrize("count", [7, *[1, 64, 5000] * LONG])
def test_values_and_two_derivatives_equal_scipys(gpu, count):
    rows, cols, x = problem(count)
    results, gradient = by_scipy(x, rows, cols)
    # The gradient is a cubic, for which this extrapolated difference is exact.
    at = {
        t: by_scipy({k: t * v.astype(float) for k, v in x.items()}, rows, cols)[1] for t in (2, 3)
    }
    at[-1] = {name: -g for name, g in gradient.items()}
    curvature = {k: (8 * at[2][k] - at[3][k] + at[-1][k]) / 12 for k in x}
    found = gpu.compile(partial(derivatives, gpu))(*ag.convert((x, rows, cols), gpu))
    assert_close(found, (results, gradient, curvature))


def test_no_entries_give_zeros_and_integers_stay_whole(gpu):
    rows, cols, x = problem(0)
    assert_close(
        gpu.compile(products)(*ag.convert((x, rows, cols), gpu)), by_scipy(x, rows, cols)[0]
    )
    whole, indices = ag.convert((np.int32([2**30, 1, 5]), np.int32([1, 1, 0])), gpu)
    found = gpu.to_numpy(scatter_add(whole, indices, 3))
    assert (found.dtype, found.tolist()) == (np.int32, [5, 2**30 + 1, 0])


def mapped(be, x, rows, cols):
    """The products of a batch that shares `b`, and a gradient that is taken outside `vmap`."""
    axes = ({"values": 0, "a": 0, "b": None}, 0, 0)
    total = be.value_and_grad(lambda x: be.xp.sum(be.vmap(squares, axes)(x, rows, cols)))
    return be.vmap(products, axes)(x, rows, cols), total(x)[1]


def batch_of_two():
    rows, cols, x = ag.tree.map(lambda *xs: np.stack(xs), problem(3, 1), problem(3, 2))
    return x | {"b": x["b"][0]}, rows, cols


def test_vmap_equals_a_loop(gpu):
    x, rows, cols = batch_of_two()
    each = [by_scipy(x | {k: x[k][n] for k in ("values", "a")}, rows[n], cols[n]) for n in range(2)]
    results, gradient = ag.tree.map(lambda *xs: np.stack(xs), *each)
    found = gpu.compile(partial(mapped, gpu))(*ag.convert((x, rows, cols), gpu))
    assert_close(found, (results, gradient | {"b": gradient["b"].sum(0)}))


def test_an_index_out_of_range_is_never_followed(gpu):
    run = gpu.compile(lambda *args: products(*args))
    for wrong in (-1, ROWS):
        rows, cols, x = problem(2)
        rows[0] = wrong
        x, rows, cols = ag.convert((x, rows, cols), gpu)
        if gpu.name != "torch":
            assert all(np.isnan(gpu.to_numpy(y)).all() for y in run(x, rows, cols).values())
            continue
        for call in (
            partial(scatter_add, x["values"], rows, ROWS),
            partial(sparse_matmul, rows, cols, x["values"], x["b"], ROWS),
            partial(sampled_matmul, rows, cols, x["a"], x["b"]),
        ):
            with pytest.raises(IndexError):  # which on a GPU is a device-side assertion
                call()


@pytest.mark.parametrize("gpu", {"jax"} & {*BACKENDS}, indirect=True)
def test_under_jaxs_vmap_a_wrong_index_spoils_only_its_own_example(gpu):
    x, rows, cols = batch_of_two()
    rows[0, 0] = ROWS  # the first row of the next example
    run = gpu.compile(gpu.vmap(products, ({"values": 0, "a": 0, "b": None}, 0, 0)))
    for y in run(*ag.convert((x, rows, cols), gpu)).values():
        assert np.isnan(y[0]).all()
        assert np.isfinite(y[1]).all()


@pytest.mark.parametrize("gpu", {"jax"} & {*BACKENDS}, indirect=True)
def test_scatter_add_has_a_gradient_under_shard_map(gpu):
    import jax
    from jax.sharding import Mesh, PartitionSpec

    def loss(values, indices):
        return (jax.lax.psum(scatter_add(values, indices, 2), "data") ** 2).sum() / 2

    mesh = Mesh(np.array(jax.devices("cpu")[:1]), ("data",))
    sharded = jax.shard_map(
        loss, mesh=mesh, in_specs=PartitionSpec("data"), out_specs=PartitionSpec()
    )
    assert jax.jit(jax.grad(sharded))(np.float32([1, 2, 4]), np.int32([1, 0, 1])).tolist() == [
        5,
        2,
        5,
    ]


# What is atomic on a GPU. Integers are left out, since their sum is the same in any order.


def aten_watcher(found):
    from torch.utils._python_dispatch import TorchDispatchMode

    # From the documentation of `torch.use_deterministic_algorithms`
    atomic = re.compile(r"(index_add|index_reduce|scatter_add|scatter_reduce|put|cumsum)_?")

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__
            if atomic.fullmatch(name) and args[0].is_floating_point():
                found.add(name)
            return op(*args, **(kwargs or {}))

    return Watcher()


def in_stablehlo(fn, arrays):
    import jax

    from agnostic_jax._control import traceable

    text = jax.jit(traceable(fn)).trace(arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text
    types = re.findall(r'"stablehlo\.scatter"\(.*\n\s*\^bb0\(%\w+: tensor<(\w+)>', text)
    assert len(types) == text.count('"stablehlo.scatter"')
    return {f"scatter of {x}" for x in types if x.startswith("f")}


def in_hlo(fn, arrays):
    import tensorflow as tf

    backend = ag.get_backend("tensorflow")

    @tf.function(autograph=False, jit_compile=True)
    def function(*tensors):
        return [x.tensor for x in fn(list(map(backend.wrap, tensors)))]

    text = function.experimental_get_compiler_ir(*(x.tensor for x in arrays))("hlo")
    return {f"scatter of {x}" for x in re.findall(r"= (f\d+)\S* scatter\(", text)}


INSPECTORS = {"jax": in_stablehlo, "tensorflow": in_hlo}


def atomics(be, fn, *args):
    """The operations on floats in `fn(*args)` that are atomic on a GPU."""
    leaves, structure = ag.tree.flatten(ag.convert(args, be))

    def flat(arrays):
        return [be.wrap(x) for x in ag.tree.leaves(fn(*structure.unflatten(arrays)))]

    arrays, found = list(map(be.wrap, leaves)), set()
    if be.name != "torch":
        return INSPECTORS[be.name](flat, arrays)
    with aten_watcher(found):
        flat(arrays)
    return found


def test_the_gradient_of_take_is_found_to_be_atomic(gpu):
    rows, _, x = problem()
    gradient = gpu.value_and_grad(lambda a, rows: gpu.xp.sum(gpu.xp.take(a, rows, axis=0)))
    assert atomics(gpu, gradient, x["a"], rows)


def test_no_product_or_derivative_is_atomic(gpu):
    rows, cols, x = problem(3)
    assert not atomics(gpu, partial(derivatives, gpu), x, rows, cols)
    if LONG or gpu.name != "tensorflow":  # whose `vmap` is a loop around the same forms
        assert not atomics(gpu, partial(mapped, gpu), *batch_of_two())


@pytest.mark.parametrize("name", {"torch"} & {*BACKENDS})
def test_cuda_tensors_take_the_ordered_forms_and_are_not_read(name):
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(), aten_watcher(found := set()):  # where reading a value is an error
        rows = torch.empty(1000, dtype=torch.int32, device="cuda")
        values = torch.empty(1000, WIDTH, device="cuda")
        assert scatter_add(values, rows, ROWS).shape == (ROWS, WIDTH)
        assert sampled_matmul(rows, rows, values, values).is_cuda
    assert not found


@pytest.mark.parametrize("name", {"torch"} & {*BACKENDS})
def test_a_run_of_padding_is_shared_among_many_sums(name):
    import torch

    from agnostic_torch._primitives import _spread

    for size in (128, 16_791):
        copies, (turns, _) = _spread(torch.zeros(100_000, dtype=torch.int32), size)
        assert turns.bincount().max() <= 10_000
        assert copies * size <= 200_000


def fit(name, likelihood):
    counts = sparse.csr_array(np.random.default_rng(0).poisson(1.0, (6, 4)))
    model = ag.vae.TopicModel(2, epochs=2, likelihood=likelihood, backend=name, renderer="silent")
    batch = None if likelihood == "gaussian" else np.arange(6) % 2
    return model.fit(counts, batch=batch), counts, batch


class Inspected(BaseException):
    """Ends a fit before XLA compiles its step, which would take most of the time."""


def atomics_of_training(be, likelihood, monkeypatch):
    """`atomics` of a topic model's whole step, with its gradient and its update."""
    found = set()
    if be.name == "torch":
        with aten_watcher(found):
            fit(be.name, likelihood)
        return found

    def inspect(fn, arrays):
        found.update(INSPECTORS[be.name](fn, arrays))
        raise Inspected

    monkeypatch.setattr("agnostic.vae._rows.LEAST_CAPACITY", 1)
    monkeypatch.setitem(vars(be), "trace", inspect)
    with pytest.raises(Inspected):
        fit(be.name, likelihood)
    return found


@pytest.mark.parametrize("likelihood", DECODERS if LONG else ["nb_ambient"])
def test_a_topic_model_trains_without_atomic_adds(gpu, likelihood, monkeypatch):
    assert not atomics_of_training(gpu, likelihood, monkeypatch)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_on_a_gpu_every_call_gives_the_same_bits(name):
    if "gpu:0" not in (be := ag.get_backend(name)).devices():
        pytest.skip("needs a GPU")
    # A third of these are one entry repeated, whose roundings add up: to 1e-5 at 100,000.
    rows, cols, x = problem(20_000)
    run, args = be.compile(partial(derivatives, be)), ag.convert((x, rows, cols), be, device="gpu")
    first, *others = (ag.convert(run(*args), "numpy") for _ in range(5))
    assert_close(first[:2], by_scipy(x, rows, cols))
    for other in others:
        ag.tree.map(assert_array_equal, first, other)


if LONG:

    def test_a_take_in_the_decoder_would_be_found(gpu, monkeypatch):
        def take(x, index):
            return ag.array_namespace(x).take(x, index, axis=0)

        for module in (_batch, _decoders):
            monkeypatch.setattr(module, "take_rows", take)
        assert atomics_of_training(gpu, "nb_ambient", monkeypatch)

    def test_a_topic_model_in_the_gpu_forms_equals_numpys(gpu):
        found, counts, batch = fit(gpu.name, "nb_ambient")
        expected = fit("numpy", "nb_ambient")[0]
        assert_allclose(found.trace_.llik, expected.trace_.llik, rtol=1e-4)
        scores = [model.score(counts, batch=batch) for model in (found, expected)]
        assert_allclose(*scores, rtol=1e-4)
