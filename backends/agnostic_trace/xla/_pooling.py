"""Max pooling, for which XLA's own gradient is slow on a CPU and does not follow a NaN."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.extend import Array

MAX_TAPS = 64
"""Each place in a window, or tap, is written out. More would take long to compile."""

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


def are_tiles(kernel: Shape, stride: Shape, padding: Padding, dilation: Shape) -> bool:
    """Whether the windows are small and lie side by side, without padding."""
    dense = kernel == stride and max(dilation) == 1 and not any(map(any, padding))
    return dense and math.prod(kernel) <= MAX_TAPS


def tile_maxima(backend: Backend, x: Array, kernel: Shape) -> tuple[Array, Array]:
    """The maximum of each tile of `x[N, *, C]` and its first tap. NaN counts as the largest."""
    xp, tiles, every = backend.xp, _tiles(backend, x, kernel), [slice(None)] * len(kernel)
    y, *values = [tiles[(slice(None), *_zipped(every, at), ...)] for at in np.ndindex(kernel)]
    taps = xp.zeros(y.shape, dtype=xp.int8)
    for tap, value in enumerate(values, 1):
        wins = ~(value <= y) & ~xp.isnan(y)
        y, taps = xp.where(wins, value, y), xp.where(wins, tap, taps)
    return y, taps


def tile_entries(backend: Backend, x: Array, kernel: Shape, taps: Array) -> Array:
    """The entry of each tile at its tap. The transpose of this, the gradient, is elementwise."""
    xp, ones = backend.xp, [1] * len(kernel)
    numbers = xp.asarray(np.arange(math.prod(kernel), dtype=np.int8).reshape(_zipped(kernel, ones)))
    chosen = numbers == xp.reshape(taps, (-1, *_zipped(taps.shape[1:-1], ones), x.shape[-1]))
    within = tuple(range(2, 2 * len(kernel) + 1, 2))
    return xp.sum(xp.where(chosen, _tiles(backend, x, kernel), 0), axis=within)


def _tiles(backend: Backend, x: Array, kernel: Shape) -> Array:
    """`x` with two axes for each spatial one: the tile, and the place within it."""
    counts = [n // k for n, k in zip(x.shape[1:-1], kernel, strict=True)]
    whole = [slice(n * k) for n, k in zip(counts, kernel, strict=True)]
    shape = (-1, *_zipped(counts, kernel), x.shape[-1])
    return backend.xp.reshape(x[(slice(None), *whole, ...)], shape)


def _zipped(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [x for pair in zip(first, second, strict=True) for x in pair]
