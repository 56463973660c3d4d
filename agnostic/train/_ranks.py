"""The loop on several ranks. Rank 0 keeps checkpoints and shows progress, and all stop at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from agnostic.distributed import Communicator
from agnostic.distributed._agreement import agree, from_first, together
from agnostic.train._checkpoints import Checkpoint, Checkpoints
from agnostic.train._loop import Level, Loop, Plan
from agnostic.train._model import Model
from agnostic.train._source import Batch
from agnostic.train._steps import TrainStep

_STOPS: Sequence[str] = ("interrupted", "stopped")


def loop_for(model: Model, **options: Any) -> Loop:
    """The loop that fits the communicator of `model`."""
    return (Loop if model.communicator.world_size == 1 else _RanksLoop)(model, **options)


def checkpoints_for(communicator: Communicator, *arguments: Any) -> Checkpoints:
    """`Checkpoints(*arguments)`, which only rank 0 reads and writes."""
    if communicator.world_size == 1:
        return Checkpoints(*arguments)
    with together(communicator):
        return _FirstRanksCheckpoints(communicator, *arguments)


class _FirstRanksCheckpoints(Checkpoints):
    """The other ranks never touch the folder, so it need not be on a shared disk."""

    def __init__(self, communicator: Communicator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._communicator = communicator

    def latest(self) -> Checkpoint | None:
        def read() -> Any:
            found = Checkpoints.latest(self)
            return None if found is None else found.tree()

        tree = from_first(self._communicator, read)
        return None if tree is None else Checkpoint.of(tree, self.folder)

    def claim(self, *, resumed: bool) -> None:
        from_first(self._communicator, partial(super().claim, resumed=resumed))

    def save(self, checkpoint: Checkpoint) -> None:
        if self._communicator.rank == 0:
            super().save(checkpoint)


class _RanksLoop(Loop):
    def run(self, plan: Plan) -> str:
        world = self.model.communicator
        levels = [Level(x.step, x.source.shared(world.rank, world.world_size)) for x in plan.levels]
        shared = {
            **plan.settings,
            "seed": self._seed,
            "epochs": plan.epochs,
            "resume": plan.resume,
            "step": self.position.step,
            "max_skipped": self._max_skipped,
            "checkpoints": self.checkpoints is not None,
            "callbacks": sorted(plan.extras),
            "data": [{**x.source.settings(), "batches": x.source.length} for x in levels],
        }
        agree(world, {}, **shared)
        return super().run(
            replace(
                plan,
                levels=levels,
                renderers=plan.renderers if world.rank == 0 else (),
                # Scores that differed by rounding could lead the ranks to different decisions.
                validate=lambda: world.broadcast(plan.validate()),
            )
        )

    def stopping(self) -> bool:
        """Whether any rank has been asked to end. A signal may reach one a step before another."""
        super().stopping()
        votes = np.array([self._status == status for status in _STOPS], np.int32)
        self.model.communicator._sum(votes)
        if votes.any():
            self._status = _STOPS[int(np.argmax(votes > 0))]
        return bool(votes.any())

    def _steps(self, step: TrainStep, batch: Batch, most: int) -> None:
        super()._steps(step, batch, most)
        self._read()  # which may raise, and so must not depend on when rank 0 draws its display
