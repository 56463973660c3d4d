"""Phase training in the learner: predicted steps go between batches, and use none."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from agnostic.backend._internal import Array, Leaf, Slots
from agnostic.optim import Accumulate, Clip
from agnostic.optim._internal import Outcome, Parameters, StepContext, Wrapper
from agnostic.phase import DeterministicPhaseConfig, DeterministicPhaseTrainer
from agnostic.phase._internal import fields
from agnostic.train._source import Place
from agnostic.train._train_step import Gradients
from agnostic.tree._internal import Tree


@dataclass(frozen=True)
class PauseSchedules(Wrapper):
    """Keeps schedules where they are on a predicted step, so that they last as long as planned."""

    step_inputs: ClassVar = {"predicted": False}

    def update_leaves(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        leaves, new = super().update_leaves(ctx, leaves, shared)
        paused = ctx.scalar(ctx.inputs["predicted"]) > 0
        counts = [name for name in shared if name.rpartition("/")[2] == "count"]
        return leaves, {**new, **{x: ctx.xp.where(paused, shared[x], new[x]) for x in counts}}


class Phases:
    """A phase trainer whose steps are the optimizer's: one batch, or one accumulated group."""

    def __init__(
        self,
        config: DeterministicPhaseConfig,
        rule: Clip,
        tree: Parameters,
        place: Place,
        *,
        compile: bool,
    ) -> None:
        self.rule = rule.replace(rule=PauseSchedules(rule.rule))
        """The rule to train with, in place of the one given."""
        self._paths = tree.paths
        shapes = [(path, shape) for path, (shape, _) in zip(tree.paths, tree.expected, strict=True)]
        self.trainer = DeterministicPhaseTrainer(
            shapes, config, place.backend, device=place.device, compile=compile
        )
        self._group = math.prod(x.every for x in rule._walk() if isinstance(x, Accumulate))
        self._batches = 0
        """How many batches the step that has begun has had."""

    def predictions(self, inputs: dict[str, Any]) -> Iterator[tuple[list[Array | None], Any]]:
        """The gradients and step inputs of each predicted step before a batch with `inputs`."""
        trainer = self.trainer
        # A prediction stands for a whole group of batches.
        inputs = {**inputs, "predicted": True, **({"last": True} if "last" in inputs else {})}
        while not trainer.needs_backward():
            trainer.begin_step()
            grads = trainer.get_predicted_gradients()
            trainer.end_step()
            yield [grads[path] for path in self._paths], inputs

    def observe(self, found: Gradients, *, last: bool) -> None:
        """Take in a batch's gradients and loss, which may not be finite."""
        if self.trainer._open is None:
            self.trainer.begin_step()
        grads = dict(zip(self._paths, found.grads, strict=True))
        self.trainer._record(grads, finite=found.inputs.get("finite", True))
        self.trainer._add_loss(found.metrics.get("loss"))
        self._batches += 1
        if last or self._batches >= self._group:
            self.trainer.end_step()
            self._batches = 0

    def state_dict(self) -> Tree:
        return {"trainer": self.trainer.state_dict(), "batches": self._batches}

    def load_state_dict(self, state: Tree) -> None:
        trainer, batches = fields("the phases", state, ("trainer", "batches"))
        self.trainer.load_state_dict(trainer)
        self._batches = batches
