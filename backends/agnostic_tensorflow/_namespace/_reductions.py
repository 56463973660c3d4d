"""Functions that reduce or accumulate along axes."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from agnostic.errors import DataError
from agnostic_tensorflow._array import Array, Tensor
from agnostic_tensorflow._indexing import getitem
from agnostic_tensorflow._namespace._binary import not_equal, subtract
from agnostic_tensorflow._namespace._creation import full
from agnostic_tensorflow._namespace._kernels import (
    in_float32,
    may_lose_nan,
    needs_gradient,
    root,
    select,
    widened,
)
from agnostic_tensorflow._namespace._manipulation import concat
from agnostic_tensorflow._operands import (
    Axes,
    cast,
    floating,
    many_axes,
    one_axis,
    rank,
    scalar,
    sizes,
    tensor,
    vector,
)
from agnostic_tensorflow._promotion import FLOATING, KIND, DType, as_dtype

Reducer = Callable[[Tensor], Tensor]

_raw = tf.raw_ops


def _reducer(kernel: Callable[..., Tensor], x: Tensor, axis: Axes, keepdims: bool) -> Reducer:
    """`kernel` along these axes, for tensors with as many as `x`."""
    axes = vector(many_axes(axis, rank(x)))
    return lambda x: kernel(input=x, axis=axes, keep_dims=keepdims)


def _accumulable(x: Any, dtype: DType) -> Tensor:
    """`x` in the dtype that its sum or product has."""
    x = tensor(x)
    if dtype is not None:
        return cast(x, as_dtype(dtype))
    if KIND[x.dtype] < FLOATING and x.dtype.size < 4:
        return cast(x, tf.uint32 if x.dtype.is_unsigned else tf.int32)
    return x


def _product(x: Tensor, multiply: Reducer, add: Reducer) -> Tensor:
    """`multiply(x)`, with two right derivatives at zeros, where TensorFlow divides by them."""
    if not needs_gradient(x):
        return multiply(x)
    is_zero = tf.equal(x, 0)
    zeros = select(is_zero, x, 0)
    count, total = add(cast(is_zero, x.dtype)), add(zeros)
    of_two = 0.5 * (total * total - add(zeros * zeros))
    of_zeros = select(count < 2, select(count < 1, 1, total), select(count < 3, of_two, 0))
    return multiply(select(is_zero, 1, x)) * of_zeros


def sum(x: Any, /, *, axis: Axes = None, dtype: DType = None, keepdims: bool = False) -> Array:
    x = _accumulable(x, dtype)
    return Array(widened(_reducer(_raw.Sum, x, axis, keepdims), x))


def prod(x: Any, /, *, axis: Axes = None, dtype: DType = None, keepdims: bool = False) -> Array:
    x = _accumulable(x, dtype)
    multiply, add = (_reducer(kernel, x, axis, keepdims) for kernel in (_raw.Prod, _raw.Sum))
    return Array(widened(lambda x: _product(x, multiply, add), x))


def _extreme(kernel: Callable[..., Tensor], x: Tensor, axis: Axes, keepdims: bool) -> Array:
    result = _reducer(kernel, x, axis, keepdims)(x)
    if may_lose_nan(x):
        result = select(_reducer(_raw.Any, x, axis, keepdims)(tf.math.is_nan(x)), math.nan, result)
    return Array(result)


def max(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    x = tensor(x)
    return _extreme(_raw.Any if x.dtype.is_bool else _raw.Max, x, axis, keepdims)


def min(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    x = tensor(x)
    return _extreme(_raw.All if x.dtype.is_bool else _raw.Min, x, axis, keepdims)


def all(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return min(cast(tensor(x), tf.bool), axis=axis, keepdims=keepdims)


def any(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return max(cast(tensor(x), tf.bool), axis=axis, keepdims=keepdims)


def count_nonzero(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return sum(cast(tensor(x), tf.bool), axis=axis, keepdims=keepdims)


def _average(x: Tensor, axis: Axes, keepdims: bool, correction: float = 0) -> Tensor:
    shape = sizes(x)
    count = math.prod(shape[position] for position in many_axes(axis, len(shape)))
    if isinstance(count, int):
        divisor = scalar(count - correction if count > correction else math.nan, x.dtype)
    else:
        left = cast(count, tf.float64) - scalar(correction, tf.float64)
        divisor = cast(select(left > 0, left, math.nan), x.dtype)
    return _raw.RealDiv(x=_reducer(_raw.Sum, x, axis, keepdims)(x), y=divisor)


def mean(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return Array(in_float32(lambda x: _average(x, axis, keepdims), floating(x)))


def _variance(x: Tensor, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    centred = x - _average(x, axis, keepdims=True)
    squares = tf.square(tf.abs(centred) if x.dtype.is_complex else centred)
    return _average(squares, axis, keepdims, correction)


def var(x: Any, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    return Array(in_float32(lambda x: _variance(x, axis, correction, keepdims), floating(x)))


def std(x: Any, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    return Array(in_float32(lambda x: root(_variance(x, axis, correction, keepdims)), floating(x)))


def _running(x: Tensor, axis: int | None, initial: int | None) -> tuple[Tensor, int]:
    """The input of a cumulative function, led by `initial` if there is one, and its axis."""
    if axis is None and rank(x) != 1:
        raise DataError(f"A cumulative function of an array of shape {x.shape} needs an axis.")
    axis = one_axis(axis or 0, rank(x))
    if initial is not None:
        shape = sizes(x)
        shape[axis] = 1
        x = tf.concat([full(shape, initial, dtype=x.dtype).tensor, x], axis)
    return x, axis


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: DType = None, include_initial: bool = False
) -> Array:
    x, axis = _running(_accumulable(x, dtype), axis, 0 if include_initial else None)
    return Array(widened(lambda x: tf.cumsum(x, axis), x))


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: DType = None, include_initial: bool = False
) -> Array:
    x, axis = _running(_accumulable(x, dtype), axis, 1 if include_initial else None)
    multiply, add = (lambda x: tf.math.cumprod(x, axis)), (lambda x: tf.cumsum(x, axis))
    return Array(widened(lambda x: _product(x, multiply, add), x))


def diff(
    x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Array:
    if n < 0:
        raise DataError(f"The order of a difference cannot be negative, but n is {n}.")
    x = concat([part for part in (prepend, x, append) if part is not None], axis=axis)
    before = (slice(None),) * one_axis(axis, x.ndim)
    for _ in range(n):
        later, earlier = getitem(x, (*before, slice(1, None))), getitem(x, (*before, slice(-1)))
        x = (not_equal if x.dtype.is_bool else subtract)(later, earlier)
    return x
