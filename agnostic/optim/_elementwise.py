"""Rules that treat each tensor by itself: `TensorRule`, and the `ElementwiseRule` that fuses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from agnostic.backend._arrays import Array, Namespace, describe_array, dtype_name, is_array
from agnostic.backend._stepper import Leaf, Slots
from agnostic.errors import OptimError
from agnostic.optim._parameters import RESIDUAL
from agnostic.optim._rates import Schedule, rate_at
from agnostic.optim._rule import Rule
from agnostic.optim._settings import with_values
from agnostic.optim._step import Outcome, StepContext, below_limit, scalar_beside, with_state
from agnostic.tree._path import describe


@dataclass(frozen=True)
class TensorRule(Rule):
    """A rule that updates each tensor from its own gradient and state, with any operations."""

    if TYPE_CHECKING:

        @property
        def slots(self) -> tuple[str, ...]: ...

    else:
        slots = ()

    _elementwise: ClassVar[bool] = False

    @property
    def _codes(self) -> dict[str, str] | None:
        """The slots that may be quantized and their kinds of code, if not just the moments."""
        return None

    def update_leaf(
        self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array
    ) -> tuple[Array, Slots]:
        """The new parameter, and the slots that change.

        `step` counts this tensor's updates from 1. It and `self.lr` are zero-dimensional arrays
        with the dtype of `p`.
        """
        raise OptimError(f"{type(self).__name__} must define update_leaf(xp, p, g, state, step).")

    def init_leaf(self, xp: Namespace, p: Array) -> Slots:
        """First values for the slots that do not start as zeros like `p`."""
        return {}

    def _init_leaf(self, xp: Namespace, path: str, p: Array) -> Slots:
        slots, own = self.slots, type(self).__name__
        if isinstance(slots, str) or {"step", RESIDUAL} & set(slots):
            raise OptimError(
                f"{own}.slots must be a tuple of names other than 'step' and {RESIDUAL!r}, "
                f"but it is {slots!r}."
            )
        given = self.init_leaf(xp, p)
        if not set(given) <= set(slots):
            raise OptimError(f"{own}.init_leaf gave {sorted(given)}, but its slots are {slots}.")
        # A slot may start as `p` itself, and a step in place needs memory of its own for each.
        state = {name: xp.astype(x, x.dtype, copy=True) for name, x in given.items()}
        state.update({name: xp.zeros_like(p) for name in slots if name not in given})
        return {**state, "step": scalar_beside(xp, p, 0, xp.int32)}

    def _leaf_slots(self, path: str) -> tuple[str, ...]:
        return (*self.slots, "step")

    def _shared_slots(self) -> dict[str, int | float]:
        lr = getattr(self, "lr", None)
        return {"count": 0, **(lr._slots() if isinstance(lr, Schedule) else {})}

    def _apply(self, step: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        xp, lr = step.xp, getattr(self, "lr", None)
        rate = None if lr is None else rate_at(step, lr, shared)
        by_dtype: dict[str, TensorRule] = {}
        updated = []
        for leaf in leaves:
            name = dtype_name(leaf.p.dtype)
            if name not in by_dtype:
                cast = None if rate is None else xp.astype(rate, leaf.p.dtype)
                by_dtype[name] = with_values(self, lr=cast)
            updated.append(leaf if leaf.g is None else by_dtype[name]._update(xp, leaf))
        return updated, {**shared, "count": below_limit(xp, shared["count"]) + 1}

    def _update(self, xp: Namespace, leaf: Leaf) -> Leaf:
        count = leaf.state["step"] + 1
        t = xp.astype(count, leaf.p.dtype)
        result = self.update_leaf(xp, leaf.p, leaf.g, dict(leaf.state), t)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._misbehaved(leaf, "(p, slots)", describe_array(result))
        p, changes = result
        self._same_layout(leaf, "the parameter", p, leaf.p)
        for name, x in changes.items():
            if name not in leaf.state:
                raise self._misbehaved(leaf, f"slots among {self.slots}", repr(name))
            self._same_layout(leaf, f"slot {name!r}", x, leaf.state[name])
        # A slot that is the gradient itself would change if the caller reused that array.
        changes = {k: xp.astype(x, p.dtype) if x is leaf.g else x for k, x in changes.items()}
        return with_state(leaf, {**changes, "step": count}, p)

    def _same_layout(self, leaf: Leaf, what: str, new: Any, old: Array) -> None:
        # Recorded stand-ins are compared by their values, which leaves their shapes unread.
        new, old = getattr(new, "agnostic_value", new), getattr(old, "agnostic_value", old)
        known = is_array(new) and None not in tuple(new.shape)
        if not is_array(new) or new.dtype != old.dtype or (known and new.shape != old.shape):
            raise self._misbehaved(leaf, f"{what} as {describe_array(old)}", describe_array(new))

    def _misbehaved(self, leaf: Leaf, wanted: str, got: str) -> OptimError:
        return OptimError(
            f"{type(self).__name__}.update_leaf must return {wanted}, but for "
            f"{describe(leaf.path)} it gave {got}."
        )


@dataclass(frozen=True)
class ElementwiseRule(TensorRule):
    """A rule written for one tensor, which `bind` turns into one loop over all of them.

    Subclass it as a frozen dataclass of settings. Name the state of each tensor in `slots`, and
    write `update_leaf`. The loop can hold elementwise calls and reductions of a whole tensor to
    one number; with any other call the rule still works, by a slower path.
    """

    _elementwise: ClassVar[bool] = True
