import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import agnostic as ag
from agnostic.backend import _transforms
from agnostic.backend._arrays import dtype_name


def counted(be, fn):
    calls = []

    def noting(*args, **kwargs):
        calls.append(None)
        return fn(*args, **kwargs)

    return be.compile(noting), calls


def test_twenty_learning_rates_are_traced_once(be):
    step, calls = counted(be, lambda p, *, lr: {"w": p["w"] - lr, "note": ("same", None)})
    for lr in range(20):
        result = step({"w": be.asarray([1.0])}, lr=be.asarray(float(lr)))
        assert be.to_numpy(result["w"]).tolist() == [1 - lr]
        assert result["note"] == ("same", None)
        assert not be.is_wrapped(result["w"])
    assert len(calls) == 1


def test_each_shape_dtype_and_layout_has_its_own_trace(be):
    fn, calls = counted(be, lambda t: [(x + x, x.shape[0]) for x in ag.tree.leaves(t)])
    one, two, whole = be.asarray([1.0]), be.asarray([1.0, 2.0]), be.asarray([1, 2])
    for tree in [one, two, whole, [two], (two,), {"a": one, "b": two}, {"b": two, "a": one}] * 2:
        for x, (doubled, length) in zip(ag.tree.leaves(tree), fn(tree), strict=True):
            assert (doubled.dtype, length) == (x.dtype, x.shape[0])
            np.testing.assert_array_equal(be.to_numpy(doubled), 2 * be.to_numpy(x))
    assert len(calls) == 7


def test_python_values_that_compare_equal_are_kept_apart(be):
    fn, calls = counted(be, lambda x, value: (x, repr(value)))
    for _ in range(2):
        for value in (1, 1.0, True, 2, 0.0, -0.0, float("nan"), float("nan"), "1", None, (1,)):
            assert fn(be.asarray(1.0), value)[1] == repr(value)
    assert len(calls) == 10


def test_one_array_passed_twice_is_two_arguments(be):
    x, y = be.asarray(1.0), be.asarray(5.0)
    fn = be.compile(lambda a, b: a + 10 * b + 100 * x)
    assert [float(fn(*pair)) for pair in ((x, x), (y, x), (x, y))] == [111, 115, 151]


def test_a_later_call_leaves_earlier_results_alone(be):
    fn = be.compile(lambda x: (x * 2, be.xp.zeros(2)))
    first = fn(be.asarray([1.0]))
    fn(be.asarray([5.0]))
    assert be.to_numpy(first[0]).tolist() == [2]


READS = {
    "if": lambda xp, x: x if xp.sum(x) > 0 else -x,
    "float": lambda xp, x: x * float(x[0]),
    "int": lambda xp, x: x * int(x[0]),
    "range": lambda xp, x: [x for _ in range(xp.argmax(x))],
    "numpy": lambda xp, x: x * np.asarray(x).max(),
    "to_numpy": lambda xp, x: x * ag.get_backend(x).to_numpy(x).max(),
    "mask": lambda xp, x: x[x > 1],
    "nonzero": lambda xp, x: xp.nonzero(x),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_a_value_is_an_error_every_time(be, read):
    fn = be.compile(lambda x: read(be.xp, x))
    for _ in range(2):
        with pytest.raises(ag.BackendError, match=r"cannot branch .*compile=False"):
            fn(be.asarray([1.0, 2.0]))


def test_a_branch_under_a_gradient_is_an_error_too(be):
    def loss(x):
        return x if x > 0 else -x

    for fn in (be.compile(be.value_and_grad(loss)), be.value_and_grad(be.compile(loss))):
        with pytest.raises(ag.BackendError, match="cannot branch"):
            fn(be.asarray(1.0))


def test_a_traced_index_is_not_frozen(be):
    table = np.arange(24, dtype="float32").reshape(2, 3, 4)

    def pick(x, i):
        return x[i], x[:, i, 1:], x[..., i], x[i, i, i]

    fn = be.compile(pick)
    for i in (0, 1, -1):
        for got, expected in zip(fn(be.asarray(table), be.asarray(i)), pick(table, i), strict=True):
            np.testing.assert_array_equal(be.to_numpy(got), expected, strict=True)


def test_compile_and_gradients_nest_in_either_order(be):
    inner = be.compile(lambda x: be.xp.sum(be.xp.exp(x) * x))
    inner(be.asarray([0.0]))
    for fn in (be.value_and_grad(inner), be.compile(be.value_and_grad(inner))):
        for x in (0.0, 1.0, 2.0):
            grad = be.to_numpy(fn(be.asarray([x]))[1])
            np.testing.assert_allclose(grad, (1 + x) * np.exp(x), rtol=1e-6)
    outer = be.compile(lambda x: inner(x) + inner(x * 0))
    assert [float(outer(be.asarray([x]))) for x in (0.0, 1.0)] == pytest.approx([0, np.e])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32"])
def test_python_numbers_keep_the_dtype(be, dtype):
    fn = be.compile(lambda x: 2 * x + 1)
    for x in (be.asarray(1, dtype), be.asarray(2, dtype)):
        assert dtype_name(fn(x).dtype) == dtype


def test_an_unhashable_argument_is_refused(be):
    fn = be.compile(lambda x, options: x)
    fn(be.asarray(1.0), None)
    with pytest.raises(ag.BackendError, match=r"arrays or hashable .*'set'"):
        fn(be.asarray(1.0), {1})


def test_the_oldest_trace_is_dropped(be, monkeypatch):
    monkeypatch.setattr(_transforms, "MAX_TRACES", 2)
    fn, calls = counted(be, lambda x, n: x)
    for n in (0, 1, 2, 1, 2, 0):
        fn(be.asarray(1.0), n)
    assert len(calls) == 4


def test_a_trace_does_not_keep_its_arguments_alive(be):
    fn, x = be.compile(lambda x: x + 1), be.asarray([1.0])
    fn(x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_threads_share_a_compiled_function(be):
    fn = be.compile(be.value_and_grad(lambda x: be.xp.sum(x * x)))

    def run(n):
        return be.to_numpy(fn(be.asarray([float(n)] * (1 + n % 2)))[1]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(40))) == [[2.0 * n] * (1 + n % 2) for n in range(40)]
