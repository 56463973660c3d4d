"""How the batches of a source are divided among ranks."""

from __future__ import annotations

from agnostic.distributed import Communicator
from agnostic.train._source import Source


def divided(source: Source, world: Communicator) -> Source:
    """`source`, for this rank."""
    return source.shared(world.rank, world.world_size)
