"""`SecondOrderRule`: descent along directions that use curvature, with a line search."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from agnostic.backend._internal import Array, Leaf, Namespace, Slots, backend_of, is_sharded
from agnostic.errors import OptimError
from agnostic.optim._rates import Rate, Schedule, in_force, map_scheduled, rate_at
from agnostic.optim._rule import Rule
from agnostic.optim._rules._curvature import SLOTS, Curvature, empty_slots
from agnostic.optim._rules._descent import Descent
from agnostic.optim._rules._line_search import Search, Trial
from agnostic.optim._rules._objective import Objective, Point, quietly
from agnostic.optim._step import (
    LIMIT,
    Outcome,
    StepContext,
    scalar_beside,
    with_numbers,
    with_state,
)
from agnostic.tree._internal import Tree, describe

REASONS = (
    None,
    "tolerance_grad",
    "tolerance_change",
    "max_iter",
    "max_eval",
    "line_search",
    "not_finite",
)
"""Why a step ended. The shared slot ``reason`` holds the position."""


@dataclass(frozen=True)
class SecondOrderRule(Rule):
    """Subclasses declare the settings and write `_direction`."""

    if TYPE_CHECKING:
        lr: Rate = 1.0
        max_iter: int = 1
        tolerance_grad: float = 0.0
        tolerance_change: float = 0.0
        history_size: int = 0

    _compiles: ClassVar[bool] = False
    _elementwise: ClassVar[bool] = False

    def curvature_info(self, state: Tree) -> dict[str, Any]:
        """How the last step ended, from the state that `update` returned.

        ``reason`` is the setting that stopped it (``"tolerance_grad"``, ``"tolerance_change"``,
        ``"max_iter"``, ``"max_eval"``), ``"line_search"`` if no lower point was found, or
        ``"not_finite"``. ``converged`` is true for the first two. ``loss`` and ``gradient`` (its
        largest magnitude) are those of the last point kept. ``iterations`` and ``evaluations``
        count over all steps, and ``pairs`` is the length of the history.
        """
        names = ("reason", "loss", "gradient", "iterations", "evaluations", "pairs")
        shared = state["shared"]
        info = {name: backend_of(shared[name]).to_numpy(shared[name]).tolist() for name in names}
        reason = REASONS[info["reason"]] if 0 <= info["reason"] < len(REASONS) else None
        return {
            **info,
            "reason": reason,
            "converged": reason in ("tolerance_grad", "tolerance_change"),
            "loss": info["loss"] if info["evaluations"] else None,
            "gradient": info["gradient"] if reason else None,
        }

    # What subclasses decide

    def _direction(self, objective: Objective, curvature: Curvature, here: Point) -> Array:
        raise NotImplementedError

    def _inverse_times(self, objective: Objective, curvature: Curvature, v: Array) -> Array:
        """The inverse Hessian at the present parameters, as far as it is known, times `v`."""
        return curvature.inverse_times(v)

    def _first_length(
        self, objective: Objective, curvature: Curvature, g: Array, done: int
    ) -> float:
        """The length to try first, as a share of the rate, after `done` iterations in all."""
        return 1.0

    def _search(self, start: Trial, evaluations: int) -> tuple[Search, int] | None:
        """The line search with the trials that it may make, or `None` for fixed lengths."""
        return Search(start), 25

    def _most_evaluations(self) -> float:
        return math.inf

    def _gradients_suffice(self) -> bool:
        """Whether a step can do without the loss function."""
        return False

    def _check_inputs(self, objective: Objective) -> None:
        suffice = self._gradients_suffice() and objective.active[0].g is not None
        if not (objective.has_function or suffice):
            raise OptimError(
                f"{type(self).__name__} needs the loss as a function of the parameters, as in "
                "opt.step(fn=loss_fn), or value_and_grad= for one that also gives the gradients."
            )

    def _curvature(self, objective: Objective, shared: Slots) -> Curvature:
        return Curvature(objective, shared, self.history_size, 0.0)

    def _numbers(self, ctx: StepContext, shared: Slots) -> Self:
        """This rule with a number for each scheduled setting, as the next step uses it."""
        return map_scheduled(in_force(self, ctx, shared), float)

    # The protocol of rules

    def _inputs(self) -> dict[str, Any]:
        return {"fn": None, "value_and_grad": None}

    def _kind(self, path: str) -> Hashable:
        return self.history_size

    def _init_leaf(self, xp: Namespace, path: str, p: Array) -> Slots:
        if hasattr(xp, "agnostic_on_whole") and is_sharded(p):
            raise OptimError(
                f"{type(self).__name__} joins all parameters into one vector, which would gather "
                f"them, but {describe(path)} is sharded. Use a first-order rule, or whole tensors."
            )
        return {**empty_slots(xp, p, self.history_size), "step": scalar_beside(xp, p, 0, xp.int32)}

    def _leaf_slots(self, path: str) -> tuple[str, ...]:
        return (*SLOTS, "step")

    def _shared_slots(self) -> dict[str, int | float]:
        counters = ("count", "iterations", "evaluations", "pairs", "observed", "reason")
        scheduled = self.lr._slots() if isinstance(self.lr, Schedule) else {}
        return {**dict.fromkeys(counters, 0), "loss": 0.0, "gradient": 0.0, **scheduled}

    def _apply(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        objective = Objective(ctx, leaves)
        self._check_inputs(objective)
        with quietly():
            curvature = self._curvature(objective, shared)
            lr, done = float(rate_at(ctx, self.lr, shared)), int(shared["iterations"])
            descent = Descent(self._numbers(ctx, shared), objective, curvature, lr, done)
            reason = descent.run()
        moved = {
            leaf.path: with_state(leaf, {"step": leaf.state["step"] + 1}, p)
            for leaf, p in zip(objective.active, objective.split(descent.here.x), strict=True)
        }
        numbers = {
            "count": min(int(shared["count"]) + 1, LIMIT),
            "iterations": min(descent.iterations, LIMIT),
            "evaluations": min(int(shared["evaluations"]) + objective.evaluations, LIMIT),
            "reason": REASONS.index(reason),
            "loss": descent.here.loss,
            "gradient": descent.here.steepness,
        }
        leaves = [moved.get(leaf.path, leaf) for leaf in leaves]
        return stored(ctx, objective, curvature, (leaves, shared), numbers)


def stored(
    ctx: StepContext,
    objective: Objective,
    curvature: Curvature,
    state: Outcome,
    numbers: dict[str, Any],
) -> Outcome:
    """`state` with the slots of `curvature`, and with these shared `numbers`."""
    leaves, shared = state
    slots = dict(zip([leaf.path for leaf in objective.active], curvature.slots(), strict=True))
    shared = with_numbers(ctx.xp, shared, {**curvature.counters(), **numbers})
    return [with_state(leaf, slots.get(leaf.path, {})) for leaf in leaves], shared
