"""Functions of the standard that, given a tracer, are written in terms of recorded operations.

They need no derivative rule. Each takes the namespace, then the standard's arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from agnostic_trace._indexing import along, getitem
from agnostic_trace._tape import concrete, read

COMPOSITES: dict[str, Callable[..., Any]] = {}


def composite(fn: Callable[..., Any]) -> Callable[..., Any]:
    COMPOSITES[fn.__name__] = fn
    return fn


# Arguments brought into the one form that is recorded


@composite
def astype(xp: Any, x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    if device is not None and device != x.device:
        x = xp.call("to_device", x, device=device)
    return x if not copy and dtype == x.dtype else xp.call("astype", x, dtype=dtype)


@composite
def asarray(xp: Any, x: Any, /, dtype: Any = None, *, device: Any = None, copy: Any = None) -> Any:
    if isinstance(x, (list, tuple)):
        if dtype is None:
            dtype = xp.result_type(*_leaves(x))
        return xp.stack([xp.asarray(item, dtype=dtype, device=device) for item in x])
    return astype(xp, x, x.dtype if dtype is None else dtype, copy=bool(copy), device=device)


def _leaves(x: Any) -> list[Any]:
    return [leaf for item in x for leaf in _leaves(item)] if isinstance(x, (list, tuple)) else [x]


@composite
def clip(xp: Any, x: Any, /, min: Any = None, max: Any = None) -> Any:
    return xp.call("clip", x, min, max)


@composite
def concat(xp: Any, arrays: Sequence[Any], /, axis: int | None = 0) -> Any:
    if axis is None:
        arrays, axis = [xp.reshape(x, (-1,)) for x in arrays], 0
    return xp.call("concat", *arrays, axis=axis)


@composite
def full(xp: Any, shape: Any, fill_value: Any, **options: Any) -> Any:
    shape = tuple(map(int, shape)) if isinstance(shape, (list, tuple)) else int(shape)
    return xp.asarray(xp.broadcast_to(xp.asarray(fill_value, **options), shape), copy=True)


@composite
def full_like(xp: Any, x: Any, /, fill_value: Any, **options: Any) -> Any:
    return xp.call("full_like", x, fill_value, **options)


@composite
def searchsorted(xp: Any, x1: Any, x2: Any, /, *, side: str = "left", sorter: Any = None) -> Any:
    return xp.call("searchsorted", x1, x2, sorter, side=side)


@composite
def where(xp: Any, condition: Any, x1: Any, x2: Any, /) -> Any:
    return xp.call("where", condition, x1, x2)


# Shapes and orders


@composite
def broadcast_arrays(xp: Any, *arrays: Any) -> tuple[Any, ...]:
    shape = xp.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(xp.broadcast_to(x, shape) for x in arrays)


@composite
def meshgrid(xp: Any, *arrays: Any, indexing: str = "xy") -> tuple[Any, ...]:
    grids = xp.meshgrid(*(xp.arange(x.size) for x in arrays), indexing=indexing)
    return tuple(xp.take(x, grid, axis=0) for x, grid in zip(arrays, grids, strict=True))


@composite
def stack(xp: Any, arrays: Sequence[Any], /, axis: int = 0) -> Any:
    return xp.concat([xp.expand_dims(x, axis=axis) for x in arrays], axis=axis)


@composite
def unstack(xp: Any, x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(x[along(axis, position)] for position in range(x.shape[axis]))


@composite
def repeat(xp: Any, x: Any, repeats: Any, /, axis: int | None = None) -> Any:
    if axis is None:
        x, axis = xp.reshape(x, (-1,)), 0
    return xp.take(x, xp.repeat(xp.arange(x.shape[axis]), read(repeats)), axis=axis)


@composite
def tile(xp: Any, x: Any, repetitions: Sequence[int], /) -> Any:
    extra = len(repetitions) - x.ndim
    pairs = list(zip((*[1] * -extra, *repetitions), (*[1] * extra, *x.shape), strict=True))
    spread = xp.reshape(x, tuple(n for _, size in pairs for n in (1, size)))
    copies = xp.broadcast_to(spread, tuple(n for pair in pairs for n in pair))
    return xp.reshape(copies, tuple(times * size for times, size in pairs), copy=True)


@composite
def take_along_axis(xp: Any, x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    if indices.ndim != x.ndim:
        raise ValueError("`indices` and `x` must have the same number of dimensions")
    key = list(xp.ix_(*map(xp.arange, x.shape)))
    key[axis] = indices
    return getitem(xp, x, tuple(key))


@composite
def sort(xp: Any, x: Any, /, *, axis: int = -1, **options: Any) -> Any:
    return xp.take_along_axis(x, xp.argsort(x, axis=axis, **options), axis=axis)


# Arithmetic


@composite
def diff(
    xp: Any, x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    if n and (prepend is not None or append is not None):
        x = xp.concat([part for part in (prepend, x, append) if part is not None], axis=axis)
    subtract = xp.not_equal if x.dtype == bool else xp.subtract
    for _ in range(n):
        x = subtract(x[along(axis, slice(1, None))], x[along(axis, slice(-1))])
    return x


@composite
def vecdot(xp: Any, x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    x1, x2 = xp.moveaxis(x1, axis, -1), xp.moveaxis(x2, axis, -1)
    return xp.call("vecdot", x1, x2)


@composite
def tensordot(xp: Any, x1: Any, x2: Any, /, axes: Any = 2) -> Any:
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes

    def matrix(x: Any, summed: Any) -> tuple[Any, list[int], list[int]]:
        summed = normalize_axis_tuple(summed, x.ndim)
        kept = [axis for axis in range(x.ndim) if axis not in summed]
        outer, inner = ([x.shape[axis] for axis in part] for part in (kept, summed))
        moved = xp.permute_dims(x, (*kept, *summed))
        return xp.reshape(moved, (math.prod(outer), math.prod(inner))), outer, inner

    (a, rows, inner), (b, columns, other) = matrix(x1, pair[0]), matrix(x2, pair[1])
    if inner != other:
        raise ValueError(f"tensordot sums over axes of different sizes: {inner} and {other}")
    return xp.reshape(a @ xp.matrix_transpose(b), (*rows, *columns))


# Results whose shape depends on the values


@composite
def nonzero(xp: Any, x: Any, /) -> Any:
    return xp.nonzero(read(x))


def _unique(name: str) -> Callable[..., Any]:
    def unique(xp: Any, x: Any, /) -> Any:
        found = xp.unique_all(read(x))
        values = xp.take(xp.reshape(x, (-1,)), found.indices, axis=0)
        return (
            values if name == "unique_values" else xp.plain(name)(read(x))._replace(values=values)
        )

    return unique


def _on_dtypes(name: str) -> Callable[..., Any]:
    return lambda xp, *args: xp.plain(name)(*map(concrete, args))


COMPOSITES |= {
    f"unique_{n}": _unique(f"unique_{n}") for n in ("all", "counts", "inverse", "values")
}
COMPOSITES |= {n: _on_dtypes(n) for n in ("can_cast", "finfo", "iinfo", "result_type")}
