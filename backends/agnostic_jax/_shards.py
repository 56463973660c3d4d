"""Arrays under a `jax.sharding.Sharding`, as blocks."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from agnostic.backend._internal import Block, Shard
from agnostic.extend import Array


def sharding(x: Array) -> Any:
    found = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return None if isinstance(found, jax.sharding.SingleDeviceSharding) else found


def _block(index: tuple[slice, ...], shape: tuple[int, ...]) -> Block:
    return tuple([part.indices(size)[:2] for part, size in zip(index, shape, strict=True)])


def shards(x: Array) -> list[Shard]:
    return [Shard(_block(s.index, x.shape), s.data, s.replica_id) for s in x.addressable_shards]


def assembled(like: Array, read: Callable[[Block], np.ndarray]) -> Array:
    shape = tuple(like.shape)
    return jax.make_array_from_callback(shape, like.sharding, lambda at: read(_block(at, shape)))


def gathered(x: Array) -> Array:
    if not x.is_fully_replicated:
        x = jax.device_put(x, jax.NamedSharding(x.sharding.mesh, jax.P()))
    return x.addressable_data(0)
