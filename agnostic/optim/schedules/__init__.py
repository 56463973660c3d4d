"""Learning rates that change. Each is given to a rule as `lr`, and counts steps from 0."""

from agnostic.optim.schedules._combined import Joined, Warmup
from agnostic.optim.schedules._formulas import (
    Constant,
    Cosine,
    Exponential,
    Linear,
    OneCycle,
    Polynomial,
    Restarts,
    Step,
)
from agnostic.optim.schedules._plateau import ReduceOnPlateau

__all__ = [
    "Constant",
    "Cosine",
    "Exponential",
    "Joined",
    "Linear",
    "OneCycle",
    "Polynomial",
    "ReduceOnPlateau",
    "Restarts",
    "Step",
    "Warmup",
]
