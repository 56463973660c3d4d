"""`top_k`, with one order for ties and NaN on every backend."""

import math

from agnostic.backend import Backend
from agnostic.backend._internal import (
    FLOATING,
    Array,
    Namespace,
    describe_array,
    dtype_name,
    is_whole,
    portable,
    widened,
)
from agnostic.errors import DataError
from agnostic.special._elementwise import cast


def top_k(x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest entries along `axis`, from the largest down, and their int32 indices.

    Of equal entries the earlier comes first, and NaN counts as larger than any number.

    >>> import numpy as np
    >>> [part.tolist() for part in top_k(np.array([1.0, 3.0, 2.0, 3.0]), 3)]
    [[3.0, 3.0, 2.0], [1, 3, 2]]
    """

    def compute(backend: Backend, x: Array) -> tuple[Array, Array]:
        if not (is_whole(axis) and -x.ndim <= axis < x.ndim):
            raise DataError(f"Expected an axis of {describe_array(x)}, but got axis={axis!r}.")
        if not (is_whole(k) and 0 <= k <= x.shape[axis]):
            raise DataError(
                f"Expected a Python integer from 0 to {x.shape[axis]} as k, for axis {axis} of "
                f"{describe_array(x)}, but got {k!r}."
            )
        xp, name, at = backend.xp, dtype_name(x.dtype), int(axis) % x.ndim
        if name not in FLOATING and not name.startswith(("int", "uint", "bool")):
            raise DataError(f"Expected real numbers, but got {describe_array(x)}.")
        if k == 0 or 0 in tuple(x.shape):
            values = x[(*[slice(None)] * at, slice(int(k)), ...)]
            return values, xp.zeros_like(backend.stop_gradient(values), dtype=xp.int32)
        working = "int32" if name in _NARROW else widened(name)
        rows = cast(backend, xp.moveaxis(backend.stop_gradient(x), at, -1), working)
        native = backend.primitives.get("top_k") if working in ("float32", "int32") else None
        found = portable_top_k(xp, rows, int(k)) if native is None else native(rows, int(k))
        indices = xp.moveaxis(found, -1, at)
        return xp.take_along_axis(x, indices, axis=at), indices

    return portable(compute, x=x)


_NARROW = ("bool", "int8", "int16", "uint8", "uint16")


def portable_top_k(xp: Namespace, x: Array, k: int) -> Array:
    """The twin of the primitive: the indices along the last axis, by stable sorts."""
    if dtype_name(x.dtype) not in FLOATING:
        return xp.astype(xp.argsort(x, descending=True, stable=True)[..., :k], xp.int32)
    # The standard leaves the place of NaN open, so a second sort puts it first.
    missing = xp.isnan(x)
    order = xp.argsort(xp.where(missing, math.inf, x), descending=True, stable=True)
    numbers = xp.take_along_axis(xp.astype(~missing, xp.int32), order, axis=-1)
    first = xp.argsort(numbers, stable=True)[..., :k]
    return xp.astype(xp.take_along_axis(order, first, axis=-1), xp.int32)
