"""`x[key]` and `x[key] = value`, with NumPy's rules, which contain the standard's."""

from typing import Any

import numpy as np
import tensorflow as tf

from agnostic_tensorflow._array import Array, Tensor, refuse_if_compiling, shape_of
from agnostic_tensorflow._operands import (
    cast,
    integers,
    pair,
    promoted,
    rank,
    scalar,
    sizes,
    tensor,
    vector,
)

_ALL = slice(None)
_LIMIT = 2**31 - 1


def getitem(self: Array, key: Any) -> Array:
    items = _items(key)
    if any(isinstance(item, tf.Tensor) for item in items):
        return Array(_gathered(self.tensor, items))
    return Array(_sliced(self.tensor, _without_ellipsis(items, self.ndim)))


def setitem(self: Array, key: Any, value: Any) -> None:
    """Points this `Array` at an updated tensor. The old tensor, and other holders, see nothing."""
    x = self.tensor
    value = cast(promoted(x, value)[1], x.dtype)
    items = _items(key)
    if not rank(value) and len(items) == 1 and _covers(items[0], x):
        self.tensor = tf.where(items[0], value, x)
        return
    positions = getitem(Array(tf.reshape(tf.range(tf.size(x)), sizes(x))), key).tensor
    values = tf.reshape(tf.broadcast_to(value, sizes(positions)), [-1])
    flat = tf.tensor_scatter_nd_update(tf.reshape(x, [-1]), tf.reshape(positions, [-1, 1]), values)
    self.tensor = tf.reshape(flat, sizes(x))


def from_the_front(indices: Tensor, size: Any) -> Tensor:
    """Integer `indices` into an axis of `size`, none of them negative, in a dtype to gather by."""
    if not indices.dtype.is_integer:
        raise IndexError(f"Expected an array of integer indices, not of {indices.dtype.name}.")
    indices = cast(indices, tf.int64 if indices.dtype.size == 8 else tf.int32)
    index, size = pair(Array(indices), size)
    negative = tf.raw_ops.Less(x=index, y=scalar(0, index.dtype))
    return tf.raw_ops.SelectV2(condition=negative, t=tf.raw_ops.AddV2(x=index, y=size), e=index)


def true_positions(mask: Tensor) -> list[Tensor]:
    """For each axis, the indices at which `mask` is true."""
    refuse_if_compiling()
    return tf.unstack(cast(tf.where(mask), tf.int32), rank(mask), axis=1)


def broadcast(tensors: list[Tensor]) -> list[Tensor]:
    """`tensors` at their common shape."""
    shapes = [shape_of(x) for x in tensors]
    if any(None in shape for shape in shapes):
        common = tf.shape(tensors[0])
        known = tensors[0].shape
        for x in tensors[1:]:
            common = tf.broadcast_dynamic_shape(common, tf.shape(x))
            known = tf.broadcast_static_shape(known, x.shape)
        return [tf.ensure_shape(tf.broadcast_to(x, common), known) for x in tensors]
    common = np.broadcast_shapes(*shapes)
    return [x if x.shape == common else tf.broadcast_to(x, common) for x in tensors]


def _covers(item: Any, x: Tensor) -> bool:
    return _is_mask(item) and item.shape.is_compatible_with(x.shape)


def _items(key: Any) -> list[Any]:
    return [_item(item) for item in (key if isinstance(key, tuple) else (key,))]


def _item(item: Any) -> Any:
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if isinstance(item, np.integer):
        return int(item)
    if isinstance(item, list) and not item:
        return tf.zeros([0], tf.int32)
    return tensor(item)


def _is_mask(item: Any) -> bool:
    return isinstance(item, tf.Tensor) and item.dtype.is_bool


def _without_ellipsis(items: list[Any], ndim: int) -> list[Any]:
    """`items` with an entry for every axis."""
    gaps = [position for position, item in enumerate(items) if item is Ellipsis]
    used = sum(rank(x) if _is_mask(x) else x is not None and x is not Ellipsis for x in items)
    if len(gaps) > 1:
        raise IndexError("An index can hold only one ellipsis.")
    if used > ndim:
        raise IndexError(f"An index for {used} axes is too long for an array of {ndim} dimensions.")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[_ALL] * (ndim - used), *items[gap + 1 :]]


def _check_bounds(index: int, size: int | None) -> None:
    if size is not None and not -size <= index < size:
        raise IndexError(f"Index {index} is out of range for an axis of size {size}.")


def _sliced(x: Tensor, items: list[Any]) -> Tensor:
    """`x` indexed by integers, slices and `None`, as one operation."""
    if all(item is _ALL for item in items):
        return x
    axes = iter(shape_of(x))
    bounds = []
    masks = dict.fromkeys(("begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    for position, item in enumerate(items):
        bit = 1 << position
        if item is None:
            masks["new_axis_mask"] |= bit
            bounds.append([0, 0, 1])
        elif type(item) is int:
            _check_bounds(item, next(axes))
            masks["shrink_axis_mask"] |= bit
            bounds.append([item, min(item + 1, _LIMIT), 1])
        else:
            next(axes)
            masks["begin_mask"] |= bit * (item.start is None)
            masks["end_mask"] |= bit * (item.stop is None)
            given = integers([1 if n is None else n for n in (item.start, item.stop, item.step)])
            bounds.append([max(-_LIMIT, min(n, _LIMIT)) if type(n) is int else n for n in given])
    begin, end, strides = map(vector, zip(*bounds, strict=True))
    return tf.raw_ops.StridedSlice(input=x, begin=begin, end=end, strides=strides, **masks)


def _gathered(x: Tensor, items: list[Any]) -> Tensor:
    """`x` indexed by `items`, of which at least one is an array."""
    picking = [n for n, item in enumerate(items) if isinstance(item, (int, tf.Tensor))]
    adjacent = picking[-1] - picking[0] == len(picking) - 1
    basic: list[Any] = []
    picks = []  # Each is an item and the first axis that it indexes once `basic` has been applied.
    for item in _without_ellipsis(items, rank(x)):
        if isinstance(item, (int, tf.Tensor)):
            picks.append((item, len(basic)))
            basic += ([_ALL] * rank(item) or [None]) if _is_mask(item) else [_ALL]
        else:
            basic.append(item)
    x = _sliced(x, basic)
    indices = {
        first + offset: index
        for item, first in picks
        for offset, index in enumerate(_indices(item, x, first))
    }
    first = picks[0][1]
    if len(indices) == 1:
        return tf.gather(x, indices[first], axis=first)
    columns = broadcast(promoted(*indices.values()))
    others = [axis for axis in range(rank(x)) if axis not in indices]
    result = tf.gather_nd(tf.transpose(x, [*indices, *others]), tf.stack(columns, axis=-1))
    if not adjacent or not first:
        return result
    axes, new = list(range(rank(result))), rank(columns[0])
    return tf.transpose(result, axes[new : new + first] + axes[:new] + axes[new + first :])


def _indices(item: Any, x: Tensor, axis: int) -> list[Tensor]:
    """The integer indices that one item stands for, into the axes of `x` from `axis` on."""
    if type(item) is int:
        _check_bounds(item, x.shape[axis])
    if not _is_mask(item):
        return [from_the_front(tensor(item), sizes(x)[axis])]
    mask = item if rank(item) else item[None]
    covered = x.shape[axis : axis + rank(mask)]
    # The standard lets an axis of a mask be empty, whatever the length of the array's.
    if not covered.is_compatible_with([n or None for n in mask.shape]):
        raise IndexError(f"Expected a mask of shape {covered}, but got one of shape {mask.shape}.")
    return true_positions(mask)
