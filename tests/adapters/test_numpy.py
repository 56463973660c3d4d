"""What is particular to the NumPy adapter: scalars, half precision and lazy imports."""

import itertools
import subprocess
import sys

import array_api_strict
import ml_dtypes
import numpy as np
import pytest

import agnostic as ag

be = ag.get_backend("numpy")
xp = be.xp
HALVES = [np.float16, ml_dtypes.bfloat16]


def test_gradients_and_compile_import_neither_numba_nor_scipy():
    code = (
        "import sys, agnostic as ag; be = ag.get_backend('numpy')\n"
        "be.compile(be.value_and_grad(lambda x: be.xp.sum(x[1:] ** 2)))(be.asarray([1.0, 2.0]))\n"
        "print([name for name in ('numba', 'scipy') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_namespace_has_the_whole_standard():
    missing = [name for name in array_api_strict.__all__ if not hasattr(xp, name)]
    assert [name for name in missing if "flags" not in name.lower()] == ["Device", "__version__"]
    assert all(hasattr(xp.linalg, name) for name in array_api_strict.linalg.__all__)


def test_scalars_count_as_arrays():
    scalar = xp.sum(np.array([1.0, 2.0], np.float32))
    assert be.owns(scalar) and not be.owns(np.array(["text"])) and not be.owns(3.0)
    assert be.value_and_grad(lambda x: x * x)(scalar) == (9, 6)
    double = be.compile(lambda x: x + x)
    assert (double(scalar), double(np.array(4, np.float32))) == (6, 8)
    assert isinstance(be.asarray(scalar), np.ndarray)


def test_asarray_copies_unless_told_not_to():
    x = np.ones((2, 3)).T
    assert be.asarray(x, copy=False) is x
    assert be.asarray(x).flags.c_contiguous and not np.shares_memory(be.asarray(x), x)


def test_a_gradient_flows_through_a_cast():
    _, grad = be.value_and_grad(lambda x: xp.sum(be.asarray(x, "float64") ** 2))(be.asarray([3.0]))
    np.testing.assert_array_equal(grad, np.array([6], np.float32), strict=True)


def test_clip_keeps_the_dtype_and_leaves_its_bounds_alone():
    low = np.broadcast_to(np.int32(1), (3,))  # read-only
    np.testing.assert_array_equal(xp.clip(np.arange(3, dtype="int32"), low, 2**40), [1, 1, 2])
    assert xp.clip(np.ones(2, "float32"), np.zeros(2)).dtype == np.float32


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_adds_up_in_float32(dtype):
    ones = np.ones((4096, 2), dtype)
    results = [xp.sum(ones, axis=0), xp.cumulative_sum(ones, axis=0)[-1], xp.matmul(ones.T, ones)]
    for result in results:
        assert result.dtype == dtype and (result == 4096).all()
    assert xp.mean(ones) == 1


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda x: xp.mean(x + np.zeros((2**17, 1), x.dtype)), 1),
        (lambda x: xp.sum(x[np.zeros(4096, "int32")]), 4096),
        (lambda x: xp.max(xp.broadcast_to(x, (2**17,))), 1),
    ],
)
def test_half_precision_gradients_add_up_in_float32(dtype, loss, expected):
    value, grad = be.value_and_grad(loss)(np.ones(1, dtype))
    assert (value.dtype, grad.dtype, grad[0]) == (dtype, dtype, expected)


def test_dtype_queries_know_bfloat16():
    x = be.asarray([1.0], "bfloat16")
    assert xp.isdtype(x.dtype, "real floating") and xp.isdtype(x.dtype, ("integral", x.dtype))
    assert not xp.isdtype(x.dtype, xp.float16) and not xp.isdtype(xp.int32, "real floating")
    assert xp.finfo(x).eps == xp.finfo(x.dtype).eps == 2**-7
    assert xp.finfo(xp.float32).eps == 2**-23


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("shape", [(1031, 10), (300, 7, 5), (2, 4099, 1), (9000,), (3, 4)])
@pytest.mark.parametrize("order", "CF")
def test_reductions_match_numpys_own(name, shape, order):
    x = np.random.default_rng(0).normal(size=shape).copy(order)
    x[(-1,) * x.ndim] = np.nan
    before = x.copy()
    choices = [c for n in range(x.ndim + 1) for c in itertools.permutations(range(x.ndim), n)]
    for axis, keepdims in itertools.product([None, 0, -1, *choices], [False, True]):
        got, expected = (getattr(m, name)(x, axis=axis, keepdims=keepdims) for m in (xp, np))
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-11, strict=True)
        assert not np.shares_memory(got, x)
    np.testing.assert_array_equal(x, before)


def test_a_million_float32_rows_add_up_accurately():
    np.testing.assert_allclose(xp.sum(np.full((10**6, 2), 0.1, "float32"), axis=0), 1e5, rtol=3e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_where_with_zero_gives_numpys_bits(dtype):
    x = np.resize(np.array([np.nan, -np.inf, -0.0, -1.5, 2.0], dtype), (3, 4000))[:, ::-1]
    for mask in (np.arange(4000) % 3 == 0, np.array([[[True]], [[False]]]), True):
        for operands in ((x, 0), (0, x)):
            got, expected = xp.where(mask, *operands), np.where(mask, *operands)
            assert (got.shape, got.tobytes()) == (expected.shape, expected.tobytes())
