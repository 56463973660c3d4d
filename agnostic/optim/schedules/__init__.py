"""Learning rates that change. Each is given to a rule as `lr`, and counts steps from 0."""

from agnostic.optim.schedules._combined import Joined, Warmup
from agnostic.optim.schedules._cycles import OneCycle, Restarts
from agnostic.optim.schedules._decays import Constant, Cosine, Exponential, Linear, Polynomial, Step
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
