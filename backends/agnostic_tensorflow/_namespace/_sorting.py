"""Sorting, searching and sets. All of them order elements by the same integer keys."""

from typing import Any, NamedTuple

import tensorflow as tf

from agnostic.errors import DataError
from agnostic_tensorflow._array import Array, Tensor
from agnostic_tensorflow._indexing import true_positions
from agnostic_tensorflow._namespace._kernels import select, sort_keys
from agnostic_tensorflow._namespace._manipulation import moveaxis, reshape, take, take_along_axis
from agnostic_tensorflow._operands import cast, one_axis, pair, rank, sizes, tensor


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    keys = sort_keys(moveaxis(x, axis, -1).tensor)
    # top_k is stable and descending. Inverting the bits reverses the order and cannot overflow.
    order = tf.math.top_k(keys if descending else tf.bitwise.invert(keys), sizes(keys)[-1]).indices
    return moveaxis(order, -1, axis)


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis)


def _first_extreme(x: Tensor, axis: int | None, keepdims: bool, *, largest: bool) -> Array:
    flat = tf.reshape(x, [-1]) if axis is None else x
    keys, along = sort_keys(flat), one_axis(axis or 0, rank(flat))
    if not largest:
        keys = tf.bitwise.invert(keys)
        if x.dtype.is_floating:
            keys = select(tf.math.is_nan(flat), int(keys.dtype.max), keys)
    found = tf.argmax(keys, along, tf.int32)
    if not keepdims:
        return Array(found)
    return reshape(found, [1] * rank(x)) if axis is None else Array(tf.expand_dims(found, along))


def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return _first_extreme(tensor(x), axis, keepdims, largest=True)


def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return _first_extreme(tensor(x), axis, keepdims, largest=False)


def nonzero(x: Any, /) -> tuple[Array, ...]:
    x = tensor(x)
    if not rank(x):
        raise DataError("nonzero needs an array of at least one dimension.")
    return tuple(map(Array, true_positions(cast(x, tf.bool))))


def searchsorted(x1: Any, x2: Any, /, *, side: str = "left", sorter: Any = None) -> Array:
    if side not in ("left", "right"):
        raise DataError(f"Expected side 'left' or 'right', not {side!r}.")
    table, values = map(sort_keys, pair(x1 if sorter is None else take(x1, sorter), x2))
    search = tf.raw_ops.LowerBound if side == "left" else tf.raw_ops.UpperBound
    found = search(sorted_inputs=table[None], values=tf.reshape(values, [1, -1]))
    return reshape(found, sizes(values))


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Array:
    values, table = pair(x1, x2)
    table = tf.reshape(table, [-1])
    if table.dtype.is_complex:
        found = tf.reduce_any(tf.equal(values[..., None], table), -1)
    else:
        ordered = sort(table)
        left, right = (searchsorted(ordered, values, side=s).tensor for s in ("left", "right"))
        found = (left < right) & tf.equal(values, values)
    return Array(~found if invert else found)


def unique_all(x: Any, /) -> UniqueAll:
    x = tensor(x)
    flat = tf.reshape(x, [-1])
    if x.dtype.is_complex:
        order = argsort(tf.math.imag(flat)).tensor
        order = tf.gather(order, argsort(tf.gather(tf.math.real(flat), order)).tensor)
    else:
        order = argsort(flat).tensor
    ordered = tf.gather(flat, order)
    is_first = tf.concat([tf.ones_like(order[:1], tf.bool), ordered[1:] != ordered[:-1]], 0)
    (starts,) = true_positions(is_first)
    indices = tf.gather(order, starts)
    groups = tf.cumsum(cast(is_first, tf.int32)) - 1
    inverse = tf.reshape(tf.gather(groups, tf.math.invert_permutation(order)), sizes(x))
    counts = tf.concat([starts, [tf.size(flat)]], 0)[1:] - starts
    return UniqueAll(*map(Array, (tf.gather(flat, indices), indices, inverse, counts)))


def unique_counts(x: Any, /) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Any, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Any, /) -> Array:
    return unique_all(x).values
