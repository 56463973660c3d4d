"""AdaBelief."""

from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import adaptive, age, bias_correction, decayed, ema
from agnostic.optim._rates import Rate
from agnostic.optim._settings import BETAS, NON_NEGATIVE, conventions, optional, setting


@dataclass(frozen=True)
class AdaBelief(ElementwiseRule):
    """AdaBelief (Zhuang et al., 2020): Adam, scaled by how far gradients stray from their mean.

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) (g − m)² + eps_root
        p ← p − lr ((m / c₁) / (√(v / c₂) + ε) + λ p)

    `eps_root` is ε unless it is given.
    """

    lr: Rate = 1e-3
    betas: tuple[float, float] = setting((0.9, 0.999), BETAS)
    eps: float = setting(1e-8, NON_NEGATIVE, optax=1e-16)
    weight_decay: float = setting(0.0, NON_NEGATIVE)
    eps_root: float | None = setting(None, optional(NON_NEGATIVE), optax=1e-16)
    like: str | None = conventions("optax")

    slots = ("m", "v")
    _first_moment = MomentSlots(("m",), "betas", 0)
    _second_moment = MomentSlots(("v",), "betas", 1)

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        p, g = decayed(self, p, g, decoupled=True)
        c1 = bias_correction(xp, self.betas[0], age(state, "m", step))
        c2 = bias_correction(xp, self.betas[1], age(state, "v", step))
        m = ema(self.betas[0], state["m"], g)
        surprise, floor = g - m, self.eps if self.eps_root is None else self.eps_root
        v = ema(self.betas[1], state["v"], surprise * surprise) + floor
        return p - adaptive(xp, self.lr / c1, m, v, c2, self.eps), {"m": m, "v": v}
