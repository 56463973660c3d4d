"""The logarithm of the gamma function and its derivative, by their asymptotic series."""

import math
from itertools import accumulate

from agnostic.backend._internal import Array, Namespace, dtype_name
from agnostic.special._elementwise import by_primitive, polynomial

# B(2k) / (2k (2k - 1)) for the Bernoulli numbers B, from k = 7 down to 1.
_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def lgamma(x: Array) -> Array:
    """`log|Γ(x)|`, which is inf at 0 and at the negative integers.

    >>> import numpy as np
    >>> round(float(lgamma(np.array(0.5))), 6)
    0.572365
    """
    return by_primitive("lgamma", portable_lgamma, x)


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
    series = polynomial(_STIRLING, inverse * inverse)
    stirling = (z - 0.5) * (xp.log(z) - 1) + (0.5 * math.log(2 * math.pi) - 0.5) + series * inverse
    return stirling - xp.where(low, xp.log(rising), 0.0)


# log z - ψ(z), as a polynomial in 1 / z: ½ for the first power, and B(2k) / 2k for the even ones.
_PSI = (
    *[c for k, term in enumerate(_STIRLING) for c in (term * (13 - 2 * k), 0.0)][:-1],
    *(0.5, 0.0),
)
# The positive zero of ψ, as the nearest number of each dtype and the rest.
_ZERO = {
    "float32": (1.4616321325302124, 1.2438149938918909e-08),
    "float64": (1.4616321449683622, 9.549995429965697e-17),
}


def digamma(x: Array) -> Array:
    """`ψ(x)`, the derivative of `lgamma`. It is ∓inf at ±0, and NaN at the negative integers.

    >>> import numpy as np
    >>> round(float(digamma(np.array(1.0))), 6)
    -0.577216
    """
    return by_primitive("digamma", portable_digamma, x)


def portable_digamma(xp: Namespace, x: Array) -> Array:
    """The twin of the primitive. For negative `x`, `ψ(x) = ψ(1 - x) - π / tan πx`."""
    pole = (x <= 0) & (x == xp.round(x))
    negative = (x < 0) & ~pole
    left = xp.where(negative, x, -0.25)
    direct = _positive_digamma(xp, xp.where(negative, 1 - x, xp.where(pole, 1.0, x)))
    reflected = direct - math.pi / xp.tan(math.pi * (left - xp.round(left)))
    at_zero = xp.where(xp.signbit(x), math.inf, xp.full_like(x, -math.inf))
    return xp.where(
        pole, xp.where(x == 0, at_zero, math.nan), xp.where(negative, reflected, direct)
    )


def _positive_digamma(xp: Namespace, x: Array) -> Array:
    start = 12 if x.dtype == xp.float64 else 4
    low = x < start
    z = xp.where(low, float(start), x)
    far = xp.log(z) - polynomial(_PSI, 1 / z)
    # Below `start`, ψ(x) - ψ(x₀) is x - x₀ times positive terms, so it keeps its digits at x₀.
    nearest, rest = _ZERO[dtype_name(x.dtype)]
    x, zero = xp.where(low, x, 1.0), nearest + rest
    distance = xp.where(low, x - nearest, 0.0) - rest  # `where` keeps XLA from adding the two
    w, w0 = 1 / (x + start), 1 / (zero + start)
    quotient = list(accumulate(_PSI[:-1], lambda total, c: total * w0 + c))
    terms = polynomial(quotient, w) * w * w0
    for step in reversed(range(start)):
        terms = terms + 1 / (zero + step) / (x + step)
    return xp.where(low, xp.log1p(distance * w0) + distance * terms, far)
