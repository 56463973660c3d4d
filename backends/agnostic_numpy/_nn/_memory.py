"""Arrays for the kernels to write to, and inputs laid out as the kernels read them."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from agnostic_numpy._nn._launch import In, Kernel, Out, share

Arrays = tuple[Any, ...]

_STRIP = 64

_LARGE, _MOST_SPARE = 1 << 20, 1 << 26
_spare: dict[int, np.ndarray] = {}
"""The latest large blocks that no array uses, up to `_MOST_SPARE` bytes in all.

`malloc` returns such blocks to the system at the end of a step, and the page faults of getting
them back can double the time of the next. Whoever pops a block owns it, so there is no lock.
"""


def _borrow(size: int) -> np.ndarray:
    fitting = (key for key, block in reversed(_spare.copy().items()) if block.size == size)
    block = _spare.pop(next(fitting, 0), None)
    block = np.empty(size, np.float32) if block is None else block
    loan = np.frombuffer(block.data, np.float32)  # the base of every view of it
    weakref.finalize(loan, _give_back, block).atexit = False
    return loan


def _give_back(block: np.ndarray) -> None:
    _spare[id(block)], kept = block, 0
    for key, block in reversed(_spare.copy().items()):
        if (kept := kept + block.nbytes) > _MOST_SPARE:
            _spare.pop(key, None)


def empty(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line."""
    size = math.prod(shape)
    reusable = _LARGE <= 4 * size <= _MOST_SPARE // 2
    block = _borrow(size + 16) if reusable else np.empty(size + 16, np.float32)
    start = -block.ctypes.data % 64 // 4
    return block[start : start + size].reshape(shape)


def zeros(*shape: int) -> np.ndarray:
    out = empty(*shape)
    out.fill(0)
    return out


def dense(x: np.ndarray) -> np.ndarray:
    """`x` in C order, copied only if it is not."""
    if x.flags.c_contiguous and x.flags.aligned:
        return np.asarray(x)
    out = empty(*x.shape)
    out[...] = x
    return out


def as_rows(x: np.ndarray) -> np.ndarray:
    return dense(x).reshape(-1, x.shape[-1])


@Kernel
def _transpose(tasks: Out, x: In, out: Out) -> None:
    _, rows, columns = x.shape
    strips = -(-columns // _STRIP)
    for task in share(tasks):
        n, left = task // strips, task % strips * _STRIP
        for top in range(0, rows, 8):
            for j in range(np.uintp(left), np.uintp(min(columns, left + _STRIP))):
                for i in range(np.uintp(top), np.uintp(min(rows, top + 8))):
                    out[n, j, i] = x[n, i, j]


def transposed(x: np.ndarray) -> np.ndarray:
    """A copy of `x[N, rows, columns].mT`. NumPy's own misses the cache at each entry."""
    (samples, rows, columns), out = x.shape, empty(*x.mT.shape)
    _transpose(samples * -(-columns // _STRIP), 4 * rows * min(columns, _STRIP), x, out)
    return out


def channels_last(x: np.ndarray) -> np.ndarray:
    return dense(x.transpose(0, *range(2, x.ndim), 1))


def channels_first(x: np.ndarray) -> np.ndarray:
    """A view, so that the next layer finds its input as it needs it."""
    return x.transpose(0, -1, *range(1, x.ndim - 1))
