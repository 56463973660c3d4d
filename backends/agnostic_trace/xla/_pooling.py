"""Max pooling, for which XLA's own gradient is slow on a CPU and does not follow a NaN."""

import math
from typing import NamedTuple

import numpy as np

from agnostic.backend import Backend
from agnostic.extend import Array
from agnostic.nn._internal import padded

MAX_TAPS = 64
"""Each place in a window, or tap, is written out. More would take long to compile."""

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


class PoolWindows(NamedTuple):
    """Those of max pooling over `x[N, *, C]`."""

    kernel: Shape
    stride: Shape
    padding: Padding
    dilation: Shape

    @property
    def are_small(self) -> bool:
        """Whether `maxima` and `gradient` take them."""
        return math.prod(map(max, self.kernel, self.stride)) <= MAX_TAPS and max(self.dilation) == 1

    def maxima(self, backend: Backend, x: Array) -> tuple[Array, Array]:
        """The maximum of each window and its first tap. NaN counts as the largest."""
        xp, x = backend.xp, padded(backend, x, (*self.padding, (0, 0)), -math.inf)
        reach = np.subtract(x.shape[1:-1], self.kernel) + 1
        y, *values = [
            x[(slice(None), *map(slice, at, (at + reach).tolist(), self.stride), ...)]
            for at in np.ndindex(self.kernel)
        ]
        taps = xp.zeros(y.shape, dtype=xp.int8)
        for tap, value in enumerate(values, 1):
            wins = ~(value <= y) & ~xp.isnan(y)
            y, taps = xp.where(wins, value, y), xp.where(wins, tap, taps)
        return y, taps

    def gradient(self, backend: Backend, shape: Shape, taps: Array, g: Array) -> Array:
        """That of an `x` of `shape`, from the gradient `g` of its maxima.

        It is made in tiles of the stride's size. Each place in a tile gathers from the few windows
        that reach it, so nothing is scattered, and no array of the size of `x` is summed.
        """
        xp, lengths = backend.xp, shape[1:-1]
        if self.kernel == self.stride and not any(map(any, self.padding)):
            return self._side_by_side(backend, shape, taps, g)
        inside = [slice(at, at + n) for n, (at, _) in zip(lengths, self.padding, strict=True)]
        counts = [-(-x.stop // s) for x, s in zip(inside, self.stride, strict=True)]
        earlier = [(k - 1) // s for k, s in zip(self.kernel, self.stride, strict=True)]
        margins = (*zip(earlier, np.subtract(counts, g.shape[1:-1]).tolist(), strict=True), (0, 0))
        g, taps = padded(backend, g, margins), padded(backend, taps, margins)
        zeros = xp.zeros((shape[0], *counts, shape[-1]), dtype=g.dtype)
        places = dict.fromkeys(np.ndindex(self.stride), zeros)
        for tap, at in enumerate(np.ndindex(self.kernel)):
            shift, place = np.divmod(at, self.stride)
            starts = earlier - shift
            part = (slice(None), *map(slice, starts.tolist(), (starts + counts).tolist()), ...)
            places[tuple(place)] = places[tuple(place)] + xp.where(taps[part] == tap, g[part], 0)
        parts = list(places.values())
        for axis, s in reversed(list(enumerate(self.stride, 2))):
            parts = [xp.stack(parts[at : at + s], axis=axis) for at in range(0, len(parts), s)]
        whole = xp.reshape(parts[0], (shape[0], *np.multiply(counts, self.stride).tolist(), -1))
        return whole[(slice(None), *inside, ...)]

    def _side_by_side(self, backend: Backend, shape: Shape, taps: Array, g: Array) -> Array:
        """`gradient` where the windows are the tiles, which takes one broadcast."""
        xp, counts = backend.xp, g.shape[1:-1]
        numbers = np.arange(math.prod(self.kernel), dtype=np.int8)
        numbers = numbers.reshape([n for k in self.kernel for n in (k, 1)])
        spread = (shape[0], *[n for count in counts for n in (count, 1)], shape[-1])
        tiles = xp.where(xp.asarray(numbers) == xp.reshape(taps, spread), xp.reshape(g, spread), 0)
        covered = np.multiply(counts, self.kernel).tolist()
        rest = [(0, n - m) for n, m in zip(shape[1:], (*covered, shape[-1]), strict=True)]
        return padded(backend, xp.reshape(tiles, (shape[0], *covered, shape[-1])), tuple(rest))
