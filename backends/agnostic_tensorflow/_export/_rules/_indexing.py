"""Slices, gathers and scatters."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from agnostic.port._internal import Node, noted
from agnostic_tensorflow._export._emitter import WHOLE
from agnostic_tensorflow._export._lengths import product
from agnostic_tensorflow._export._lowering import PATTERNS, RULES, GraphLowering, Match, lowers
from agnostic_tensorflow._export._values import (
    HostTensor,
    LookupTable,
    NeedsValues,
    NotLowered,
    Value,
    entries,
    sizes,
)


@lowers("StridedSlice")
def _strided_slice(t: GraphLowering, x: Value, *bounds: Value, op: Any) -> Node:
    def flagged(mask: str, at: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> at & 1)

    key: list[Any] = []
    spans = zip(_scalars(t, bounds[0]), _scalars(t, bounds[1]), t.static(bounds[2]), strict=True)
    for at, (start, stop, step) in enumerate(spans):
        if flagged("ellipsis", at) or flagged("new_axis", at):
            key.append(... if flagged("ellipsis", at) else None)
        elif flagged("shrink_axis", at):
            key.append(start)
        else:
            ends = None if flagged("begin", at) else start, None if flagged("end", at) else stop
            moving = any(isinstance(n, Node) for n in ends)
            key.append(_window(t, *ends, step) if moving else slice(*ends, step))
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = [WHOLE] * (x.ndim - sum(item not in (None, ...) for item in key))
    for at in reversed(range(len(key))):
        if isinstance(positions := key[at], Node):
            x = t.take(x, positions, sum(item is not None for item in key[:at]))
            key[at : at + 1] = [WHOLE] * positions.ndim
    return t.subscript(x, key)


def _window(t: GraphLowering, start: Any, stop: Any, step: int) -> Node:
    """The positions of ``start : start + n``, where only `start` depends on values."""
    added = isinstance(stop, Node) and stop.op == "xp.add" and stop.args[0] is start
    if not added or isinstance(n := stop.args[1], Node) or step != 1:
        raise NeedsValues("with bounds that depend on values")
    return noted(t.arange(n, start.dtype) + start, (n,), start.dtype)


def _scalars(t: GraphLowering, x: Value) -> list[Any]:
    """The entries of a vector, as numbers and sizes where they are known."""
    if isinstance(x, HostTensor):
        return entries(x)
    return [t.row(x, at) for at in range(x.shape[0])]


@lowers("Slice")
def _slice(t: GraphLowering, x: Value, starts: Value, lengths: Value) -> Value:
    for axis, (start, n) in enumerate(zip(_scalars(t, starts), sizes(lengths), strict=True)):
        if not isinstance(start, Node):
            n = x.shape[axis] - start if n == -1 else n
            t.lengths.ordered(start + n, x.shape[axis])
            x = t.part(x, axis, start, n)
        elif n == -1:
            raise NeedsValues("with a length that depends on values")
        elif n != x.shape[axis]:
            x = t.take(x, noted(t.arange(n, start.dtype) + start, (n,), start.dtype), axis)
    return x


@lowers("XlaDynamicUpdateSlice")
def _update_slice(t: GraphLowering, x: Value, update: Value, starts: Value) -> Node:
    """A block that would stick out is moved inside."""
    inside = t.g.full((), True, "bool")
    for axis, start in enumerate(_scalars(t, starts)):
        if (n := update.shape[axis]) == x.shape[axis]:
            continue
        start = t.cast(HostTensor.of(start, starts.dtype), "int32")
        offsets = t.arange(x.shape[axis]) - t.g.xp.clip(start, 0, x.shape[axis] - n)
        update = t.take(
            update, noted(t.g.xp.clip(offsets, 0, n - 1), [x.shape[axis]], "int32"), axis
        )
        inside &= ((offsets >= 0) & (offsets < n))[(slice(None), *[None] * (x.ndim - 1 - axis))]
    return t.like(t.g.xp.where(inside, t.node(update), t.node(x)), x)


def gather(t: GraphLowering, x: Value, indices: Value, axis: int, batch_dims: int) -> Node:
    """`tf.gather`, where a negative index is an error."""
    axis, count = axis % x.ndim, batch_dims + indices.ndim * (batch_dims < 0)
    if isinstance(indices, HostTensor) and not indices.ndim:
        return t.row(x, t.operand(indices), axis)
    if not count and not axis and x.ndim == 2 and "float" in x.dtype:
        found = t.g.nn.embedding(t.node(indices), t.node(x))
        return noted(found, (*indices.shape, x.shape[1]), x.dtype)
    if not count:
        return t.take(x, indices, axis)
    found = _indexed(t, t.move(x, axis, count), [t.node(indices)], count)
    last, between = indices.ndim, range(indices.ndim, indices.ndim + axis - count)
    order = [*range(count), *between, *range(count, last), *range(between.stop, found.ndim)]
    return t.permute(found, order)


def _indexed(t: GraphLowering, x: Value, indices: list[Node], batch_dims: int) -> Node:
    """`x` at `indices`, whose first axes are those of `x`."""
    shape, leading = list(indices[0].shape), []
    for axis in range(batch_dims):
        shape[axis] = t.lengths.same(shape[axis], x.shape[axis])
        leading.append(t.reshape(t.arange(shape[axis]), (-1, *[1] * (len(shape) - 1 - axis))))
    found = t.g.call("index", t.node(x), (*leading, *indices))
    return noted(found, (*shape, *x.shape[batch_dims + len(indices) :]), x.dtype)


def _coordinates(t: GraphLowering, indices: Value) -> list[Node]:
    indices, count = t.node(indices), t.lengths.fixed(indices.shape[-1])
    return [t.row(indices, at, indices.ndim - 1) for at in range(count)]


def _scattered(t: GraphLowering, x: Value, indices: Value, values: Value, add: bool) -> Node:
    places = _coordinates(t, indices)
    return t.like(t.g.call("index_put", t.node(x), places, t.node(values), add), x)


RULES.update(
    GatherV2=lambda t, x, i, axis, *, batch_dims: gather(t, x, i, t.static(axis), batch_dims),
    GatherNd=lambda t, x, indices: _indexed(t, x, _coordinates(t, indices), 0),
    ScatterNd=lambda t, indices, values, shape: _scattered(
        t, t.g.full(sizes(shape), 0, values.dtype), indices, values, True
    ),
    TensorScatterAdd=lambda t, x, indices, values: _scattered(t, x, indices, values, True),
    TensorScatterUpdate=lambda t, x, indices, values: _scattered(t, x, indices, values, False),
)


@lowers("ReverseSequence")
def _reverse_sequence(
    t: GraphLowering, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int
) -> Node:
    order = [batch_dim % x.ndim, seq_dim % x.ndim]
    order += [axis for axis in range(x.ndim) if axis not in order]
    x, ends = t.permute(x, order), t.cast(lengths, "int32")[:, None]
    steps = t.arange(x.shape[1])
    positions = noted(t.g.xp.where(steps < ends, ends - 1 - steps, steps), x.shape[:2], "int32")
    return t.permute(_indexed(t, x, [positions], 1), np.argsort(order).tolist())


@lowers("LookupTableFindV2")
def _look_up(t: GraphLowering, table: LookupTable, x: Value, default: Value, *, op: Any) -> Node:
    """A binary search in what the table holds now."""
    dtypes = {"Tkeys": op.inputs[1].dtype, "Tvalues": op.outputs[0].dtype}
    if tf.string in dtypes.values():
        raise NotLowered("of text")
    keys, values = map(
        np.asarray, tf.raw_ops.LookupTableExportV2(table_handle=table.handle, **dtypes)
    )
    if values.ndim != 1 or not keys.size:
        raise NotLowered("in a table that is empty, or holds vectors")
    if np.any(keys != keys.astype(np.int32)):  # JAX would wrap them, and lose their order
        raise NotLowered("with keys of more than 32 bits")
    xp, order, flat = t.g.xp, np.argsort(keys), t.reshape(x, (-1,))
    known, found = t.g.constant(keys[order]), t.g.constant(values[order])
    at = xp.clip(xp.searchsorted(known, flat), 0, keys.size - 1)
    y = xp.where(xp.equal(xp.take(known, at), flat), xp.take(found, at), t.reshape(default, (-1,)))
    return t.reshape(t.like(y, flat, found.dtype), x.shape)


@lowers("UnsortedSegmentSum")
def _segment_sum(t: GraphLowering, x: Value, ids: Value, count: Value) -> Node:
    """Rows with a negative id go to one more segment, which is dropped."""
    rest, n = x.shape[ids.ndim :], sizes(count)
    rows, ids = t.reshape(x, (product(ids.shape), product(rest))), t.reshape(ids, (-1,))
    sums = t.g.special.scatter_add(rows, t.g.xp.where(ids < 0, n, ids), n + 1)
    return t.reshape(t.part(noted(sums, (n + 1, rows.shape[1]), x.dtype), 0, 0, n), (n, *rest))


@lowers("OneHot")
def _one_hot(
    t: GraphLowering, ids: Value, depth: Value, on: Value, off: Value, *, axis: int
) -> Node:
    hot = t.g.xp.equal(t.node(ids)[..., None], t.arange(sizes(depth), ids.dtype))
    found = t.g.xp.where(hot, t.node(on), t.node(off))
    return t.move(noted(found, (*ids.shape, sizes(depth)), on.dtype), -1, axis)


@lowers("DenseBincount")
def _bincount(
    t: GraphLowering, ids: Value, size: Value, weights: Value, *, binary_output: bool, out: str
) -> Node:
    if weights.shape != (0,):
        raise NotLowered("with weights")
    hot = t.g.xp.equal(t.node(ids)[..., None], t.arange(sizes(size), ids.dtype))
    found = t.g.call("xp.max" if binary_output else "xp.sum", t.g.cast(hot, "int32"), axis=-2)
    return t.cast(noted(found, (*ids.shape[:-1], sizes(size)), None), out)


def _pinned(t: GraphLowering, op: Any) -> Match | None:
    """``min(n, max(n, x))``, which is how `tf.math.bincount` is given its length."""
    most, raised = op.inputs[0], op.inputs[1].op
    if raised.type != "Maximum" or not most.dtype.is_integer or op.outputs[0].shape.rank != 0:
        return None
    n, least = map(tf.get_static_value, (most, raised.inputs[0]))
    return (RULES["Identity"], [most]) if n is not None and n == least else None


PATTERNS["Minimum"] = _pinned
