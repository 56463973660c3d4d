"""What a phase trainer tells its caller."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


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
