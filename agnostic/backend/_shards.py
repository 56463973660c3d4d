"""Arrays that a framework spreads over several devices or processes, seen as blocks of values."""

from __future__ import annotations

from typing import Any, NamedTuple

from agnostic.backend._arrays import Array, is_array
from agnostic.backend._registry import backend_of

Block = tuple[tuple[int, int], ...]
"""A part of an array: its start and stop along each axis."""


class Shard(NamedTuple):
    """A block of a sharded array that this process holds. It may be empty."""

    block: Block
    data: Array
    """An ordinary array on one device, which shares the block's memory."""
    replica: int
    """Its number among the copies of this block in the job. Those numbered 0 tile the array."""


def slices_of(block: Block) -> tuple[slice, ...]:
    return tuple([slice(*bounds) for bounds in block])


def is_sharded(x: Any) -> bool:
    """Whether `x` is an array on a mesh, be it split or replicated there."""
    return is_array(x) and backend_of(x)._sharding(x) is not None
