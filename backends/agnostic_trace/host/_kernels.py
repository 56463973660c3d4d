"""The loops, each compiled for its dtypes and for the number of columns that it covers.

They trust the shapes that they are given, but no index: a loop stops at the first index that is
out of range and returns its position, or -1 if there is none.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from agnostic.random._internal import PARITY, ROTATIONS
from agnostic_trace.host._lanes import add_scaled, dot, load, store

Kernel = Callable[..., int]

_WORD = np.dtype("uint32")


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


@register_jitable(inline="always")
def _block(k0: Any, k1: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Threefry-2x32. Its loops are unrolled, so the caller's loop over blocks is vectorized."""
    k2 = np.uint32(k0 ^ k1 ^ np.uint32(PARITY))
    x, y = np.uint32(x + k0), np.uint32(y + k1)
    for group in range(1, 6):
        for turn in range(4):
            left = np.uint32(ROTATIONS[0][turn] if group & 1 else ROTATIONS[1][turn])
            x = np.uint32(x + y)
            y = np.uint32((y << left | y >> np.uint32(32 - left)) ^ x)
        k0, k1, k2 = k1, k2, k0
        x, y = np.uint32(x + k0), np.uint32(y + k1 + np.uint32(group))
    return x, y


@cache
def threefry() -> Kernel:
    def threefry_loop(key: Any, counters: Any, out: Any) -> int:
        k0, k1 = key[0], key[1]
        for i in range(counters.shape[1]):
            out[0, i], out[1, i] = _block(k0, k1, counters[0, i], counters[1, i])
        return -1

    out = _array(_WORD, 2, readonly=False)
    return _compile(threefry_loop, (), _array(_WORD, 1), _array(_WORD, 2), out)


@cache
def uniform() -> Kernel:
    def uniform_loop(key: Any, out: Any) -> int:
        k0, k1 = key[0], key[1]
        for i in range(out.size):
            word = _block(k0, k1, np.uint32(i), np.uint32(0))[0]
            out[i] = np.float32(np.int32(word >> np.uint32(8))) * np.float32(2.0**-24)
        return -1

    out = _array(np.dtype("float32"), 1, readonly=False)
    return _compile(uniform_loop, (), _array(_WORD, 1), out)
