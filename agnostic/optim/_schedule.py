"""`Schedule`: a learning rate as a function of the number of steps taken."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnostic.backend._arrays import Array, Namespace, is_array
from agnostic.backend._registry import backend_of
from agnostic.backend._stepper import Slots
from agnostic.errors import OptimError
from agnostic.optim._counts import below_limit
from agnostic.optim._settings import settle
from agnostic.optim._step import Step

Numbers = dict[str, int | float]


@dataclass(frozen=True)
class Schedule:
    """A learning rate that changes. Give it to any rule as `lr`.

    To write your own, subclass it as a frozen dataclass of settings, and define `lr_at`.
    """

    def __post_init__(self) -> None:
        settle(self)

    def __call__(self, count: Any) -> Any:
        """The rate after `count` steps: a float for a number, a float32 array for an array."""
        if not is_array(count) or isinstance(count, np.generic):
            return float(self._at(np, np.asarray(count, np.float64), self._slots()))
        backend = backend_of(count)
        t = backend.xp.astype(backend.wrap(count), backend.xp.float32)
        rate = self._at(backend.xp, t, self._slots())
        return rate if backend.is_wrapped(count) else backend.unwrap(rate)

    def lr_at(self, xp: Namespace, t: Array) -> Array:
        """The rate after `t` steps, as an array like `t`, which is floating-point.

        It runs inside the compiled step, so choose with `xp.where`, not with `if`.
        """
        if type(self)._at is Schedule._at:
            raise OptimError(f"{type(self).__name__} must define lr_at(xp, t).")
        return self._at(xp, t, self._slots())

    def _at(self, xp: Namespace, t: Array, shared: Slots) -> Array:
        """`lr_at`, given the optimizer's shared state. A schedule with slots overrides this."""
        rate = self.lr_at(xp, t)
        return xp.full_like(t, rate) if type(rate) in (int, float) else rate

    def _slots(self) -> Numbers:
        """What the schedule keeps in the optimizer's shared state, with the first values."""
        return {}

    def _observe(self, shared: Numbers, metric: float) -> Numbers:
        """The slots that change when `metric` is reported. `shared` has them all, and "count"."""
        return {}


Rate = float | Schedule | Callable[[Array], Array]


def rate_at(step: Step, lr: Any, shared: Slots) -> Array:
    """The learning rate for the step that follows ``shared["count"]`` earlier ones."""
    if isinstance(lr, Schedule):
        return lr._at(step.xp, step.scalar(shared["count"]), shared)
    # A function may well add 1 to the count.
    return step.scalar(lr(below_limit(step.xp, shared["count"])) if callable(lr) else lr)
