"""Operations that make arrays, measure them, or rearrange their entries."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import tensorflow as tf

from agnostic.port._internal import DType, Node, formula, noted
from agnostic_tensorflow._export._emitter import WHOLE
from agnostic_tensorflow._export._lengths import never_negative, product, simplified
from agnostic_tensorflow._export._lowering import MISSING, RULES, GraphLowering, lowers
from agnostic_tensorflow._export._values import HostTensor, NotLowered, Value, sizes

RULES.update(
    BroadcastArgs=lambda t, a, b, *, out: HostTensor.of(
        list(t.lengths.broadcast(tuple(sizes(a)), tuple(sizes(b)))), out
    ),
    BroadcastTo=lambda t, x, shape: t.broadcast_to(x, sizes(shape)),
    ConcatV2=lambda t, *xs: t.concat(xs[:-1], t.static(xs[-1])),
    Const=lambda t, *, value, out: HostTensor(tf.make_ndarray(value), out),
    FakeParam=lambda t: MISSING,
    Fill=lambda t, shape, x: t.broadcast_to(x, sizes(shape)),
    OnesLike=lambda t, x: t.g.full(x.shape, np.ones((), x.dtype).item(), x.dtype),
    Pack=lambda t, *xs, axis: t.stack(xs, axis),
    Rank=lambda t, x: HostTensor.of(x.ndim, "int32"),
    Reshape=lambda t, x, shape: t.reshape(x, np.ravel(np.array(sizes(shape), object)).tolist()),
    Shape=lambda t, x, *, out: HostTensor.of(list(x.shape), out),
    ShapeN=lambda t, *xs, out: [HostTensor.of(list(x.shape), out) for x in xs],
    Size=lambda t, x, *, out: HostTensor.of(product(x.shape), out),
    Transpose=lambda t, x, axes: t.permute(x, t.static(axes)),
    ZerosLike=lambda t, x: t.g.full(x.shape, np.zeros((), x.dtype).item(), x.dtype),
)


@lowers("Range")
def _range(t: GraphLowering, start: Value, limit: Value, delta: Value, *, out: str) -> Node:
    first, last, step = sizes(start), sizes(limit), t.static(delta)
    if "float" in out:
        count = formula("max(ceil(({} - {}) / {}), 0)", last, first, step)
        if (first, step) == (0, 1) and (cast := re.fullmatch(r"float\(([^()]+)\)", str(last))):
            count = formula("{}", cast[1])
        steps = t.arange(count, out)
        return steps if (first, step) == (0, 1) else t.like(steps * step + first, steps)
    count = simplified((last - first + step - (1 if step > 0 else -1)) // step)
    count = count if never_negative(count) or t.lengths.ordered(0, count) else 0
    bounds = (last,) if (first, step) == (0, 1) else (first, last, step)
    return noted(t.g.xp.arange(*bounds, dtype=DType(out)), (count,), out)


@lowers("ExpandDims")
def _expand_dims(t: GraphLowering, x: Value, axis: Value) -> Node:
    key: list[Any] = [WHOLE] * x.ndim
    key.insert(int(np.ravel(t.static(axis))[0]) % (x.ndim + 1), None)
    return t.subscript(x, key)


@lowers("Squeeze")
def _squeeze(t: GraphLowering, x: Value, *, squeeze_dims: list[int]) -> Node:
    axes = [axis % x.ndim for axis in squeeze_dims] or [
        axis for axis, n in enumerate(x.shape) if t.lengths.decided(formula("{} == 1", n))
    ]
    t.lengths.same(1, *[x.shape[axis] for axis in axes])
    return t.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


@lowers("Unpack")
def _unpack(t: GraphLowering, x: Value, *, axis: int, num: int) -> list[Node]:
    t.lengths.same(x.shape[axis], num)
    x, axis = t.node(x), axis % x.ndim
    return [t.row(x, at, axis) for at in range(num)]


@lowers("Split")
def _split(t: GraphLowering, axis: Value, x: Value, *, num_split: int) -> list[Node]:
    each = simplified(x.shape[t.static(axis)] // num_split)
    return _split_v(t, x, HostTensor.of([each] * num_split, "int32"), axis)


@lowers("SplitV")
def _split_v(t: GraphLowering, x: Value, lengths: Value, axis: Value) -> list[Node]:
    x, at, given = t.node(x), t.static(axis), sizes(lengths)
    given = [x.shape[at] - sum(given) - 1 if n == -1 else n for n in given]
    t.lengths.same(sum(given), x.shape[at])
    return [t.part(x, at, sum(given[:count]), n) for count, n in enumerate(given)]


@lowers("Tile")
def _tile(t: GraphLowering, x: Value, multiples: Value) -> Node:
    pairs = list(zip(x.shape, sizes(multiples), strict=True))
    shape = [simplified(n * times) for n, times in pairs]
    if all(1 in pair for pair in pairs):
        return t.broadcast_to(x, shape)
    return noted(t.g.xp.tile(t.node(x), sizes(multiples)), shape, x.dtype)


@lowers("ReverseV2")
def _reverse(t: GraphLowering, x: Value, axes: Value) -> Value:
    for axis in t.static(axes):
        x = t.flip(x, axis)
    return x


@lowers("Roll")
def _roll(t: GraphLowering, x: Value, shifts: Value, axes: Value) -> Value:
    for shift, axis in zip(
        *[np.ravel(np.array(sizes(a), object)) for a in (shifts, axes)], strict=True
    ):
        x = t.like(t.g.xp.roll(t.node(x), shift, axis=axis), x)
    return x


@lowers("Pad", "PadV2")
def _pad(t: GraphLowering, x: Value, pairs: Value, value: Value | None = None) -> Node:
    return t.pad(x, sizes(pairs), 0 if value is None else sizes(value))


@lowers("MirrorPad")
def _mirror_pad(t: GraphLowering, x: Value, pairs: Value, *, mode: str) -> Value:
    if mode == "REFLECT":
        return t.pad(x, sizes(pairs), mode="reflect")
    for axis, (before, after) in enumerate(sizes(pairs)):
        if (before, after) != (0, 0):
            ends = t.part(x, axis, 0, before), t.part(x, axis, x.shape[axis] - after, after)
            x = t.concat([t.flip(ends[0], axis), x, t.flip(ends[1], axis)], axis)
    return x


@lowers("DepthToSpace", "SpaceToDepth")
def _blocks(t: GraphLowering, x: Value, *, op: Any, block_size: int, data_format: str) -> Node:
    if data_format != "NHWC":
        raise NotLowered(f"in {data_format}")
    (rows, height, width, depth), k = x.shape, block_size
    if op.type == "DepthToSpace":
        split, shape = (height, width, k, k, -1), (height * k, width * k, depth // k**2)
    else:
        split, shape = (height // k, k, width // k, k, depth), (height // k, width // k, -1)
    return t.reshape(t.permute(t.reshape(x, (rows, *split)), (0, 1, 3, 2, 4, 5)), (rows, *shape))


@lowers("MatrixBandPart")
def _band(t: GraphLowering, x: Value, lower: Value, upper: Value) -> Node:
    offsets, inside = t.arange(x.shape[-1]) - t.arange(x.shape[-2])[:, None], []
    for sign, bound in ((-1, sizes(lower)), (1, sizes(upper))):
        if t.lengths.ordered(0, bound):
            inside.append(offsets <= bound if sign > 0 else offsets >= simplified(-bound))
    if not inside:
        return t.node(x)
    kept = inside[0] if len(inside) == 1 else inside[0] & inside[1]
    return t.like(t.g.xp.where(kept, t.node(x), np.zeros((), x.dtype).item()), x)


@lowers("MatrixDiagV3")
def _diagonal_matrix(t: GraphLowering, x: Value, k: Value, *rest: Value) -> Node:
    rows, columns, fill = map(sizes, rest)
    if t.static(k) != 0 or (rows, columns, fill) != (-1, -1, 0):
        raise NotLowered("off the main diagonal")
    zeros = t.g.full((*x.shape, x.shape[-1]), np.zeros((), x.dtype).item(), x.dtype)
    return _set_diagonal(t, zeros, x, k)


@lowers("MatrixSetDiagV3")
def _set_diagonal(t: GraphLowering, x: Value, diagonal: Value, k: Value) -> Node:
    if t.static(k) != 0:
        raise NotLowered("off the main diagonal")
    (rows, columns), count = x.shape[-2:], diagonal.shape[-1]
    column = t.pad(diagonal, [(0, rows - count)])[..., None]
    on = t.g.xp.equal(t.arange(rows)[:, None], t.arange(columns))
    return t.like(t.g.xp.where(on, column, t.node(x)), x)


@lowers("MatrixDiagPartV3")
def _diagonal(t: GraphLowering, x: Value, k: Value, _: Value) -> Node:
    if t.static(k) != 0:
        raise NotLowered("off the main diagonal")
    rows, columns = x.shape[-2:]
    count = rows if t.lengths.ordered(rows, columns) else columns
    positions = noted(t.arange(count) * simplified(columns + 1), (count,), "int32")
    return t.take(t.reshape(x, (*x.shape[:-2], rows * columns)), positions, x.ndim - 2)
