"""`ShapedBuilder`: the calls of a `Builder` that rules share, each with the shape of its result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agnostic.port._internal import Builder, DType, Node, Size, formula, noted
from agnostic_tensorflow._export._lengths import (
    Length,
    Lengths,
    never_negative,
    product,
    simplified,
)
from agnostic_tensorflow._export._values import Value, sizes

WHOLE = slice(None, None, 1)


class ShapedBuilder:
    """Its methods take nodes and host tensors, and leave out calls that would change nothing."""

    def __init__(self, g: Builder, example: Mapping[str, int]) -> None:
        self.g, self.lengths = g, Lengths(g, example)

    def node(self, x: Value) -> Node:
        """`x` as an array of the graph."""
        if isinstance(x, Node):
            return x
        if not x.is_constant:
            parts = [
                self.g.cast(n, x.dtype) if isinstance(n, Node) else self.g.full((), n, x.dtype)
                for n in x.values.flat
            ]
            return self.reshape(self.stack(parts, 0), x.shape) if x.ndim else parts[0]
        if x.values.size and np.all(x.values == x.values.flat[0]):
            return self.g.full(x.shape, _number(x.values.flat[0]), x.dtype)
        return self.g.constant(x.values)

    def operand(self, x: Value) -> Any:
        """`x` as a Python number or a size if it is one, and else as an array."""
        if isinstance(x, Node) or x.ndim or x.dtype == "bool":
            return self.node(x)
        return _number(x.values[()])

    def static(self, x: Value) -> Any:
        """The numbers in `x`, as nested lists, for what cannot follow a free axis."""
        return np.vectorize(self.lengths.fixed, [object])(np.array(sizes(x), object)).tolist()

    def like(self, result: Node, x: Value, dtype: str | None = None) -> Node:
        """`result`, noted to have the shape of `x`."""
        return noted(result, x.shape, dtype or x.dtype)

    def cast(self, x: Value, dtype: str) -> Node:
        return self.g.cast(self.node(x), dtype)

    def arange(self, length: Length, dtype: str = "int32") -> Node:
        return noted(self.g.xp.arange(length, dtype=DType(dtype)), (length,), dtype)

    def reshape(self, x: Value, shape: Sequence[Length]) -> Node:
        """One length may be -1."""
        x, given = self.node(x), tuple(map(simplified, shape))
        if -1 in given:
            left, divisors = list(x.shape), []
            for n in given:
                left.remove(n) if n in left else divisors.append(1 if n == -1 else n)
            rest = simplified(product(left) // product(divisors))
            shape = tuple([rest if n == -1 else n for n in given])
        else:
            shape = given
        self.lengths.same(product(x.shape), product(shape))
        if shape == x.shape:
            return x
        source = x.args[0] if x.op == "xp.reshape" else x
        return noted(self.g.xp.reshape(source, shape), shape, x.dtype)

    def permute(self, x: Value, axes: Sequence[int]) -> Node:
        x = self.node(x)
        shape, axes = [x.shape[axis] for axis in axes], [axis % x.ndim for axis in axes]
        if x.op == "xp.permute_dims":
            x, axes = x.args[0], [x.args[1][axis] for axis in axes]
        if axes == sorted(axes):
            return x
        return noted(self.g.xp.permute_dims(x, axes), shape, x.dtype)

    def move(self, x: Value, source: int, target: int) -> Node:
        """With the axis `source` at `target`."""
        axes = list(range(x.ndim))
        axes.insert(target % x.ndim, axes.pop(source))
        return self.permute(x, axes)

    def broadcast_to(self, x: Value, shape: Sequence[Length]) -> Node:
        shape = self.lengths.broadcast(x.shape, tuple(shape))
        if not isinstance(value := self.operand(x), Node):
            return self.g.full(shape, value, x.dtype)
        if value.op == "xp.full":
            return self.g.full(shape, value.args[1], x.dtype)
        return (
            value
            if x.shape == shape
            else noted(self.g.xp.broadcast_to(value, shape), shape, x.dtype)
        )

    def concat(self, parts: Sequence[Value], axis: int) -> Node:
        axis %= parts[0].ndim
        shape = [
            simplified(sum(lengths)) if at == axis else self.lengths.same(*lengths)
            for at, lengths in enumerate(zip(*[x.shape for x in parts], strict=True))
        ]
        joined = self.g.xp.concat([self.node(x) for x in parts], axis=axis)
        return noted(joined, shape, parts[0].dtype)

    def stack(self, parts: Sequence[Value], axis: int) -> Node:
        shape = [self.lengths.same(*n) for n in zip(*[x.shape for x in parts], strict=True)]
        shape.insert(axis := axis % (len(shape) + 1), len(parts))
        return noted(
            self.g.xp.stack([self.node(x) for x in parts], axis=axis), shape, parts[0].dtype
        )

    def flip(self, x: Value, axis: int) -> Node:
        return self.like(self.g.xp.flip(self.node(x), axis=axis), x)

    def part(self, x: Value, axis: int, start: Length, length: Length) -> Node:
        """`length` entries from `start`, which lie inside `x`."""
        x, axis, (start, length) = self.node(x), axis % x.ndim, map(simplified, (start, length))
        if length == x.shape[axis]:
            return x
        span = slice(None if start == 0 else start, simplified(start + length))
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        return noted(x[(*[slice(None)] * axis, span)], shape, x.dtype)

    def subscript(self, x: Value, key: Sequence[Any]) -> Node:
        """``x[key]`` for slices, positions and `None`, with an item for each axis."""
        x, axis, shape, items = self.node(x), 0, [], []
        for item in key:
            if isinstance(item, slice):
                if item.step < 0:
                    start, stop = [None if n is None else -1 - n for n in (item.start, item.stop)]
                    item = slice(simplified(start), simplified(stop), -item.step)
                    x = self.flip(x, axis)
                shape.append(self._count(item, x.shape[axis]))
                start, step = item.start if item.start != 0 else None, item.step
                item = slice(start, item.stop, None if step == 1 else step)
            elif item is None:
                shape.append(1)
            items.append(item)
            axis += item is not None
        while items and items[-1] == slice(None):
            items.pop()
        return noted(x[tuple(items)], shape, x.dtype) if items else x

    def row(self, x: Value, position: Length | Node, axis: int = 0) -> Node:
        """One entry along `axis`."""
        if isinstance(position, Node):
            return self.take(x, position, axis)
        return self.subscript(x, [position if at == axis else WHOLE for at in range(x.ndim)])

    def take(self, x: Value, indices: Value, axis: int) -> Node:
        """The entries at `indices` along `axis`. Negative ones count from the end."""
        shape = (*indices.shape, *x.shape[:axis], *x.shape[axis + 1 :])
        found = self.g.call("index", self.move(x, axis, 0), (self.node(indices),))
        count = indices.ndim
        order = [*range(count, count + axis), *range(count), *range(count + axis, len(shape))]
        return self.permute(noted(found, shape, x.dtype), order)

    def pad(self, x: Value, pairs: Sequence[Any], value: Any = 0, mode: str = "constant") -> Node:
        """With `(before, after)` for each of the last axes. A negative amount crops."""
        pairs = [tuple(map(simplified, pair)) for pair in pairs]
        while pairs and pairs[0] == (0, 0):
            del pairs[0]
        if not pairs:
            return self.node(x)
        shape = list(x.shape)
        for axis, (before, after) in enumerate(pairs, x.ndim - len(pairs)):
            shape[axis] = simplified(shape[axis] + before + after)
        options = {"mode": mode} if mode != "constant" else {"value": value} if value != 0 else {}
        amounts = [n for pair in reversed(pairs) for n in pair]
        return noted(self.g.nn.pad(self.node(x), amounts, **options), shape, x.dtype)

    def _count(self, span: slice, length: Length) -> Length:
        """How many entries a slice has. Whether a size is in range is decided by the example."""

        def position(n: Any, default: Length, *, may_exceed: bool) -> Length:
            if n is None:
                return default
            back = not self.lengths.ordered(0, n)
            reach = simplified(-n) if back else n
            if isinstance(n, Size) or back == may_exceed or never_negative(length - reach):
                reach = reach if self.lengths.ordered(reach, length) else length
            else:
                reach = formula("min({}, {})", reach, length)
            return simplified(length - reach) if back else reach

        start = position(span.start, 0, may_exceed=False)
        stop = position(span.stop, length, may_exceed=True)
        if not self.lengths.ordered(start, stop):
            return 0
        return simplified((stop - start + span.step - 1) // span.step)


def _number(x: Any) -> Any:
    """A NumPy scalar as the shortest Python number that rounds to it."""
    if isinstance(x, np.floating) and math.isfinite(x):
        return float(str(x))
    return x.item() if isinstance(x, np.generic) else x
