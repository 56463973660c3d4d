"""Limited-memory BFGS."""

import math
from dataclasses import dataclass

from agnostic.backend._internal import Array, Slots
from agnostic.optim._rates import Rate
from agnostic.optim._rules._curvature import Curvature
from agnostic.optim._rules._line_search import OptaxSearch, Search, Trial
from agnostic.optim._rules._objective import Objective, Point, dot
from agnostic.optim._rules._second_order import SecondOrderRule
from agnostic.optim._settings import NON_NEGATIVE, conventions, integer, one_of, optional, setting


@dataclass(frozen=True)
class LBFGS(SecondOrderRule):
    """L-BFGS (Liu and Nocedal, 1989). A step takes the loss function, and iterates

        d ← −H g                           H from the last `history_size` moves
        p ← p + t d                        t meets the strong Wolfe conditions; `lr` is tried first

    up to `max_iter` times, or until it has used `max_eval` evaluations, no entry of the gradient
    exceeds `tolerance_grad`, or the parameters or the loss change by less than `tolerance_change`.
    It never moves to a point where the loss or the gradient is not finite. `curvature_info` tells
    why it stopped.

    With ``line_search_fn=None``, `t` is `lr`, and a step may be given gradients in place of the
    function, for one iteration. That is PyTorch's default, where `max_eval` is `1.25 × max_iter`
    unless it is given.

    >>> import numpy as np
    >>> opt = LBFGS().bind(np.zeros(1))
    >>> opt.step(fn=lambda p: ((p - 3.0) ** 2)[0])
    >>> opt.params, opt.curvature_info["reason"]
    (array([3.]), 'tolerance_grad')
    """

    lr: Rate = 1.0
    max_iter: int = setting(20, integer(1), optax=1)
    max_eval: int | None = setting(None, optional(integer(1)))
    tolerance_grad: float = setting(1e-7, NON_NEGATIVE, optax=0.0)
    tolerance_change: float = setting(1e-9, NON_NEGATIVE, optax=0.0)
    history_size: int = setting(10, integer(1), torch=100)
    line_search_fn: str | None = setting("strong_wolfe", one_of("strong_wolfe", None), torch=None)
    like: str | None = conventions("torch", "optax")

    def _direction(self, objective: Objective, curvature: Curvature, here: Point) -> Array:
        return -curvature.inverse_times(here.g)

    def _first_length(
        self, objective: Objective, curvature: Curvature, g: Array, done: int
    ) -> float:
        # Without curvature the direction is the gradient, whose size says nothing about distance.
        if curvature.pairs or (done and self.like):
            return 1.0
        xp = objective.xp
        norm = math.sqrt(dot(g, g)) if self.like == "optax" else float(xp.sum(xp.abs(g)))
        return 1 / max(norm, 1.0)

    def _search(self, start: Trial, evaluations: int) -> tuple[Search, int] | None:
        if self.line_search_fn is None:
            return None
        left = self._most_evaluations() - evaluations
        if self.like == "torch":
            return Search(start), int(left) + 1
        search, most = (OptaxSearch(start), 20) if self.like == "optax" else (Search(start), 25)
        return search, int(max(min(most, left), 1))

    def _most_evaluations(self) -> float:
        return self.max_eval or (self.max_iter * 5 // 4 if self.like == "torch" else math.inf)

    def _gradients_suffice(self) -> bool:
        return self.line_search_fn is None

    def _curvature(self, objective: Objective, shared: Slots) -> Curvature:
        least = 1e-10 if self.like == "torch" else 0.0
        return Curvature(objective, shared, self.history_size, least)
