"""Data parallelism for a model that averages the gradients of its own shards, as under FSDP2.

The model gives every rank an equal say. So between its forward and backward pass the ranks add up
their weights, and each is told what to scale its gradients by. `Ranks` averages all the rest.
"""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any

import numpy as np

from agnostic.backend._internal import Array, is_array, is_sharded
from agnostic.distributed import Communicator
from agnostic.errors import DataError
from agnostic.train._effects import Portion, current_effects
from agnostic.train._metrics import WEIGHT
from agnostic.train._parallel import Ranks
from agnostic.train._source import Batch, Place, Share
from agnostic.train._steps import Context, LossFunction, LossStep, TrainStep, split_loss
from agnostic.train._train_step import Gradients, Setup
from agnostic.tree._internal import Tree

_NO_MODEL = (
    "The parameters are sharded over ranks, and only a sharded model can gather them. Put the "
    "module under fully_shard, and give the learner the loss_fn of its trainable."
)


class ShardedRanks(Ranks):
    """Ranks that each hold a part of the model, and run it once on their share of every batch."""

    collective, observes = True, False

    def __init__(self, setup: Setup, world: Communicator, *, custom: bool) -> None:
        refused = {"SAM": setup.more.sam, "Sophia": setup.more.sophia, "a TrainStep": custom}
        if given := [name for name, x in refused.items() if x]:
            raise _unsupported(given[0])
        setup.fallback.run_eagerly("it is sharded over ranks")
        super().__init__(setup, world)
        self._steps: dict[int, tuple[TrainStep, TrainStep]] = {}
        self._portion = Portion(world, 0)

    def _share(
        self, step: TrainStep, batch: Batch, place: Place, share: Share, *rest: Any
    ) -> Gradients:
        if not isinstance(step, LossStep):
            raise _unsupported("a TrainStep")
        if id(step) not in self._steps:
            weighed = copy.copy(step)
            weighed._loss_fn = partial(self._weighed, step._loss_fn)
            self._steps[id(step)] = step, weighed
        self._portion = portion = Portion(self._world, share.rows)
        with portion.until:
            found = super()._share(self._steps[id(step)][1], batch, place, share, *rest)
        if WEIGHT in found.metrics:
            found.metrics[WEIGHT] = self._backend.xp.full_like(
                found.metrics[WEIGHT], portion.stated
            )
        return found

    def _weighed(self, loss_fn: LossFunction, params: Tree, batch: Tree, ctx: Context) -> Any:
        """The forward pass. It states the whole batch's weight, as the shards' gradients have."""
        portion, effects = self._portion, current_effects()
        assert effects is not None
        effects.portion = portion
        try:
            loss, aux = split_loss(loss_fn(params, batch, ctx))
        except RuntimeError as error:
            if portion.checks:
                raise
            raise DataError(
                f"The loss failed before it ran a model ({error}). {_NO_MODEL}"
            ) from error
        if not portion.checks:
            raise DataError(_NO_MODEL)
        for check in portion.checks:
            check(loss)
        weight, stated = float(portion.rows), _number(self._setup, aux.weight)
        if stated is not None:
            portion.stated = stated
            if portion.rows and 0 <= stated < math.inf:  # as in `_sent`
                weight = stated
        sums = np.array([weight, portion.rows], np.float64)
        self._world._sum(sums)
        total, rows = sums.tolist()
        portion.factor = self._world.world_size * (weight / total if total else portion.rows / rows)
        return loss, aux if stated is None else aux._replace(weight=total)

    def _reduced(self, step: TrainStep, found: list[Gradients], *rest: Any) -> Gradients:
        grads = found[0].grads
        plain = [None if is_sharded(g) else g for g in grads]
        means = super()._reduced(step, [found[0]._replace(grads=plain)], *rest)
        each = zip(grads, plain, means.grads, strict=True)
        return means._replace(grads=[mean if g is own else g for g, own, mean in each])


def _number(setup: Setup, weight: Array) -> float | None:
    """`None` also for what is no weight, which is refused when the step is measured."""
    if is_array(weight) and not weight.shape:
        weight = setup.backend.to_host(weight).item()
    return weight if isinstance(weight, (int, float)) else None


def _unsupported(what: str) -> DataError:
    return DataError(
        f"The learner cannot train a model that is sharded over ranks with {what}. Give it a loss "
        "function and a rule that takes one gradient, or leave the model unsharded."
    )
