"""Adam, and its form with decoupled weight decay."""

from dataclasses import dataclass
from typing import ClassVar

from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import age, bias_correction, decayed, ema
from agnostic.optim._rates import Rate
from agnostic.optim._settings import BETAS, FLAG, NON_NEGATIVE, conventions, setting


@dataclass(frozen=True)
class Adam(ElementwiseRule):
    """Adam (Kingma and Ba, 2015), with AMSGrad (Reddi et al., 2018) as an option.

        m ← β₁ m + (1 − β₁) g              c₁ = 1 − β₁^t
        v ← β₂ v + (1 − β₂) g²             c₂ = 1 − β₂^t
        p ← p − lr (m / c₁) / (√(v / c₂) + ε)

    Keras adds ε to `√v`, before the correction. AMSGrad divides by the largest `v` so far, and in
    optax by the largest `v / c₂`.
    """

    lr: Rate = 1e-3
    betas: tuple[float, float] = setting((0.9, 0.999), BETAS)
    eps: float = setting(1e-8, NON_NEGATIVE, keras=1e-7)
    weight_decay: float = setting(0.0, NON_NEGATIVE)
    amsgrad: bool = setting(False, FLAG)
    like: str | None = conventions("torch", "optax", "keras")

    _decoupled: ClassVar[bool] = False
    _first_moment = MomentSlots(("m",), "betas", 0)
    _second_moment = MomentSlots(("v", "v_max"), "betas", 1)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("m", "v", "v_max") if self.amsgrad else ("m", "v")

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        p, g = decayed(self, p, g, decoupled=self._decoupled)
        c1 = bias_correction(xp, self.betas[0], age(state, "m", step))
        c2 = bias_correction(xp, self.betas[1], age(state, "v", step))
        m, v = ema(self.betas[0], state["m"], g), ema(self.betas[1], state["v"], g * g)
        new = {"m": m, "v": v}
        if self.amsgrad:
            if self.like == "optax":
                v, c2 = v / c2, xp.ones_like(c2)
            v = new["v_max"] = xp.maximum(state["v_max"], v)
        # The corrections go into the scalars, leaving one root and one division for each element.
        root = xp.sqrt(c2)
        eps = self.eps if self.like == "keras" else self.eps * root
        return p - (self.lr * root / c1) * m / (xp.sqrt(v) + eps), new


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019): first `p ← p − lr λ p`.

    >>> import numpy as np
    >>> opt = AdamW(lr=0.1).bind({"w": np.ones(2)})
    >>> opt.step({"w": np.array([1.0, -1.0])})
    >>> opt.params["w"].round(3)
    array([0.899, 1.099])
    """

    weight_decay: float = setting(1e-2, NON_NEGATIVE, optax=1e-4, keras=4e-3)

    _decoupled: ClassVar[bool] = True
