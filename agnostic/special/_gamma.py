"""The logarithm of the gamma function."""

import math

from agnostic.backend import Backend
from agnostic.backend._internal import Array, Namespace
from agnostic.special._precision import of_real

# B(2k) / (2k (2k - 1)) for the Bernoulli numbers B, from k = 7 down to 1.
_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def lgamma(x: Array) -> Array:
    """`log|Γ(x)|`, which is inf at 0 and at the negative integers.

    >>> import numpy as np
    >>> round(float(lgamma(np.array(0.5))), 6)
    0.572365
    """

    def compute(backend: Backend, x: Array) -> Array:
        native = backend.primitives.get("lgamma")
        return portable_lgamma(backend.xp, x) if native is None else native(x)

    return of_real(compute, x)


def portable_lgamma(xp: Namespace, x: Array) -> Array:
    """The twin of the primitive: Stirling's series, and reflection for negative `x`.

    Each branch gets harmless stand-ins for the other's entries, which keeps NaN out of gradients.
    """
    infinite = xp.isinf(x) | ((x <= 0) & (x == xp.round(x)))
    x = xp.where(infinite, 1.0, x)
    negative = x < 0
    direct = _of_positive(xp, xp.abs(x))
    # Γ(x) Γ(-x) = -π / (x sin πx). The sine is accurate only near 0, so the period comes off first.
    left = xp.where(negative, x, -0.5)
    sine = xp.abs(xp.sin(math.pi * (left - xp.round(left))))
    reflected = math.log(math.pi) - xp.log(sine) - xp.log(-left) - direct
    return xp.where(infinite, math.inf, xp.where(negative, reflected, direct))


def _of_positive(xp: Namespace, x: Array) -> Array:
    # From `start` on, the series is exact to rounding. Below it, Γ(x) = Γ(x + n) / (x)ₙ.
    start = 8 if x.dtype == xp.float64 else 3
    low = x < start
    rising = base = xp.where(low, x, 1.0)
    for step in range(1, start):
        rising = rising * (base + step)
    z = xp.where(low, x + start, x)
    inverse = 1 / z
    square, series = inverse * inverse, _STIRLING[0]
    for coefficient in _STIRLING[1:]:
        series = series * square + coefficient
    stirling = (z - 0.5) * (xp.log(z) - 1) + (0.5 * math.log(2 * math.pi) - 0.5) + series * inverse
    return stirling - xp.where(low, xp.log(rising), 0.0)
