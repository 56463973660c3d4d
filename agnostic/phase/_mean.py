"""The default predictor: a running mean, trusted as far as it stands out from the noise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from agnostic.backend._internal import Array, Leaf, Namespace, Slots
from agnostic.optim._internal import Outcome, StepContext, with_state
from agnostic.phase._predictor import TINY, Observation, Predictor


@dataclass(frozen=True)
class MeanPredictor(Predictor):
    """Expects the mean of the past gradients, with weights that shrink by `mean_decay`.

    Trust weighs each element by the inverse of its mean square. Unweighted, it would be decided by
    the few large elements that swing back and forth, and not by the many that drift steadily.
    """

    reads_shared: ClassVar[tuple[str, ...]] = ("scale",)

    def _shared_slots(self) -> dict[str, int | float]:
        return {**super()._shared_slots(), "scale": 0.0}

    def _tensor_slots(self) -> list[str]:
        return ["mean_square"]

    def _fit(self, ctx: StepContext, leaf: Leaf, count: Array) -> Observation:
        xp, decay, g = ctx.xp, self.config.mean_decay, leaf.g
        share = (decay - 1) / xp.expm1(count * math.log(max(decay, TINY)))
        mean = leaf.p + share * (g - leaf.p)
        square = leaf.state["mean_square"] + share * (xp.square(g) - leaf.state["mean_square"])
        weighted = leaf.p / (xp.abs(square) + TINY)
        return Observation(with_state(leaf, {"mean_square": square}, mean), leaf.p, weighted, mean)

    def _apply(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        leaves, new = super()._apply(ctx, leaves, shared)
        return leaves, {**new, "scale": self._scale(ctx.xp, new["standing"], new["watched_norm"])}

    def predict(
        self, xp: Namespace, leaves: list[Leaf], shared: Slots, elapsed: Array
    ) -> Iterator[Array]:
        return (shared["scale"] * leaf.p for leaf in leaves)
