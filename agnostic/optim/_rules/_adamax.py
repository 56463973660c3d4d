"""Adam in the infinity norm."""

from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import age, bias_correction, decayed, ema
from agnostic.optim._rates import Rate
from agnostic.optim._settings import BETAS, FLAG, NON_NEGATIVE, RATE, conventions, setting


@dataclass(frozen=True)
class Adamax(ElementwiseRule):
    """Adamax (Kingma and Ba, 2015).

        m ← β₁ m + (1 − β₁) g
        v ← max(β₂ v, |g| + ε)
        p ← p − lr (m / c₁) / v

    Keras leaves ε out of the maximum, and divides by `v + ε`.
    """

    lr: Rate = setting(2e-3, RATE, keras=1e-3)
    betas: tuple[float, float] = setting((0.9, 0.999), BETAS)
    eps: float = setting(1e-8, NON_NEGATIVE, keras=1e-7)
    weight_decay: float = setting(0.0, NON_NEGATIVE)
    decoupled_weight_decay: bool = setting(False, FLAG)
    like: str | None = conventions("torch", "optax", "keras")

    slots = ("m", "v")
    _first_moment = MomentSlots(("m",), "betas", 0)
    _second_moment = MomentSlots(("v",), "betas", 1)

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        p, g = decayed(self, p, g, decoupled=self.decoupled_weight_decay)
        (beta1, beta2), outside = self.betas, self.like == "keras"
        m = ema(beta1, state["m"], g)
        v = xp.maximum(beta2 * state["v"], xp.abs(g) if outside else xp.abs(g) + self.eps)
        rate = self.lr / bias_correction(xp, beta1, age(state, "m", step))
        return p - rate * m / (v + self.eps if outside else v), {"m": m, "v": v}
