"""Elementwise functions of one array."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from agnostic_tensorflow._array import Array, Tensor
from agnostic_tensorflow._namespace._kernels import SAME_WIDTH, in_float32, in_int64, select
from agnostic_tensorflow._operands import cast, floating, scalar, tensor
from agnostic_tensorflow._promotion import FLOATING, KIND

Unary = Callable[[Any], Array]

# Raw operations skip the layers of Python dispatch that `tf.math` adds to every call.
_raw = tf.raw_ops


def _analytic(kernel: Callable[..., Tensor]) -> Unary:
    def function(x: Any, /) -> Array:
        return Array(in_float32(lambda x: kernel(x=x), floating(x)))

    function.__name__ = function.__qualname__ = kernel.__name__.lower()
    return function


acos = _analytic(_raw.Acos)
acosh = _analytic(_raw.Acosh)
asin = _analytic(_raw.Asin)
asinh = _analytic(_raw.Asinh)
atan = _analytic(_raw.Atan)
atanh = _analytic(_raw.Atanh)
cos = _analytic(_raw.Cos)
cosh = _analytic(_raw.Cosh)
exp = _analytic(_raw.Exp)
expm1 = _analytic(_raw.Expm1)
log = _analytic(_raw.Log)
log1p = _analytic(_raw.Log1p)
sin = _analytic(_raw.Sin)
sinh = _analytic(_raw.Sinh)
sqrt = _analytic(_raw.Sqrt)
tan = _analytic(_raw.Tan)
tanh = _analytic(_raw.Tanh)


def reciprocal(x: Any, /) -> Array:
    x = floating(x)
    return Array(_raw.RealDiv(x=scalar(1, x.dtype), y=x))


def _by_parts(kernel: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        return tf.complex(kernel(tf.math.real(x)), kernel(tf.math.imag(x)))
    return in_float32(kernel, x)


def _logarithm(x: Tensor, base: int) -> Array:
    # In double precision, so that the powers of the base come out as whole numbers in float32.
    wide = cast(x, tf.complex128 if x.dtype.is_complex else tf.float64)
    natural, unit = tf.math.log(wide), scalar(math.log(base), tf.float64)
    return Array(cast(_by_parts(lambda part: part / unit, natural), x.dtype))


def log2(x: Any, /) -> Array:
    return _logarithm(floating(x), 2)


def log10(x: Any, /) -> Array:
    return _logarithm(floating(x), 10)


def abs(x: Any, /) -> Array:
    x = tensor(x)
    if x.dtype.is_unsigned or x.dtype.is_bool:
        return Array(x)
    return Array(tf.abs(x) if x.dtype.is_complex else _raw.Abs(x=x))


def negative(x: Any, /) -> Array:
    x = tensor(x)
    return Array(_raw.Sub(x=scalar(0, x.dtype), y=x) if x.dtype.is_unsigned else _raw.Neg(x=x))


def positive(x: Any, /) -> Array:
    return Array(tensor(x))


def square(x: Any, /) -> Array:
    return Array(in_int64(lambda x: _raw.Square(x=x), tensor(x)))


def sign(x: Any, /) -> Array:
    x = tensor(x)
    return Array(cast(tf.not_equal(x, 0), x.dtype) if x.dtype.is_unsigned else _raw.Sign(x=x))


def signbit(x: Any, /) -> Array:
    x = tf.stop_gradient(floating(x))
    return Array(tf.bitcast(x, SAME_WIDTH[x.dtype.size]) < 0)


def _rounded(kernel: Callable[[Tensor], Tensor], x: Any) -> Array:
    x = tensor(x)
    return Array(x if KIND[x.dtype] < FLOATING else _by_parts(kernel, x))


def ceil(x: Any, /) -> Array:
    return _rounded(tf.math.ceil, x)


def floor(x: Any, /) -> Array:
    return _rounded(tf.math.floor, x)


def round(x: Any, /) -> Array:
    return _rounded(tf.math.rint, x)


def trunc(x: Any, /) -> Array:
    return _rounded(lambda x: select(x < 0, tf.math.ceil(x), tf.math.floor(x)), x)


def _holds_in_a_part(test: Callable[..., Tensor], x: Any) -> Array:
    x = tensor(x)
    if KIND[x.dtype] < FLOATING:
        return Array(tf.zeros_like(x, tf.bool))
    if x.dtype.is_complex:
        return Array(test(x=tf.math.real(x)) | test(x=tf.math.imag(x)))
    return Array(test(x=x))


def isnan(x: Any, /) -> Array:
    return _holds_in_a_part(_raw.IsNan, x)


def isinf(x: Any, /) -> Array:
    return _holds_in_a_part(_raw.IsInf, x)


def isfinite(x: Any, /) -> Array:
    x = tensor(x)
    return Array(
        _raw.IsFinite(x=x) if x.dtype.is_floating else ~(isnan(x).tensor | isinf(x).tensor)
    )


def real(x: Any, /) -> Array:
    x = tensor(x)
    return Array(tf.math.real(x) if x.dtype.is_complex else x)


def imag(x: Any, /) -> Array:
    return Array(tf.math.imag(tensor(x)))


def conj(x: Any, /) -> Array:
    x = tensor(x)
    return Array(tf.math.conj(x) if x.dtype.is_complex else x)


def logical_not(x: Any, /) -> Array:
    return Array(_raw.LogicalNot(x=cast(tensor(x), tf.bool)))


def bitwise_invert(x: Any, /) -> Array:
    x = tensor(x)
    return Array(_raw.LogicalNot(x=x) if x.dtype.is_bool else _raw.Invert(x=x))
