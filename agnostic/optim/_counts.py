"""Step counts, which are int32: they stop at its largest value, and never wrap."""

from __future__ import annotations

from agnostic.backend._arrays import Array, Namespace, dtype_name
from agnostic.backend._stepper import Slots

LIMIT = 2**31 - 1

CLEARED_AT = "_cleared_at"
"""A slot's name with this ending holds the step at which it was last cleared, if it ever was.

It is an int32, or in a state from release 0.1.0 a float.
"""


def below_limit(xp: Namespace, count: Array) -> Array:
    """`count`, or one less if 1 could not be added to it."""
    return xp.minimum(count, xp.full_like(count, LIMIT - 1))


def step_slot(name: str) -> str:
    """The count of updates that belongs to the slot `name` of a leaf."""
    return name[: name.rfind("/") + 1] + "step"


def with_room(xp: Namespace, state: Slots, period: int) -> Slots:
    """The state of a leaf, with each step count that is at the limit set back by `period`.

    Wrappers tell from that count whether the rule has moved and when their turn has come, so it
    must go on changing. The steps at which slots were cleared move with it, which keeps their ages.
    """
    changes = {
        name: below_limit(xp, x) if period == 1 else xp.where(x == LIMIT, x - period, x)
        for name, x in state.items()
        if name == "step" or name.endswith("/step")
    }
    for name, x in state.items():
        if name.endswith(CLEARED_AT) and dtype_name(x.dtype) == "int32":
            step = step_slot(name)
            changes[name] = xp.maximum(x - (state[step] - changes[step]), xp.zeros_like(x))
    return {**state, **changes}
