"""Phase training: optimizer steps on predicted gradients, between those on true ones."""

from agnostic.phase._config import DeterministicPhaseConfig
from agnostic.phase._cycle import (
    DeterministicPhase,
    DeterministicStepInfo,
    DeterministicTrainerStats,
)
from agnostic.phase._trainer import DeterministicPhaseTrainer

__all__ = [
    "DeterministicPhase",
    "DeterministicPhaseConfig",
    "DeterministicPhaseTrainer",
    "DeterministicStepInfo",
    "DeterministicTrainerStats",
]
