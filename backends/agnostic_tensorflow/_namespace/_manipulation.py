"""Functions that rearrange the elements of arrays."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import tensorflow as tf

from agnostic.errors import DataError
from agnostic_tensorflow._array import Array, refuse_if_compiling
from agnostic_tensorflow._indexing import broadcast, from_the_front, getitem
from agnostic_tensorflow._namespace._kernels import in_int64
from agnostic_tensorflow._operands import (
    Axes,
    cast,
    integers,
    many_axes,
    one_axis,
    operand,
    promoted,
    rank,
    sizes,
    tensor,
    vector,
)


def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    return tuple(map(Array, broadcast([tensor(x) for x in arrays])))


def broadcast_shapes(*shapes: tuple[int | None, ...]) -> tuple[int | None, ...]:
    known = np.broadcast_shapes(*([1 if n is None else n for n in shape] for shape in shapes))
    columns = list(zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1))[::-1]
    return tuple(
        None if n == 1 and None in all_ else n for n, all_ in zip(known, columns, strict=True)
    )


def broadcast_to(x: Any, /, shape: Any) -> Array:
    return Array(tf.broadcast_to(tensor(x), vector(integers(shape))))


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Array:
    tensors = promoted(*map(tensor, arrays))
    if axis is None:
        tensors, axis = [tf.reshape(x, [-1]) for x in tensors], 0
    return Array(tf.concat(tensors, one_axis(axis, rank(tensors[0]))))


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Array:
    return Array(tf.stack(promoted(*map(tensor, arrays)), axis))


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(map(Array, tf.unstack(tensor(x), axis=axis)))


def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> Array:
    x = tensor(x)
    for position in sorted(many_axes(axis, rank(x) + np.size(axis))):
        x = tf.expand_dims(x, position)
    return Array(x)


def squeeze(x: Any, /, axis: int | Sequence[int]) -> Array:
    x = tensor(x)
    axes = many_axes(axis, rank(x))
    if any(x.shape[position] not in (1, None) for position in axes):
        raise DataError(f"Can squeeze only axes of size 1, not axis {axis} of shape {x.shape}.")
    return Array(tf.squeeze(x, axes) if axes else x)


def flip(x: Any, /, *, axis: Axes = None) -> Array:
    x = tensor(x)
    axes = many_axes(axis, rank(x))
    return Array(tf.reverse(x, axes) if axes else x)


def permute_dims(x: Any, /, axes: Sequence[int]) -> Array:
    x = tensor(x)
    order = many_axes(axes, rank(x))
    return Array(x if order == list(range(rank(x))) else tf.transpose(x, vector(order)))


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    x = tensor(x)
    sources, destinations = many_axes(source, rank(x)), many_axes(destination, rank(x))
    order = [axis for axis in range(rank(x)) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return permute_dims(x, order)


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Array:
    if isinstance(shape, Sequence):
        # An unknown size copied from `x.shape` can be inferred, if it is the only one.
        free = [n for n in shape if n is None or (type(n) is int and n == -1)]
        shape = [-1 if n is None and len(free) == 1 else n for n in shape]
    return Array(tf.raw_ops.Reshape(tensor=tensor(x), shape=vector(integers(shape))))


def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Array:
    x = tf.reshape(tensor(x), [-1]) if axis is None else tensor(x)
    axis, repeats, shape = one_axis(axis or 0, rank(x)), operand(repeats), sizes(x)
    if isinstance(repeats, int):
        before, after = shape[: axis + 1], shape[axis + 1 :]
        copies = tf.broadcast_to(tf.expand_dims(x, axis + 1), [*before, repeats, *after])
        return Array(tf.reshape(copies, [*shape[:axis], shape[axis] * repeats, *after]))
    refuse_if_compiling()
    counts = tf.broadcast_to(cast(repeats, tf.int32), [shape[axis]])
    return Array(tf.gather(x, tf.repeat(tf.range(shape[axis]), counts), axis=axis))


def roll(x: Any, /, shift: Any, *, axis: Axes = None) -> Array:
    x = tensor(x)
    if axis is None:
        return reshape(roll(tf.reshape(x, [-1]), shift, axis=0), sizes(x))
    axes, shifts = [one_axis(n, rank(x)) for n in integers(axis)], integers(shift)
    if len(shifts) == 1:
        shifts *= len(axes)
    for position, steps in zip(axes, shifts, strict=True):
        size = sizes(x)[position]
        x = tf.gather(x, (tf.range(size) - steps) % tf.maximum(size, 1), axis=position)
    return Array(x)


def tile(x: Any, repetitions: Sequence[int], /) -> Array:
    x, counts = tensor(x), integers(repetitions)
    shape = [1] * (len(counts) - rank(x)) + sizes(x)
    counts = [1] * (len(shape) - len(counts)) + counts
    return Array(in_int64(lambda x: tf.tile(x, counts), tf.reshape(x, shape)) if counts else x)


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Array:
    x = tf.reshape(tensor(x), [-1]) if axis is None else tensor(x)
    axis = one_axis(axis or 0, rank(x))
    return Array(tf.gather(x, from_the_front(tensor(indices), sizes(x)[axis]), axis=axis))


def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Array:
    x, indices = tensor(x), tensor(indices)
    if rank(x) != rank(indices):
        raise DataError(f"Expected indices of {rank(x)} dimensions, but got shape {indices.shape}.")
    key = [
        tf.reshape(tf.range(size), [-1] + [1] * (rank(x) - position - 1))
        for position, size in enumerate(sizes(x))
    ]
    key[one_axis(axis, rank(x))] = indices
    return getitem(Array(x), tuple(key))
