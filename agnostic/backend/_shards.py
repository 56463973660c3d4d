"""Arrays that a framework spreads over several devices or processes, seen as blocks of values."""

from __future__ import annotations

from typing import NamedTuple

from agnostic.backend._arrays import Array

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
