"""A search for a step length that meets the strong Wolfe conditions.

It brackets such a length and then narrows the bracket (Nocedal and Wright, 2006, section 3.5).
Conventions differ only in which length they try next. It works on Python numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

DECREASE, CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    """The loss and its slope at length `t`. Where either is not finite, the loss is infinite."""

    t: float
    loss: float
    slope: float
    point: Any


class Search:
    """Tries the minimum of the cubic that has the losses and slopes of two trials, as PyTorch."""

    def __init__(self, start: Trial) -> None:
        self._start = start
        self._crowded = False

    def run(self, at: Callable[[float], Trial], t: float, trials: int, width: float) -> Trial:
        """The first trial that meets the conditions, beginning with `t`.

        Failing that after `trials`, or once the bracket is narrower than `width`, it is the lowest
        one, which may be the start.
        """
        low = best = self._start
        high: Trial | None = None
        for _ in range(trials):
            trial, before = at(t), low
            best = trial if trial.loss < best.loss else best
            if self._accepts(trial, low):
                return trial
            if not self._decreases(trial) or trial.loss >= low.loss:
                dropped, high = high, trial
            elif trial.slope * (1 if high is None else high.t - low.t) >= 0:
                dropped, high, low = high, low, trial
            else:
                dropped, low = low, trial
            if high is not None and abs(high.t - low.t) <= width:
                break
            with np.errstate(all="ignore"):
                t = self._beyond(before, low) if high is None else self._within(low, high, dropped)
        return best

    def _decreases(self, trial: Trial, slack: float = 0.0) -> bool:
        start = self._start
        if trial.loss <= start.loss + DECREASE * trial.t * start.slope:
            return True
        # Near a minimum rounding hides the decrease; the slope shows it (Hager and Zhang, 2005).
        level = trial.loss <= start.loss + slack * abs(start.loss)
        return level and trial.slope <= (2 * DECREASE - 1) * start.slope

    def _flattens(self, trial: Trial) -> bool:
        return abs(trial.slope) <= -CURVATURE * self._start.slope

    def _accepts(self, trial: Trial, low: Trial) -> bool:
        return self._decreases(trial) and self._flattens(trial) and trial.loss <= low.loss

    def _beyond(self, before: Trial, last: Trial) -> float:
        """The next length while the loss still falls."""
        return _bounded(_hermite(before, last), last.t + 0.01 * (last.t - before.t), 10 * last.t)

    def _within(self, low: Trial, high: Trial, dropped: Trial | None) -> float:
        """The next length in a bracket. `dropped` was one of its ends until the last trial."""
        left, right = sorted([low.t, high.t])
        t, margin = _bounded(_hermite(low, high), left, right), 0.1 * (right - left)
        inner = _bounded(t, left + margin, right - margin)
        # A length near an end is tried once, but not twice in a row.
        self._crowded = t != inner and not self._crowded and left < t < right
        return t if self._crowded else inner


class OptaxSearch(Search):
    """Doubles the length, then fits a cubic or a parabola that uses only the lowest end's slope."""

    def _decreases(self, trial: Trial, slack: float = 1e-6) -> bool:
        return super()._decreases(trial, slack)

    def _accepts(self, trial: Trial, low: Trial) -> bool:
        return self._decreases(trial) and self._flattens(trial)

    def _beyond(self, before: Trial, last: Trial) -> float:
        return 2 * last.t

    def _within(self, low: Trial, high: Trial, dropped: Trial | None) -> float:
        def bend(other: Trial) -> Any:
            """`b` in the parabola `loss + slope h + b h²` from `low` through `other`."""
            h = np.float64(other.t - low.t)
            return ((other.loss - low.loss) / h - low.slope) / h

        fits = [(low.t - low.slope / (2 * bend(high)), 0.1)]
        if dropped is not None:
            a = (bend(high) - bend(dropped)) / (high.t - dropped.t)
            b = bend(high) - a * (high.t - low.t)
            fits.insert(0, (low.t + (np.sqrt(b * b - 3 * a * low.slope) - b) / (3 * a), 0.2))
        middle, width = (low.t + high.t) / 2, abs(high.t - low.t)
        inside = [t for t, margin in fits if abs(t - middle) < (0.5 - margin) * width]
        return float(inside[0]) if inside else middle


def _hermite(a: Trial, b: Trial) -> float:
    """The minimum of the cubic with the losses and slopes of two trials; NaN if it has none."""
    h = np.float64(b.t - a.t)
    mean = a.slope + b.slope - 3 * (b.loss - a.loss) / h
    root = np.sign(h) * np.sqrt(mean * mean - a.slope * b.slope)
    return float(b.t - h * (b.slope + root - mean) / (b.slope - a.slope + 2 * root))


def _bounded(t: float, least: float, most: float) -> float:
    return (least + most) / 2 if math.isnan(t) else min(max(t, least), most)
