"""Putting an array where another is: on its backend, its device and its sharding."""

from __future__ import annotations

from typing import Any

import numpy as np

from agnostic.backend._arrays import Array, is_array
from agnostic.backend._protocol import host_array, narrow
from agnostic.backend._registry import backend_of
from agnostic.backend._shards import slices_of


def is_sharded(x: Any) -> bool:
    """Whether `x` is an array on a mesh, be it split or replicated there."""
    return is_array(x) and backend_of(x)._sharding(x) is not None


def placed_like(x: Array, like: Array, *, copy: bool = True) -> Array:
    """`x`, an array of any backend, on the backend, device and sharding of `like`, unwrapped.

    The dtype is that of `x`. If the shapes differ, `x` is placed as state of the parameter `like`
    is: a scalar is whole on each device. A sharded `x` may need every process to make this call.
    """
    backend, sharded = backend_of(like), is_sharded(x)
    target = backend._slot_like(like, tuple(x.shape)) if is_sharded(like) else None
    if sharded and target is not None and backend.owns(x):
        return backend.asarray(backend._resharded(x, target), copy=copy)
    x = backend_of(x)._gathered(x) if sharded else x
    if target is None:
        return backend.unwrap(backend.asarray(x, device=backend.device_of(like), copy=copy))
    values = narrow(backend, host_array(x, None))
    return backend._assembled(target, lambda block: np.array(values[slices_of(block)], order="C"))


def place_of(x: Array) -> Any:
    """A value that is equal for arrays which can share their scalars: their device and mesh."""
    backend = backend_of(x)
    scalar = None if backend._sharding(x) is None else backend._slot_like(x, ())
    return backend.device_of(x), None if scalar is None else backend._sharding(scalar)
