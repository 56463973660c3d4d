import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import agnostic as ag
from agnostic_trace import host


def problem(width, dtype="float32", index="int32"):
    rng = np.random.default_rng(width)
    rows, cols = (rng.integers(0, limit, 300).astype(index) for limit in (7, 40))
    return rows, cols, *(rng.normal(size=s).astype(dtype) for s in (300, (7, width), (40, width)))


def results(rows, cols, values, a, b):
    return (
        host.sparse_matmul(rows, cols, values, b, 7),
        host.sparse_matmul(cols, rows, values, a, 40),
        host.sampled_matmul(rows, cols, a, b),
        host.scatter_add(values, rows, 7),
    )


@pytest.mark.parametrize(
    "kind",
    [(0,), (1,), (10,), (64,), (138,), (3, "float64", "int64"), (3, "float64", "uint8")],
    ids=str,
)
def test_products_match_scipy(kind):
    rows, cols, values, a, b = problem(*kind)
    matrix = scipy.sparse.coo_array((values.astype("float64"), (rows, cols)), (7, 40))
    expected = matrix @ b, matrix.T @ a, (a.astype("float64") @ b.T)[rows, cols], matrix.sum(axis=1)
    for got, want in zip(results(rows, cols, values, a, b), expected, strict=True):
        assert (got.dtype, got.shape) == (a.dtype, want.shape)
        assert_allclose(got, want, rtol=0, atol=100 * np.finfo(a.dtype).eps)


def test_terms_are_added_in_the_order_given():
    rows, cols, values, _, b = problem(10)
    rows[:150].sort()
    expected = np.zeros((7, 10), "float32")
    np.add.at(expected, rows, values[:, None] * b[cols])
    assert_array_equal(host.sparse_matmul(rows, cols, values, b, 7), expected)
    assert_array_equal(host.scatter_add(values[:, None] * b[cols], rows, 7), expected)


def shifted(x, offset):
    moved = np.zeros(x.nbytes + offset, np.uint8)[offset:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    moved.flags.writeable = False
    return moved


def test_bits_depend_on_neither_layout_nor_threads():
    arrays = problem(10)
    layouts = [[shifted(x, offset) for x in arrays] for offset in range(1, 65)]
    layouts.append([np.repeat(x, 2, axis=-1)[..., ::2] for x in arrays])
    layouts.append([np.asfortranarray(x.astype(x.dtype.newbyteorder())) for x in arrays])
    expected = results(*arrays)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda layout: results(*layout), layouts):
            assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]


@pytest.mark.parametrize("bad", [-1, 40, 2**31 - 1, -(2**31), 2**32])
@pytest.mark.parametrize("name", ["rows", "cols"])
def test_an_index_out_of_range_is_named(name, bad):
    rows, cols, values, a, b = problem(3, "float64", "int64")
    changed = {"rows": rows, "cols": cols}[name]
    changed[299] = bad
    with pytest.raises(ag.DataError, match=rf"{name}\[299\] is {bad}"):
        host.sparse_matmul(rows, cols, values, b, 7)
    with pytest.raises(ag.DataError, match=rf"{name}\[299\] is {bad}"):
        host.sampled_matmul(rows, cols, a, b)
    with pytest.raises(ag.DataError, match=rf"below 40, but indices\[299\] is {bad}"):
        host.scatter_add(values, changed, 40)


def test_arguments_that_do_not_fit_never_reach_a_kernel():
    rows, cols, values, a, b = problem(10)
    for kernel, *arguments in [
        (host.sparse_matmul, rows, cols[1:], values, b, 7),
        (host.sparse_matmul, rows, cols, values[1:], b, 7),
        (host.sparse_matmul, values, cols, values, b, 7),
        (host.sampled_matmul, rows, cols[1:], a, b),
        (host.sampled_matmul, rows, cols, a, b[:, 1:]),
        (host.sampled_matmul, rows, cols, a.astype("float16"), b.astype("float16")),
        (host.scatter_add, values[1:], rows, 7),
        (host.threefry, rows[:1], rows.reshape(2, -1)),
        (host.threefry, rows[:2], rows.reshape(1, -1)),
    ]:
        with pytest.raises(ag.DataError, match="Expected"):
            kernel(*arguments)


SCRIPT = """
import numpy as np
from agnostic_trace import host
from agnostic_trace.host._kernels import scatter_add
print(host.scatter_add(np.ones(3), np.array([0, 0, 1]), 2).tolist())
print(len(scatter_add(np.dtype("int64"), np.dtype("float64")).stats.cache_hits))
"""


def test_the_disk_cache_is_used_but_not_needed(tmp_path):
    def hits(folder):
        settings = {
            "NUMBA_CACHE_DIR": str(folder),
            "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        }
        command = [sys.executable, "-W", "error", "-c", SCRIPT]
        out = subprocess.check_output(command, env=os.environ | settings, text=True).splitlines()
        assert out[0] == "[2.0, 1.0]"
        return int(out[1])

    assert [hits(tmp_path), hits(tmp_path)] == [0, 1]
    (damaged,) = tmp_path.rglob("*.nbc")
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert hits(tmp_path) == 0
    assert hits(damaged / "cannot be made") == 0
