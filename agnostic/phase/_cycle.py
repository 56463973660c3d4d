"""Where a run is in its cycle of phases. Everything here is a Python number."""

from __future__ import annotations

from dataclasses import dataclass

from agnostic.phase._config import DeterministicPhaseConfig
from agnostic.phase._losses import Losses
from agnostic.phase._reports import DeterministicPhase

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
