"""Elementwise functions of two or three arrays, any but one of which may be a Python number."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from agnostic_tensorflow._array import Array, Tensor
from agnostic_tensorflow._namespace._kernels import (
    frozen,
    in_float32,
    in_int64,
    may_lose_nan,
    needs_gradient,
    select,
    steered,
)
from agnostic_tensorflow._namespace._unary import signbit
from agnostic_tensorflow._operands import ARRAYS, cast, floating, pair, promoted, scalar, tensor

Binary = Callable[[Any, Any], Array]
Kernel = Callable[..., Tensor]

_raw = tf.raw_ops


def _direct(name: str, kernel: Kernel, on_booleans: Kernel | None = None) -> Binary:
    """A function that is one TensorFlow operation, or another if both arrays are boolean."""
    on_booleans = on_booleans or kernel

    def function(x1: Any, x2: Any, /) -> Array:
        x, y = pair(x1, x2)
        return Array((on_booleans if x.dtype is tf.bool else kernel)(x=x, y=y))

    function.__name__ = function.__qualname__ = name
    return function


def _ordering(name: str, kernel: Kernel) -> Binary:
    return _direct(name, kernel, lambda x, y: kernel(x=cast(x, tf.int32), y=cast(y, tf.int32)))


def _logical(name: str, kernel: Kernel) -> Binary:
    return _direct(name, lambda x, y: kernel(x=cast(x, tf.bool), y=cast(y, tf.bool)))


add = _direct("add", _raw.AddV2, _raw.LogicalOr)
subtract = _direct("subtract", _raw.Sub)
multiply = _direct("multiply", _raw.Mul, _raw.LogicalAnd)
floor_divide = _direct("floor_divide", _raw.FloorDiv)
equal = _direct("equal", _raw.Equal)
not_equal = _direct("not_equal", _raw.NotEqual)
less = _ordering("less", _raw.Less)
less_equal = _ordering("less_equal", _raw.LessEqual)
greater = _ordering("greater", _raw.Greater)
greater_equal = _ordering("greater_equal", _raw.GreaterEqual)
bitwise_and = _direct("bitwise_and", _raw.BitwiseAnd, _raw.LogicalAnd)
bitwise_or = _direct("bitwise_or", _raw.BitwiseOr, _raw.LogicalOr)
bitwise_xor = _direct("bitwise_xor", _raw.BitwiseXor, _raw.NotEqual)
logical_and = _logical("logical_and", _raw.LogicalAnd)
logical_or = _logical("logical_or", _raw.LogicalOr)
logical_xor = _logical("logical_xor", _raw.NotEqual)


def _floating_pair(x1: Any, x2: Any) -> Sequence[Tensor]:
    """Integers become float32 before a Python number is fitted to them, since it may not fit."""
    if type(x1) is Array and x1.tensor.dtype.is_floating:
        return pair(x1, x2)
    if type(x1) is int or type(x2) is int:
        x1, x2 = (float(x) if type(x) is int else x for x in (x1, x2))
    return [floating(x) for x in pair(x1, x2)]


def divide(x1: Any, x2: Any, /) -> Array:
    x, y = _floating_pair(x1, x2)
    return Array(_raw.RealDiv(x=x, y=y))


def pow(x1: Any, x2: Any, /) -> Array:
    x, y = pair(x1, x2)
    number = type(x2) in (int, float)
    if number and x2 in (1, 2):
        return Array(x if x2 == 1 else _raw.Mul(x=x, y=x))
    if (needs_gradient(x) or x.dtype.is_complex) and not (number and x2 != 0):
        # At 0**0, TensorFlow gives NaN for the slope, and for a complex value.
        x = select(tf.equal(x, 0) & tf.equal(y, 0), 1, x)
    result = in_int64(lambda x, y: _raw.Pow(x=x, y=y), x, y)
    if needs_gradient(x) and not number and not (type(x1) in (int, float) and x1 >= 0):
        # A negative base leaves no slope in the exponent, where TensorFlow gives it 0. This adds
        # nothing to the value, and inf - inf to that slope.
        steep = select((x < 0) & tf.math.is_finite(y), y - tf.stop_gradient(y), 1)
        result -= tf.sqrt(steep) - tf.sqrt(steep)
    return Array(result)


def remainder(x1: Any, x2: Any, /) -> Array:
    x, y = pair(x1, x2)
    result = _raw.FloorMod(x=x, y=y)
    if not needs_gradient(x) or type(x2) in (int, float):
        return Array(result)
    # TensorFlow's slope in `y` comes from `x / y`, which may round up to the next whole number.
    times = tf.stop_gradient(tf.math.rint((x - result) / y))
    return Array(steered(result, x - times * select(tf.equal(times, 0), 0, y)))


def _shifted(kernel: Kernel, x1: Any, x2: Any) -> Array:
    x, count = pair(x1, x2)
    result, bits = kernel(x=x, y=count), 8 * x.dtype.size
    if (type(x2) is int and x2 < bits) or (kernel is _raw.RightShift and not x.dtype.is_unsigned):
        return Array(result)
    # TensorFlow caps the count at one less than the width, which would leave a bit standing.
    return Array(select(count < scalar(bits, x.dtype), result, 0))


def bitwise_left_shift(x1: Any, x2: Any, /) -> Array:
    return _shifted(_raw.LeftShift, x1, x2)


def bitwise_right_shift(x1: Any, x2: Any, /) -> Array:
    return _shifted(_raw.RightShift, x1, x2)


def _larger(x: Tensor, y: Tensor) -> Tensor:
    """The maximum, with the whole gradient going to `x` at a tie."""
    return select((x < y) | tf.math.is_nan(y), y, x) if may_lose_nan(x) else _raw.Maximum(x=x, y=y)


def _smaller(x: Tensor, y: Tensor) -> Tensor:
    return select((x > y) | tf.math.is_nan(y), y, x) if may_lose_nan(x) else _raw.Minimum(x=x, y=y)


def _extreme(kernel: Kernel, x: Tensor, y: Tensor) -> Tensor:
    result = kernel(x, y)
    if not needs_gradient(x):
        return result
    # At a tie the midpoint has the same value, and gives each side half of the gradient.
    gap = y - x
    return select(tf.equal(x, y) & tf.equal(gap, 0), x + 0.5 * gap, result)


maximum = _direct("maximum", lambda x, y: _extreme(_larger, x, y), _raw.LogicalOr)
minimum = _direct("minimum", lambda x, y: _extreme(_smaller, x, y), _raw.LogicalAnd)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    x = tensor(x)
    if isinstance(min, ARRAYS) and max is not None and needs_gradient(tensor(min)):
        min = frozen(equal(min, max).tensor, tensor(min))  # as in PyTorch, where the bounds meet
    for bound, kernel in ((min, _larger), (max, _smaller)):
        if bound is None:
            continue
        if type(bound) is int and x.dtype.is_integer:
            bound = sorted((int(x.dtype.min), bound, int(x.dtype.max)))[1]
        wide, bound = promoted(x, bound)
        result = kernel(wide, bound)
        x = cast(result, x.dtype) if wide.dtype.is_floating == x.dtype.is_floating else result
    return Array(x)


def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    return Array(select(cast(tensor(condition), tf.bool), *pair(x1, x2)))


def atan2(x1: Any, x2: Any, /) -> Array:
    def kernel(x: Tensor, y: Tensor) -> Tensor:
        origin = tf.equal(x, 0) & tf.equal(y, 0)
        return tf.math.atan2(frozen(origin, x), frozen(origin, y))

    x, y = _floating_pair(x1, x2)
    return Array(in_float32(kernel if needs_gradient(x) else tf.math.atan2, x, y))


def copysign(x1: Any, x2: Any, /) -> Array:
    x, y = _floating_pair(x1, x2)
    size = tf.abs(x)
    return Array(select(signbit(y).tensor, -size, size))


def nextafter(x1: Any, x2: Any, /) -> Array:
    x, y = _floating_pair(x1, x2)
    return Array(tf.math.nextafter(frozen(tf.equal(x, y), x), tf.stop_gradient(y)))


def hypot(x1: Any, x2: Any, /) -> Array:
    def kernel(x: Tensor, y: Tensor) -> Tensor:
        larger = tf.stop_gradient(_larger(tf.abs(x), tf.abs(y)))
        scale = select(tf.equal(larger, 0), 1, larger)
        length = scale * tf.sqrt(tf.square(x / scale) + tf.square(y / scale))
        return select(tf.math.is_inf(x) | tf.math.is_inf(y), math.inf, length)

    return Array(in_float32(kernel, *_floating_pair(x1, x2)))


def logaddexp(x1: Any, x2: Any, /) -> Array:
    def kernel(x: Tensor, y: Tensor) -> Tensor:
        first = x > y
        high, low = select(first, x, y), select(first, y, x)
        gap = select(tf.equal(x, y) & tf.math.is_inf(x), 0, low - high)
        return high + tf.math.log1p(tf.exp(gap))

    return Array(in_float32(kernel, *_floating_pair(x1, x2)))
