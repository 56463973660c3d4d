"""Where a run is in its cycle of phases, the losses that decide it, and what the caller is told."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend._internal import Array, backend_of, describe_array, dtype_name, is_array
from agnostic.errors import DataError
from agnostic.phase._config import DeterministicPhaseConfig


class DeterministicPhase(StrEnum):
    """The kinds of step. Only `PREDICT` skips the backward pass."""

    WARMUP = "warmup"
    FULL = "full"
    PREDICT = "predict"
    CORRECT = "correct"


class DeterministicStepInfo(NamedTuple):
    """The step that has just begun."""

    phase: DeterministicPhase
    step: int
    """How many steps came before it."""
    needs_backward: bool


@dataclass(frozen=True)
class DeterministicTrainerStats:
    """The steps that have ended, and how well predictions have matched."""

    total_steps: int
    warmup_steps: int
    full_steps: int
    predict_steps: int
    correct_steps: int
    backward_passes_saved: int
    """Steps that took no backward pass. Such a step may do less for the loss than a true one."""
    rejected_gradients: int
    """Gradients that were kept out of the history, because they were not finite or were huge."""
    trust: float
    """From 0 to 1: the factor on a guarded prediction."""
    prediction_error: float | None
    """The recent RMS of (true - predicted), over that of true. Predicting zero would give 1."""
    recent_loss: float | None
    """The mean of the last ten finite losses."""


KEPT = 100
_GROUP = 10
_RECENT, _USUAL = 5, 30


def checked_loss(loss: Any) -> float | Array:
    """`loss` as a float, or as a copy that holds on to no graph and to no reused buffer."""
    if isinstance(loss, Real) and not isinstance(loss, bool):
        return float(loss)
    if not is_array(loss) or tuple(loss.shape) != () or "float" not in dtype_name(loss.dtype):
        raise DataError(
            f"The loss must be one real number, or None, but it is {describe_array(loss)}. "
            "Pass its mean over the batch's rows."
        )
    if isinstance(loss, np.ndarray):
        return float(loss)
    backend = backend_of(loss)
    return backend.asarray(backend.stop_gradient(backend.wrap(loss)))


class Losses:
    """The last `KEPT` losses. One that is not finite takes a place, and is otherwise ignored."""

    def __init__(self, values: Iterable[float | None] = ()) -> None:
        self._values = deque(values, KEPT)
        self._unread: deque[float | Array] = deque(maxlen=KEPT)
        self._rising: bool | None = None

    def add(self, loss: float | Array) -> None:
        self._unread.append(loss)
        self._rising = None

    def values(self) -> list[float | None]:
        """The losses, oldest first, with `None` for each that was not finite."""
        while self._unread:
            x = self._unread.popleft()
            x = x if isinstance(x, float) else float(backend_of(x).to_host(x))
            self._values.append(x if abs(x) < 1e300 else None)
        return list(self._values)

    def recent(self) -> float | None:
        """The mean of the last ten."""
        finite = self._finite()
        return fmean(finite[-_GROUP:]) if finite else None

    def rising(self) -> bool:
        """Whether the last few are above the level of the last few dozen."""
        if self._rising is None:
            finite = [x for x in self.values()[-_USUAL:] if x is not None]
            # Measured from the latest, so that rounding cannot make equal losses rise.
            gaps = [x - finite[-1] for x in finite]
            self._rising = bool(gaps) and fmean(gaps[-_RECENT:]) > fmean(gaps)
        return self._rising

    def change(self) -> float:
        """The relative change from the first ten to the last ten; 0 until there are twenty."""
        finite = self._finite()
        if len(finite) < 2 * _GROUP:
            return 0.0
        before, after = fmean(finite[:_GROUP]), fmean(finite[-_GROUP:])
        return (after - before) / max(abs(before), math.ulp(0.0))

    def _finite(self) -> list[float]:
        return [x for x in self.values() if x is not None]


_FALL = 0.05


@dataclass
class Cycle:
    """The counters of a run."""

    full_steps: int
    predict_steps: int
    """The two lengths in force, which adaptive phases change."""
    position: int = 0
    """Steps since this cycle began."""
    since_gradient: int = 0
    """Steps that have begun since the one that last recorded a gradient."""
    warmup: int = 0
    full: int = 0
    predict: int = 0
    correct: int = 0
    """How many steps of each phase have ended."""

    @property
    def step(self) -> int:
        return self.warmup + self.full + self.predict + self.correct

    def planned(self, config: DeterministicPhaseConfig) -> DeterministicPhase:
        """The phase of the next step, unless a guard objects."""
        if self.warmup < config.warmup_steps:
            return DeterministicPhase.WARMUP
        within = self.position - self.full_steps + 1
        if within < 1:
            return DeterministicPhase.FULL
        if within % config.correct_every:
            return DeterministicPhase.PREDICT
        return DeterministicPhase.CORRECT

    def advance(
        self, phase: DeterministicPhase, config: DeterministicPhaseConfig, losses: Losses
    ) -> None:
        """Count a step that has ended."""
        vars(self)[phase] += 1
        if phase is not DeterministicPhase.WARMUP:
            self.position += 1
            if self.position >= self.full_steps + self.predict_steps:
                self.restart(config, losses)

    def restart(self, config: DeterministicPhaseConfig, losses: Losses) -> None:
        """Begin a new cycle."""
        self.position = 0
        change = losses.change() if config.adaptive_phases else 0.0
        if change > config.loss_threshold:
            self.full_steps = _moved(self.full_steps, +2, limit=30)
            self.predict_steps = _moved(self.predict_steps, -5, limit=5)
        elif change < -_FALL:
            self.full_steps = _moved(self.full_steps, -1, limit=3)
            self.predict_steps = _moved(self.predict_steps, +3, limit=50)


def _moved(length: int, by: int, *, limit: int) -> int:
    """`length + by`, stopping at `limit`. A length that was set beyond the limit stays."""
    return max(length, min(length + by, limit)) if by > 0 else min(length, max(length + by, limit))
