"""Schedules that rise as well as fall."""

import math
from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace
from agnostic.errors import OptimError
from agnostic.optim._formulas import between, half_cosine, periods, power, remaining
from agnostic.optim._rates import Schedule
from agnostic.optim._settings import (
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    conventions,
    integer,
    number,
    one_of,
    optional,
    required,
    setting,
)

GROWTH = number("a finite number that is at least 1", lambda x: x >= 1)


@dataclass(frozen=True)
class Restarts(Schedule):
    """A cosine from `lr` to `final_lr` that starts again (Loshchilov and Hutter, 2017).

    The first cycle has `steps` steps. Each is `t_mult` times as long as the one before, and
    starts `gamma` times as far above `final_lr`.

    >>> [round(Restarts(1.0, steps=2, t_mult=2)(t), 2) for t in range(7)]
    [1.0, 0.5, 1.0, 0.85, 0.5, 0.15, 1.0]
    """

    lr: float = required(NON_NEGATIVE)
    steps: int = required(integer(1))
    t_mult: float = setting(1, GROWTH, keras=2)
    final_lr: float = setting(0.0, NON_NEGATIVE)
    gamma: float = setting(1.0, POSITIVE)
    like: str | None = conventions("torch", "optax", "keras")

    def lr_at(self, xp: Namespace, t: Array) -> Array:
        if self.t_mult == 1:
            cycle = periods(xp, t, self.steps)
            left = remaining(xp, t - cycle * self.steps, self.steps)
        else:
            # Cycle i starts at unit × (t_mult^i − 1). Looking a little past t keeps the rounding
            # of the logarithm from moving a restart that falls on a step.
            unit, growth = self.steps / (self.t_mult - 1), math.log(self.t_mult)
            past = t + (0.5 if self.t_mult % 1 == 0 else 1e-3)
            cycle = xp.floor(xp.log1p(past / unit) / growth)
            start = unit * xp.expm1(cycle * growth)
            left = remaining(xp, t - start, self.steps * power(xp, self.t_mult, cycle))
        weight = half_cosine(xp, left) * power(xp, self.gamma, cycle)
        return between(self.lr, self.final_lr, weight)


@dataclass(frozen=True)
class OneCycle(Schedule):
    """The one-cycle policy (Smith and Topin, 2019), for the rate alone: momentum is not cycled.

    The rate climbs from `lr / div_factor` to `lr` in the first `pct_start` of `steps`, then falls
    to `lr / div_factor / final_div_factor`, where it stays. With `three_phase` it is back at its
    first value on the way, at `pct_final` of `steps`: by default, after falling for as long as it
    climbed. optax ends each phase one step later than PyTorch, and its linear form always has three
    phases.
    """

    lr: float = required(NON_NEGATIVE)
    steps: int = required(integer(1))
    pct_start: float = setting(0.3, FRACTION)
    anneal_strategy: str = setting("cos", one_of("cos", "linear"))
    div_factor: float = setting(25.0, POSITIVE)
    final_div_factor: float = setting(1e4, POSITIVE)
    three_phase: bool = setting(False, FLAG)
    pct_final: float | None = setting(None, optional(FRACTION), optax=0.85)
    like: str | None = conventions("torch", "optax")

    def __post_init__(self) -> None:
        super().__post_init__()
        shares = self._shares()
        if shares != sorted(shares):
            raise OptimError(
                f"OneCycle needs its phases to end in order, but they end at {shares} of its "
                "steps. Lower pct_start, or give a pct_final between it and 1."
            )

    def _shares(self) -> list[float]:
        """The share of `steps` at which each phase ends."""
        if not (self.three_phase or (self.like, self.anneal_strategy) == ("optax", "linear")):
            return [self.pct_start, 1.0]
        back = 2 * self.pct_start if self.pct_final is None else self.pct_final
        return [self.pct_start, back, 1.0]

    def lr_at(self, xp: Namespace, t: Array) -> Array:
        first, shares = self.lr / self.div_factor, self._shares()
        # Each phase's last rate, and how many steps before its share PyTorch reaches it.
        back = [(first, 2)] if len(shares) == 3 else []
        turns = [(self.lr, 1), *back, (first / self.final_div_factor, 1)]
        rate, start = xp.full_like(t, first), 0.0
        for share, (target, early) in zip(shares, turns, strict=True):
            end = int(share * self.steps) if self.like == "optax" else share * self.steps - early
            if end > start:
                left = remaining(xp, t - start, end - start)
                weight = half_cosine(xp, left) if self.anneal_strategy == "cos" else left
            else:
                weight = xp.astype(t < end, t.dtype)
            # The earlier phases hold `rate` at their last value from here on.
            rate, start = between(rate, target, weight), end
        return rate
