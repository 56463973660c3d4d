"""Moments as small integers with a scale for each block. This is version 1 of a saved format.

A code `c` stands for ``scale × sign(c) × (|c| / top) ** power``. The power spreads the levels over
a wide range, and costs only multiplications to decode and square roots to encode. A value goes to
one of its two neighbouring levels at random, so that the mean is exact: under rounding to the
nearest, a moment that moves by less than half a level in each step would never move at all.

The slots describe themselves. The dtype of ``m`` gives the bits, and the name of its scales, such
as ``m_block_scale_signed``, gives the kind of code.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from agnostic.backend._internal import (
    BLOCK,
    CODE_BITS,
    SCALE,
    Array,
    Namespace,
    Slots,
    dtype_name,
    from_blocks,
    lanes,
    pack,
    peaks,
    to_blocks,
    unpack,
)
from agnostic.optim._step import on_whole, step_slot

SIGNED, NONZERO, POSITIVE = "signed", "nonzero", "positive"
"""The kinds of code. The last two never round a value to zero; the last has no sign."""

PERIOD = 1 << 15
"""The noise has this many values. Products of two of them fit in int32."""


class _Code(NamedTuple):
    kind: str
    top: int
    zero: int
    """What is stored for the code 0."""
    squarings: int
    """The power is 2 ** squarings."""

    def level(self, c: Any) -> Any:
        for _ in range(self.squarings):
            c = c * c
        return c


def _code(kind: str, dtype: Any) -> _Code:
    bits = CODE_BITS[dtype_name(dtype)]
    if kind == POSITIVE:
        top, zero = {16: (32767, 0), 8: (255, -128), 4: (15, 0)}[bits]
        return _Code(kind, top, zero, 2)
    return _Code(kind, 2 ** (bits - 1) - 1, 8 if bits == 4 else 0, 1)


def encode(xp: Namespace, x: Array, kind: str, dtype: Any, noise: tuple[Array, Array]) -> Any:
    """The codes and scales of `x`. `noise` is a pair from `_noise`."""
    code, x = _code(kind, dtype), to_blocks(xp, x)
    highest = code.level(float(code.top))
    # With this least scale no level is subnormal, which some hardware would read as zero.
    scale = xp.clip(peaks(xp, x), 2.0**-124 * highest, None)
    size = x if kind == POSITIVE else xp.abs(x)
    units = size * (highest * (1 / scale))
    # These comparisons also remove a NaN, which the scale keeps.
    if kind == SIGNED:
        units = _at_least(xp, units, 0.0)
    else:
        units = xp.where(size > 0, _at_least(xp, units, 1.0), 0.0)
    root = xp.sqrt(units if code.squarings == 1 else xp.sqrt(units))
    below = xp.floor(root)
    last = xp.full_like(scale, code.top - 1)
    below = xp.where(below < last, below, last)
    above = below + 1
    draw = xp.astype((lanes(xp, x) * noise[0] + noise[1]) & (PERIOD - 1), x.dtype)
    low, high = code.level(below), code.level(above)
    c = xp.where(units - low > draw * (1 / PERIOD) * (high - low), above, below)
    c = xp.astype(c if kind == POSITIVE else xp.copysign(c, x), xp.int32)
    return pack(xp, c + code.zero if code.zero else c, dtype), scale


def _at_least(xp: Namespace, x: Array, least: float) -> Array:
    """A maximum that drops NaN. With one array on both sides it compiles to one instruction."""
    bound = xp.full_like(x, least)
    return xp.where(x > bound, x, bound)


def decode(xp: Namespace, codes: Array, scale: Array, kind: str, p: Array) -> Array:
    """The values of `codes`, in the shape of `p`."""
    code, c = _code(kind, codes.dtype), unpack(xp, codes)
    c = xp.astype(c - code.zero if code.zero else c, scale.dtype)
    units = code.level(c) if kind == POSITIVE else c * xp.abs(c)
    return from_blocks(xp, units * (scale * (1 / code.level(float(code.top)))), p)


def _mixed(x: Array) -> Array:
    """A permutation of the integers below `PERIOD` that scatters neighbours."""
    for factor in (19541, 28111):
        x = (x * factor + 12347) & (PERIOD - 1)
        x = x ^ (x >> 7)
    return x


def _noise(step: Array, count: int) -> list[tuple[Array, Array]]:
    """`(a, b)` for each slot: element `j` of a block draws `a j + b`, modulo the period.

    Each element sees a fresh uniform draw at every step, at the cost of one multiplication.
    """
    a = _mixed(step & (PERIOD - 1))
    b = _mixed(a)
    return [(a, b + a * (BLOCK * number) if number else b) for number in range(count)]


def _scaled(slots: Slots) -> list[tuple[str, str, str]]:
    """The name, the name of the scales and the kind of each slot that has scales."""
    return [(x.split(SCALE)[0], x, x.split(SCALE)[1]) for x in sorted(slots) if SCALE in x]


def _is_code(x: Array) -> bool:
    return dtype_name(x.dtype) in CODE_BITS


def decoded(xp: Namespace, p: Array, slots: Slots) -> Slots:
    """`slots` as the rule knows them: values in place of codes, and no scales."""
    result = {name: x for name, x in slots.items() if SCALE not in name}
    for name, scale, kind in _scaled(slots):
        if _is_code(slots[name]):
            values = partial(decode, xp, kind=kind, p=p)
            result[name] = on_whole(xp, p, values, slots[name], slots[scale])
    return result


def encoded(xp: Namespace, slots: Slots, like: Slots, unchanged: Slots) -> Slots:
    """`slots` held as those of `like` are. What is still the array in `unchanged` is taken over."""
    result, coded = dict(slots), _scaled(like)
    noises: dict[str, list[tuple[Array, Array]]] = {}
    for number, (name, scale, kind) in enumerate(coded):
        result[scale] = like[scale]
        if slots[name] is unchanged.get(name):
            result[name] = like[name]
        elif _is_code(like[name]):
            step = step_slot(name)
            if step not in noises:
                noises[step] = _noise(slots[step], len(coded))
            x, noise = slots[name], noises[step][number]
            result[name], result[scale] = on_whole(
                xp, x, encode, xp, x, kind, like[name].dtype, noise
            )
    return result
