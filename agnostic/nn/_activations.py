"""Activations. At a kink, each has the slope that PyTorch gives it."""

import math
from typing import Any

from agnostic import special
from agnostic.backend import Backend
from agnostic.backend._internal import Array, dtype_name
from agnostic.errors import DataError
from agnostic.nn._operands import (
    Function,
    Operands,
    axis_of,
    choice,
    half_primitive,
    number,
    per_channel,
    primitive,
)
from agnostic.nn._windows import along
from agnostic.special._internal import cast


def _apply(function: Function, input: Array, *options: Any) -> Array:
    call = Operands({"input": input})
    return call.result(function(call.backend, *call.reals("input"), *options))


def relu(input: Array) -> Array:
    """`max(x, 0)`."""
    return _apply(_relu, input)


@half_primitive
def _relu(backend: Backend, x: Array) -> Array:
    return backend.xp.where(x <= 0, 0, x)


def hardtanh(input: Array, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    """`x`, clipped to the range from `min_val` to `max_val`."""
    low = number("min_val", min_val)
    return _apply(_hardtanh, input, low, number("max_val", max_val, low))


def relu6(input: Array) -> Array:
    """`min(max(x, 0), 6)`."""
    return _apply(_hardtanh, input, 0.0, 6.0)


@primitive
def _hardtanh(backend: Backend, x: Array, low: float, high: float) -> Array:
    return backend.xp.where(x <= low, low, backend.xp.where(x >= high, high, x))


def hardsigmoid(input: Array) -> Array:
    """`relu6(x + 3) / 6`."""
    return _apply(_hardsigmoid, input)


@primitive
def _hardsigmoid(backend: Backend, x: Array) -> Array:
    return (_hardtanh(backend, x, -3.0, 3.0) + 3) / 6


def hardswish(input: Array) -> Array:
    """`x * hardsigmoid(x)`."""
    return _apply(_hardswish, input)


@primitive
def _hardswish(backend: Backend, x: Array) -> Array:
    return x * _hardsigmoid(backend, x)


def leaky_relu(input: Array, negative_slope: float = 0.01) -> Array:
    """`x` where it is positive, and elsewhere `negative_slope * x`."""
    return _apply(_leaky_relu, input, number("negative_slope", negative_slope))


@primitive
def _leaky_relu(backend: Backend, x: Array, slope: float) -> Array:
    return backend.xp.where(x > 0, x, x * slope)


def prelu(input: Array, weight: Array) -> Array:
    """`leaky_relu` with a learned slope: one, or one for each channel of `input[N, C, *]`."""
    call = Operands({"input": input, "weight": weight})
    x, slope = call.reals("input", "weight", wide=True)
    if tuple(slope.shape) in ((), (1,)):
        slope = call.xp.reshape(slope, ())
    else:
        call.expect(x.shape[1:2] or [1], "input", "weight")
        slope = per_channel(call.backend, slope, x.ndim)
    return call.result(call.xp.where(x > 0, x, x * slope), call.dtype("input", "weight"))


def elu(input: Array, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and elsewhere `alpha * (exp(x) - 1)`."""
    return _apply(_elu, input, number("alpha", alpha), 1.0, 1.0)


def selu(input: Array) -> Array:
    """`elu`, with the two constants that make a network normalize itself."""
    return _apply(_elu, input, 1.6732632423543772, 1.0507009873554805, 1.0)


def celu(input: Array, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and elsewhere `alpha * (exp(x / alpha) - 1)`."""
    if not (alpha := number("alpha", alpha)):
        raise DataError("Expected an alpha other than 0, since celu divides by it.")
    return _apply(_elu, input, alpha, 1.0, 1 / alpha)


@primitive
def _elu(backend: Backend, x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    xp, positive = backend.xp, x > 0
    return scale * xp.where(positive, x, alpha * xp.expm1(xp.where(positive, 0, x) * input_scale))


def gelu(input: Array, *, approximate: str = "none") -> Array:
    """`x Φ(x)` for the normal distribution Φ: exact, or with ``approximate="tanh"``."""
    return _apply(_gelu, input, choice("approximate", approximate, ("none", "tanh")))


@primitive
def _gelu(backend: Backend, x: Array, approximate: str) -> Array:
    if approximate == "none":
        return 0.5 * x * (1 + special.erf(x * math.sqrt(0.5)))
    # (1 + tanh u) / 2 is the sigmoid of 2u, which keeps its digits where it is small.
    return x * _sigmoid(backend, math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def sigmoid(input: Array) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _apply(_sigmoid, input)


@primitive
def _sigmoid(backend: Backend, x: Array) -> Array:
    """Its slope is `y * (1 - y)` for `y` as it is rounded, which cancels that of `log(1 - y)`."""
    xp, y = backend.xp, special.sigmoid(x)
    rounded, rest = backend.stop_gradient(y), backend.stop_gradient(special.sigmoid(-x))
    return rounded + (y - rounded) * ((1 - rounded) / xp.where(rounded == 1, 1.0, rest))


def logsigmoid(input: Array) -> Array:
    """`log(sigmoid(x))`."""
    return _apply(_logsigmoid, input)


@primitive
def _logsigmoid(backend: Backend, x: Array) -> Array:
    return -special.softplus(-x)


def silu(input: Array) -> Array:
    """`x * sigmoid(x)`, also called swish."""
    return _apply(_silu, input)


@primitive
def _silu(backend: Backend, x: Array) -> Array:
    return x * _sigmoid(backend, x)


def softplus(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x > threshold`."""
    if not (beta := number("beta", beta)):
        raise DataError("Expected a beta other than 0, since softplus divides by it.")
    return _apply(_softplus, input, beta, number("threshold", threshold))


@primitive
def _softplus(backend: Backend, x: Array, beta: float, threshold: float) -> Array:
    return backend.xp.where(x * beta > threshold, x, special.softplus(x * beta) / beta)


def mish(input: Array) -> Array:
    """`x * tanh(softplus(x))`."""
    return _apply(_mish, input)


@primitive
def _mish(backend: Backend, x: Array) -> Array:
    return x * backend.xp.tanh(special.softplus(x))


def tanh(input: Array) -> Array:
    """The hyperbolic tangent."""
    return _apply(lambda backend, x: backend.xp.tanh(x), input)


def softsign(input: Array) -> Array:
    """`x / (1 + |x|)`."""
    return _apply(_softsign, input)


@primitive
def _softsign(backend: Backend, x: Array) -> Array:
    return x / (1 + backend.xp.abs(x))


def glu(input: Array, dim: int = -1) -> Array:
    """`a * sigmoid(b)`, for the halves `a` and `b` of `input` along `dim`."""
    call = Operands({"input": input})
    (x,) = call.reals("input")
    half, odd = divmod(x.shape[axis := axis_of(x, dim)], 2)
    if odd:
        raise call.misfit(f"an even length along dim={dim}", "input")
    return call.result(along(x, axis, 0, half) * _sigmoid(call.backend, along(x, axis, half, None)))


def softmax(input: Array, dim: int, *, dtype: Any = None) -> Array:
    """`exp(x)`, scaled to sum to 1 along `dim`. With `dtype`, the input is cast first."""
    return _along(_softmax, input, dim, dtype)


@primitive
def _softmax(backend: Backend, x: Array, axis: int) -> Array:
    return special.softmax(x, axis)


def log_softmax(input: Array, dim: int, *, dtype: Any = None) -> Array:
    """`log(softmax(x))`, which stays finite where `softmax` rounds to 0."""
    return _along(_log_softmax, input, dim, dtype)


@primitive
def _log_softmax(backend: Backend, x: Array, axis: int) -> Array:
    return special.log_softmax(x, axis)


def _along(function: Function, input: Array, dim: int, dtype: Any) -> Array:
    call = Operands({"input": input})
    if dtype is not None:
        input = call.result(cast(call.backend, call["input"], dtype_name(dtype)))
    return _apply(function, input, axis_of(call["input"], dim))
