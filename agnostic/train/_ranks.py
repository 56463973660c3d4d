"""The loop on several ranks. Rank 0 keeps checkpoints and shows progress, and all stop at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np

from agnostic.distributed._internal import agree, together
from agnostic.optim import Rule
from agnostic.train._checkpoints import Checkpoints
from agnostic.train._loop import MAX_SKIPPED, Job, Task, TrainLoop
from agnostic.train._model import ModelState
from agnostic.train._source import Batch
from agnostic.train._steps import TrainStep
from agnostic.tree._internal import Tree

_STOPS: Sequence[str] = ("interrupted", "failed", "stopped")


def loop_for(
    params: Tree,
    rule: Rule,
    *,
    seed: int,
    checkpoints: Checkpoints | None,
    max_skipped: int = MAX_SKIPPED,
    **options: Any,
) -> TrainLoop:
    """The loop that trains `params`, alone or as one rank. `options` are those of `ModelState`."""
    model = ModelState(params, rule, **options)
    kind = TrainLoop if model.communicator.world_size == 1 else _RanksLoop
    return kind(model, seed, checkpoints, max_skipped)


class _RanksLoop(TrainLoop):
    def run(self, job: Job) -> str:
        world = self.model.communicator
        levels = [Task(x.step, self.model.divided(x.source)) for x in job.levels]
        shared = {
            **job.settings,
            "seed": self._seed,
            "epochs": job.epochs,
            "steps": job.steps,
            "valid_every": job.valid_every,
            "resume": job.resume,
            "step": self.position.step,
            "max_skipped": self._max_skipped,
            "checkpoints": self.checkpoints is not None,
            "callbacks": sorted(job.extras),
            "data": [{**x.source.settings(), "batches": x.source.length} for x in levels],
        }
        agree(world, {}, **shared)
        self._agreed = False
        return super().run(
            replace(job, levels=levels, renderers=job.renderers if world.rank == 0 else ())
        )

    def stopping(self) -> bool:
        """Whether any rank has been asked to end. A signal may reach one a step before another.

        The vote comes between fetching a batch and using it, so a rank without one can still vote.
        """
        if not self._agreed:
            super().stopping()
            votes = np.array([self._status == status for status in _STOPS], np.int32)
            interruptions = self._interruptions
            since, interruptions.waiting_since = interruptions.waiting_since, None
            self.model.communicator._sum(votes)
            interruptions.waiting_since = since and monotonic()
            if votes.any():
                self._status, self._agreed = _STOPS[int(np.argmax(votes > 0))], True
        return self._agreed

    def _validated(self) -> dict[str, float] | None:
        found = super()._validated()
        # Scores that differed by rounding could lead the ranks to different decisions.
        return None if self.stopping() else self.model.communicator.broadcast(found)

    def _finish(self) -> None:
        with together(self.model.communicator):
            super()._finish()

    def _steps(self, step: TrainStep, batch: Batch, most: int) -> None:
        super()._steps(step, batch, most)
        self._read()  # which may raise, and so must not depend on when rank 0 draws its display
