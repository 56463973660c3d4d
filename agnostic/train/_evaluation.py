"""One pass over data without gradients, in one process or divided among ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from agnostic import random
from agnostic.backend._internal import Array, is_sharded
from agnostic.errors import DataError
from agnostic.train._compiling import Fallback, TreeLayout
from agnostic.train._division import BLANK, Division, OwnShare
from agnostic.train._effects import Effects
from agnostic.train._engine import pinned_writes
from agnostic.train._metrics import Names, Totals, Unread
from agnostic.train._model import ModelState
from agnostic.train._source import Batch, DataPass, Source
from agnostic.train._steps import InferenceStep, TrainOutput
from agnostic.train._train_step import (
    Setup,
    Writes,
    logged,
    measured,
    ticked,
    unpacked,
    with_writes,
    writes,
)
from agnostic.tree import flatten
from agnostic.tree._internal import Tree


class Evaluator:
    """Keeps the compiled steps from one pass to the next."""

    def __init__(self, model: ModelState) -> None:
        self._setup = setup = model.setup
        self._fallback = Fallback()
        self._step = setup.compiled(_evaluation_step, self._fallback)

    def totals(
        self,
        step: InferenceStep,
        model: tuple[Tree, Tree],
        source: Source,
        visit: DataPass,
        *,
        trained: int = 0,
        stopping: Callable[[], bool] = lambda: False,
    ) -> tuple[Totals, list[Writes]] | None:
        """The sums for these parameters and buffers; `None` if `stopping` cut the pass short.

        With them comes what a framework's model wrote on the way to its parameters and buffers.
        All ranks go through a `Division` together, are stopped by its vote, and get one result.
        """
        setup = self._setup
        if setup.fallback.reason is not None:  # the model may keep state that a trace would freeze
            self._fallback.run_eagerly(setup.fallback.reason)
        run = _Scoring(setup, partial(self._step, step), model, trained, visit.key)
        if not isinstance(source, Division):
            batches = (x for x in source.batches(visit) for _ in range(x.times))
            finished = run.through(batches, stopping)
        else:
            source.training = False
            with closing(source.in_step(visit)) as batches:
                if source.joint:
                    finished = run.through(batches, bool) and source.vote(BLANK) is not None
                else:
                    finished = _Rounds(run, source).through(batches)
        if finished and not run.begun:
            raise DataError(
                "The data to evaluate has no batches. Check its source, and that it can be gone "
                "through more than once."
            )
        return (run.totals, run.changes) if finished else None


class _Scored(NamedTuple):
    clock: Array
    log: Array
    names: Names
    writes: list[Writes]
    """To the parameters, and to the buffers."""


class _Scoring:
    """One pass, in this process."""

    def __init__(
        self, setup: Setup, step: Callable[..., Any], model: Tree, trained: int, key: np.ndarray
    ) -> None:
        self.setup, self._step, self.key = setup, step, key
        self.model = setup.place.put(model, "the model")
        self.clock = partial(setup.new_clock, trained)
        self._layout, self._arrays = TreeLayout.of(setup.backend, self.model)
        self._log, self._unread = setup.new_log(), Unread()
        self.totals, self.changes, self.begun = Totals(), list[Writes]([{}, {}]), False

    def through(self, batches: Iterable[Batch], stopping: Callable[[], bool]) -> bool:
        """Score each of `batches`. Returns whether that came to its end."""
        clock = self.clock(0, self.key)
        for batch in batches:
            if stopping():
                return False
            scored, self.begun = self.scored(batch, clock), True
            self.keep(batch, scored, batch.rows)
            clock = scored.clock
        self.read()
        return True

    def scored(self, batch: Batch, clock: Array) -> _Scored:
        """The result for `batch`, which has no effect unless it is kept."""
        given = [self._log, clock, *self._arrays, *batch.arrays]
        clock, log, names, (buffers, params) = self._step(given, (self._layout, batch.layout))
        return _Scored(clock, log, names, [params, buffers])

    def keep(self, batch: Batch, scored: _Scored, rows: int) -> None:
        """Keep what the model wrote, and the metrics unless they are of no `rows`."""
        if any(scored.writes):
            self.changes = [old | new for old, new in zip(self.changes, scored.writes, strict=True)]
            written = tuple(map(with_writes, self.model, self.changes))
            self._layout, self._arrays = TreeLayout.of(self.setup.backend, written)
        if batch.doubt is not None:
            batch.doubt(scored.names)
        if rows:
            self._log = scored.log
            if self._unread.add(scored.names, rows):
                self.read()

    def read(self) -> None:
        """Bring `totals` up to date with the device."""
        for _, *entry in self._unread.read(self.setup.backend.to_host(self._log)):
            self.totals.add(*entry)  # type: ignore[arg-type]


class _Rounds:
    """One pass on several ranks, which score one batch each at a time.

    Of batches that they all hold, each takes a whole one in turn. If the model then writes to
    itself, a batch may depend on those before it, and so all ranks score all the rest.
    """

    def __init__(self, run: _Scoring, division: Division) -> None:
        self._run, self._division, self._world = run, division, division.world
        self._waiting: list[tuple[int, Batch]] = []
        self._in_order = False

    def through(self, batches: Iterable[Batch]) -> bool:
        """As `_Scoring.through`. It leaves the same totals and changes on every rank."""
        run, world, own_key = self._run, self._world, None
        for index, batch in enumerate(batches):
            run.begun = True
            if not isinstance(batch.share, OwnShare):
                self._waiting.append((index, batch))
                if self._in_order or len(self._waiting) == world.world_size:
                    self._score_waiting()
                continue
            if own_key is None:  # the loaders only happened to start alike
                self._score_waiting()
                run.read()
                run.totals = repeated(run.totals, world.world_size)
                own_key = random.fold(run.key, "share", world.rank)
            if batch.arrays:
                scored = run.scored(batch, run.clock(index, own_key))
                if batch.share.rows:
                    run.keep(batch, scored, batch.share.rows)
        self._score_waiting()
        run.read()
        own = [run.totals.sums, run.totals.rows, self._own_writes() if own_key is not None else []]
        if self._division.vote(BLANK) is None:
            return False
        self._join(world.all_gather(own))
        return True

    def _score_waiting(self) -> None:
        run, rank, waiting, self._waiting = self._run, self._world.rank, self._waiting, []
        if waiting and not self._in_order:
            # A rank that is left over runs the model too, since that may talk to other ranks.
            index, batch = waiting[rank % len(waiting)]
            scored = run.scored(batch, run.clock(index, run.key))
            votes = self._division.vote(BLANK._replace(flag=self._differs(scored.writes)))
            if votes is None:
                return
            self._in_order = any(votes.flag)
            if not self._in_order:
                rows = batch.rows if rank < len(waiting) else 0
                return run.keep(batch, scored._replace(writes=[]), rows)
        for index, batch in waiting:
            run.keep(batch, run.scored(batch, run.clock(index, run.key)), 0 if rank else batch.rows)

    def _pairs(self, changes: list[Writes]) -> list[tuple[int, int, Array, Array]]:
        """For each write: which of the two trees it is to, the position, the old and the new."""
        leaves = [flatten(x)[0] for x in self._run.model] if any(changes) else []
        return [(k, at, leaves[k][at], x) for k, own in enumerate(changes) for at, x in own.items()]

    def _differs(self, changes: list[Writes]) -> bool:
        xp = self._run.setup.backend.xp
        pairs = self._pairs(changes)
        return any(is_sharded(old) or bool(xp.any(new != old)) for _, _, old, new in pairs)

    def _own_writes(self) -> list[Tree]:
        pairs, unwrap = self._pairs(self._run.changes), self._run.setup.backend.unwrap
        return [[kind, at, unwrap(new)] for kind, at, old, new in pairs if not is_sharded(old)]

    def _join(self, found: list[Tree]) -> None:
        """Add up the totals. An entry of the model is as the first rank that changed it left it."""
        run, totals, merged = self._run, Totals(), list[Writes]([{}, {}])
        xp = run.setup.backend.xp
        for sums, rows, written in found:
            for name, x in sums.items():
                totals.sums[name] = totals.sums.get(name, 0.0) + x
                totals.rows[name] = totals.rows.get(name, 0) + rows[name]
            given: list[Writes] = [{}, {}]
            for kind, at, x in written:
                given[kind][at] = run.setup.place.put(x, "the model")
            for kind, at, old, new in self._pairs(given):
                before = merged[kind].get(at)
                merged[kind][at] = new if before is None else xp.where(before != old, before, new)
        run.totals = totals
        run.changes = [own | new for own, new in zip(run.changes, merged, strict=True)]


def repeated(totals: Totals, times: int) -> Totals:
    """`totals`, had each batch come so many `times`."""
    parts = totals.sums, totals.rows
    return Totals(*[{name: x * times for name, x in part.items()} for part in parts])


def _evaluation_step(
    setup: Setup, step: InferenceStep, arrays: list[Array], *layouts: TreeLayout
) -> tuple[Array, Array, Names, tuple[Writes, Writes]]:
    """The log comes before the arrays that `unpacked` takes."""
    params, batch, ctx = unpacked(setup, arrays[1:], *layouts, train=False)
    effects = Effects(params)
    effects.given = flatten(params)[0]
    with effects.collecting():
        item = step.step(params, batch, ctx)
    output = item if isinstance(item, TrainOutput) else TrainOutput(None, item)
    metrics, counted = measured(setup, output, ctx), setup.backend.xp.ones_like(ctx.step)
    clock, log = ticked(setup, arrays[1], train=False), logged(setup, arrays[0], metrics, counted)
    buffers, written = writes(setup, ctx, output, effects) if effects.ran else ({}, {})
    buffers = pinned_writes(setup, buffers, flatten(ctx.buffers)[0])
    return clock, log, tuple(metrics), (buffers, pinned_writes(setup, written, effects.given))
