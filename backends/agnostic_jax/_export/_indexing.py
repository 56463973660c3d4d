"""Gather, scatter and dynamic slices.

All of them address windows of an array. Where a window would stick out, JAX moves it inside, or
else reads a fill value and drops the write. So no index that reaches a backend is out of range.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from agnostic.port._internal import Node, formula, noted
from agnostic_jax._export._arrays import (
    NoPortableForm,
    Rule,
    Shape,
    Target,
    along,
    arange,
    broadcast,
    common_shape,
    compact,
    expanded,
    is_float,
    lengths,
    like,
    number,
    others,
    padded,
    permuted,
    replaced,
    reshaped,
    sliced,
    unpermuted,
)
from agnostic_jax._export._elementwise import apply, cast, compare, where


class _Windows:
    """A window of `sizes` in `x` for each position in `batch`, where `starts` broadcast to that.

    What is read or written has the axes of `batch`, and then those of `x` in `order`, less the
    leading ones along which a window has one entry.
    """

    def __init__(self, x: Node, starts: Mapping[int, Node], sizes: Shape, batch: Shape) -> None:
        self._x, self._sizes, self._batch = x, sizes, batch
        axes = [at for at in range(x.ndim) if at in starts or sizes[at] != x.shape[at]] or [0]
        axes.sort(key=lambda axis: sizes[axis] != 1)
        self.order = [*axes, *others(x.ndim, axes)]
        self._points = [sizes[axis] for axis in axes].count(1)
        self.shape = (*batch, *[sizes[axis] for axis in self.order[self._points :]])
        self.inside: Node | None = None
        """Whether each window was inside as given, or None if all were."""
        self.indices = [self._index(axis, starts.get(axis), axes[self._points :]) for axis in axes]

    def _index(self, axis: int, start: Node | None, spans: list[int]) -> Node:
        g, last = self._x.builder, self._x.shape[axis] - self._sizes[axis]
        start = g.full((), 0, "int32") if start is None else compact(start)
        start = start if start.dtype == "int64" else cast(start, "int32")
        if not (number(start) == 0 or (start.op == "xp.arange" and start.args[0] == last + 1)):
            moved = like(start, g.xp.clip(start, 0, last))
            fits = compare("equal", start, moved)
            self.inside = (
                fits if self.inside is None else apply("xp.logical_and", self.inside, fits)
            )
            start = moved
        start = _with_trailing(start, len(spans))
        if axis not in spans:
            return start
        steps = cast(arange(g, self._sizes[axis]), start.dtype)
        return apply("xp.add", start, _with_trailing(steps, len(spans) - 1 - spans.index(axis)))

    def _all_indices(self) -> list[Node]:
        """The indices, which broadcast to one for each row that is addressed."""
        rows = self.shape[: len(self._batch) + len(self.indices) - self._points]
        first, *rest = self.indices
        return [first if common_shape(self.indices) == rows else broadcast(first, rows), *rest]

    def read(self, x: Node) -> Node:
        g, table, indices = x.builder, permuted(x, self.order), self._all_indices()
        if len(indices) == 1 and x.ndim == 2 and is_float(x.dtype):
            return noted(g.nn.embedding(*indices, table), self.shape, x.dtype)
        return noted(g.call("index", table, indices), self.shape, x.dtype)

    def where_inside(self, x: Node, y: Any) -> Node:
        if self.inside is None:
            return x
        inside = _with_trailing(self.inside, len(self.shape) - len(self._batch))
        return broadcast(where(inside, x, y), self.shape)

    def added(self, x: Node, values: Node) -> Node:
        table, values = permuted(x, self.order), self.where_inside(values, 0)
        total = x.builder.call("index_put", table, self._all_indices(), values, accumulate=True)
        return unpermuted(like(table, total), self.order)

    def written(self, x: Node, values: Node) -> Node:
        """What is dropped goes to one more row, which is then cut off."""
        g, table, (first, *rest) = x.builder, permuted(x, self.order), self._all_indices()
        count = table.shape[0]
        if self.inside is not None:
            inside = _with_trailing(self.inside, len(self.indices) - self._points)
            first = broadcast(where(inside, first, count), common_shape([inside, first]))
            table = padded(table, g.full((), 0, x.dtype), [(0, 1, 0)])
        table = like(table, g.call("index_put", table, [first, *rest], values))
        return unpermuted(along(table, 0, 0, count), self.order)

    def from_windows(self, y: Node, dropped: Sequence[int], places: Sequence[int]) -> Node:
        """`y` as JAX lays it out: without the axes `dropped`, and with the others at `places`."""
        shape, order = self._layout(dropped, places)
        return unpermuted(reshaped(y, shape), order)

    def to_windows(self, y: Node, dropped: Sequence[int], places: Sequence[int]) -> Node:
        return reshaped(permuted(y, self._layout(dropped, places)[1]), self.shape)

    def _layout(self, dropped: Sequence[int], places: Sequence[int]) -> tuple[Shape, list[int]]:
        place = dict(zip(others(self._x.ndim, dropped), places, strict=True))
        kept = [axis for axis in self.order if axis in place]
        order = [*others(len(self._batch) + len(places), places), *map(place.__getitem__, kept)]
        return (*self._batch, *[self._sizes[axis] for axis in kept]), order


def _with_trailing(x: Node, count: int) -> Node:
    return expanded(x, range(x.ndim, x.ndim + count)) if x.ndim else x


def _starts(indices: Node, axes: Shape, batched: Shape, its_axes: Shape) -> dict[int, Node]:
    """Each entry along the last axis of `indices`, and a count along each axis that is batched."""
    starts = {axis: _column(indices, at) for at, axis in enumerate(axes)}
    starts = {axis: start for axis, start in starts.items() if number(start) != 0}
    for axis, at in zip(batched, its_axes, strict=True):
        steps = arange(indices.builder, indices.shape[at])
        starts[axis] = _with_trailing(steps, indices.ndim - 2 - at)
    return starts


def _column(indices: Node, at: int) -> Node:
    parts = indices.args[0] if indices.op == "xp.concat" else ()
    if [x.shape for x in parts] == [(*indices.shape[:-1], 1)] * indices.shape[-1]:
        indices, at = parts[at], 0
    return reshaped(along(indices, indices.ndim - 1, at, 1), indices.shape[:-1])


def _moved(start: Any, length: Any, size: Any) -> Any:
    """The start of a window of `size`, once that is inside an axis of `length`."""
    last = length - size
    return start if start in (0, last) else formula("max(min({}, {}), 0)", start, last)


def _known_starts(x: Node, starts: Mapping[int, Node], sizes: Shape, moved: bool) -> Any:
    """Where the window begins, if sizes alone say so, and it is inside or `moved` there."""
    given = [number(starts[axis]) if axis in starts else 0 for axis in range(x.ndim)]
    if any(start is None for start in given):
        return None
    inside = [_moved(*axis) for axis in zip(given, x.shape, sizes, strict=True)]
    return inside if moved or inside == given else None


def _gather(
    out: Target,
    x: Node,
    indices: Node,
    *,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Node:
    places, collapsed, axes, batched, its_axes = dimension_numbers
    starts, batch = _starts(indices, axes, batched, its_axes), indices.shape[:-1]
    if 0 in out.shape or not x.ndim:
        return out.g.full(out.shape, 0, out.dtype) if x.ndim else broadcast(x, out.shape)
    if not batch and (known := _known_starts(x, starts, slice_sizes, mode.name != "FILL_OR_DROP")):
        return reshaped(sliced(x, known, slice_sizes), out.shape)
    windows = _Windows(x, starts, slice_sizes, batch)
    y = windows.read(x)
    if mode.name == "FILL_OR_DROP":
        y = windows.where_inside(y, float(fill_value) if is_float(x.dtype) else int(fill_value))
    elif mode.name == "PROMISE_IN_BOUNDS" and is_float(x.dtype) and batch:
        # Its gradient is a scatter. Without a batch it is a dynamic slice, unless sizes are free.
        y = windows.where_inside(y, apply("stop_gradient", y))
    return windows.from_windows(y, (*collapsed, *batched), places)


def _dynamic_slice(out: Target, x: Node, *starts: Node, slice_sizes: Shape) -> Node:
    xp = out.g.xp
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        n = x.shape[axis]
        if size != n and number(start) is not None:
            x = along(x, axis, _moved(number(start), n, size), size)
        elif size != n:
            rows = xp.clip(cast(start, "int32"), 0, n - size) + arange(out.g, size)
            x = noted(xp.take(x, rows, axis=axis), replaced(x.shape, axis, size), x.dtype)
    return x


def _placed(x: Node, values: Node, starts: Sequence[Any]) -> Node:
    """`x` with `values` at known `starts`, one axis at a time."""
    axis = next((at for at in range(x.ndim) if values.shape[at] != x.shape[at]), None)
    if axis is None:
        return values
    start, size = starts[axis], values.shape[axis]
    inner = _placed(along(x, axis, start, size), values, starts)
    return like(x, x.builder.call("slice_put", x, inner, axis, slice(start, start + size)))


def _dynamic_update_slice(out: Target, x: Node, values: Node, *indices: Node) -> Node:
    starts = {at: start for at, start in enumerate(indices) if values.shape[at] != x.shape[at]}
    if (known := _known_starts(x, starts, values.shape, moved=True)) is not None:
        return _placed(x, values, known)
    windows = _Windows(x, starts, values.shape, ())
    windows.inside = None
    return windows.written(x, windows.to_windows(values, (), range(x.ndim)))


def _scatter(
    name: str,
    out: Target,
    x: Node,
    indices: Node,
    values: Node,
    *,
    dimension_numbers: Any,
    unique_indices: bool,
    mode: Any,
    update_jaxpr: Any,
    **_: Any,
) -> Node:
    places, inserted, axes, batched, its_axes = dimension_numbers
    if name == "set" and update_jaxpr is not None:
        raise NoPortableForm("that applies a function")
    if name == "multiply" and not unique_indices:
        raise NoPortableForm("without unique_indices=True")
    if 0 in values.shape:
        return x
    spans = dict(zip(others(x.ndim, (*inserted, *batched)), lengths(values, places), strict=True))
    sizes = tuple([spans.get(axis, 1) for axis in range(x.ndim)])
    starts, batch = _starts(indices, axes, batched, its_axes), indices.shape[:-1]
    if not batch and (known := _known_starts(x, starts, sizes, mode.name == "CLIP")) is not None:
        values = reshaped(values, sizes)
        if name != "set":
            values = broadcast(apply(f"xp.{name}", sliced(x, known, sizes), values), sizes)
        return _placed(x, values, known)
    extreme = name in ("maximum", "minimum")
    if extreme:  # each entry has a winner of its own
        starts = {axis: starts.get(axis, out.g.full((), 0, "int32")) for axis in range(x.ndim)}
    windows = _Windows(x, starts, sizes, batch)
    windows.inside = None if mode.name == "CLIP" else windows.inside
    values = windows.to_windows(values, (*inserted, *batched), places)
    if extreme:
        return _extreme(name, windows, x, values)
    if name == "multiply":
        values = like(values, windows.read(x) * values)
    if name in ("set", "multiply"):
        return windows.written(x, values)
    return windows.added(x, values if name == "add" else like(values, -values))


def _extreme(name: str, windows: _Windows, x: Node, values: Node) -> Node:
    """Writes in sorted order, so that the extreme comes last. Ties share the gradient."""
    g, count = x.builder, math.prod(windows.shape)
    if x.dtype == "bool":
        return cast(_extreme(name, windows, cast(x, "int32"), cast(values, "int32")), "bool")
    table, candidates = permuted(x, windows.order), windows.where_inside(values, windows.read(x))
    flat, *indices = (
        reshaped(broadcast(y, windows.shape), (count,)) for y in (candidates, *windows.indices)
    )
    order = g.xp.argsort(flat, descending=name == "minimum", stable=True)
    flat, *indices = (g.xp.take(y, order, axis=0) for y in (flat, *indices))
    written = unpermuted(like(table, g.call("index_put", table, indices, flat)), windows.order)
    best = broadcast(apply("stop_gradient", apply(f"xp.{name}", x, written)), x.shape)
    if not is_float(x.dtype):
        return best
    pairs = (x, best), (values, windows.read(best))
    ties = [broadcast(compare("equal", y, winner), y.shape) for y, winner in pairs]
    shares = [
        broadcast(where(tie, y, 0.0), y.shape) for tie, (y, _) in zip(ties, pairs, strict=True)
    ]
    return windows.added(*shares) / windows.added(*[cast(tie, x.dtype) for tie in ties])


_SCATTERS = {"add": "add", "sub": "subtract", "mul": "multiply", "max": "maximum", "min": "minimum"}
INDEXING: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, "set"),
    **{f"scatter-{short}": functools.partial(_scatter, op) for short, op in _SCATTERS.items()},
}
