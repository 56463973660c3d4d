"""The recorded array and its namespace: what is recorded, and what is refused by name."""

import math
import operator
import tracemalloc

import numpy as np
import pytest

import agnostic as ag
from agnostic_trace._array import Tracer
from agnostic_trace._names import ELEMENTWISE
from agnostic_trace._tape import Tape

be = ag.get_backend("numpy")
xp = be.xp
X = np.array([0.5, -2.0, 3.0])
BRANCH = "cannot branch on an array's value"


def grad(fn, x=X):
    return be.value_and_grad(lambda x: xp.sum(fn(x)))(x)[1]


def compiled(fn, x=X):
    return be.compile(fn)(x)


@pytest.mark.parametrize(
    "name",
    [
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor"),
        *("lshift", "rshift", "lt", "le", "gt", "ge", "eq", "ne", "matmul"),
    ],
)
def test_operators_match_numpy_with_either_side_recorded(name):
    op, a, b = getattr(operator, name), np.array([5, 2, 7], "int32"), np.array([2, 2, 3], "int32")
    for other in [b] if name == "matmul" else [b, 3, np.int32(3)]:
        results = be.compile(lambda x, other=other: (op(x, other), op(other, x)))(a)
        for got, expected in zip(results, (op(a, other), op(other, a)), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (-x, +x, abs(x), ~(x > 0), xp.imag(x * 1j), xp.signbit(x), xp.isfinite(x)),
        lambda x: (xp.all(x > 0), xp.any(x > 0), xp.count_nonzero(x > 0), xp.argmin(x)),
        lambda x: (xp.argsort(x, descending=True), xp.isin(x, X[:2]), xp.diff(x > 0)),
        lambda x: xp.searchsorted(X, x, side="right", sorter=xp.argsort(x * 0 + X)),
        lambda x: (xp.take(X, xp.argsort(x)), xp.take_along_axis(X, xp.argsort(x))),
        lambda x: (xp.clip(X, min=x), xp.diff(X, prepend=x), xp.full_like(X, x[0])),
        lambda x: (xp.linalg.vector_norm(x * 1j), xp.vecdot(x * 1j, x + 1j), x[xp.argmax(x)]),
        lambda x: [row * len(x) for row in x],
        lambda x: xp.zeros(x.shape, dtype=xp.result_type(x, 1), device=x.device) + xp.finfo(x).eps,
    ],
)
def test_compiled_calls_match_plain_ones(fn):
    fast = be.compile(fn)
    fast(X)
    x = np.array([4.0, 0.5, -1.0])
    for got, expected in zip(ag.tree.leaves(fast(x)), ag.tree.leaves(fn(x)), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_a_tracer_describes_itself():
    def look(x):
        assert (x.shape, x.ndim, x.size, x.dtype, x.device) == ((3,), 1, 3, np.float64, "cpu")
        assert x.__array_namespace__() is ag.array_namespace(x, X) is xp
        assert repr(x) == "<recorded numpy array float64[3]>"
        return x.to_device("cpu")

    np.testing.assert_array_equal(compiled(look), X)
    np.testing.assert_array_equal(grad(look), 1)


def test_numpy_ufuncs_and_in_place_operators_are_recorded():
    def fn(x):
        total = np.zeros(3)
        total += np.exp(x)
        total *= X
        return total

    np.testing.assert_allclose(grad(fn), X * np.exp(X))
    np.testing.assert_allclose(compiled(fn), X * np.exp(X))


READS = [
    lambda x: x if x[0] > 0 else -x,
    lambda x: x * int(x[2]),
    lambda x: x[: xp.argmax(x)],
    lambda x: x[x > 0],
    lambda x: x[xp.nonzero(x)],
    lambda x: xp.unique_counts(x).values,
    lambda x: xp.repeat(x, xp.argsort(x)),
    lambda x: x * be.to_numpy(x),
    lambda x: x * len(f"{x[0]:.1f}"),
]


@pytest.mark.parametrize("fn", READS)
def test_reading_a_value_is_an_error_under_compile_however_it_is_nested(fn):
    assert be.value_and_grad(lambda x: xp.sum(fn(x)))(X)[0] == xp.sum(fn(X))
    for run in (compiled, lambda f: compiled(lambda x: grad(f, x)), lambda f: grad(be.compile(f))):
        with pytest.raises(ag.BackendError, match=BRANCH):
            run(fn)


def assign_into_plain(x):
    plain = np.zeros(3)
    plain[0] = x[0]
    return plain


@pytest.mark.parametrize(
    "fn",
    [
        np.asarray,
        lambda x: np.array([x[0], x[1]]),
        lambda x: be.asarray([x[0], x[1]]),
        lambda x: x * float(x[0]),
        lambda x: x * math.exp(x[0]),
        lambda x: x * x[0].item(),
        np.from_dlpack,
    ],
)
def test_a_gradient_is_never_dropped_silently(fn):
    with pytest.raises(ag.BackendError, match="would drop the gradient"):
        grad(fn)
    with pytest.raises(ag.BackendError, match=BRANCH):
        compiled(fn)


def test_a_plain_array_cannot_take_in_a_recorded_value():
    with pytest.raises((ag.BackendError, ValueError)) as caught:  # NumPy may wrap the error
        grad(assign_into_plain)
    assert "would drop the gradient" in str(caught.value.__cause__ or caught.value)


def test_stop_gradient_releases_the_value():
    np.testing.assert_array_equal(grad(lambda x: x * float(be.stop_gradient(x[2]))), 3)


def test_indexing_a_plain_array_by_a_traced_one_names_the_way_out():
    with pytest.raises(ag.BackendError, match=r"use xp\.take"):
        compiled(lambda x: X[xp.argsort(x)])


@pytest.mark.parametrize("run", [grad, compiled])
@pytest.mark.parametrize(
    ("fn", "named"),
    [
        (np.cumsum, "numpy.cumsum"),
        (np.cbrt, "cbrt"),
        (np.add.reduce, "add.reduce"),
        (lambda x: np.add(X, x, out=X.copy()), "add(out=...)"),
        (lambda x: xp.add(X, x, out=X.copy()), "xp.add(out=...)"),
        (lambda x: xp.sum(x, where=X > 0), "xp.sum(where=...)"),
        (lambda x: xp.einsum("i,i", x, x), "xp.einsum"),
        (lambda x: xp.fft.fft(x), "xp.fft.fft"),
        (lambda x: xp.linalg.eig(x[None, :1]), "xp.linalg.eig"),
        (lambda x: xp.linalg.matrix_norm(x[None], ord=3), "matrix_norm(ord=3)"),
        (lambda x: x.sum(), "x.sum"),
        (lambda x: operator.setitem(x, 0, 1.0), "Assigning to x[...]"),
    ],
)
def test_an_unsupported_call_is_named(run, fn, named):
    with pytest.raises(ag.BackendError, match="is not supported") as caught:
        run(fn)
    assert named in str(caught.value)


def test_a_gradient_through_complex_values_is_refused():
    with pytest.raises(ag.BackendError, match="complex result of multiply"):
        grad(lambda x: xp.abs(x * 1j))
    with pytest.raises(ag.BackendError, match="complex result of multiply"):
        grad(lambda x: xp.imag(x * 1j))


@pytest.mark.parametrize("run", [grad, compiled])
def test_a_tracer_kept_after_its_call_is_an_error(run):
    kept = []
    run(lambda x: kept.append(x) or x)
    with pytest.raises(ag.BackendError, match="was kept and used after"):
        kept[0] + 1


def test_nested_gradients_keep_their_variables_apart():
    def outer(x):  # x * d/dy (x + y), which is x
        return x * grad(lambda y: x + y, x)

    np.testing.assert_array_equal(grad(outer), 1)
    np.testing.assert_allclose(grad(lambda x: grad(lambda y: grad(xp.sin, y), x)), -np.cos(X))


class Shapeless(Tracer):
    """Fused steps use such a subclass to notice a rule that depends on a shape."""

    shape = ndim = size = property(lambda self: pytest.fail("the recorder read a shape"))


def test_what_fusion_needs_is_one_node_with_the_standards_name():
    calls = {name: (1.0,) * (getattr(getattr(np, name), "nin", 1) - 1) for name in ELEMENTWISE}
    calls |= dict.fromkeys(["sum", "mean", "max", "min", "any", "all", "zeros_like"], ())
    calls |= {"where": (1.0, 2.0), "clip": (None, 1.0), "full_like": (2.0,), "ones_like": ()}
    for name, rest in calls.items():
        bits = name.startswith("bitwise")
        rest = tuple(map(int, rest)) if bits else rest
        with Tape(be, Shapeless, readable=False) as tape, np.errstate(all="ignore"):
            x = tape.input(np.ones(2, "int32" if bits else "float32"))
            y = getattr(xp, name)(x, *rest)
            assert (len(tape.nodes), y.op.name, y.args[1:], y.options) == (2, name, rest, {})
    with Tape(be, Shapeless, readable=False) as tape:
        y = xp.astype(tape.input(X), xp.float32)
        assert (y.op.name, len(y.args), y.options) == ("astype", 1, {"dtype": xp.float32})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("size", [8, 100, 600])
def test_a_constant_that_changes_between_uses_keeps_each_of_its_values(size, compiled):
    def loss(x):
        w, total = np.zeros((size, size), "float32"), 0
        for step in (1, 1, 2, 5):
            w[-1, -2] = step
            total = total + xp.sum(x @ w.T) + xp.sum(x[::2] @ w[::2, ::2])
        w[...] = np.nan
        return total

    run = be.compile(be.value_and_grad(loss)) if compiled else be.value_and_grad(loss)
    assert run(np.ones(size, "float32"))[1].tolist() == [0] * (size - 2) + [9, 0]


@pytest.mark.parametrize(("writeable", "copies"), [(True, 1), (False, 0)])
def test_a_constant_is_copied_at_most_once_for_all_its_uses(writeable, copies):
    w = np.eye(512, dtype="float32")
    w.flags.writeable = writeable

    def loss(h):
        for _ in range(20):
            h = h @ w.T
        return xp.sum(h)

    tracemalloc.start()
    be.value_and_grad(loss)(np.ones(512, "float32"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak // w.nbytes == copies
