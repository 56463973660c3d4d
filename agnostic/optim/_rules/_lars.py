"""Layer-wise adaptive rate scaling."""

from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import decayed, norm, trust_ratio
from agnostic.optim._rates import Rate
from agnostic.optim._settings import DECAY, FLAG, NON_NEGATIVE, POSITIVE, conventions, setting


@dataclass(frozen=True)
class LARS(ElementwiseRule):
    """LARS (You et al., 2017), with η = `trust_coefficient`.

        r = η ‖p‖ / (‖g‖ + λ ‖p‖ + ε)      1 if ‖p‖ or the other norms are 0
        m ← μ m + lr r (g + λ p)
        p ← p − m

    optax divides by `‖g + λ p‖ + ε`.
    """

    lr: Rate = 1.0
    momentum: float = setting(0.9, DECAY)
    weight_decay: float = setting(0.0, NON_NEGATIVE)
    trust_coefficient: float = setting(1e-3, POSITIVE)
    eps: float = setting(0.0, NON_NEGATIVE)
    nesterov: bool = setting(False, FLAG)
    like: str | None = conventions("optax")

    slots = ("m",)
    _first_moment = MomentSlots(("m",), "momentum")

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        size, u = norm(xp, p), decayed(self, p, g)[1]
        length = norm(xp, u) if self.like == "optax" else norm(xp, g) + self.weight_decay * size
        u = (self.lr * trust_ratio(xp, self.trust_coefficient * size, length, self.eps)) * u
        m = self.momentum * state["m"] + u
        return p - (u + self.momentum * m if self.nesterov else m), {"m": m}
