"""What a rule is given for one step, operations on its leaves, and its step counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from agnostic.backend import Backend
from agnostic.backend._internal import (
    Array,
    Leaf,
    Namespace,
    Slots,
    Total,
    device_near,
    dtype_name,
    is_array,
)

Outcome = tuple[list[Leaf], Slots]


class StepContext:
    """What `update_leaves` is told about one step."""

    def __init__(
        self, xp: Namespace, total: Total, anchor: Array, dtype: Any, inputs: dict[str, Any]
    ) -> None:
        self.xp = xp
        """The Array API namespace."""
        self.dtype = dtype
        """The widest dtype that any parameter is computed in."""
        self.inputs = inputs
        """The step's keyword arguments, defaults included. Each is a number or a scalar array."""
        self._total, self._anchor = total, anchor

    def with_inputs(self, **inputs: Any) -> StepContext:
        """This step with other values for some of its inputs."""
        return StepContext(
            self.xp, self._total, self._anchor, self.dtype, {**self.inputs, **inputs}
        )

    def scalar(self, value: Any, dtype: Any = None) -> Array:
        """A number or a zero-dimensional array, as an array of `dtype` on the step's device."""
        dtype = self.dtype if dtype is None else dtype
        if is_array(value):
            return self.xp.astype(value, dtype)
        return self.xp.zeros_like(self._anchor, dtype=dtype) + (value + 0)  # a flag counts as 1

    def total(self, values: list[Array]) -> Array:
        """The sum of one scalar from each of some leaves. Unlike Python's `sum`, it fuses."""
        if not values:
            return self.scalar(0.0)
        return self._total([self.xp.astype(value, self.dtype) for value in values])


def scalar_beside(xp: Namespace, p: Array, value: float, dtype: Any) -> Array:
    """A zero-dimensional array on the device of `p`."""
    return xp.full((), value, dtype=dtype, device=device_near(p))


def leaves_of(paths: list[str], arrays: list[Array], states: list[Slots]) -> list[Leaf]:
    """Leaves without gradients."""
    rows = zip(paths, arrays, states, strict=True)
    return [Leaf(path, p, None, slots) for path, p, slots in rows]


def map_leaves(backend: Backend, fn: Callable[[Leaf], Leaf], leaves: list[Leaf]) -> list[Leaf]:
    """`fn` of each leaf, placed as that is."""

    def each(leaves: list[Leaf], shared: Slots, others: None) -> Outcome:
        return [fn(leaf) for leaf in leaves], shared

    return backend._keeping_shardings(each, leaves)(leaves, {}, None)[0]


def on_whole(xp: Namespace, like: Array, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, for work that cannot be done on parts of the tensor `like`.

    If `like` is sharded and its framework needs that, the arrays in `args` are gathered, and those
    in the result are placed as slots of `like`.
    """
    gathering = getattr(xp, "agnostic_on_whole", None)
    return fn(*args) if gathering is None else gathering(like, fn, *args)


def with_numbers(xp: Namespace, slots: Slots, numbers: dict[str, Any]) -> Slots:
    """`slots` with Python numbers for some of its scalars."""
    new = {k: scalar_beside(xp, slots[k], x, slots[k].dtype) for k, x in numbers.items()}
    return {**slots, **new}


def select(xp: Namespace, condition: Array, new: Slots, old: Slots) -> Slots:
    """`new` where `condition` holds, else `old`."""
    return {k: x if x is old[k] else xp.where(condition, x, old[k]) for k, x in new.items()}


def select_leaf(xp: Namespace, condition: Array, new: Leaf, old: Leaf) -> Leaf:
    """The parameter and state of `new` where `condition` holds, else those of `old`."""
    p = old.p if new.p is old.p else xp.where(condition, new.p, old.p)
    return Leaf(old.path, p, old.g, select(xp, condition, new.state, old.state))


def with_state(leaf: Leaf, changes: Slots, p: Array | None = None) -> Leaf:
    """`leaf` with some slots replaced, and its parameter too if one is given."""
    return Leaf(leaf.path, leaf.p if p is None else p, leaf.g, {**leaf.state, **changes})


def with_gradient(leaf: Leaf, g: Array | None) -> Leaf:
    """`leaf` with another gradient."""
    return Leaf(leaf.path, leaf.p, g, leaf.state)


def scoped(prefix: str, slots: dict[str, Any]) -> dict[str, Any]:
    """The slots whose names start with `prefix`, without it."""
    return {name[len(prefix) :]: x for name, x in slots.items() if name.startswith(prefix)}


def prefixed(prefix: str, slots: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `scoped`."""
    return {prefix + name: x for name, x in slots.items()}


LIMIT = 2**31 - 1
"""Step counts are int32. They stop at its largest value, and never wrap."""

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
