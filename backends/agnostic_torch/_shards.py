"""The `DTensor`s of FSDP2 and of tensor parallelism, as blocks."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from agnostic.backend._internal import Block, Shard
from agnostic.errors import BackendError
from agnostic.extend import Array
from agnostic_torch import _host


def is_dtensor(x: Any) -> bool:
    """Without importing `torch.distributed.tensor`, which is slow."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(x, kind)


def sharding(x: Array) -> Any:
    return (x.device_mesh, x.placements) if is_dtensor(x) else None


def local_block(x: Array) -> tuple[Block, int]:
    """This rank's block of `x`, and its number among the replicas of that."""
    from torch.distributed.tensor import Shard as Split

    mesh, block, replica = x.device_mesh, [(0, size) for size in x.shape], 0
    if (coordinate := mesh.get_coordinate()) is None:
        return tuple([(0, 0) for _ in block]), 1
    for axis, (placement, at) in enumerate(zip(x.placements, coordinate, strict=True)):
        if placement.is_replicate():
            replica = replica * mesh.size(axis) + at
        elif type(placement) is Split:
            start, stop = block[placement.dim]
            each = -((start - stop) // mesh.size(axis))
            block[placement.dim] = min(start + at * each, stop), min(start + (at + 1) * each, stop)
        else:
            raise BackendError(
                f"A DTensor with the placement {placement!r} is no block of the whole tensor. "
                "Redistribute it to Shard or Replicate first."
            )
    return tuple(block), replica


def shards(x: Array) -> list[Shard]:
    block, replica = local_block(x)
    return [Shard(block, x.detach().to_local(), replica)]


def from_local(local: torch.Tensor, like: Array) -> Array:
    """The `DTensor` with the shape and placements of `like` whose part on this rank is `local`."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def assembled(like: Array, read: Callable[[Block], np.ndarray]) -> Array:
    return from_local(_host.from_numpy(read(local_block(like)[0]), copy=False), like)


def gathered(x: Array) -> Array:
    return x.full_tensor()
