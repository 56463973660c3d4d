"""Rules that treat each tensor by itself: `TensorRule`, and the `ElementwiseRule` that fuses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from agnostic.backend._internal import Array, Leaf, Namespace, Slots, describe_array, dtype_name
from agnostic.errors import OptimError
from agnostic.optim._hooks import Hooks, joined
from agnostic.optim._rates import Schedule, in_dtype, in_force, rate_at
from agnostic.optim._settings import with_values
from agnostic.optim._step import (
    Outcome,
    StepContext,
    below_limit,
    on_whole,
    scalar_beside,
    with_state,
)

Update = tuple[Array, Slots]
"""A new parameter, and the slots that change."""


@dataclass(frozen=True)
class TensorRule(Hooks):
    """A rule that updates tensors with any operations, and with state of any shape. It never fuses.

    Subclass it as a frozen dataclass of settings. Write `update_leaf`, or `update_leaves` if the
    tensors' updates depend on each other.
    """

    _elementwise: ClassVar[bool] = False
    _gathers: ClassVar[bool] = True
    """Whether `update_leaf` must be given whole tensors where they are sharded."""

    @property
    def _codes(self) -> dict[str, str] | None:
        """The slots that may be quantized and their kinds of code, if not just the moments."""
        return None

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        """The new parameter, and the slots that change.

        `step` counts this tensor's updates from 1. It, `self.lr` and any other setting that is
        scheduled are zero-dimensional arrays with the dtype of `p`.
        """
        raise OptimError(f"{type(self).__name__} must define update_leaf(xp, p, g, state, step).")

    def update_leaves(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        """The new `leaves`, and the shared slots that change. By default, `update_leaf` for each.

        Only leaves with a gradient are given. ``leaf.state["step"]`` and ``shared["count"]`` count
        the earlier updates, and are advanced afterwards. `self.lr` is an array of `ctx.dtype`, as
        is any other setting that is scheduled.
        """
        xp, lr = ctx.xp, getattr(self, "lr", None)
        by_dtype: dict[str, TensorRule] = {}
        updated = []
        for leaf in leaves:
            name = dtype_name(leaf.p.dtype)
            if name not in by_dtype:
                cast = None if lr is None else xp.astype(lr, leaf.p.dtype)
                by_dtype[name] = with_values(in_dtype(self, xp, leaf.p.dtype), lr=cast)
            count = leaf.state["step"] + 1
            t = xp.astype(count, leaf.p.dtype)
            update, given = by_dtype[name].update_leaf, (xp, leaf.p, leaf.g, dict(leaf.state), t)
            result = on_whole(xp, leaf.p, update, *given) if self._gathers else update(*given)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise self._misbehaved("(p, slots)", describe_array(result), leaf)
            updated.append(with_state(self._checked(xp, leaf, *result), {"step": count}))
        return updated, {}

    def _init_leaf(self, xp: Namespace, path: str, p: Array) -> Slots:
        return {**self._first_slots(xp, p), "step": scalar_beside(xp, p, 0, xp.int32)}

    def _evaluated(self, xp: Namespace, leaf: Leaf) -> Array:
        return self._as_last_used(xp, leaf).eval_leaf(xp, leaf)

    def _leaf_slots(self, path: str) -> tuple[str, ...]:
        return (*self.slots, "step")

    def _shared_slots(self) -> dict[str, int | float]:
        lr = getattr(self, "lr", None)
        scheduled = lr._slots() if isinstance(lr, Schedule) else {}
        return joined(self, {"count": 0, **scheduled}, self.shared_slots)

    def _apply(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        lr, rule = getattr(self, "lr", None), in_force(self, ctx, shared)
        rule = rule if lr is None else with_values(rule, lr=rate_at(ctx, lr, shared))
        given, results = [leaf for leaf in leaves if leaf.g is not None], {}
        stepped, new = rule._updated(ctx, given, shared) if given else ([], dict(shared))
        for leaf, old in zip(stepped, given, strict=True):
            count = old.state["step"]
            uncounted = leaf.state["step"] is count
            results[leaf.path] = with_state(leaf, {"step": count + 1}) if uncounted else leaf
        new["count"] = below_limit(ctx.xp, shared["count"]) + 1
        return [results.get(leaf.path, leaf) for leaf in leaves], new


@dataclass(frozen=True)
class ElementwiseRule(TensorRule):
    """A rule written for one tensor, which `bind` turns into one loop over all of them.

    Subclass it as a frozen dataclass of settings. Name the state of each tensor in `slots`, and
    write `update_leaf`. The loop can hold elementwise calls and reductions of a whole tensor to
    one number; with any other call the rule still works, by a slower path.
    """

    _elementwise: ClassVar[bool] = True
    _gathers: ClassVar[bool] = False
