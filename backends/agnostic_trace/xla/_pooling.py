"""Max pooling, for which XLA's own gradient is slow on a CPU and does not follow a NaN."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.extend import Array
from agnostic.nn._internal import padded, window_counts

MAX_TAPS = 64
"""Each place in a window, or tap, is written out. More would take long to compile."""

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


class BlockedWindows:
    """Windows over the spatial axes `lengths` of arrays that have their channels last.

    Those axes are seen as blocks of one stride, which makes maxima and gradient elementwise.
    """

    def __init__(
        self,
        backend: Backend,
        lengths: Sequence[int],
        kernel: Shape,
        stride: Shape,
        padding: Padding,
        dilation: Shape,
    ) -> None:
        self._backend, self._stride = backend, stride
        self._counts = window_counts(lengths, kernel, stride, padding, dilation)
        self._offsets = [range(0, k * d, d) for k, d in zip(kernel, dilation, strict=True)]
        self._blocks, self._padding, inside = [], [], []
        for axis, (count, s, (before, _)) in enumerate(
            zip(self._counts, stride, padding, strict=True)
        ):
            self._blocks.append(count + self._offsets[axis][-1] // s)
            self._padding.append((before, self._blocks[-1] * s - lengths[axis] - before))
            first = -((np.arange(count) * s - before) // dilation[axis])
            inside.append(np.clip(first, 0, kernel[axis] - 1))
        self._first = np.ravel_multi_index(np.ix_(*inside), kernel)[..., None].astype(np.int8)
        """The first tap of each window that is not padding."""

    def maxima(self, x: Array) -> tuple[Array, Array]:
        """The maximum of each window, where NaN counts as the largest, and its first tap."""
        xp, blocks = self._backend.xp, self._blocked(x, -math.inf)
        values = [blocks[self._index(shift, place)] for shift, place in self._taps()]
        y, taps = values[0], xp.asarray(self._first if self._first.any() else np.int8(0))
        for tap, value in enumerate(values[1:], 1):
            wins = ~(value <= y) & ~xp.isnan(y)
            y, taps = xp.where(wins, value, y), xp.where(wins, tap, taps)
        return y, xp.broadcast_to(taps, y.shape)

    def picked(self, x: Array, taps: Array) -> Array:
        """The entry of each window at its tap. The transpose of this is the gradient."""
        xp, blocks, dims = self._backend.xp, self._blocked(x, 0), len(self._stride)
        tables: dict[Shape, np.ndarray] = {}
        for tap, (shift, place) in enumerate(self._taps()):
            tables.setdefault(shift, np.full(self._stride, -1, np.int8))[place] = tap
        taps = xp.reshape(taps, (-1, *_interleaved(self._counts, [1] * dims), x.shape[-1]))
        terms = []
        for shift, table in tables.items():
            chosen = taps == xp.asarray(table.reshape(_interleaved(self._stride, [1] * dims)))
            part = xp.where(chosen, blocks[self._index(shift, [slice(None)] * dims)], 0)
            terms.append(xp.sum(part, axis=tuple(range(2, 2 * dims + 1, 2))))
        return sum(terms[1:], terms[0])

    def _taps(self) -> Iterator[tuple[Shape, Shape]]:
        """For each tap, how many blocks it lies beyond the window's first, and where in that."""
        for offsets in itertools.product(*self._offsets):
            shift, place = zip(*map(divmod, offsets, self._stride), strict=True)
            yield shift, place

    def _blocked(self, x: Array, fill: float) -> Array:
        shape = (-1, *_interleaved(self._blocks, self._stride), x.shape[-1])
        x = padded(self._backend, x, (*self._padding, (0, 0)), fill)
        return self._backend.xp.reshape(x, shape)

    def _index(self, shift: Shape, place: Sequence[Any]) -> tuple[Any, ...]:
        spans = [slice(at, at + count) for at, count in zip(shift, self._counts, strict=True)]
        return (slice(None), *_interleaved(spans, place), slice(None))


def _interleaved(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [x for pair in zip(first, second, strict=True) for x in pair]
