"""Checking arguments and laying them out for the kernels, which read and write raw memory."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from agnostic.backend._internal import describe_array, index_error
from agnostic.errors import DataError

MAX_WIDTH = 64
"""The most columns that one pass covers: as many as fit the vector registers."""

_INT32, _INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("int32", "int64", "float32", "float64"))
_WHOLE = (_INT32, _INT64)


def sparse_matmul(
    rows: np.ndarray, cols: np.ndarray, values: np.ndarray, dense: np.ndarray, size: int
) -> np.ndarray:
    """The `size`-row matrix that holds `values` at `(rows, cols)`, times `dense`."""
    if not (rows.shape == cols.shape == values.shape and rows.ndim == 1 and dense.ndim == 2):
        raise _misfit("rows[nnz], cols[nnz], values[nnz], dense[D, K]", rows, cols, values, dense)
    (rows, cols), (values, dense) = _indices(rows, cols), _reals(values, dense)
    out = np.zeros((size, dense.shape[1]), dense.dtype)
    for start, width in _passes(dense.shape[1]):
        kernel = _loops().sparse_matmul(rows.dtype, dense.dtype, width)
        if (at := kernel(rows, cols, values, dense, out, start)) >= 0:
            raise _out_of_range(at, rows=(rows, size), cols=(cols, len(dense)))
    return out


def sampled_matmul(rows: np.ndarray, cols: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The entries of `a @ b.T` at `(rows, cols)`."""
    paired = rows.shape == cols.shape and rows.ndim == 1
    if not (paired and a.ndim == b.ndim == 2 and a.shape[1] == b.shape[1]):
        raise _misfit("rows[nnz], cols[nnz], a[n, K], b[D, K]", rows, cols, a, b)
    (rows, cols), (a, b) = _indices(rows, cols), _reals(a, b)
    out = np.zeros(rows.shape, a.dtype)
    for start, width in _passes(a.shape[1]):
        kernel = _loops().sampled_matmul(rows.dtype, a.dtype, width)
        if (at := kernel(rows, cols, a, b, out, start)) >= 0:
            raise _out_of_range(at, rows=(rows, len(a)), cols=(cols, len(b)))
    return out


def scatter_add(values: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
    """`size` rows of zeros, with each row of `values` added to the one that `indices` names."""
    if indices.ndim != 1 or values.shape[:1] != indices.shape:
        raise _misfit("values[n, ...], indices[n]", values, indices)
    (indices,) = _indices(indices)
    (values,) = [_plain(values, values.dtype)] if values.dtype in _WHOLE else _reals(values)
    out = np.zeros((size, *values.shape[1:]), values.dtype)
    width = math.prod(values.shape[1:])
    kernel = _loops().scatter_add(indices.dtype, values.dtype)
    if (at := kernel(values.reshape(len(values), width), indices, out.reshape(size, width))) >= 0:
        raise _out_of_range(at, indices=(indices, size))
    return out


def threefry(key: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Threefry-2x32 with 20 rounds, for each column of `counters`."""
    shaped = key.shape == (2,) and counters.ndim == 2 and len(counters) == 2
    if not (shaped and key.dtype == counters.dtype == _INT32):
        raise _misfit("key[2], counters[2, n], both int32", key, counters)
    out = np.empty(counters.shape, np.uint32)
    words = (_plain(x, _INT32).view(np.uint32) for x in (key, counters))
    _loops().threefry()(*words, out)
    return out.view(_INT32)


def uniform(key: np.ndarray, count: int) -> np.ndarray:
    """The first `count` float32 uniform numbers of `key`, in one pass and without counters."""
    if key.shape != (2,) or key.dtype != _INT32:
        raise _misfit("key[2] of int32", key)
    out = np.empty(count, _FLOAT32)
    _loops().uniform()(_plain(key, _INT32).view(np.uint32), out)
    return out


@cache
def _loops() -> Any:
    from agnostic_trace.host import _kernels

    return _kernels


def _passes(columns: int) -> Iterator[tuple[int, int]]:
    for start in range(0, columns, MAX_WIDTH):
        yield start, min(MAX_WIDTH, columns - start)


def _plain(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def _indices(*arrays: np.ndarray) -> list[np.ndarray]:
    if any(x.dtype.kind not in "iu" for x in arrays):
        raise _misfit("integer indices", *arrays)
    dtype = _INT32 if all(x.dtype == _INT32 for x in arrays) else _INT64
    return [_plain(x, dtype) for x in arrays]


def _reals(*arrays: np.ndarray) -> list[np.ndarray]:
    dtype = np.result_type(*arrays)
    if dtype not in (_FLOAT32, _FLOAT64):
        raise _misfit("float32 or float64 values", *arrays)
    return [_plain(x, dtype) for x in arrays]


def _misfit(expected: str, *arrays: np.ndarray) -> DataError:
    return DataError(f"Expected {expected}, but got {', '.join(map(describe_array, arrays))}.")


def _out_of_range(at: int, **limited: tuple[np.ndarray, int]) -> DataError:
    return next(
        index_error(name, at, int(indices[at]), limit)
        for name, (indices, limit) in limited.items()
        if not 0 <= indices[at] < limit
    )
