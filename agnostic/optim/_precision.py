"""Parameters and slots that are held in half precision, and stepped in full.

A parameter is rounded to the nearest, and what that loses waits in its `RESIDUAL`. A leaf that has
a `SEED` is rounded at random instead, wherever it is held in bfloat16.
"""

from __future__ import annotations

from collections.abc import Iterable

from agnostic.backend._internal import (
    HALF,
    MIXER,
    STRIDE,
    Array,
    Leaf,
    Namespace,
    Slots,
    dtype_name,
    int32,
    round_randomly,
    scrambled,
)
from agnostic.optim._parameters import RESIDUAL
from agnostic.optim._step import on_whole

SEED = "rounding_seed"
"""The int32 slot that makes one tensor's draws differ from another's."""


def seed_slot(names: Iterable[str]) -> str | None:
    """The `SEED` among the names of a leaf's slots, if there is one."""
    found = [name for name in names if name.rpartition("/")[2] == SEED]
    return min(found) if found else None


def keeps_residual(dtype: str, names: Iterable[str]) -> bool:
    """Whether a parameter of `dtype` has a `RESIDUAL` beside the slots `names`."""
    return dtype in HALF and (dtype != "bfloat16" or seed_slot(names) is None)


def hashed(text: str) -> int:
    """An int32 that is the same in every process."""
    number = STRIDE
    for letter in text:
        number = (number + ord(letter)) * MIXER % 2**32
        number ^= number >> 15
    return int32(number)


def wide_slots(xp: Namespace, p: Array, slots: Slots) -> Slots:
    """`slots`, with those in bfloat16 in the dtype that `p` is computed in."""
    if seed_slot(slots) is None:
        return slots
    dtype = xp.float32 if dtype_name(p.dtype) in HALF else p.dtype
    return {k: xp.astype(x, dtype) if _is_bfloat16(x) else x for k, x in slots.items()}


def wide_leaf(xp: Namespace, leaf: Leaf) -> Leaf:
    """A leaf in full precision, with what rounding took from its parameter put back."""
    p, g, state = leaf.p, leaf.g, wide_slots(xp, leaf.p, leaf.state)
    if dtype_name(p.dtype) in HALF:
        p, g = xp.astype(p, xp.float32), None if g is None else xp.astype(g, xp.float32)
    return Leaf(leaf.path, p + state[RESIDUAL] if RESIDUAL in state else p, g, state)


def narrow_leaf(xp: Namespace, given: Leaf, before: Leaf, after: Leaf) -> Leaf:
    """`after` held as `given` is, of which `before` is the `wide_leaf`."""
    p, state = given.p if after.p is before.p else after.p, dict(after.state)
    if RESIDUAL in given.state and p is not given.p:
        p = xp.astype(after.p, given.p.dtype)
        state[RESIDUAL] = after.p - xp.astype(p, xp.float32)
    if (seed := seed_slot(given.state)) is None:
        return Leaf(given.path, p, None, state)
    key = scrambled(xp, xp.add(xp.multiply(given.state["step"], STRIDE), given.state[seed]))

    def rounded(name: str, x: Array, like: Array) -> Array:
        single = xp.astype(x, xp.float32, copy=False)
        return on_whole(xp, like, round_randomly, xp, single, key, hashed(name) | 1, like.dtype)

    for name, old in given.state.items():
        if _is_bfloat16(old):
            changed = state[name] is not before.state[name]
            state[name] = rounded(name, state[name], old) if changed else old
    if _is_bfloat16(given.p) and not _is_bfloat16(p):
        p = rounded("", p, given.p)
    return Leaf(given.path, p, None, state)


def _is_bfloat16(x: Array) -> bool:
    return dtype_name(x.dtype) == "bfloat16"
