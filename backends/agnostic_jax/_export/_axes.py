"""Primitives that rearrange axes, or reduce, accumulate or sort along them."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from agnostic.port._internal import DType, Node, noted
from agnostic_jax._export._arrays import (
    NoPortableForm,
    Rule,
    Shape,
    Target,
    along,
    arange,
    axis_argument,
    broadcast,
    expanded,
    is_float,
    like,
    number,
    others,
    padded,
    permuted,
    reshaped,
    sliced,
)
from agnostic_jax._export._elementwise import cast


def _broadcast_in_dim(out: Target, x: Node, *, broadcast_dimensions: Shape, **_: Any) -> Node:
    if number(x) is None:
        x = permuted(x, sorted(range(x.ndim), key=broadcast_dimensions.__getitem__))
        x = expanded(x, others(len(out.shape), broadcast_dimensions))
    return broadcast(x, out.shape)


def _iota(out: Target, *, dimension: int, **_: Any) -> Node:
    steps = cast(arange(out.g, out.shape[dimension]), out.dtype)
    return _broadcast_in_dim(out, steps, broadcast_dimensions=(dimension,))


def _reshape(out: Target, x: Node, *, dimensions: Shape | None = None, **_: Any) -> Node:
    return reshaped(x if dimensions is None else permuted(x, dimensions), out.shape)


def _slice(out: Target, x: Node, *, start_indices: Shape, strides: Any, **_: Any) -> Node:
    return sliced(x, start_indices, out.shape, strides)


def _split(out: Target, x: Node, *, sizes: Shape, axis: int) -> list[Node]:
    starts = itertools.accumulate(sizes, initial=0)
    return [along(x, axis, start, n) for start, n in zip(starts, sizes, strict=False)]


def _unstack(out: Target, x: Node, *, axis: int) -> list[Node]:
    return [x[(*[slice(None)] * axis, at)] for at in range(x.shape[axis])]


def _pad(out: Target, x: Node, fill: Node, *, padding_config: Any) -> Node:
    return padded(x, fill, padding_config)


def _reduce(name: str, out: Target, x: Node, *, axes: Shape, **_: Any) -> Node:
    if not axes:
        return x
    if x.dtype == "bool":
        name = {"max": "any", "min": "all"}.get(name, name)
    elif name in ("all", "any"):
        raise NoPortableForm("of integers")
    widens = name in ("sum", "prod") and not is_float(x.dtype)
    options = {"dtype": DType(x.dtype)} if widens else {}
    return out.g.call(f"xp.{name}", x, axis=axis_argument(x, axes), **options)


def _ordered(x: Node) -> Node:
    return cast(x, "int32") if x.dtype == "bool" else x


def _position(name: str, out: Target, x: Node, *, axes: Shape, **_: Any) -> Node:
    found = out.g.call(f"xp.{name}", _ordered(x), axis=axis_argument(x, axes))
    return out.g.cast(found, out.dtype)


def _cumulative(name: str, out: Target, x: Node, *, axis: int, reverse: bool) -> Node:
    xp = out.g.xp
    x = xp.flip(x, axis=axis) if reverse else x
    y = out.g.call(f"xp.cumulative_{name}", x, axis=axis, dtype=DType(out.dtype))
    return xp.flip(y, axis=axis) if reverse else y


def _running(name: str, out: Target, x: Node, *, axis: int, reverse: bool) -> Node:
    """By a scan that starts from the identity of the function `name`."""
    g, rows = out.g, permuted(x, [axis, *others(x.ndim, [axis])])
    start = g.full(rows.shape[1:], -float("inf"), x.dtype) if name == "logaddexp" else None
    if start is None:
        start = noted(rows[-1 if reverse else 0], rows.shape[1:], x.dtype)

    def step(carry: list[Node], row: list[Node]) -> tuple[list[Node], list[Node]]:
        total = g.call(f"xp.{name}", *carry, *row)
        return [total], [total]

    _, (totals,) = g.scan(step, [start], [rows], x.shape[axis], reverse)
    return g.xp.moveaxis(totals, 0, axis)


def sort(out: Target, *operands: Node, dimension: int, num_keys: int, **_: Any) -> list[Node]:
    """Stably by each key, from the last to the first."""
    xp, arrays = out.g.xp, list(operands)
    for at in reversed(range(num_keys)):
        order = xp.argsort(_ordered(arrays[at]), axis=dimension, stable=True)
        arrays = [like(x, xp.take_along_axis(x, order, axis=dimension)) for x in arrays]
    return arrays


def _top_k(out: Target, x: Node, *, k: Any, axis: int = -1, **_: Any) -> tuple[Node, ...]:
    return out.g.items(out.g.special.top_k(x, k, axis), 2)


AXES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda out, *parts, dimension: out.g.xp.concat(parts, axis=dimension),
    "dim_as_value": lambda out, *, dim: out.g.full((), dim, out.dtype),
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda out, x, *, dimensions: out.g.xp.flip(x, axis=dimensions) if dimensions else x,
    "slice": _slice,
    "sort": sort,
    "split": _split,
    "squeeze": lambda out, x, **_: reshaped(x, out.shape),
    "stack": lambda out, *parts, axis: out.g.xp.stack(parts, axis=axis),
    "tile": lambda out, x, *, reps: out.g.xp.tile(x, reps),
    "top_k": _top_k,
    "transpose": lambda out, x, *, permutation: permuted(x, permutation),
    "unstack": _unstack,
    **{f"reduce_{name}": partial(_reduce, name) for name in ("max", "min", "prod", "sum")},
    **{f"p{name}": partial(_reduce, name) for name in ("max", "min", "sum")},  # under `jax.vmap`
    "reduce_and": partial(_reduce, "all"),
    "reduce_or": partial(_reduce, "any"),
    **{name: partial(_position, name) for name in ("argmax", "argmin")},
    **{f"cum{name}": partial(_cumulative, name) for name in ("prod", "sum")},
    "cummax": partial(_running, "maximum"),
    "cummin": partial(_running, "minimum"),
    "cumlogsumexp": partial(_running, "logaddexp"),
}
