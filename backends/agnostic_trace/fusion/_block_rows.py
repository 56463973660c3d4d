"""Replaying a recipe on a tensor with quantized state, as one row for each block of codes."""

from __future__ import annotations

import math
from typing import NamedTuple

from agnostic.backend._internal import BLOCK, SCALE, from_blocks, pack, peaks, to_blocks, unpack
from agnostic.extend import Array, Namespace
from agnostic_trace.fusion._recording import LeafLayout


class BlockRows(NamedTuple):
    """A per-element value broadcasts to ``[blocks, BLOCK]``. The last row may be padded."""

    xp: Namespace
    leaf: LeafLayout
    p: Array

    def opened(self, name: str, x: Array) -> Array:
        """The rows of the array `x` with this name."""
        if name not in self.leaf.blocked:
            return to_blocks(self.xp, x)
        return x if SCALE in name else self.xp.astype(unpack(self.xp, x), x.dtype)

    def closed(self, name: str, x: Array, old: Array) -> Array:
        """The inverse of `opened`. What fills up the last row of codes stays as it is in `old`."""
        xp = self.xp
        if name not in self.leaf.blocked:
            return from_blocks(xp, self.spread(x), self.p)
        if SCALE in name:
            return x
        whole = self._only_real(xp.astype(x, xp.int32), unpack(xp, old))
        return pack(xp, whole, old.dtype)

    def spread(self, x: Array) -> Array:
        return self.xp.broadcast_to(x, (-(-math.prod(self.leaf.shape) // BLOCK), BLOCK))

    def peak(self, x: Array) -> Array:
        return peaks(self.xp, self._only_real(self.spread(x), 0.0))

    def lane(self) -> Array:
        return self.xp.arange(BLOCK, dtype=self.xp.int32)

    def _only_real(self, x: Array, filling: Array) -> Array:
        xp, size = self.xp, math.prod(self.leaf.shape)
        if size % BLOCK == 0:
            return x
        row = xp.arange(-(-size // BLOCK), dtype=xp.int32)[:, None]
        return xp.where((row < size // BLOCK) | (self.lane() < size % BLOCK), x, filling)
