"""Newton's method without the Hessian's matrix."""

import math
from dataclasses import dataclass

from agnostic.backend._internal import Array
from agnostic.optim._rates import Rate
from agnostic.optim._rules._curvature import Curvature
from agnostic.optim._rules._objective import Objective, Point, dot
from agnostic.optim._rules._second_order import SecondOrderRule
from agnostic.optim._settings import DECAY, NON_NEGATIVE, integer, optional, setting


@dataclass(frozen=True)
class NewtonCG(SecondOrderRule):
    """Line-search Newton-CG (Nocedal and Wright, 2006, algorithm 7.1). A step takes the loss
    function, and iterates

        (H + damping I) d = −g             by conjugate gradients, on products with H
        p ← p + t d                        t meets the strong Wolfe conditions; `lr` is tried first

    up to `max_iter` times, stopping as `LBFGS` does. The solver ends after `cg_max_iter` products,
    where the curvature is not positive, or when the residual is `cg_tolerance` times `‖g‖`: by
    default `min(0.5, √‖g‖)` times. With a `history_size`, the L-BFGS estimate from that many moves
    preconditions it.

    >>> import numpy as np
    >>> opt = NewtonCG().bind(np.zeros(1))
    >>> opt.step(fn=lambda p: ((p - 3.0) ** 2)[0])
    >>> opt.params
    array([3.])
    """

    lr: Rate = 1.0
    max_iter: int = setting(1, integer(1))
    damping: float = setting(0.0, NON_NEGATIVE)
    cg_max_iter: int = setting(100, integer(1))
    cg_tolerance: float | None = setting(None, optional(DECAY))
    tolerance_grad: float = setting(1e-7, NON_NEGATIVE)
    tolerance_change: float = setting(1e-12, NON_NEGATIVE)
    history_size: int = setting(0, integer(0))

    def _direction(self, objective: Objective, curvature: Curvature, here: Point) -> Array:
        forcing = min(0.5, dot(here.g, here.g) ** 0.25)
        return self._solved(objective, curvature, here.x, -here.g, forcing)

    def _inverse_times(self, objective: Objective, curvature: Curvature, v: Array) -> Array:
        self._check_inputs(objective)
        return self._solved(objective, curvature, objective.position(), v, 0.0)

    def _solved(
        self, objective: Objective, curvature: Curvature, x: Array, b: Array, usual: float
    ) -> Array:
        """`d` with `(H + damping I) d ≈ b`, within the share `cg_tolerance`, or else `usual`."""
        share = usual if self.cg_tolerance is None else self.cg_tolerance
        enough = max(share, objective.rounding()) ** 2 * dot(b, b)
        d, residual = objective.xp.zeros_like(b), b
        along = curvature.inverse_times(residual)
        size = dot(residual, along)
        for done in range(self.cg_max_iter):
            if not size > 0 or (done and dot(residual, residual) <= enough):
                break
            product = objective.hessian_times(x, along) + self.damping * along
            bend = dot(along, product)
            if not 0 < bend < math.inf:
                return d if done else along
            d, residual = d + (size / bend) * along, residual - (size / bend) * product
            z, before = curvature.inverse_times(residual), size
            size = dot(residual, z)
            along = z + (size / before) * along
        return d
