"""Averaged stochastic gradient descent."""

from dataclasses import dataclass

from agnostic.backend._internal import Array, Leaf, Namespace, Slots
from agnostic.optim._elementwise import ElementwiseRule, Update
from agnostic.optim._formulas import scalar_slot
from agnostic.optim._rates import Rate
from agnostic.optim._settings import NON_NEGATIVE, conventions, setting


@dataclass(frozen=True)
class ASGD(ElementwiseRule):
    """Averaged SGD (Polyak and Juditsky, 1992). `eval_params` gives the average `ax`.

        p ← p − η (g + λ p)                the first η is lr
        ax ← ax + (p − ax) / max(1, t − 1 − t₀)
        η ← lr / (1 + λ lr t)^α

    So `ax` is `p` itself until about step `t0`, and the mean of the points after it from then on.
    """

    lr: Rate = 1e-2
    lambd: float = setting(1e-4, NON_NEGATIVE)
    alpha: float = setting(0.75, NON_NEGATIVE)
    t0: float = setting(1e6, NON_NEGATIVE)
    weight_decay: float = setting(0.0, NON_NEGATIVE)
    like: str | None = conventions("torch")

    slots = ("ax", "eta")

    @property
    def _codes(self) -> dict[str, str]:
        return {}

    def init_leaf(self, xp: Namespace, p: Array) -> Slots:
        return {"ax": p, "eta": scalar_slot(xp, p)}

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        lr: Array = self.lr
        eta = xp.where(step == 1, lr, state["eta"])
        p = p - eta * (g + (self.lambd + self.weight_decay) * p)
        weight = 1 / xp.clip(step - (1 + self.t0), 1.0, None)
        eta = lr / (1 + self.lambd * lr * step) ** self.alpha
        return p, {"ax": (1 - weight) * state["ax"] + weight * p, "eta": eta}

    def eval_leaf(self, xp: Namespace, leaf: Leaf) -> Array:
        return leaf.state["ax"]
