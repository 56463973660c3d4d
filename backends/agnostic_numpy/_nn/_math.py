"""Elementary functions of vectors, to a few units in the last place.

Each polynomial is a least-squares fit of the relative error at Chebyshev nodes. An exponential
below 2⁻¹²⁶, where floats turn subnormal and slow, is zero.
"""

import math
from typing import Any

from agnostic_numpy._nn._launch import inline
from agnostic_numpy._nn._simd import full, to_exponent, where

_LOWEST = -126 * math.log(2)
_ROUNDER = 1.5 * 2**23 + 127
"""Adding this leaves a whole number in the lowest bits, with the bias of an exponent."""
_LN2_HIGH = 355 / 512
_LN2_LOW, _LOG2_E = math.log(2) - _LN2_HIGH, 1 / math.log(2)
_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)

_EXPM1 = (0.00138938414, 0.00836318538, 0.0416669438, 0.166665771, 0.499999994)
_ATANH = (0.281614538, 0.279643447, 0.400246513, 0.666663204, 2.0)
_MILLS = (
    *(0.00381328675, 0.0186323278, -0.125113222, 0.173220568, -0.0332397591),
    *(0.12086909, 0.101631993, 0.120546038, 0.119639717),
)


@inline
def _polynomial(coefficients: Any, x: Any) -> Any:
    y = full(coefficients[0])
    for coefficient in coefficients[1:]:
        y = y * x + coefficient
    return y


@inline
def _split_exp(x: Any) -> Any:
    """`power` and `rest` with `exp(x) = power * (1 + rest)`, for `x <= 0`."""
    low = x < _LOWEST
    x = where(low, 0, x)
    rounded = x * _LOG2_E + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return where(low, 0, to_exponent(rounded)), r + r * r * _polynomial(_EXPM1, r)


@inline
def exp(x: Any) -> Any:
    """For `x <= 0`."""
    power, rest = _split_exp(x)
    return power * (1 + rest)


@inline
def log1p(x: Any) -> Any:
    """For `0 <= x <= 1`."""
    s = x / (2 + x)
    return s * _polynomial(_ATANH, s * s)


@inline
def tanh(x: Any) -> Any:
    power, rest = _split_exp(-2 * abs(x))
    expm1 = power * rest + (power - 1)
    return where(x < 0, expm1, -expm1) / (2 + expm1)


@inline
def logistic(x: Any) -> Any:
    """The sigmoid and its slope."""
    small = exp(-abs(x))
    upper = 1 / (1 + small)
    return where(x < 0, small * upper, upper), small * upper * upper


@inline
def normal(x: Any) -> Any:
    """The standard normal distribution function and its slope."""
    bell, t = exp(-0.5 * x * x), 1 / (1 + 0.3 * abs(x))
    tail = bell * t * _polynomial(_MILLS, t)
    return where(x < 0, tail, 1 - tail), bell * _DENSITY_AT_ZERO
