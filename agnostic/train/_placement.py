"""Sharded arrays of a model, handled block by block, so that no process holds one whole."""

from __future__ import annotations

import numpy as np

from agnostic._internal import digest
from agnostic.backend import Backend
from agnostic.backend._internal import Array, backend_of, is_sharded, slices_of


def local_parts(backend: Backend, x: Array) -> list[Array]:
    """What this process holds of `x`, as ordinary arrays, with each block once."""
    if not is_sharded(x):
        return [x]
    return list({shard.block: shard.data for shard in backend._shards(x)}.values())


def sharded_like(backend: Backend, x: Array, like: Array, *, copy: bool) -> Array:
    """`x`, of any backend, sharded as `like` is. All ranks must call, if it has to move."""
    owner = backend_of(x)
    if owner is backend and backend._sharding(x) == backend._sharding(like):
        return backend.asarray(x, copy=copy)
    whole = owner.to_host(owner._gathered(x) if is_sharded(x) else x)
    return backend._assembled(like, lambda block: np.array(whole[slices_of(block)], order="C"))


def same_bits(backend: Backend, ours: Array, saved: Array) -> bool:
    """Whether two arrays of one shape and dtype are known to hold the same bits in this process."""
    owner = backend_of(saved)
    if is_sharded(saved):
        if owner is not backend or backend._sharding(saved) != backend._sharding(ours):
            return False
        pairs = zip(local_parts(backend, ours), local_parts(backend, saved), strict=True)
        return all(same_bits(backend, *pair) for pair in pairs)
    whole = owner.to_host(saved)
    if not is_sharded(ours):
        return digest(backend.to_host(ours)) == digest(whole)
    parts = backend._shards(ours)
    return all(same_bits(backend, x.data, np.asarray(whole[slices_of(x.block)])) for x in parts)
