"""Indexing, assignment, and the two operations that undo indexing for a gradient.

A key is recorded as a template with `SLOT` in place of each array, so that arrays are operands.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic_trace._tape import concrete, read

if TYPE_CHECKING:
    from agnostic_trace._namespace import Namespace

SLOT = object()
ALL = slice(None)

Key = tuple[Any, ...]


def getitem(xp: Namespace, x: Any, key: Any) -> Any:
    """`x[key]`, where `x` or an array in `key` is recorded."""
    template, arrays = _split(xp, key)
    axis = _taken_axis(template, arrays)
    if axis is not None and len(template) <= concrete(x).ndim:
        return xp.take(x, arrays[0], axis=axis)  # several times faster than NumPy's indexing
    return xp.call("getitem", x, *arrays, key=template)


def updated(xp: Namespace, x: Any, key: Any, value: Any) -> Any:
    """A new array like `x` after `x[key] = value`."""
    value, keys = xp.asarray(value, dtype=x.dtype), key if isinstance(key, tuple) else (key,)
    while value.ndim and value.shape[0] == 1:
        value = xp.squeeze(value, axis=0)
    if not value.ndim and len(keys) == 1 and getattr(keys[0], "dtype", None) == np.bool:
        (mask,) = keys
        if mask.shape == x.shape[: mask.ndim]:  # no shape depends on its values, so it compiles
            return xp.where(mask[(..., *[None] * (x.ndim - mask.ndim))], value, x)
    template, arrays = _split(xp, key)
    return xp.call("update", x, value, *arrays, key=template)


def _split(xp: Namespace, key: Any) -> tuple[Key, list[Any]]:
    template, arrays = [], []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, (list, tuple)):
            part = xp.asarray(part, dtype=None if part else xp.int64)
        if hasattr(part, "dtype"):
            # A mask's values decide the shape of the result.
            arrays.append(read(part) if part.dtype == bool else part)
            part = SLOT
        elif isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            part = slice(*(None if bound is None else operator.index(bound) for bound in bounds))
        template.append(part)
    return tuple(template), arrays


def along(axis: int, part: Any) -> Key:
    """The key that applies `part` to a non-negative `axis`."""
    return (*[ALL] * axis, part)


def gather(x: Any, *arrays: Any, key: Key) -> Any:
    """The operation `getitem`."""
    return x[_fill(key, arrays) if arrays else key]


def update(base: Any, x: Any, value: Any, *arrays: Any, key: Key) -> Any:
    """The operation `update`."""
    x = base.array(x)
    x[_fill(key, arrays)] = value
    return x


def assemble(base: Any, *pieces: Any, keys: Sequence[Key], shape: tuple[int, ...]) -> Any:
    """Zeros, with each piece added at its key, which must name no entry twice."""
    total = base.zeros(shape, dtype=pieces[0].dtype)
    total[keys[0]] = pieces[0]
    for key, piece in zip(keys[1:], pieces[1:], strict=True):
        total[key] += piece
    return total


def scatter(xp: Namespace, values: Any, *arrays: Any, key: Key, shape: tuple[int, ...]) -> Any:
    """Zeros, with `values` added at a key that holds arrays. Repeated indices add up."""
    base, axis = xp.base, _taken_axis(key, arrays)
    if not values.size or all(array.dtype == bool for array in arrays):  # nothing repeats
        return assemble(base, values, keys=[_fill(key, arrays)], shape=shape)
    if axis is None:  # find where the key leads by applying it to the flat positions
        indices = base.reshape(base.arange(math.prod(shape)), shape)[_fill(key, arrays)]
        before, size, after = 1, math.prod(shape), 1
    else:
        before, size, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        indices = arrays[0] if arrays[0].dtype == base.int32 else arrays[0].astype(base.int64)
        indices = base.where(indices < 0, indices + size, indices)
    rows = values.reshape(before, indices.size, after).swapaxes(0, 1)
    wide = rows.astype(base.float32) if rows.itemsize < 4 else rows
    total = xp.ops["scatter_add"].run(wide, indices.reshape(-1), size)
    return total.swapaxes(0, 1).reshape(shape).astype(values.dtype, copy=False)


def _taken_axis(key: Sequence[Any], arrays: Sequence[Any]) -> int | None:
    """The axis, if `key` only takes along it with one array of integers."""
    simple = len(arrays) == 1 and all(part is SLOT or part == ALL for part in key)
    return key.index(SLOT) if simple and arrays[0].dtype.kind in "iu" else None


def _fill(key: Key, arrays: Sequence[Any]) -> Key:
    source = iter(arrays)
    return tuple(next(source) if part is SLOT else part for part in key)
