"""One batch shared among the ranks of a job."""

from __future__ import annotations

from typing import Any

import numpy as np
from xxhash import xxh3_64

from agnostic.backend._arrays import FLOATING, Array, dtype_name
from agnostic.distributed import Communicator
from agnostic.distributed._agreement import agree, layout_of
from agnostic.distributed._buckets import Buckets
from agnostic.distributed._replica import first_ranks
from agnostic.errors import DataError
from agnostic.random._window import row_window
from agnostic.train._devices import cut_rows
from agnostic.train._engine import StagedEngine
from agnostic.train._passes import Outcome
from agnostic.train._source import Batch, Layout, Share
from agnostic.train._steps import Context, TrainStep
from agnostic.tree._structure import Tree, to_paths


def agreed_start(
    world: Communicator, params: Tree, buffers: Tree, settings: dict[str, Any]
) -> tuple[Tree, Tree]:
    """Rank 0's parameters and buffers, if every rank has the same model and settings."""
    agree(world, {**layout_of("parameter", params), **layout_of("buffer", buffers)}, **settings)
    if settings["devices"] > 1:
        raise DataError("A rank trains on one device. Start one rank for each, without devices=.")
    return first_ranks(world, (params, buffers))


class RanksEngine(StagedEngine):
    """Each rank takes the gradient of its share of the rows, and all update with the mean.

    Gradients, metrics and buffers travel in the same buckets, so a small step needs one all-reduce.
    """

    def __init__(self, *args: Any, communicator: Communicator) -> None:
        super().__init__(*args)
        self._communicator, self._unchecked = communicator, True
        self._whole = self._setup.compiled(self._whole_of)
        self._buckets: dict[Any, Buckets] = {}

    def begin(self, clock: Array) -> None:
        super().begin(clock)
        self._unchecked = True

    def _gradients(self, step: TrainStep, batch: Batch) -> tuple[list[Any], Any, Any]:
        world, backend = self._communicator, self._backend
        if self._unchecked and batch.share is None:
            self._check_alike(batch)
        share = batch.share or _share_of(batch.rows, world.rank, world.world_size)
        grads, changes, metrics = self._outcome[step](
            self._update.params(),
            self._buffers,
            self._clock,
            batch.arrays,
            batch.layout,
            (share.start, share.length, None if batch.share else batch.rows),
        )
        real = {at: x for at, x in changes.items() if dtype_name(x.dtype) in FLOATING}
        given = {at: g for at, g in enumerate(grads) if g is not None}
        means = iter(self._means([*given.values(), *real.values(), *metrics.values()], share.rows))
        grads = [None if g is None else next(means) for g in grads]
        real = {at: backend.xp.astype(next(means), x.dtype, copy=False) for at, x in real.items()}
        # A count has no mean that is right for every use, so rank 0's holds.
        counts = {at: x for at, x in changes.items() if at not in real}
        if counts:
            counts = self._setup.place.put(world.broadcast(counts), "the buffers")
        return [grads], {**real, **counts}, dict(zip(metrics, means, strict=True))

    def _means(self, arrays: list[Array], rows: int) -> list[Array]:
        if not arrays:
            return []
        layout = tuple([(tuple(x.shape), dtype_name(x.dtype)) for x in arrays])
        if layout not in self._buckets:
            self._buckets[layout] = Buckets(self._communicator, self._backend, layout, arrays)
        return [self._backend.wrap(x) for x in self._buckets[layout].mean(arrays, rows)[0]]

    def _outcome_on(
        self, step: TrainStep, params: Tree, batch: Tree, ctx: Context, window: Any
    ) -> Outcome:
        start, length, uncut = window
        if uncut is not None:
            (batch,) = cut_rows(self._backend, batch, uncut, [(start, start + length)], "ranks")
        with row_window(start, length):
            return self._setup.outcome(step, params, batch, ctx)

    def _whole_of(self, clock: Array, arrays: list[Array], layout: Layout) -> Tree:
        return layout.batch(self._backend, arrays, clock[1])

    def _check_alike(self, batch: Batch) -> None:
        """Data that was divided among the ranks beforehand would be divided again, unnoticed."""
        digest = xxh3_64()
        for _, x in sorted(to_paths(self._whole(self._clock, batch.arrays, batch.layout)).items()):
            if self._backend.owns(x):
                values = self._backend.to_host(x).real
                digest.update(np.ascontiguousarray(values, np.float64).tobytes())
        digests = self._communicator.all_gather(digest.hexdigest())
        if odd := [rank for rank, x in enumerate(digests) if x != digests[0]]:
            raise DataError(
                f"Every rank must be given the same batches, of which each takes its share, but "
                f"the first batch of rank {odd[0]} is not that of rank 0. Use ag.train.Batches, or "
                "seed the loader alike on every rank and give it no DistributedSampler."
            )
        self._unchecked = False


def _share_of(rows: int, rank: int, ranks: int) -> Share:
    """Rank 0 always has rows. A rank without any repeats one, with no weight."""
    start, end = (-(-rows * at // ranks) for at in (rank, rank + 1))
    return Share(min(start, rows - 1), max(end - start, 1), end - start)
