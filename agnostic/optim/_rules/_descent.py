"""The iterations within one step of a second-order rule, and when they stop."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from agnostic.optim._rules._curvature import Curvature
from agnostic.optim._rules._line_search import Trial
from agnostic.optim._rules._objective import Objective, dot

if TYPE_CHECKING:
    from agnostic.optim._rules._second_order import SecondOrderRule


class Descent:
    """`here` is the point that is kept, and `iterations` counts on from `done`."""

    def __init__(
        self,
        rule: SecondOrderRule,
        objective: Objective,
        curvature: Curvature,
        lr: float,
        done: int,
    ) -> None:
        self._rule, self._objective, self._curvature, self._lr = rule, objective, curvature, lr
        self.iterations = done
        self.here = (
            objective.at(objective.position()) if objective.has_function else objective.given()
        )

    def run(self) -> str:
        """Iterate, and return the reason for stopping."""
        if not self.here.finite:
            return "not_finite"
        self._curvature.observe(self.here)
        if self.here.steepness <= self._rule.tolerance_grad:
            return "tolerance_grad"
        for done in range(self._rule.max_iter):
            if done and self._objective.evaluations >= self._rule._most_evaluations():
                return "max_eval"
            if reason := self._iterate():
                return reason
        return "max_iter"

    def _iterate(self) -> str | None:
        rule, objective, curvature, here = self._rule, self._objective, self._curvature, self.here
        d = rule._direction(objective, curvature, here)
        t = self._lr * rule._first_length(objective, curvature, here.g, self.iterations)
        start, reach = Trial(0.0, here.loss, dot(here.g, d), here), objective.largest(d)
        self.iterations += 1
        if not math.isfinite(start.slope * t):
            curvature.pairs.clear()
            return "not_finite"
        if start.slope >= -rule.tolerance_change or t <= 0:
            return "tolerance_change"
        if not objective.has_function:
            self.here = here._replace(x=here.x + t * d)
            return "max_iter"

        def at(t: float) -> Trial:
            point = objective.at(here.x + t * d)
            slope = dot(point.g, d)
            return Trial(
                t, point.loss if point.finite and math.isfinite(slope) else math.inf, slope, point
            )

        if search := rule._search(start, objective.evaluations):
            trial = search[0].run(at, t, search[1], rule.tolerance_change / reach)
        else:
            trial = at(t)
        if trial.loss == math.inf:
            return "not_finite"
        if trial is start:
            if objective.evaluations >= rule._most_evaluations():
                return "max_eval"
            if -start.slope <= 8 * objective.rounding() * abs(start.loss):
                return "tolerance_change"  # all that is left to gain is lost in rounding
            curvature.pairs.clear()  # it misled, so the next step starts from the gradient
            return "line_search"
        self.here = trial.point
        curvature.observe(self.here)
        if self.here.steepness <= rule.tolerance_grad:
            return "tolerance_grad"
        change = min(trial.t * reach, abs(trial.loss - start.loss))
        return "tolerance_change" if change < rule.tolerance_change else None
