"""Arrays under a `jax.NamedSharding`: their blocks, and where the arrays that belong to them go."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from agnostic.backend._internal import Block, Shard
from agnostic.errors import BackendError
from agnostic.extend import Array


def is_abstract(x: Any) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct)


def sharding(x: Array) -> Any:
    found = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if not isinstance(found, jax.NamedSharding):
        return found if is_abstract(x) else None
    if isinstance(found.mesh, jax.sharding.AbstractMesh):  # as `jax.eval_shape` gives
        current = jax.sharding.get_mesh()
        return found.update(mesh=current) if current.abstract_mesh == found.mesh else found
    return found


def _block(index: tuple[slice, ...], shape: tuple[int, ...]) -> Block:
    return tuple([part.indices(size)[:2] for part, size in zip(index, shape, strict=True)])


def shards(x: Array) -> list[Shard]:
    return [
        Shard(_block(s.index[: x.ndim], x.shape), s.data, s.replica_id)
        for s in x.addressable_shards
    ]


def blocks(like: Array) -> list[Block]:
    shape = tuple(like.shape)
    try:
        indices = sharding(like).addressable_devices_indices_map(shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise BackendError(f"Its sharding does not fit the shape {list(shape)}: {error}") from error
    return [_block(index, shape) for index in indices.values()]


def communicator(x: Array) -> Any:
    from agnostic.distributed import connect

    return None if sharding(x).is_fully_addressable else connect("jax")


def assembled(like: Array, read: Callable[[Block], np.ndarray]) -> Array:
    """For typed random keys, `read` and the result hold their data, which has one more axis."""
    shape, keys = tuple(like.shape), jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
    whole = jax.eval_shape(jax.random.key_data, like).shape if keys else shape
    return jax.make_array_from_callback(
        whole, sharding(like), lambda at: read(_block(at[: len(shape)], shape))
    )


def gathered(x: Array) -> Array:
    if x.is_fully_replicated:
        return x.addressable_data(0)
    if x.is_fully_addressable:
        return jax.device_put(x, x.addressable_data(0).device)
    return moved(x, replicated(x.sharding)).addressable_data(0)


def moved(x: Array, target: Any) -> Array:
    """`x` under the sharding `target`. It may share memory with `x`."""
    if x.sharding == target:
        return x
    # From the host, JAX takes what each process has, and checks that they all have the same.
    local = x.is_fully_addressable and not target.is_fully_addressable
    return jax.device_put(np.asarray(x) if local else x, target)


def resharded(x: Array, like: Array) -> Array:
    return moved(x, sharding(like))


def replicated(like: Any) -> Any:
    return jax.NamedSharding(like.mesh, jax.P())


def slot_sharding(own: Any, of: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """The sharding for state of `shape`, beside a parameter with the shape `of` and sharding `own`.

    State that ends in the parameter's shape is split as that is. Any other matrix or stack of them
    is split over the same mesh axes, along the first of its own axes that they divide.
    """
    if shape == of:
        return own
    extra = len(shape) - len(of)
    if extra > 0 and shape[extra:] == of and any(own.spec):
        return own.update(spec=jax.P(*[None] * extra, *own.spec))
    left = list(shape)
    spec: list[tuple[str, ...]] = [()] * len(shape)
    for name in jax.tree.leaves(tuple(own.spec)) if len(shape) > 1 and 0 not in shape else ():
        count = own.mesh.shape[name]
        if fits := [axis for axis, size in enumerate(left) if size % count == 0]:
            left[fits[0]] //= count
            spec[fits[0]] += (name,)
    return own.update(spec=jax.P(*[x or None for x in spec])) if any(spec) else replicated(own)


def slot_like(p: Array, shape: tuple[int, ...]) -> Any:
    return jax.ShapeDtypeStruct(shape, p.dtype, sharding=slot_sharding(sharding(p), p.shape, shape))
