"""Slots that are held by blocks: runs of `BLOCK` elements of a parameter, in C order.

A slot of codes is ``[blocks, BLOCK]`` in int16 or int8, or ``[blocks, BLOCK / 2]`` in uint8, where
byte `j` holds element `j` in its low four bits and element `j + BLOCK / 2` in its high four. A slot
of scales is ``[blocks, 1]``.

A stepper that records a step gives stand-ins with the method `agnostic_by_block`. For those the
rearrangements here do nothing, since its loop finds each element's code and scale by itself.
"""

import math
from typing import Any

from agnostic.backend._arrays import Array, Namespace, dtype_name

BLOCK = 128
HALF_BLOCK = BLOCK // 2

CODE_BITS = {"int16": 16, "int8": 8, "uint8": 4}
"""The dtypes of codes, and how many bits each element has in them."""

SCALE = "_block_scale_"
"""What the name of a slot of scales contains."""


def blocked_shape(name: str, dtype: str, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The shape of a slot of codes or scales for a parameter of `shape`; `None` for other slots."""
    blocks = -(-math.prod(shape) // BLOCK)
    if dtype in CODE_BITS:
        return blocks, HALF_BLOCK if CODE_BITS[dtype] == 4 else BLOCK
    return (blocks, 1) if SCALE in name else None


def to_blocks(xp: Namespace, x: Array) -> Array:
    """`x` as ``[blocks, BLOCK]``, filled up with zeros. It has at least `BLOCK` elements."""
    if _stands_in(x):
        return x
    flat = xp.reshape(x, (-1,))
    if missing := -flat.shape[0] % BLOCK:
        flat = xp.concat([flat, xp.zeros_like(flat[:missing])])
    return xp.reshape(flat, (-1, BLOCK))


def from_blocks(xp: Namespace, x: Array, p: Array) -> Array:
    """The inverse of `to_blocks`, in the shape of `p`."""
    if _stands_in(x):
        return x
    return xp.reshape(xp.reshape(x, (-1,))[: math.prod(p.shape)], tuple(p.shape))


def peaks(xp: Namespace, x: Array) -> Array:
    """The largest magnitude in each block, or NaN if it holds one."""
    if _stands_in(x):
        return x.agnostic_by_block("peak")
    return xp.max(xp.abs(x), axis=1, keepdims=True)


def lanes(xp: Namespace, x: Array) -> Array:
    """Each element's position within its block, in int32."""
    if _stands_in(x):
        return x.agnostic_by_block("lane")
    ones = xp.ones_like(x[0, :], dtype=xp.int32)  # on the device of x, which a trace may not tell
    return xp.cumulative_sum(ones, dtype=xp.int32) - 1


def unpack(xp: Namespace, codes: Array) -> Array:
    """One int32 for each element of a slot of codes."""
    whole = xp.astype(codes, xp.int32)
    if _stands_in(codes) or CODE_BITS[dtype_name(codes.dtype)] != 4:
        return whole
    return xp.concat([whole & 15, whole >> 4], axis=1)


def pack(xp: Namespace, whole: Array, dtype: Any) -> Array:
    """The inverse of `unpack`."""
    if not _stands_in(whole) and CODE_BITS[dtype_name(dtype)] == 4:
        whole = whole[:, :HALF_BLOCK] + 16 * whole[:, HALF_BLOCK:]
    return xp.astype(whole, dtype)


def _stands_in(x: Array) -> bool:
    return hasattr(type(x), "agnostic_by_block")
