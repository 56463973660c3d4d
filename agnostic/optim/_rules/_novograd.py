"""NovoGrad."""

from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import age, decayed, ema, scalar_slot
from agnostic.optim._rates import Rate
from agnostic.optim._settings import BETAS, NON_NEGATIVE, conventions, setting


@dataclass(frozen=True)
class NovoGrad(ElementwiseRule):
    """NovoGrad (Ginsburg et al., 2019).

        v ← β₂ v + (1 − β₂) ‖g‖²           the first v is ‖g‖² itself
        m ← β₁ m + g / (√v + ε) + λ p
        p ← p − lr m

    `v` is one number for each tensor.
    """

    lr: Rate = 1e-3
    betas: tuple[float, float] = setting((0.9, 0.25), BETAS)
    eps: float = setting(1e-6, NON_NEGATIVE)
    weight_decay: float = setting(0.0, NON_NEGATIVE)
    like: str | None = conventions("optax")

    slots = ("m", "v")
    _first_moment = MomentSlots(("m",), "betas", 0)
    _second_moment = MomentSlots(("v",), "betas", 1)

    def init_leaf(self, xp: Namespace, p: Array) -> Slots:
        return {"v": scalar_slot(xp, p)}

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        square = xp.sum(g * g)
        v = xp.where(age(state, "v", step) == 1, square, ema(self.betas[1], state["v"], square))
        p, u = decayed(self, p, g * (1 / (xp.sqrt(v) + self.eps)))
        m = self.betas[0] * state["m"] + u
        return p - self.lr * m, {"m": m, "v": v}
