"""Derivatives of operations that move entries without changing them."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from agnostic_trace._indexing import SLOT, Key, along


class SliceGradient(NamedTuple):
    """A gradient that is zero outside `key`. All pieces of an array go into one buffer."""

    key: Key
    values: Any


def _reshape(xp: Any, g: Any, y: Any, x: Any, *_: Any, **options: Any) -> Any:
    return xp.reshape(g, x.shape)


def _concat(xp: Any, g: Any, y: Any, *arrays: Any, axis: int) -> list[Any]:
    edges = accumulate((x.shape[axis] for x in arrays), initial=0)
    return [g[along(axis % g.ndim, slice(*span))] for span in pairwise(edges)]


def _getitem(xp: Any, g: Any, y: Any, x: Any, *arrays: Any, key: Key) -> Any:
    return (
        xp.call("scatter", g, *arrays, key=key, shape=x.shape) if arrays else SliceGradient(key, g)
    )


def _overwritten(xp: Any, g: Any, y: Any, x: Any, value: Any, *arrays: Any, key: Key) -> Any:
    return xp.call("update", g, 0, *arrays, key=key)


def _written(xp: Any, g: Any, y: Any, x: Any, value: Any, *arrays: Any, key: Key) -> Any:
    """Of several values for one entry, only the one that stays there has an effect."""
    part = xp.call("getitem", g, *arrays, key=key)
    if all(indices.dtype == bool for indices in arrays):
        return part
    numbers = xp.reshape(xp.arange(part.size), part.shape)
    stayed = xp.call("update", xp.zeros(g.shape, dtype=numbers.dtype), numbers, *arrays, key=key)
    return xp.where(xp.call("getitem", stayed, *arrays, key=key) == numbers, part, 0)


def _take(xp: Any, g: Any, y: Any, x: Any, indices: Any, axis: int | None = None) -> Any:
    shape, axis = ((x.size,), 0) if axis is None else (x.shape, axis % x.ndim)
    total = xp.call("scatter", g, xp.asarray(indices), key=along(axis, SLOT), shape=shape)
    return total if shape == x.shape else xp.reshape(total, x.shape)


def _permute_dims(xp: Any, g: Any, y: Any, x: Any, axes: Any) -> Any:
    return xp.permute_dims(g, tuple(sorted(range(x.ndim), key=lambda a: axes[a] % x.ndim)))


def _roll(xp: Any, g: Any, y: Any, x: Any, shift: Any, axis: Any = None) -> Any:
    back = tuple(-n for n in shift) if isinstance(shift, (list, tuple)) else -shift
    return xp.roll(g, back, axis=axis)


RULES: dict[str, Any] = {
    "assemble": lambda xp, g, y, *pieces, keys, shape: [g[key] for key in keys],
    "broadcast_to": (lambda xp, g, y, x, shape: g,),
    "concat": _concat,
    "expand_dims": (_reshape,),
    "flip": (lambda xp, g, y, x, axis=None: xp.flip(g, axis=axis),),
    "getitem": (_getitem,),
    "matrix_transpose": (lambda xp, g, y, x: xp.matrix_transpose(g),),
    "moveaxis": (lambda xp, g, y, x, source, destination: xp.moveaxis(g, destination, source),),
    "permute_dims": (_permute_dims,),
    "reshape": (_reshape,),
    "roll": (_roll,),
    "scatter": (lambda xp, g, y, x, *arrays, key, shape: xp.call("getitem", g, *arrays, key=key),),
    "scatter_add": (lambda xp, g, y, x, indices, size: xp.take(g, indices, axis=0),),
    "squeeze": (_reshape,),
    "take": (_take,),
    "tril": (lambda xp, g, y, x, k=0: xp.tril(g, k=k),),
    "triu": (lambda xp, g, y, x, k=0: xp.triu(g, k=k),),
    "update": (_overwritten, _written),
}
