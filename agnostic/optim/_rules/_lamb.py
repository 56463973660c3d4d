"""Layer-wise adaptive moments."""

from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import adaptive, age, bias_correction, decayed, ema, norm, trust_ratio
from agnostic.optim._rates import Rate
from agnostic.optim._settings import BETAS, NON_NEGATIVE, conventions, setting


@dataclass(frozen=True)
class LAMB(ElementwiseRule):
    """LAMB (You et al., 2020): Adam's direction, at a length set by each tensor's norm.

        u = (m / c₁) / (√(v / c₂) + ε) + λ p
        p ← p − lr (‖p‖ / ‖u‖) u           the ratio is 1 if either norm is 0

    Keras takes the decay from `p` beforehand, and leaves it out of `u`.
    """

    lr: Rate = 1e-3
    betas: tuple[float, float] = setting((0.9, 0.999), BETAS)
    eps: float = setting(1e-6, NON_NEGATIVE, keras=1e-7)
    weight_decay: float = setting(1e-2, NON_NEGATIVE, optax=0.0, keras=0.0)
    like: str | None = conventions("optax", "keras")

    slots = ("m", "v")
    _first_moment = MomentSlots(("m",), "betas", 0)
    _second_moment = MomentSlots(("v",), "betas", 1)

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        c1 = bias_correction(xp, self.betas[0], age(state, "m", step))
        c2 = bias_correction(xp, self.betas[1], age(state, "v", step))
        m, v = ema(self.betas[0], state["m"], g), ema(self.betas[1], state["v"], g * g)
        p, u = decayed(self, p, adaptive(xp, 1 / c1, m, v, c2, self.eps))
        return p - (self.lr * trust_ratio(xp, norm(xp, p), norm(xp, u))) * u, {"m": m, "v": v}
