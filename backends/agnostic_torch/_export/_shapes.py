"""PyTorch's operations that make, rearrange, index and write arrays."""

from __future__ import annotations

import itertools
import math
from typing import Any

from agnostic.port._internal import DType, Node, formula, noted
from agnostic_torch._export._table import LOWERINGS, AtenCall, along, lowers

END = 2**62
"""PyTorch writes an open end of a slice as a number beyond this."""


def _filled(c: AtenCall, value: Any) -> Node:
    if isinstance(value, Node):
        return c.spread(c.cast(value))
    return c.g.full(c.shape, c.cast(value), c.dtype)


for _names, _function in {
    "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided "
    "empty_permuted": lambda c, *args, **_: _filled(c, 0),
    "ones ones_like new_ones": lambda c, *args, **_: _filled(c, 1),
    "full full_like new_full fill scalar_tensor": lambda c, *args, **_: _filled(c, args[-1]),
    "alias clone contiguous lift_fresh lift_fresh_copy to _to_copy type_as positive resolve_conj "
    "resolve_neg prims::convert_element_type": lambda c, x, *args, **_: c.cast(x),
    "expand expand_as broadcast_to": lambda c, x, *args, **_: c.spread(x),
}.items():
    lowers(_names)(_function)

LOWERINGS.update(
    copy=lambda c, x, source, non_blocking=False: _filled(c, source),
    detach=lambda c, x: c.g.call("stop_gradient", x) if "float" in x.dtype else x,
    eye=lambda c, *args, **_: c.xp.eye(*c.shape, dtype=DType(c.dtype)),
    unsqueeze=lambda c, x, dim: c.xp.expand_dims(x, axis=dim),
    permute=lambda c, x, dims: c.xp.permute_dims(x, [dim % x.ndim for dim in dims]),
    t=lambda c, x: _transpose(c, x, 0, -1),
    flip=lambda c, x, dims: c.xp.flip(x, axis=tuple(dims)) if dims and x.ndim else x,
    roll=lambda c, x, shifts, dims=(): c.xp.roll(
        x, shifts if dims else shifts[0], axis=dims or None
    ),
    repeat=lambda c, x, repeats: c.xp.tile(x, repeats),
    stack=lambda c, xs, dim=0: c.xp.stack([c.cast(x) for x in xs], axis=dim),
    select=lambda c, x, dim, index: along(x, dim, index),
    unbind=lambda c, x, dim=0: [along(x, dim, at) for at in range(len(c.results))],
    tril=lambda c, x, diagonal=0: c.xp.tril(x, k=diagonal),
    triu=lambda c, x, diagonal=0: c.xp.triu(x, k=diagonal),
)


@lowers("arange")
def _arange(c: AtenCall, *bounds: Any, **options: Any) -> Node:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    x = c.arange(c.shape[0], dtype=c.dtype if "int" in c.dtype else "int32")
    if "float" in c.dtype:
        x = c.cast(x, "float64" if c.dtype == "float64" else "float32")
    dtype = x.dtype or c.dtype
    x = x if step == 1 else x * c.cast(step, dtype)
    return c.cast(noted(x if start == 0 else x + c.cast(start, dtype), c.shape, dtype))


@lowers("linspace")
def _linspace(c: AtenCall, start: Any, end: Any, steps: Any, **options: Any) -> Node:
    if isinstance(start, Node) or isinstance(end, Node) or "float" not in c.dtype:
        raise NotImplementedError
    return c.xp.linspace(start, end, steps, dtype=DType(c.dtype))


@lowers("view _unsafe_view reshape view_as reshape_as flatten unflatten squeeze")
def _reshape(c: AtenCall, x: Node, *args: Any) -> Node:
    if c.dtype != x.dtype and args and isinstance(args[0], str):
        raise NotImplementedError  # the same bits as another dtype
    return x if x.shape == c.shape else c.xp.reshape(x, c.shape)


@lowers("prims::broadcast_in_dim")
def _broadcast(c: AtenCall, x: Node, shape: Any, dims: Any) -> Node:
    lengths = dict(zip(dims, x.shape, strict=True))
    return c.spread(c.xp.reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))]))


@lowers("transpose")
def _transpose(c: AtenCall, x: Node, first: int, second: int) -> Node:
    if x.ndim < 2:
        return x
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return c.xp.permute_dims(x, order)


@lowers("cat concat")
def _concat(c: AtenCall, xs: list[Node], dim: int = 0) -> Node:
    parts = [c.cast(x) for x in xs if 0 not in x.shape]
    return c.xp.concat(parts, axis=dim) if parts[1:] else parts[0] if parts else _filled(c, 0)


def _range(start: Any = None, end: Any = None, step: Any = 1) -> slice:
    end = None if isinstance(end, int) and end >= END else end
    return slice(None if start == 0 else start, end, None if step == 1 else step)


@lowers("slice")
def _slice(c: AtenCall, x: Node, dim: int = 0, *bounds: Any) -> Node:
    return x if c.shape == x.shape else along(x, dim, _range(*bounds))


@lowers("split split_with_sizes chunk")
def _split(c: AtenCall, x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    ends = itertools.accumulate((part.shape[dim] for part in c.results), initial=0)
    return [along(x, dim, _range(*bounds)) for bounds in itertools.pairwise(ends)]


@lowers("slice_scatter")
def _put_slice(c: AtenCall, x: Node, values: Node, dim: int = 0, *bounds: Any) -> Node:
    if values.shape == x.shape:
        return values
    return c.g.call("slice_put", x, values, dim % x.ndim, _range(*bounds))


@lowers("select_scatter")
def _put_one(c: AtenCall, x: Node, values: Node, dim: int, index: Any) -> Node:
    start = formula("{} % {}", index, x.shape[dim])
    return _put_slice(c, x, c.xp.expand_dims(values, axis=dim % x.ndim), dim, start, start + 1)


@lowers("repeat_interleave")
def _repeat(
    c: AtenCall, x: Node, repeats: Any, dim: Any = None, *, output_size: Any = None
) -> Node:
    if isinstance(repeats, Node):
        raise NotImplementedError
    return c.xp.repeat(x, repeats, axis=dim)


@lowers("unfold")
def _windows(c: AtenCall, x: Node, dim: int, size: Any, step: Any) -> Node:
    dim = dim % x.ndim
    places = c.arange(c.shape[dim], 1) * step + c.arange(size)
    taken = c.xp.take(x, c.xp.reshape(places, (c.shape[dim] * size,)), axis=dim)
    shape = (*c.shape[: dim + 1], size, *x.shape[dim + 1 :])
    return c.xp.moveaxis(c.xp.reshape(taken, shape), dim + 1, -1)


@lowers("diagonal")
def _diagonal(c: AtenCall, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    at, moved = c.arange(c.shape[-1]), c.xp.moveaxis(x, (dim1, dim2), (0, 1))
    return c.xp.moveaxis(
        c.g.call("index", moved, (at + max(-offset, 0), at + max(offset, 0))), 0, -1
    )


# Integer arrays as indices


def _leading(c: AtenCall, x: Node, indices: Any) -> tuple[Node, list[Node], Any, int]:
    """`x` with its indexed axes first, their indices, that order, and where PyTorch puts them."""
    if any(i is not None and i.dtype in ("bool", "uint8") for i in indices):
        raise NotImplementedError
    axes = [axis for axis, i in enumerate(indices) if i is not None]
    for axis in axes:
        c.within(indices[axis], x.shape[axis])
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    moved = x if order == sorted(order) else c.xp.permute_dims(x, order)
    adjacent = axes[-1] - axes[0] == len(axes) - 1
    return moved, [i for i in indices if i is not None], order, axes[0] * adjacent


@lowers("index _unsafe_index")
def _index(c: AtenCall, x: Node, indices: list[Node | None]) -> Node:
    moved, given, _, place = _leading(c, x, indices)
    found, axes = c.g.call("index", moved, given), range(max(i.ndim for i in given))
    if not place or not axes:
        return found
    return c.xp.moveaxis(found, list(axes), [place + axis for axis in axes])


@lowers("index_put _unsafe_index_put")
def _index_put(c: AtenCall, x: Node, indices: Any, values: Node, accumulate: bool = False) -> Node:
    values, masks = c.cast(values), [(at, i) for at, i in enumerate(indices) if i is not None]
    if len(masks) == 1 and masks[0][1].dtype == "bool":
        at, mask = masks[0]
        rest = x.ndim - at - mask.ndim
        if any(n != 1 for n in values.shape[: max(values.ndim - rest, 0)]):
            raise NotImplementedError
        values = c.xp.reshape(values, values.shape[max(values.ndim - rest, 0) :])
        mask = c.xp.reshape(mask, (*mask.shape, *[1] * rest))
        return c.xp.where(mask, x + values if accumulate else values, x)
    moved, given, order, place = _leading(c, x, indices)
    count = max(i.ndim for i in given)
    rank = x.ndim - len(given) + count
    if values.ndim > rank or place:
        values = c.xp.reshape(values, (*[1] * rank, *values.shape)[len(values.shape) :])
    if place and count:
        values = c.xp.moveaxis(values, list(range(place, place + count)), list(range(count)))
    written = c.g.call("index_put", moved, given, values, accumulate)
    return (
        written if moved is x else c.xp.permute_dims(written, sorted(order, key=order.__getitem__))
    )


LOWERINGS.update(
    index_select=lambda c, x, dim, index: _index(
        c,
        x,
        [*[None] * (dim % x.ndim), index if index.ndim else noted(index[None], (1,), index.dtype)],
    ),
    scatter_add=lambda c, x, dim, index, values: _scatter(c, x, dim, index, values, reduce="add"),
    take=lambda c, x, index: c.g.call("index", c.xp.reshape(x, (math.prod(x.shape),)), (index,)),
)


def _cropped(x: Node, index: Node, dim: int | None = None) -> Node:
    """`x`, no longer than `index` along each axis but `dim`."""
    pairs = enumerate(zip(x.shape, index.shape, strict=True))
    key = tuple([slice(None if axis == dim or n == m else m) for axis, (n, m) in pairs])
    return x if all(part == slice(None) for part in key) else x[key]


@lowers("gather")
def _gather(c: AtenCall, x: Node, dim: int, index: Node, *, sparse_grad: bool = False) -> Node:
    return c.xp.take_along_axis(_cropped(x, index, dim % x.ndim), index, axis=dim)


@lowers("scatter")
def _scatter(
    c: AtenCall, x: Node, dim: int, index: Node, values: Any, *, reduce: Any = None
) -> Node:
    if reduce not in (None, "add"):
        raise NotImplementedError
    grid = [c.arange(n, index.ndim - 1 - axis) for axis, n in enumerate(index.shape)]
    grid[dim] = index
    values = _cropped(values, index) if isinstance(values, Node) else c.array(values)
    return c.g.call("index_put", x, grid, values, reduce == "add")


@lowers("scatter_reduce")
def _scatter_sum(
    c: AtenCall,
    x: Node,
    dim: int,
    index: Node,
    values: Node,
    reduce: str,
    include_self: bool = True,
) -> Node:
    if reduce not in ("sum", "mean"):
        raise NotImplementedError
    start = x if include_self else _scatter(c, x, dim, index, 0)
    total = _scatter(c, start, dim, index, values, reduce="add")
    if reduce == "sum":
        return total
    counts = _scatter(c, _filled(c, include_self), dim, index, 1, reduce="add")
    counts = c.xp.maximum(counts, c.array(1))
    return total / counts if "float" in c.dtype else total // counts


@lowers("masked_scatter")
def _masked_scatter(c: AtenCall, x: Node, mask: Node, source: Node) -> Node:
    mask, flat = c.spread(mask), c.xp.reshape(source, (math.prod(source.shape),))
    counted = c.xp.reshape(c.cast(mask, "int32"), (math.prod(c.shape),))
    places = (c.xp.cumulative_sum(counted, axis=0, dtype=DType("int32")) - 1) * counted
    return c.xp.where(mask, c.xp.reshape(c.g.call("index", flat, (places,)), c.shape), x)
