"""A schedule that follows a metric."""

import math
from dataclasses import dataclass

import numpy as np

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._rates import Numbers, Schedule
from agnostic.optim._settings import (
    DECAY,
    NON_NEGATIVE,
    POSITIVE,
    conventions,
    integer,
    one_of,
    required,
    setting,
)


@dataclass(frozen=True)
class ReduceOnPlateau(Schedule):
    """`lr`, multiplied by `factor` whenever a metric has stopped improving.

    Report the metric between steps, with the bound optimizer's ``update_lr(metric)``. It improves
    if it beats the best so far by `threshold`: a share of the best with ``threshold_mode="rel"``,
    an amount with ``"abs"``. The rate drops after more than `patience` reports in a row without an
    improvement (in optax and Keras, after that many), and the next `cooldown` reports do not count
    (in Keras, one fewer). It stays at or above `min_lr`, and makes no change smaller than `eps`.
    """

    lr: float = required(POSITIVE)
    mode: str = setting("min", one_of("min", "max"))
    factor: float = setting(0.1, DECAY)
    patience: int = setting(10, integer(0))
    threshold: float = setting(1e-4, NON_NEGATIVE)
    threshold_mode: str = setting("rel", one_of("rel", "abs"), keras="abs")
    cooldown: int = setting(0, integer(0))
    min_lr: float = setting(0.0, NON_NEGATIVE)
    eps: float = setting(1e-8, NON_NEGATIVE, optax=0.0, keras=0.0)
    like: str | None = conventions("torch", "optax", "keras")

    def _at(self, xp: Namespace, t: Array, shared: Slots) -> Array:
        return xp.full_like(t, self.lr) * shared["plateau_scale"]

    def _slots(self) -> Numbers:
        return {
            "plateau_scale": 1.0,
            "plateau_best": math.inf if self.mode == "min" else -math.inf,
            "plateau_wait": 0,
            "plateau_cooldown": 0,
        }

    def _observe(self, shared: Numbers, metric: float) -> Numbers:
        scale, best, wait, cooldown = (shared[name] for name in self._slots())
        # The best is stored in float32. Unrounded, a constant metric could beat it every time.
        with np.errstate(over="ignore"):
            metric = float(np.float32(metric))
        best, wait = (metric, 0) if self._improves(metric, best) else (best, wait + 1)
        if cooldown:
            cooldown -= 1
            wait = min(wait, 1) if self.like == "keras" and not cooldown else 0
        allowed = self.patience if self.like in (None, "torch") else max(self.patience - 1, 0)
        if wait > allowed:
            lower = max(scale * self.factor, self.min_lr / self.lr)
            scale = lower if self.lr * (scale - lower) > self.eps else scale
            wait, cooldown = 0, self.cooldown
        return dict(zip(self._slots(), (scale, best, wait, cooldown), strict=True))

    def _improves(self, metric: float, best: float) -> bool:
        sign = 1 if self.mode == "min" else -1
        if self.threshold_mode == "abs" or math.isinf(best):
            margin = self.threshold
        else:
            # PyTorch and optax do not take the absolute value, so that a negative metric which
            # stays the same counts as improving.
            margin = self.threshold * (best if self.like else abs(best))
        return sign * metric < sign * best - margin
