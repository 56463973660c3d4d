"""Evolved sign momentum."""

from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import decayed, ema
from agnostic.optim._rates import Rate
from agnostic.optim._settings import BETAS, NON_NEGATIVE, RATE, conventions, setting


@dataclass(frozen=True)
class Lion(ElementwiseRule):
    """Lion (Chen et al., 2023).

        p ← p − lr (sign(β₁ m + (1 − β₁) g) + λ p)
        m ← β₂ m + (1 − β₂) g

    The conventions differ only in their defaults.
    """

    lr: Rate = setting(1e-4, RATE, keras=1e-3)
    betas: tuple[float, float] = setting((0.9, 0.99), BETAS)
    weight_decay: float = setting(0.0, NON_NEGATIVE, optax=1e-3)
    like: str | None = conventions("optax", "keras")

    slots = ("m",)
    _first_moment = MomentSlots(("m",), "betas", 1)

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        p, g = decayed(self, p, g, decoupled=True)
        direction = xp.sign(ema(self.betas[0], state["m"], g))
        return p - self.lr * direction, {"m": ema(self.betas[1], state["m"], g)}
