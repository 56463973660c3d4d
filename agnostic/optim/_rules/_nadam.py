"""Adam with Nesterov momentum."""

from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import (
    adaptive,
    age,
    bias_correction,
    decayed,
    ema,
    power,
    scalar_slot,
)
from agnostic.optim._rates import Rate
from agnostic.optim._settings import BETAS, FLAG, NON_NEGATIVE, RATE, conventions, optional, setting


@dataclass(frozen=True)
class NAdam(ElementwiseRule):
    """NAdam (Dozat, 2016), with ψ = `momentum_decay`.

        μ_t = β₁ (1 − 0.96^(ψ t) / 2)      Π_t = μ_1 ⋯ μ_t
        m ← β₁ m + (1 − β₁) g              v ← β₂ v + (1 − β₂) g²
        m̂ = μ_(t+1) m / (1 − Π_(t+1)) + (1 − μ_t) g / (1 − Π_t)
        p ← p − lr m̂ / (√(v / c₂) + ε)

    Keras has ψ = 1. optax has no such schedule, ``momentum_decay=None``, so that μ_t = β₁.
    """

    lr: Rate = setting(2e-3, RATE, keras=1e-3)
    betas: tuple[float, float] = setting((0.9, 0.999), BETAS)
    eps: float = setting(1e-8, NON_NEGATIVE, keras=1e-7)
    weight_decay: float = setting(0.0, NON_NEGATIVE)
    momentum_decay: float | None = setting(4e-3, optional(NON_NEGATIVE), optax=None, keras=1.0)
    decoupled_weight_decay: bool = setting(False, FLAG)
    like: str | None = conventions("torch", "optax", "keras")

    _first_moment = MomentSlots(("m",), "betas", 0)
    _second_moment = MomentSlots(("v",), "betas", 1)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("m", "v") if self.momentum_decay is None else ("m", "v", "mu_product")

    def init_leaf(self, xp: Namespace, p: Array) -> Slots:
        return {} if self.momentum_decay is None else {"mu_product": scalar_slot(xp, p, 1.0)}

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        p, g = decayed(self, p, g, decoupled=self.decoupled_weight_decay)
        (beta1, beta2), t = self.betas, age(state, "m", step)
        m, v = ema(beta1, state["m"], g), ema(beta2, state["v"], g * g)
        new = {"m": m, "v": v}
        if self.momentum_decay is None:
            of_m = beta1 / bias_correction(xp, beta1, t + 1)
            of_g = (1 - beta1) / bias_correction(xp, beta1, t)
        else:
            mu = beta1 * (1 - 0.5 * power(xp, 0.96, self.momentum_decay * t))
            mu_next = beta1 * (1 - 0.5 * power(xp, 0.96, self.momentum_decay * (t + 1)))
            product = new["mu_product"] = xp.where(t == 1, mu, mu * state["mu_product"])
            of_m, of_g = mu_next / (1 - product * mu_next), (1 - mu) / (1 - product)
        c2 = bias_correction(xp, beta2, age(state, "v", step))
        return p - adaptive(xp, self.lr, of_m * m + of_g * g, v, c2, self.eps), new
