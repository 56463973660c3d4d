"""The `DTensor`s of FSDP2 and of tensor parallelism: their blocks, and placing others like them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from agnostic import tree
from agnostic.backend._internal import Block, Leaf, Shard, slices_of
from agnostic.errors import BackendError
from agnostic.extend import Array, Slots
from agnostic_torch import _host
from agnostic_torch._host import is_dtensor
from agnostic_torch._internals import with_local


def sharding(x: Array) -> Any:
    return (x.device_mesh, x.placements) if is_dtensor(x) else None


def local(x: torch.Tensor) -> torch.Tensor:
    """This rank's part of a `DTensor`, in the same memory, or all of an ordinary tensor."""
    return x.detach().to_local() if is_dtensor(x) else x


def _block(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> tuple[Block, int]:
    block, replica = [(0, size) for size in shape], 0
    if (coordinate := mesh.get_coordinate()) is None:
        return tuple([(0, 0) for _ in block]), 1
    # FSDP2 over tensor parallelism cuts up what the later axes of the mesh have cut first.
    strided = [axis for axis, x in enumerate(placements) if hasattr(x, "split_factor")]
    cuts = [1] * len(block)
    for axis in [*(x for x in range(mesh.ndim) if x not in strided), *strided[::-1]]:
        placement, at, ways = placements[axis], coordinate[axis], mesh.size(axis)
        if placement.is_replicate():
            replica = replica * ways + at
            continue
        dim = getattr(placement, "dim", None)
        if dim is None or getattr(placement, "split_factor", cuts[dim]) != cuts[dim]:
            raise BackendError(
                f"A DTensor with the placement {placement!r} is no block of the whole tensor. "
                "Redistribute it to Shard or Replicate first."
            )
        start, stop = block[dim]
        each, cuts[dim] = -((start - stop) // ways), cuts[dim] * ways
        block[dim] = min(start + at * each, stop), min(start + (at + 1) * each, stop)
    return tuple(block), replica


def local_block(x: Array) -> tuple[Block, int]:
    """This rank's block of `x`, and its number among the replicas of that."""
    return _block(x.shape, x.device_mesh, x.placements)


def blocks(like: Array) -> list[Block]:
    return [local_block(like)[0]]


def shards(x: Array) -> list[Shard]:
    block, replica = local_block(x)
    return [Shard(block, local(x), replica)]


def communicator(x: Array) -> Any:
    from agnostic.distributed import connect

    return connect("torch") if x.device_mesh.size() > 1 else None


def _joined(part: torch.Tensor, mesh: Any, placements: Any, shape: Sequence[int]) -> Array:
    """`part` stays where it is, as one that FSDP2 has offloaded to the CPU must."""
    from torch.distributed.tensor import DTensor

    order = range(part.ndim) if part.is_contiguous() else part.dim_order()
    stride = torch.empty_permuted(tuple(shape), tuple(order), device="meta").stride()
    elsewhere = part.device.type != mesh.device_type
    given = part.to("meta") if elsewhere else part
    x = DTensor.from_local(given, mesh, placements, shape=torch.Size(shape), stride=stride)
    return with_local(x, part) if elsewhere else x


def from_local(part: torch.Tensor, like: Array) -> Array:
    """The `DTensor` with the shape and placements of `like` that has `part` on this rank."""
    return _joined(part, like.device_mesh, like.placements, like.shape)


def assembled(like: Array, read: Callable[[Block], np.ndarray]) -> Array:
    part = _host.from_numpy(read(local_block(like)[0]), copy=False)
    return from_local(part.to(like.device_mesh.device_type if like.is_meta else like.device), like)


def gathered(x: Array) -> Array:
    """An ordinary tensor is given back. An offloaded one goes through the mesh's device."""
    if not is_dtensor(x):
        return x
    if x.device.type == x.device_mesh.device_type:
        return x.full_tensor()
    return x.to(x.device_mesh.device_type).full_tensor().to(x.device)


def _cut(x: Array, mesh: Any, placements: Any, device: torch.device) -> Array:
    if sharding(x) == (mesh, placements):
        return x if x.device == device else x.to(device)
    if is_dtensor(x) and x.device_mesh == mesh and any(y.is_partial() for y in x.placements):
        return x.redistribute(placements=placements)
    part = gathered(x).detach()[slices_of(_block(x.shape, mesh, placements)[0])]
    part = part.to(device, copy=True, memory_format=torch.contiguous_format)
    return _joined(part, mesh, placements, x.shape)


def resharded(x: Array, like: Array) -> Array:
    """`x`, be it whole or sharded, placed as `like` is."""
    if not is_dtensor(like):
        return gathered(x)
    return _cut(x, like.device_mesh, like.placements, like.device)


def overwrite(x: Array, values: Array) -> Array:
    """Write `values`, be they whole or sharded, into `x`."""
    local(x).detach().copy_(local(resharded(values.detach(), x)))
    return x


def _slot_placements(p: Array, shape: Sequence[int]) -> tuple[Any, ...]:
    """Those of `p` for a slot of its shape. Any other is split by rows where `p` is split."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor import Shard as Split

    if tuple(shape) == tuple(p.shape):
        return tuple([Replicate() if x.is_partial() else x for x in p.placements])
    return tuple([x if x.is_replicate() else Split(0) for x in p.placements])


def slot_like(p: Array, shape: tuple[int, ...]) -> Array | None:
    if not shape or shape == tuple(p.shape):
        return p if shape else None
    where = p.device_mesh, _slot_placements(p, shape)
    sizes = [stop - start for start, stop in _block(shape, *where)[0]]
    return _joined(torch.empty(sizes, dtype=torch.bool, device=p.device), *where, shape)


def _as_slot(x: Array, p: Array) -> Array:
    if not is_dtensor(p) or not x.ndim:
        return gathered(x)
    return _cut(x, p.device_mesh, _slot_placements(p, x.shape), p.device)


def on_whole(like: Array, fn: Callable[..., Any], *args: Any) -> Any:
    """`agnostic.optim`'s function of this name. What `fn` only passes on is not placed anew."""
    if not is_dtensor(like):
        return fn(*args)
    leaves, structure = tree.flatten(args)
    wholes = [gathered(x) for x in leaves]
    given = {id(whole): x for whole, x in zip(wholes, leaves, strict=True)}

    def placed(x: Any) -> Any:
        if id(x) in given or not isinstance(x, torch.Tensor):
            return given.get(id(x), x)
        return _as_slot(x, like)

    return tree.map(placed, fn(*structure.unflatten(wholes)))


def keeping_shardings(fn: Any, leaves: list[Leaf], *, compile: bool = False) -> Any:
    if True not in [is_dtensor(leaf.p) for leaf in leaves]:
        return fn

    def kept(leaves: list[Leaf], shared: Slots, others: Any) -> tuple[list[Leaf], Slots]:
        leaves = [x if x.g is None else x._replace(g=resharded(x.g, x.p)) for x in leaves]
        new, shared = fn(leaves, shared, others)
        return [
            x._replace(
                p=None if x.p is None else resharded(x.p, old.p),
                state={name: _as_slot(y, old.p) for name, y in x.state.items()},
            )
            for x, old in zip(new, leaves, strict=True)
        ], {name: gathered(x) for name, x in shared.items()}

    return kept
