"""Moving the axes of nodes, with their shapes noted.

A jaxpr spells out every broadcast and transpose. These functions look at the call that made their
operand, so that the graph keeps only those that it needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from agnostic.port._internal import Builder, DType, Node, formula, noted

Shape = tuple[Any, ...]
"""Of integers and `Size`s."""
Rule = Callable[..., Any]
"""``rule(out, *operands, **params)`` gives the node, or the nodes, for one primitive."""


class Target(NamedTuple):
    """Where a rule emits, and what its first result must be."""

    g: Builder
    shape: Shape
    dtype: str


class NoPortableForm(Exception):
    """A rule cannot express this use of its primitive. The text says which use that is."""


def is_float(dtype: str) -> bool:
    return "float" in dtype


def like(x: Node, result: Node) -> Node:
    """`result`, noted as having the shape and dtype of `x`."""
    return noted(result, x.shape, x.dtype)


def number(x: Node) -> Any:
    """The number or `Size` that fills `x`, or None if that is known only when the model runs."""
    return x.args[1] if x.op == "xp.full" else None


def arange(g: Builder, length: Any) -> Node:
    return noted(g.xp.arange(length, dtype=DType("int32")), (length,), "int32")


def axis_argument(x: Node, axes: Sequence[int]) -> Any:
    """One axis is counted from the end, which stays right when leading ones are dropped."""
    return axes[0] - x.ndim if len(axes) == 1 else tuple(axes)


def others(count: int, axes: Iterable[int]) -> list[int]:
    """The axes of `count` that are not among `axes`."""
    return sorted(set(range(count)) - set(axes))


def lengths(x: Node, axes: Iterable[int]) -> Shape:
    return tuple([x.shape[axis] for axis in axes])


def permuted(x: Node, order: Sequence[int]) -> Node:
    if x.op == "xp.permute_dims":
        x, order = x.args[0], [x.args[1][axis] for axis in order]
    if list(order) == list(range(x.ndim)):
        return x
    if number(x) is not None:
        return x.builder.full(lengths(x, order), number(x), x.dtype)
    return noted(x.builder.xp.permute_dims(x, order), lengths(x, order), x.dtype)


def unpermuted(x: Node, order: Sequence[int]) -> Node:
    """`x`, with its axis `i` moved to `order[i]`."""
    return permuted(x, sorted(range(x.ndim), key=order.__getitem__))


def expanded(x: Node, axes: Sequence[int]) -> Node:
    """`x` with axes of length 1, which are `axes` of the result. Leading ones are added last."""
    ndim = x.ndim + len(axes)
    leading = min(others(ndim + 1, axes))
    for axis in [*(at - ndim for at in sorted(axes, reverse=True) if at > leading), *[0] * leading]:
        shape = list(x.shape)
        shape.insert(axis % (x.ndim + 1), 1)
        x = noted(x.builder.xp.expand_dims(x, axis=axis), shape, x.dtype)
    return x


def reshaped(x: Node, shape: Sequence[Any]) -> Node:
    shape = tuple(shape)
    while x.shape != shape and x.op in ("xp.reshape", "xp.expand_dims"):
        x = x.args[0]
    if x.shape == shape:
        return x
    if number(x) is not None:
        return x.builder.full(shape, number(x), x.dtype)
    added: list[int] = []
    for axis, length in enumerate(shape):
        if x.shape[axis - len(added) :][:1] != (length,):
            added.append(axis)
    if all(shape[axis] == 1 for axis in added) and len(shape) - len(added) == x.ndim:
        return expanded(x, added)
    return noted(x.builder.xp.reshape(x, shape), shape, x.dtype)


def broadcast(x: Node, shape: Sequence[Any]) -> Node:
    if x.shape == tuple(shape):
        return x
    if number(x) is not None:
        return x.builder.full(shape, number(x), x.dtype)
    x, added = compact(x), len(shape) - compact(x).ndim
    if (*[1] * added, *x.shape) == tuple(shape):
        return expanded(x, range(added))
    return noted(x.builder.xp.broadcast_to(x, tuple(shape)), shape, x.dtype)


def compact(x: Node) -> Node:
    """`x` as it was before it was broadcast, for an operation that broadcasts by itself."""
    while x.op == "xp.broadcast_to" or (x.op == "xp.expand_dims" and x.kwargs["axis"] == 0):
        x = x.args[0]
    return x.builder.full((), number(x), x.dtype) if x.ndim and number(x) is not None else x


def common_shape(operands: Iterable[Node]) -> Shape:
    shapes = [x.shape[::-1] for x in operands]
    axes = ([s[at] for s in shapes if at < len(s)] for at in range(max(map(len, shapes))))
    return tuple([next((n for n in found if n != 1), 1) for found in axes])[::-1]


def sliced(x: Node, starts: Sequence[Any], shape: Sequence[Any], steps: Any = None) -> Node:
    """The part of `x` that has `shape` and begins at `starts`."""
    key = []
    for whole, start, n, step in zip(x.shape, starts, shape, steps or [1] * x.ndim, strict=True):
        stop = start + n * step
        ends = (
            None if start == 0 else start,
            None if whole == stop or (step, start) == (1, whole - n) else stop,
        )
        key.append(slice(*ends, None if step == 1 else step))
    while key and key[-1] == slice(None):
        key.pop()
    return noted(x[tuple(key)], shape, x.dtype) if key else x


def replaced(shape: Sequence[Any], axis: int, length: Any) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def along(x: Node, axis: int, start: Any, length: Any, step: Any = 1) -> Node:
    """`sliced`, on one axis."""
    starts, steps = replaced([0] * x.ndim, axis, start), replaced([1] * x.ndim, axis, step)
    return sliced(x, starts, replaced(x.shape, axis, length), steps)


def padded(x: Node, fill: Node, margins: Sequence[Sequence[Any]]) -> Node:
    """As `lax.pad`: for each axis, how many go before, after and between. Negative ones cut."""
    g = x.builder
    for axis, (low, high, between) in enumerate(margins):
        n = x.shape[axis]
        if between != 0:
            x = expanded(x, [axis + 1])
            gaps = broadcast(fill, replaced(x.shape, axis + 1, between))
            spread = replaced(x.shape[: axis + 1] + x.shape[axis + 2 :], axis, n * (between + 1))
            x = noted(g.xp.reshape(g.xp.concat([x, gaps], axis=axis + 1), spread), spread, x.dtype)
            high, n = high - between, spread[axis]
        if (low, high) != (0, 0) and is_float(x.dtype) and number(fill) is not None:
            y = g.nn.pad(x, (*[0, 0] * (x.ndim - 1 - axis), low, high), value=number(fill))
            x = noted(y, replaced(x.shape, axis, low + n + high), x.dtype)
        elif (low, high) != (0, 0):
            before, after, cut = (formula("max({}, 0)", k) for k in (low, high, -low))
            blocks = [broadcast(fill, replaced(x.shape, axis, k)) for k in (before, after)]
            parts = [*blocks[: before != 0], x, *blocks[1:] * (after != 0)]
            whole = replaced(x.shape, axis, before + n + after)
            x = noted(g.xp.concat(parts, axis=axis), whole, x.dtype) if len(parts) > 1 else x
            if (before, after) != (low, high):
                x = along(x, axis, cut, low + n + high)
    return x


def merged(x: Node, *groups: Sequence[int]) -> Node:
    """`x` with one axis for each group of its axes."""
    shape = [math.prod(lengths(x, group)) for group in groups]
    return reshaped(permuted(x, [axis for group in groups for axis in group]), shape)
