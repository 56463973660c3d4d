"""The error function: its Taylor series near 0, and a polynomial times `exp(-x²)` beyond."""

import math

from agnostic.backend._internal import Array, Namespace, dtype_name
from agnostic.special._elementwise import by_primitive, polynomial

_NEAR = 0.5
_UNDERFLOW = 28.0

_TAYLOR = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(14)
]
_TERMS = {"float32": 7, "float64": 14}

# Chebyshev interpolants of (1 + 2x) exp(x²) erfc(x) in (x - 3) / (x + 3), for all x >= 0.
_SCALED = {
    "float32": (
        8.00745497e-05, -9.25376913e-05, -0.00073408205, 0.00187506025, 0.00250677867,
        -0.0237635597, 0.0683131967, -0.119275281, 0.129644721, -0.0475621561, -0.1356211,
        1.25300806,
    ),
    "float64": (
        8.864219016427092e-10, 9.885798831139365e-10, -8.500397929772615e-09,
        -1.3326364813003834e-08, 4.180784698845582e-08, 1.0187000600072885e-07,
        -1.4160064940265987e-07, -6.166496077604353e-07, 3.5683839153992204e-07,
        3.472414602875686e-06, -7.315105164159062e-07, -2.0100567931289227e-05,
        4.949484992570595e-06, 0.00012509935235563107, -0.00010515979981501177,
        -0.0007798322721083991, 0.0018886903591561553, 0.002529391816066239,
        -0.023770514918645888, 0.06830802734397848, -0.11927366341530699, 0.1296451587027606,
        -0.04756229435345087, -0.13562110612458117, 1.2530080582697296,
    ),
}  # fmt: skip


def erf(x: Array) -> Array:
    """The error function, `2 / √π` times the integral of `exp(-t²)` from 0 to `x`.

    >>> import numpy as np
    >>> round(float(erf(np.array(1.0))), 6)
    0.842701
    """
    return by_primitive("erf", portable_erf, x)


def erfc(x: Array) -> Array:
    """`1 - erf(x)`, which keeps its digits where `erf` rounds to 1."""
    return by_primitive("erfc", portable_erfc, x)


def portable_erf(xp: Namespace, x: Array) -> Array:
    near, series, tail = _pieces(xp, x)
    return xp.where(near, series, xp.where(x < 0, tail - 1, 1 - tail))


def portable_erfc(xp: Namespace, x: Array) -> Array:
    near, series, tail = _pieces(xp, x)
    return xp.where(near, 1 - series, xp.where(x < 0, 2 - tail, tail))


def small_erf(x: Array) -> Array:
    """`erf(x)` for `x` within ±½."""
    return x * polynomial(_TAYLOR[: _TERMS[dtype_name(x.dtype)]][::-1], x * x)


def scaled_erfc(x: Array) -> Array:
    """`exp(x²) erfc(x)` for a finite `x` that is not negative."""
    return polynomial(_SCALED[dtype_name(x.dtype)], (x - 3) / (x + 3)) / (1 + 2 * x)


def _pieces(xp: Namespace, x: Array) -> tuple[Array, Array, Array]:
    """Where `x` is near 0, `erf(x)` there, and `erfc(|x|)` elsewhere."""
    size = xp.abs(x)
    near, size = size < _NEAR, xp.where(size > _UNDERFLOW, _UNDERFLOW, size)
    # Rounding x² would cost x² units in the last place. The square of `head` is exact.
    head = xp.round(size * 64) / 64
    tail = xp.exp((head - size) * (head + size)) * scaled_erfc(size) * xp.exp(-head * head)
    return near, small_erf(xp.where(near, x, 0.0)), tail
