"""The loops, each compiled for its dtypes and for the number of columns that it covers.

They trust the shapes that they are given, but no index: a loop stops at the first index that is
out of range and returns its position, or -1 if there is none.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from agnostic.random._internal import PARITY, ROTATIONS
from agnostic_trace.host._lanes import add_scaled, dot, load, store

Kernel = Callable[..., int]


def _array(dtype: Any, ndim: int, *, readonly: bool = True) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), ndim, "C", readonly=readonly)


def _compile(loop: Any, variant: tuple[Any, ...], *arguments: Any) -> Kernel:
    # Numba names cache files after the function. With one variant for each name, processes that
    # compile at the same time cannot mix up each other's entries.
    loop.__qualname__ = "_".join(map(str, (loop.__name__, *variant)))
    signature = numba.intp(*arguments)
    try:
        return numba.njit(signature, nogil=True, cache=True)(loop)
    except Exception:  # the cache is read-only, full or damaged; any other fault comes again
        return numba.njit(signature, nogil=True)(loop)


@cache
def sparse_matmul(index: np.dtype[Any], real: np.dtype[Any], width: int) -> Kernel:
    def sparse_loop(rows: Any, cols: Any, values: Any, dense: Any, out: Any, start: int) -> int:
        stride = out.shape[1]
        i = 0
        while i < rows.size:
            row = rows[np.uintp(i)]
            if np.uintp(row) >= np.uintp(out.shape[0]):
                return i
            # A run of entries in one row is summed in registers.
            total = load(out, row * stride + start, width)
            while i < rows.size and rows[np.uintp(i)] == row:
                col = cols[np.uintp(i)]
                if np.uintp(col) >= np.uintp(dense.shape[0]):
                    return i
                term = load(dense, col * stride + start, width)
                total = add_scaled(total, values[np.uintp(i)], term)
                i += 1
            store(out, row * stride + start, total)
        return -1

    indices, out = _array(index, 1), _array(real, 2, readonly=False)
    operands = _array(real, 1), _array(real, 2)
    return _compile(sparse_loop, (index, real, width), indices, indices, *operands, out, numba.intp)


@cache
def sampled_matmul(index: np.dtype[Any], real: np.dtype[Any], width: int) -> Kernel:
    def sampled_loop(rows: Any, cols: Any, a: Any, b: Any, out: Any, start: int) -> int:
        stride = a.shape[1]
        for i in range(rows.size):
            row, col = rows[i], cols[i]
            if np.uintp(row) >= np.uintp(a.shape[0]) or np.uintp(col) >= np.uintp(b.shape[0]):
                return i
            left = load(a, row * stride + start, width)
            out[i] += dot(left, load(b, col * stride + start, width))
        return -1

    indices, out = _array(index, 1), _array(real, 1, readonly=False)
    operands = _array(real, 2), _array(real, 2)
    return _compile(
        sampled_loop, (index, real, width), indices, indices, *operands, out, numba.intp
    )


@cache
def scatter_add(index: np.dtype[Any], real: np.dtype[Any]) -> Kernel:
    def scatter_loop(values: Any, indices: Any, out: Any) -> int:
        for i in range(indices.size):
            row = np.uintp(indices[i])
            if row >= np.uintp(out.shape[0]):
                return i
            for k in range(out.shape[1]):
                out[row, k] += values[i, k]
        return -1

    out = _array(real, 2, readonly=False)
    return _compile(scatter_loop, (index, real), _array(real, 2), _array(index, 1), out)


@cache
def threefry() -> Kernel:
    def threefry_loop(key: Any, counters: Any, out: Any) -> int:
        schedule = (key[0], key[1], np.uint32(key[0] ^ key[1] ^ np.uint32(PARITY)))
        for i in range(counters.shape[1]):
            out[0, i] = counters[0, i] + key[0]
            out[1, i] = counters[1, i] + key[1]
        for group in range(1, 6):
            distances = ROTATIONS[1 - group % 2]
            first, second = schedule[group % 3], np.uint32(schedule[(group + 1) % 3] + group)
            for i in range(counters.shape[1]):
                x, y = out[0, i], out[1, i]
                for turn in range(4):
                    left = np.uint32(distances[turn])
                    x = np.uint32(x + y)
                    y = np.uint32((y << left | y >> np.uint32(32 - left)) ^ x)
                out[0, i], out[1, i] = x + first, y + second
        return -1

    word = np.dtype("uint32")
    out = _array(word, 2, readonly=False)
    return _compile(threefry_loop, (), _array(word, 1), _array(word, 2), out)
