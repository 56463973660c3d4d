"""Quantiles of a truncated standard normal, accurate however far out or narrow its interval is."""

import math

from agnostic.backend._internal import Array, Namespace
from agnostic.special._internal import portable_erf, scaled_erfc, small_erf

_FAR = 1e18
"""As good as infinite, and its square is finite in float32."""
_ROOT_HALF = math.sqrt(0.5)


def truncated_quantile(
    xp: Namespace, below: Array, above: Array, lower: Array, upper: Array
) -> Array:
    """The point with the shares `below` and `above` of the mass between two bounds on its sides.

    Its `erf`, and the mass of either tail, are those of the bounds weighted by the shares. Between
    the quartiles the first is inverted, and beyond them the logarithm of the smaller tail.
    """
    steps = 3 if below.dtype == xp.float64 else 2
    ends = xp.clip(xp.stack([lower, upper]), -_FAR, _FAR)
    erfs = portable_erf(xp, ends * _ROOT_HALF)
    middle = above * erfs[0, ...] + below * erfs[1, ...]
    central, positive = xp.abs(middle) < 0.5, middle > 0

    tails = _log_tail(xp, xp.concat([ends, -ends], axis=0))
    terms = [
        xp.log(share) + xp.where(positive, tails[at, ...], tails[at + 2, ...])
        for at, share in enumerate((above, below))
    ]
    # Not `logaddexp`, which some libraries approximate.
    log_mass = xp.maximum(*terms) + xp.log1p(xp.exp(-xp.abs(terms[0] - terms[1])))
    outer = _inverse_log_tail(xp, xp.where(central, -2.0, log_mass), steps)
    inner = _inverse_erf(xp, xp.where(central, middle, 0.0), steps) / _ROOT_HALF
    point = xp.where(central, inner, xp.where(positive, outer, -outer))
    return xp.minimum(xp.maximum(point, lower), upper)


def _log_tail(xp: Namespace, x: Array) -> Array:
    """The logarithm of the mass beyond `x`."""
    size = xp.where(x < 0, -x, x)
    smaller = xp.log(scaled_erfc(size * _ROOT_HALF) / 2) - size * size / 2
    return xp.where(x < 0, xp.log1p(-xp.exp(smaller)), smaller)


def _inverse_log_tail(xp: Namespace, log_mass: Array, steps: int) -> Array:
    """Newton's method for a mass of at most ¼, from an asymptotic form that is within 0.02."""
    s = xp.sqrt(-2 * log_mass)
    x = s - xp.log(s * math.sqrt(2 * math.pi)) / s * (1 + 0.43 / s / s)
    for _ in range(steps):
        scaled = scaled_erfc(x * _ROOT_HALF)
        x = x + (xp.log(scaled / 2) - x * x / 2 - log_mass) * scaled * math.sqrt(math.pi / 2)
    return x


def _inverse_erf(xp: Namespace, y: Array, steps: int) -> Array:
    """Newton's method for `y` within ±½, from two terms of the series."""
    slope = math.sqrt(math.pi) / 2
    x = slope * y * (1 + math.pi / 12 * y * y)
    for _ in range(steps):
        x = x - (small_erf(x) - y) * slope * xp.exp(x * x)
    return x
