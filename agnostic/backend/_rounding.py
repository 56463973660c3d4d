"""Stochastic rounding to bfloat16, with the same draws everywhere. They are part of a saved run.

An element's draw is the upper half of ``scrambled(key + STRIDE × position) × factor``, where the
position counts in C order. So the slots of a tensor, which differ only in their factor, share most
of the work. The draw is added to the bits of the float32 value, whose lower half is then dropped.
Generated loops do just that, and so does an adapter's primitive ``_truncate``. The standard cannot
look at bits, so the portable twin uses exact arithmetic.
"""

import math
from typing import Any

from agnostic.backend._arrays import Array, Namespace, device_near
from agnostic.backend._registry import backend_of

STRIDE = 0x61C88647
MIXER = 0x7FEB352D
_LOW = 0xFFFF


def int32(number: int) -> int:
    """`number` as int32 wraps it around."""
    return (number + 2**31) % 2**32 - 2**31


def scrambled(xp: Namespace, x: Array) -> Array:
    """A permutation of the int32 values that scatters neighbours."""
    x = xp.multiply(x ^ ((x >> 16) & _LOW), MIXER)  # `*` warns when NumPy's scalars wrap around
    return x ^ ((x >> 16) & _LOW)


def round_randomly(
    xp: Namespace, x: Array, key: Array, factor: Any, dtype: Any, stacked: bool = False
) -> Array:
    """The float32 `x` in `dtype`, which is bfloat16: one of its two neighbours, with the mean `x`.

    `key` and the odd `factor` are int32. A `stacked` array holds a tensor for each of its keys.
    """
    if hasattr(type(x), "agnostic_round_randomly"):
        return x.agnostic_round_randomly(key, factor)
    counters = _counters(xp, x, key, tuple(x.shape)[int(stacked) :])
    draw = (xp.multiply(scrambled(xp, counters), factor) >> 16) & _LOW
    native = backend_of(x).primitives.get("_truncate")
    return xp.astype(_truncate(xp, x, draw), dtype) if native is None else native(x, draw)


def _truncate(xp: Namespace, x: Array, draw: Array) -> Array:
    finite = xp.isfinite(x)
    size = xp.where(finite, xp.abs(x), 0.0)
    # Small values are scaled up, as some hardware would read their last place as zero.
    small = size < 2.0**-64
    size = size * xp.where(small, 2.0**32, xp.ones_like(size))
    # At a power of two this is half of the last place, but such a value is not rounded anyway.
    place = xp.clip(size - xp.nextafter(size, xp.zeros_like(size)), 2.0**-117, None)
    dropped = xp.astype(size / place, xp.int32) & _LOW
    size = size + xp.astype(((dropped + draw) & ~_LOW) - dropped, x.dtype) * place
    size = xp.where(small, size * 2.0**-32, size)
    return xp.where(finite, xp.copysign(size, x), x)


def _counters(xp: Namespace, x: Array, key: Array, shape: tuple[int, ...]) -> Array:
    """`key + STRIDE × position`, axis by axis, so that a sharded `x` need not be flattened."""
    device = device_near(x)
    for axis, length in enumerate(shape):
        rest = shape[axis + 1 :]
        along = xp.arange(length, dtype=xp.int32, device=device) * int32(STRIDE * math.prod(rest))
        key = key + xp.reshape(along, (length, *[1] * len(rest)))
    return key
