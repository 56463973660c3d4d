"""The loop on several ranks. Rank 0 keeps checkpoints and shows progress, and all stop at once."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from time import monotonic
from typing import Any

from agnostic.distributed._internal import agree, raise_together, together
from agnostic.errors import DataError
from agnostic.optim import Rule
from agnostic.train._checkpoints import Checkpoints
from agnostic.train._division import BLANK, Ballot, Division, cast
from agnostic.train._evaluation import repeated
from agnostic.train._job import Job, Task
from agnostic.train._loop import MAX_SKIPPED, TrainLoop
from agnostic.train._model import ModelState
from agnostic.train._rank_data import samplers_in
from agnostic.train._source import Batch, DataPass, Source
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


def for_validation(loop: TrainLoop, source: Source) -> Source:
    """`source`, as the ranks go through it together while `loop` is running."""
    return loop.divided(source) if isinstance(loop, _RanksLoop) else source


@contextmanager
def for_evaluation(
    loop: TrainLoop, source: Source, data: Any, across_ranks: bool | None
) -> Iterator[Source]:
    """`source`, for this rank alone or for all together. In that case an error reaches them all."""
    if not isinstance(loop, _RanksLoop):
        yield source
        return
    division, world = loop.divided(source), loop.model.communicator
    if division.collective and across_ranks is False:
        raise DataError(
            "One rank cannot run a sharded model by itself. Call evaluate on every rank, without "
            "across_ranks=False."
        )
    if across_ranks is None:
        parts = [x.num_replicas for x in samplers_in(data)]
        across_ranks = division.collective or world.world_size in parts
        if loop.had_own_data and not across_ranks:
            warnings.warn(
                "The ranks have trained on data of their own, but evaluate scores only the data "
                "that this rank gives it. Pass across_ranks=True on every rank for the scores of "
                "all their data, or across_ranks=False if this is what you want.",
                stacklevel=4,
            )
    if not across_ranks:
        yield source
        return
    told = []

    def vote(ballot: Ballot[int]) -> Ballot[list[int]]:
        if any((votes := cast(world, ballot)).stop):
            told.append(True)
            raise_together(world, None)
        return votes

    division.vote = vote
    try:
        yield division
    except Exception as error:
        if not told:
            cast(world, BLANK._replace(stop=1))
            raise_together(world, error)
        raise


class _RanksLoop(TrainLoop):
    had_own_data = False
    """Whether the ranks' batches have differed in the latest call."""

    def divided(self, source: Source) -> Division:
        division = self.model.divided(source)
        division.vote = self._vote
        return division

    def run(self, job: Job) -> str:
        world = self.model.communicator
        divisions = [self.divided(x.source) for x in job.levels]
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
            "data": [x.common_settings() for x in divisions],
        }
        agree(world, {}, **shared)
        for division in divisions:
            division.introduce()
        levels = [Task(x.step, own) for x, own in zip(job.levels, divisions, strict=True)]
        self._agreed = self._voted = self.had_own_data = False
        return super().run(
            replace(job, levels=levels, renderers=job.renderers if world.rank == 0 else ())
        )

    def stopping(self) -> bool:
        """Whether any rank has been asked to end. A signal may reach one a step before another."""
        voted, self._voted = self._voted, False
        return not voted and self._vote(BLANK) is None

    def _vote(self, ballot: Ballot[int]) -> Ballot[list[int]] | None:
        if self._agreed:
            return None
        super().stopping()
        stop = 0 if self._status is None else 1 + _STOPS.index(self._status)
        interruptions = self._interruptions
        since, interruptions.waiting_since = interruptions.waiting_since, None
        votes = cast(self.model.communicator, Ballot(stop, *ballot[1:]))
        interruptions.waiting_since = since and monotonic()
        if any(votes.stop):
            self._status, self._agreed = _STOPS[min(filter(None, votes.stop)) - 1], True
        return None if self._agreed else votes

    def _batches_of(self, source: Source, visit: DataPass) -> Iterator[Batch]:
        assert isinstance(source, Division)
        source.begin(visit)
        source.own |= not self._bookmarks.whole  # loaders that have differed stay the ranks' own
        return super()._batches_of(source, visit)

    def _next_batch(self) -> Batch | None:
        """The vote comes between fetching a batch and using it, so a rank without one can vote."""
        division = self._job.levels[self.position.level].source
        assert isinstance(division, Division)
        batch = division.agreed(super()._next_batch())
        if batch is not None and division.turned and self.position.batch:
            if self.position.step == self._resumed_at:
                raise DataError(
                    "The run was saved within an epoch of one loader, and now each rank has its "
                    "own, to which that position does not apply. Give every rank the data that the "
                    "run had, or loaders with a DistributedSampler, which start a new epoch."
                )
            self._count_for_each_rank()
        self.had_own_data |= division.own
        self._voted = batch is not None
        return batch

    def _count_for_each_rank(self) -> None:
        """The batches of this pass were not one for all, but each rank's own that were alike."""
        position, ranks = self.position, self.model.communicator.world_size
        self.model.repeat_accumulated(ranks)
        since = position.history[-1]["step"] if position.history else 0
        if position.step - position.batch <= since:
            position.totals[-1] = repeated(position.totals[-1], ranks)
        else:
            warnings.warn(
                f"The ranks' loaders began epoch {position.epoch + 1} with equal batches. The next "
                "record also covers an earlier epoch, so its training means count those batches "
                "once, and not once for each rank. Training and validation are not affected.",
                stacklevel=8,
            )

    def _validated(self) -> dict[str, float] | None:
        found = super()._validated()
        # Scores that differed by rounding could lead the ranks to different decisions.
        return None if self.stopping() else self.model.communicator.broadcast(found)

    def _finish(self) -> None:
        """No rank returns before the last checkpoint is durable."""
        with together(self.model.communicator), ExitStack() as last:
            if self.checkpoints is not None:
                last.callback(self.checkpoints.repository.wait)
            super()._finish()

    def _steps(self, step: TrainStep, batch: Batch, most: int) -> None:
        super()._steps(step, batch, most)
        self._read()  # which may raise, and so must not depend on when rank 0 draws its display
