"""What a rule is given for one step, and operations on whole steps that wrappers share."""

from __future__ import annotations

from typing import Any

from agnostic.backend._arrays import Array, Namespace, is_array
from agnostic.backend._stepper import Leaf, Slots, Total

Outcome = tuple[list[Leaf], Slots]


class Step:
    """The surroundings of one optimizer step."""

    def __init__(
        self, xp: Namespace, total: Total, anchor: Array, dtype: Any, inputs: dict[str, Any]
    ) -> None:
        self.xp = xp
        self.dtype = dtype
        """The widest dtype that any parameter is computed in."""
        self.inputs = inputs
        """The step's keyword arguments, defaults included, and the tree as ``"parameters"``."""
        self._total, self._anchor = total, anchor

    def with_inputs(self, **inputs: Any) -> Step:
        """This step with other values for some of its inputs."""
        return Step(self.xp, self._total, self._anchor, self.dtype, {**self.inputs, **inputs})

    def scalar(self, value: Any, dtype: Any = None) -> Array:
        """A number or a zero-dimensional array, as an array on the step's device."""
        dtype = self.dtype if dtype is None else dtype
        if is_array(value):
            return self.xp.astype(value, dtype)
        return self.xp.zeros_like(self._anchor, dtype=dtype) + (value + 0)  # a flag counts as 1

    def total(self, values: list[Array]) -> Array:
        """The sum of one scalar from each of some leaves."""
        if not values:
            return self.scalar(0.0)
        return self._total([self.xp.astype(value, self.dtype) for value in values])


def scalar_beside(xp: Namespace, p: Array, value: float, dtype: Any) -> Array:
    """A zero-dimensional array on the device of `p`."""
    # A traced array may have no device, and a sharded one gives a layout that fits only its shape.
    device = getattr(p, "device", None)
    return xp.full((), value, dtype=dtype, device=None if hasattr(device, "mesh") else device)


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
