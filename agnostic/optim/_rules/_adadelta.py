"""Adadelta."""

from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import decayed, ema
from agnostic.optim._rates import Rate
from agnostic.optim._settings import DECAY, NON_NEGATIVE, RATE, conventions, setting


@dataclass(frozen=True)
class Adadelta(ElementwiseRule):
    """Adadelta (Zeiler, 2012).

        v ← ρ v + (1 − ρ) g²
        Δ = g √((u + ε) / (v + ε))
        u ← ρ u + (1 − ρ) Δ²
        p ← p − lr Δ

    The conventions differ only in their defaults.
    """

    lr: Rate = setting(1.0, RATE, keras=1e-3)
    rho: float = setting(0.9, DECAY, keras=0.95)
    eps: float = setting(1e-6, NON_NEGATIVE, keras=1e-7)
    weight_decay: float = setting(0.0, NON_NEGATIVE)
    like: str | None = conventions("torch", "optax", "keras")

    slots = ("v", "u")
    _second_moment = MomentSlots(("v", "u"), "rho")

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        p, g = decayed(self, p, g)
        v = ema(self.rho, state["v"], g * g)
        delta = g * xp.sqrt((state["u"] + self.eps) / (v + self.eps))
        return p - self.lr * delta, {"v": v, "u": ema(self.rho, state["u"], delta * delta)}
