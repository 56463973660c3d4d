"""Dynamic loss scaling, for gradients that are computed in float16."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from agnostic.backend._internal import Leaf, Slots
from agnostic.errors import OptimError
from agnostic.optim._settings import FIRST_VALUE, POSITIVE, integer, number, require, setting
from agnostic.optim._step import Outcome, StepContext, with_gradient
from agnostic.optim._wrappers._clip import Clip

LEAST_SCALE, _MOST_SCALE = 2.0**-24, 2.0**126
"""A scale that reached 0 or infinity would stay there."""


@dataclass(frozen=True)
class LossScale(Clip):
    """Dynamic loss scaling (Micikevicius et al., 2018), as in `torch.amp.GradScaler`.

    Multiply the loss by ``state["shared"]["loss_scale"]`` before taking its gradient. A step then

        divides the gradients by the scale, and gives them to `rule`
        or, if one is not finite, skips `rule` and multiplies the scale by `backoff_factor`
        multiplies the scale by `growth_factor` after `growth_interval` good steps in a row

    Put `Clip` inside it. Skipped steps are counted, and ``finite=`` is taken, as by `Clip`.

    >>> import numpy as np
    >>> from agnostic.optim import SGD
    >>> opt = LossScale(SGD(lr=1.0), init_scale=8.0).bind(np.zeros(1))
    >>> opt.step(np.array([np.inf]))
    >>> opt.step(np.array([4.0]))
    >>> opt.params, float(opt.state["shared"]["loss_scale"])
    (array([-1.]), 4.0)
    """

    _: KW_ONLY
    init_scale: float = setting(2.0**16, POSITIVE)
    growth_factor: float = setting(2.0, number("a finite number from 1 up", lambda x: x >= 1))
    backoff_factor: float = setting(0.5, number("a number in (0, 1]", lambda x: 0 < x <= 1))
    growth_interval: int = setting(2000, integer(1))

    # It is the guard of `Clip` without the limits, so these are not settings.
    global_norm: ClassVar = None  # type: ignore[misc]
    tensor_norm: ClassVar = None  # type: ignore[misc]
    value: ClassVar = None  # type: ignore[misc]
    like: ClassVar = None  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        require("LossScale", "init_scale", self.init_scale, FIRST_VALUE)

    @property
    def shared_slots(self) -> dict[str, int | float]:  # type: ignore[override]
        return {**Clip.shared_slots, "loss_scale": self.init_scale * 1.0, "good_steps": 0}

    def update_leaves(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        xp, scale = ctx.xp, shared["loss_scale"]
        unscaled = [
            x if x.g is None else with_gradient(x, x.g * xp.astype(1 / scale, x.g.dtype))
            for x in leaves
        ]
        leaves, new = super().update_leaves(ctx, unscaled, shared)
        finite, good = new["skipped_in_a_row"] == 0, shared["good_steps"] + 1
        grows = finite & (good >= self.growth_interval)
        grown = xp.minimum(scale, _MOST_SCALE / self.growth_factor) * self.growth_factor
        scale = xp.where(grows, grown, scale)
        scale = xp.where(finite, scale, xp.maximum(scale * self.backoff_factor, LEAST_SCALE))
        good = xp.where(finite & ~grows, good, xp.zeros_like(good))
        return leaves, {**new, "loss_scale": scale, "good_steps": good}

    def _apply(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        own = self._shared_slots()  # a rule also sees the slots of the wrappers around it
        if True in [name.startswith("skipped") and name not in own for name in shared]:
            raise OptimError(
                "LossScale cannot be inside Clip, which would clip the scaled gradients, and undo "
                "the lowering of the scale after an overflow. Write LossScale(Clip(rule, ...))."
            )
        return super()._apply(ctx, leaves, shared)

    def _spoils_search(self) -> str:
        return "it would not unscale the gradients that it uses"
