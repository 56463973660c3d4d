"""One batch shared among the ranks of a job, and what that has in common with devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from agnostic._fingerprint import digest_values
from agnostic.backend import Backend
from agnostic.backend._arrays import FLOATING, Array, dtype_name
from agnostic.distributed import Communicator
from agnostic.distributed._agreement import agree, layout_of
from agnostic.distributed._buckets import NamedBuckets
from agnostic.distributed._replica import first_ranks
from agnostic.errors import DataError
from agnostic.train._engine import StagedEngine
from agnostic.train._metrics import WEIGHT
from agnostic.train._passes import Outcome, context
from agnostic.train._source import Batch, Layout, Share
from agnostic.train._steps import Context, TrainStep
from agnostic.train._windows import View, Windows
from agnostic.tree._structure import Tree, flatten, to_paths

_COUNTS = ("counts", 0)
"""Sent with the means by a rank that has changed a buffer of integers."""


def agreed_start(
    world: Communicator, params: Tree, buffers: Tree, settings: dict[str, Any]
) -> tuple[Tree, Tree]:
    """Rank 0's parameters and buffers, if every rank has the same model and settings."""
    agree(world, {**layout_of("parameter", params), **layout_of("buffer", buffers)}, **settings)
    if settings["devices"] > 1:
        raise DataError("A rank trains on one device. Start one rank for each, without devices=.")
    return first_ranks(world, (params, buffers))


class SharingEngine(StagedEngine):
    """Takes the gradient of a share of the rows, with its part of the whole batch's noise."""

    among: str
    """Who has the shares."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._windows = Windows(self._setup)
        self._whole = self._setup.compiled(self._whole_of)

    def _on_share(
        self,
        step: TrainStep,
        batch: Batch,
        share: Share,
        run: Callable[[list[Array], View], Outcome],
    ) -> Outcome:
        outcome = self._windows.outcome(step, batch, share, partial(self._inputs, batch), run)
        if batch.doubt is not None:  # the rows divide the batch, whatever the step weighs it by
            batch.doubt(())
        return outcome

    def _inputs(self, batch: Batch, positions: Sequence[int]) -> tuple[Tree, Tree, Context]:
        """The arguments of a step on some rows of `batch`, which repeat if it has too few."""
        put, rows = self._setup.place.put, np.array(positions, np.int32) % batch.rows
        if batch.share is not None and batch.share.sample is not None:
            sample = put(batch.share.sample(rows), "a batch")
        else:
            whole, at = self._whole(self._clock, batch.arrays, batch.layout), put(rows, "a batch")
            sample = self._cut(whole, batch.rows, lambda x: self._backend.xp.take(x, at, axis=0))
        ctx = context(self._clock, self._structure.unflatten(self._buffers), train=True)
        return put(self._update.params(), "a step"), sample, ctx

    def _whole_of(self, clock: Array, arrays: list[Array], layout: Layout) -> Tree:
        return layout.batch(self._backend, arrays, clock[1])

    def _cut(self, batch: Tree, rows: int, take: Callable[[Array], Array]) -> Tree:
        """What `take` takes of each array of a batch that has `rows` in all."""
        leaves, structure = flatten(batch)
        by_row = [self._backend.owns(x) and len(x.shape) > 0 for x in leaves]
        lengths = {x.shape[0] for x, cut in zip(leaves, by_row, strict=True) if cut}
        if lengths != {rows}:
            raise DataError(
                f"To be shared among {self.among}, the arrays of a batch must have equally many "
                f"rows, but they have {sorted(lengths)}. Put the examples on the first axis of "
                "each, and keep what all of them share in the buffers."
            )
        return structure.unflatten(
            [take(x) if cut else x for x, cut in zip(leaves, by_row, strict=True)]
        )


def written(backend: Backend, old: Array, new: Array) -> Array:
    """A share's writes to a parameter, in a form whose mean over the shares `rewritten` reads."""
    xp, wrote = backend.xp, new != backend.wrap(old)
    return xp.stack([xp.where(wrote, new, 0.0), xp.astype(wrote, new.dtype)])


def rewritten(backend: Backend, old: Array, mean: Array) -> Array:
    """Each entry as the shares that wrote to it left it. They may have touched different ones."""
    xp, values, part = backend.xp, mean[0, ...], mean[1, ...]
    new = xp.astype(values / xp.where(part > 0, part, 1.0), old.dtype, copy=False)
    return xp.where(part > 0, new, backend.wrap(old))


def by_weight(metrics: dict[str, Array]) -> list[str]:
    """The metrics that are means over a step's weight. The others are means over its rows."""
    names = list(metrics)
    return names[: names.index(WEIGHT)] if WEIGHT in names else names


class RanksEngine(SharingEngine):
    """Each rank takes the gradient of its share of the rows, and all update with the mean.

    Gradients, metrics and buffers travel in the same buckets, so a small step needs one all-reduce.
    One that states its weight needs a second, for what is a mean over rows all the same.
    """

    among = "ranks"

    def __init__(self, *args: Any, communicator: Communicator) -> None:
        super().__init__(*args)
        self._communicator, self._unchecked = communicator, True
        self._buckets: dict[tuple[int, str], NamedBuckets] = {}

    def begin(self, clock: Array) -> None:
        super().begin(clock)
        self._unchecked = True

    def _gradients(self, step: TrainStep, batch: Batch) -> tuple[list[Any], Any, Any]:
        world = self._communicator
        if self._unchecked and batch.share is None:
            self._check_alike(batch)
        share = batch.share or _share_of(batch.rows, world.rank, world.world_size)

        def run(arrays: list[Array], view: View) -> Outcome:
            given = self._update.params(), self._buffers, self._clock, arrays, batch.layout
            return self._outcome[step](*given, (view, batch.share is None))

        outcome = self._on_share(step, batch, share, run)
        counts = {at: x for at, x in outcome.buffers.items() if dtype_name(x.dtype) not in FLOATING}
        means = self._means(step, outcome, share.rows, counts)
        changes = {at: self._changed(at, x) for (kind, at), x in means.items() if kind == "change"}
        if _COUNTS in means:  # a count has no mean that is right for every use, so the first holds
            for found in reversed(world.all_gather(list(counts.items()) if share.rows else [])):
                changes |= self._setup.place.put(dict(found), "the buffers")
        grads = [means.get(("gradient", at)) for at in range(len(outcome.grads))]
        metrics = {name: x for (kind, name), x in means.items() if kind == "metric"}
        return [grads], changes, metrics

    def _means(
        self, step: TrainStep, outcome: Outcome, rows: int, counts: dict[int, Array]
    ) -> dict[Any, Array]:
        """The means over the ranks, by kind and name. The metrics are in the order of the log."""
        backend, (grads, changes, metrics) = self._backend, outcome
        first: dict[Any, Array] = {
            ("gradient", at): g for at, g in enumerate(grads) if g is not None
        }
        first |= {("metric", name): metrics[name] for name in by_weight(metrics)}
        rest: dict[Any, Array] = {("metric", name): x for name, x in metrics.items()}
        rest = {key: x for key, x in rest.items() if key not in first and key[1] != WEIGHT}
        rest |= {("change", at): self._sent(at, x) for at, x in changes.items() if at not in counts}
        rest |= {_COUNTS: backend.xp.zeros_like(self._log[0])} if counts else {}
        weight, fault = float(rows), None
        if WEIGHT not in metrics:
            first, rest = first | rest, {}
        else:
            first["metric", WEIGHT] = metrics[WEIGHT]
            stated = float(backend.to_host(metrics[WEIGHT]))
            if stated < 0:
                fault = DataError(f"A step's weight must not be negative, but it was {stated:g}.")
            # With a weight that is not finite, a gradient holds NaN, and all ranks skip the step.
            weight = stated if rows and math.isfinite(stated) else weight
            if stated == 0:  # a mean over nothing is NaN
                rest = {k: x for k, x in rest.items() if not np.isnan(backend.to_host(x)).any()}
        means, total = self._mean(step, "weight", first, weight, fault)
        if total == 0:  # the whole batch has no weight, and is treated as one process treats it
            means = self._mean(step, "weight", first, rows)[0]
        if ("metric", WEIGHT) in means:
            stated = means.pop(("metric", WEIGHT))
            means["metric", WEIGHT] = stated * 0 + total
            means |= self._mean(step, "rows", rest, rows)[0]
        return means

    def _mean(
        self,
        step: TrainStep,
        by: str,
        arrays: dict[Any, Array],
        weight: float,
        fault: Exception | None = None,
    ) -> tuple[dict[Any, Array], float]:
        """A gradient that a rank lacks counts as zero. Of the rest, those who have it decide."""
        if (id(step), by) not in self._buckets:
            place = self._setup.place
            self._buckets[id(step), by] = NamedBuckets(self._communicator, *place)
        means, parts, total = self._buckets[id(step), by].mean(arrays, weight, fault)
        means |= {key: means[key] / part for key, part in parts.items() if key[0] != "gradient"}
        return means, total

    def _old(self, at: int) -> Array:
        return flatten(self._update.params())[0][at - len(self._buffers)]

    def _sent(self, at: int, new: Array) -> Array:
        return new if at < len(self._buffers) else written(self._backend, self._old(at), new)

    def _changed(self, at: int, mean: Array) -> Array:
        if at < len(self._buffers):
            return self._backend.xp.astype(mean, self._buffers[at].dtype, copy=False)
        return rewritten(self._backend, self._old(at), mean)

    def _outcome_on(
        self, step: TrainStep, params: Tree, batch: Tree, ctx: Context, window: Any
    ) -> Outcome:
        view, uncut = window
        if uncut:
            start, length, _, total, _ = view.share
            batch = self._cut(batch, total, lambda x: x[start : start + length, ...])
        return view.outcome(self._setup, step, params, batch, ctx)

    def _check_alike(self, batch: Batch) -> None:
        """Data that was divided among the ranks beforehand would be divided again, unnoticed."""
        arrays = sorted(to_paths(self._whole(self._clock, batch.arrays, batch.layout)).items())
        hosts = (self._backend.to_host(x) for _, x in arrays if self._backend.owns(x))
        digests = self._communicator.all_gather(digest_values((x.real, "f8") for x in hosts))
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
    return Share(min(start, rows - 1), max(end - start, 1), end - start, rows)
