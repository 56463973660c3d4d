"""Data parallelism: each device or rank takes the gradient of its share of a batch's rows.

`DataParallel` says what is averaged, and by what. `Devices` and `Ranks` are two ways to do that.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from agnostic.backend._internal import FLOATING, Array, dtype_name
from agnostic.distributed import Communicator
from agnostic.distributed._internal import NamedBuckets
from agnostic.errors import DataError
from agnostic.optim._internal import Parameters
from agnostic.train._compiling import TreeLayout
from agnostic.train._division import OwnShare
from agnostic.train._metrics import WEIGHT, negative_weight
from agnostic.train._more_passes import HessianPass
from agnostic.train._source import Batch, Place, Share
from agnostic.train._steps import Context, TrainStep
from agnostic.train._train_step import Gradients, Setup, Writes, context, optimizer_inputs, unpacked
from agnostic.train._windows import ShareView, Windows
from agnostic.tree import flatten
from agnostic.tree._internal import Tree

Named = dict[tuple[str, Any], Array]
"""Arrays by kind and by name or position, such as ``("metric", "loss")``."""
_COUNTS = ("counts", 0)
"""Sent with the means by a share that has changed a buffer of integers."""


class DataParallel(ABC):
    """Takes the gradients of this process's shares, and reduces them with all the others."""

    observes = True
    """Whether a step may be run some more times, to see which of its draws follow the rows."""

    def __init__(self, setup: Setup, *, keep_each: bool = False) -> None:
        self._setup, self._backend, self._keep_each = setup, setup.backend, keep_each
        self._windows = Windows(setup, observes=self.observes)
        self._gradients = setup.compiled(_share_gradients, setup.fallback)
        self._rows = setup.compiled_on_trees(_rows_of)

    @abstractmethod
    def _shares(self, batch: Batch, clock: Array) -> list[tuple[Place, Share]]:
        """This process's shares of `batch`, and where each runs."""

    @abstractmethod
    def _all_reduce(
        self, call: Any, given: list[Named], weights: Sequence[float], fault: Exception | None
    ) -> tuple[Named, dict[Any, float], float]:
        """As `NamedBuckets.mean`, over all shares. Equal `call`s have much the same names."""

    def _all_gather(self, given: list[Writes]) -> list[Writes]:
        """What each share gave, in their order."""
        return given

    def gradients(
        self, step: TrainStep, batch: Batch, model: TreeLayout, arrays: list[Array], clock: Array
    ) -> Gradients:
        """The whole batch's. `model` and `arrays` are those of `(params, buffers)`."""
        home, shares = self._setup.place, self._shares(batch, clock)
        found = [self._share(step, batch, *x, model, arrays, clock) for x in shares]
        if any(place != home for place, _ in shares):
            # Only now, so that devices that work asynchronously all have their work first.
            found = home.put(found, "the gradients")
        old = [_Leaves(model, arrays, at) for at in (0, 1)]
        return self._reduced(step, found, [share.rows for _, share in shares], *old)

    def _share(
        self,
        step: TrainStep,
        batch: Batch,
        place: Place,
        share: Share,
        model: TreeLayout,
        arrays: list[Array],
        clock: Array,
    ) -> Gradients:
        """Run the model on one share."""
        run = partial(self._run, step, batch, place, model, arrays, clock)
        sample = partial(self._sample, batch, model, arrays, clock)
        return self._windows.gradients(step, batch, share, sample, run)

    def _run(
        self,
        step: TrainStep,
        batch: Batch,
        place: Place,
        model: TreeLayout,
        arrays: list[Array],
        clock: Array,
        data: list[Array],
        view: ShareView,
    ) -> Gradients:
        layout, given, away = batch.layout, [clock, *arrays], place != self._setup.place
        if batch.share is None:
            start, length, _, total, _ = view.share
            rows = self._rows(clock, data, layout, total, start, start + length)
            rows = place.put(rows, "a batch") if away else rows
            layout, data = TreeLayout.of(self._backend, rows)
        given = place.put(given, "a step") if away else given
        return self._gradients(step, given + data, (view, model, layout), given)

    def _sample(
        self, batch: Batch, model: TreeLayout, arrays: list[Array], clock: Array, at: Sequence[int]
    ) -> tuple[Tree, Tree, Context]:
        """The arguments of a step on some rows of `batch`, which repeat if it has too few."""
        put, rows = self._setup.place.put, np.array(at, np.int32) % batch.rows
        if batch.share is not None and batch.share.sample is not None:
            sample = put(batch.share.sample(rows), "a batch")
        else:
            whole = batch.layout.batch(self._backend, batch.arrays, clock[1])
            take = partial(self._backend.xp.take, axis=0)
            sample = _cut(self._setup, whole, batch.rows, lambda x: take(x, put(rows, "a batch")))
        params, *rest = model.fill(arrays)
        return params, sample, context(clock, *rest, train=True)

    def _reduced(
        self, step: TrainStep, found: list[Gradients], rows: list[int], params: Any, buffers: Any
    ) -> Gradients:
        """Gradients and scalar metrics go by each share's weight, and the rest by its rows.

        The two are one all-reduce, unless the step states a weight.
        """
        xp, sent = self._backend.xp, map(partial(self._sent, params), found, rows)
        first, second, weights, faults = zip(*sent, strict=True)
        fault = next(filter(None, faults), None)
        means, total = self._mean((id(step), "weight"), first, weights, fault)
        if total == 0:  # the whole batch has no weight, and is treated as one process treats it
            means, weights = self._mean((id(step), "weight"), first, rows)[0], tuple(rows)
        if ("metric", WEIGHT) in means:
            stated = means.pop(("metric", WEIGHT))
            means["metric", WEIGHT] = stated * 0 + total  # not finite, if a share's was not
            means |= self._mean((id(step), "rows"), second, rows)[0]

        def of_kind(wanted: str) -> dict[Any, Array]:
            return {name: x for (kind, name), x in means.items() if kind == wanted}

        new = {
            at: xp.astype(x, buffers[at].dtype, copy=False) for at, x in of_kind("buffer").items()
        }
        if _COUNTS in means:  # a count has no mean that is right for every use, so the first holds
            counts = [_counts(x.buffers) if n else {} for x, n in zip(found, rows, strict=True)]
            for own in reversed(self._all_gather(counts)):
                new |= own
        written = {at: _rewritten(xp, params[at], x) for at, x in of_kind("param").items()}
        grads, metrics = (
            [*map(of_kind("gradient").get, range(len(found[0].grads)))],
            of_kind("metric"),
        )
        each = None
        if self._keep_each and len(found) > 1:
            scales = [weight * len(found) / sum(weights) for weight in weights]
            each = [
                [g if g is None else g * scale if scale else xp.zeros_like(g) for g in own.grads]
                for own, scale in zip(found, scales, strict=True)
            ]
        inputs = {} if isinstance(step, HessianPass) else optimizer_inputs(self._setup, metrics)
        return Gradients(grads, inputs, metrics, new, written, each)

    def _sent(
        self, params: Any, found: Gradients, rows: int
    ) -> tuple[Named, Named, float, Exception | None]:
        """One share's arrays that go by weight, those that go by rows, its weight and its fault."""
        backend, metrics, counts = self._backend, found.metrics, _counts(found.buffers)
        names = list(metrics)
        end = names.index(WEIGHT) + 1 if WEIGHT in names else len(names)
        first: Named = {("gradient", at): g for at, g in enumerate(found.grads) if g is not None}
        first |= {("metric", name): metrics[name] for name in names[:end]}
        second: Named = {("metric", name): metrics[name] for name in names[end:]}
        second |= {("buffer", at): x for at, x in found.buffers.items() if at not in counts}
        second |= {
            ("param", at): _written(backend.xp, params[at], x) for at, x in found.params.items()
        }
        if counts:
            second[_COUNTS] = self._setup.place.put(np.zeros((), self._setup.log_dtype), "a step")
        if WEIGHT not in metrics:
            return first | second, {}, rows, None
        stated = float(backend.to_host(metrics[WEIGHT]))
        if stated == 0:  # a mean over nothing is NaN
            second = {k: x for k, x in second.items() if not np.isnan(backend.to_host(x)).any()}
        if stated < 0:
            return first, second, rows, negative_weight(stated)
        return first, second, stated if rows and math.isfinite(stated) else rows, None

    def _mean(
        self, call: Any, given: Any, weights: Sequence[float], fault: Exception | None = None
    ) -> tuple[Named, float]:
        """A gradient that a share lacks counts as zero. Of the rest, those who have it decide."""
        means, parts, total = self._all_reduce(call, given, weights, fault)
        means |= {key: means[key] / part for key, part in parts.items() if key[0] != "gradient"}
        return means, total


class _Leaves:
    """Those of the parameters or the buffers, which are needed only if some share writes to one."""

    def __init__(self, model: TreeLayout, arrays: list[Array], which: int) -> None:
        self._model, self._arrays, self._which = model, arrays, which

    @cached_property
    def _all(self) -> list[Array]:
        return flatten(self._model.fill(self._arrays)[self._which])[0]

    def __getitem__(self, at: int) -> Array:
        return self._all[at]


def _share_gradients(
    setup: Setup, step: TrainStep, arrays: list[Array], view: ShareView, *layouts: TreeLayout
) -> Gradients:
    return view.gradients(setup, step, *unpacked(setup, arrays, *layouts))


def _rows_of(
    setup: Setup,
    clock: Array,
    arrays: list[Array],
    layout: TreeLayout,
    total: int,
    start: int,
    end: int,
) -> Tree:
    whole = layout.batch(setup.backend, arrays, clock[1])
    return _cut(setup, whole, total, lambda x: x[start:end, ...])


def _cut(setup: Setup, batch: Tree, rows: int, take: Callable[[Array], Array]) -> Tree:
    """What `take` takes of each array of a batch that has `rows` in all."""
    leaves, structure = flatten(batch)
    by_row = [setup.backend.owns(x) and len(x.shape) > 0 for x in leaves]
    lengths = {x.shape[0] for x, cut in zip(leaves, by_row, strict=True) if cut}
    if lengths != {rows}:
        raise DataError(
            "To be shared among devices or ranks, the arrays of a batch must have equally many "
            f"rows, but they have {sorted(lengths)}. Put the examples on the first axis of "
            "each, and keep what all of them share in the buffers."
        )
    return structure.unflatten(
        [take(x) if cut else x for x, cut in zip(leaves, by_row, strict=True)]
    )


def _counts(buffers: Writes) -> Writes:
    return {at: x for at, x in buffers.items() if dtype_name(x.dtype) not in FLOATING}


def _written(xp: Any, old: Array, new: Array) -> Array:
    """A share's writes to a parameter, in a form whose mean over the shares `_rewritten` reads."""
    return xp.stack([xp.where(new != old, new, 0.0), xp.astype(new != old, new.dtype)])


def _rewritten(xp: Any, old: Array, mean: Array) -> Array:
    """Each entry as the shares that wrote to it left it. They may have touched different ones."""
    values, part = mean[0, ...], mean[1, ...]
    new = xp.astype(values / xp.where(part > 0, part, 1.0), old.dtype, copy=False)
    return xp.where(part > 0, new, old)


class Devices(DataParallel):
    """Several devices of this process. The first takes the means, and updates."""

    def __init__(self, setup: Setup, devices: Sequence[str], *, keep_each: bool) -> None:
        super().__init__(setup, keep_each=keep_each)
        self._places = [Place(self._backend, device) for device in devices]
        self._means = setup.compiled_on_trees(_weighted_means)

    def _shares(self, batch: Batch, clock: Array) -> list[tuple[Place, Share]]:
        count = min(len(self._places), batch.rows)
        bounds = [batch.rows * number // count for number in range(count + 1)]
        shares = [Share(at, end - at, end - at, batch.rows) for at, end in pairwise(bounds)]
        return list(zip(self._places, shares, strict=False))

    def _all_reduce(
        self, call: Any, given: list[Named], weights: Sequence[float], fault: Exception | None
    ) -> tuple[Named, dict[Any, float], float]:
        if fault is not None:
            raise fault
        given = [own if weight else {} for own, weight in zip(given, weights, strict=True)]
        keys, total = list({key: None for own in given for key in own}), sum(weights)
        behind = {
            k: sum(w for w, own in zip(weights, given, strict=True) if k in own) for k in keys
        }
        factors = self._setup.place.put(np.array(weights, self._setup.log_dtype), "the weights")
        means = self._means(factors, [[own.get(key) for own in given] for key in keys])
        parts = {key: weight / total for key, weight in behind.items() if weight < total}
        return dict(zip(keys, means, strict=True)), parts, total


def _weighted_means(setup: Setup, weights: Array, columns: list[list[Any]]) -> list[Array]:
    """For each list of one array or `None` from each share, the mean under `weights`."""
    xp, means = setup.backend.xp, []
    for column in columns:
        given = {at: x for at, x in enumerate(column) if x is not None}
        dtype = next(iter(given.values())).dtype
        own = xp.astype(weights, dtype) if dtype_name(dtype) == "float64" else weights
        factors = xp.astype(own / xp.sum(own), dtype)
        first, *others = [x * factors[at] for at, x in given.items()]
        means.append(sum(others, first))
    return means


class Ranks(DataParallel):
    """The processes of a job, each with one share. All of them take the means, and update."""

    collective = False
    """Whether the model's passes talk to other ranks, which then cannot be told of an error."""

    def __init__(self, setup: Setup, communicator: Communicator) -> None:
        super().__init__(setup)
        self._world = communicator
        self._buckets: dict[Any, NamedBuckets] = {}
        self._fault: Exception | None = None
        # One view for all of a rank's own batches, so that only their shapes select a trace.
        place = Share(communicator.rank, 1, 1, communicator.world_size)
        self._own_view = ShareView(place, None, drawn=bool)

    def _shares(self, batch: Batch, clock: Array) -> list[tuple[Place, Share]]:
        if batch.share is not None:
            return [(self._setup.place, batch.share)]
        # Rank 0 always has rows. A rank without any repeats one, with no weight.
        rows, rank, ranks = batch.rows, self._world.rank, self._world.world_size
        start, end = (-(-rows * at // ranks) for at in (rank, rank + 1))
        share = Share(min(start, rows - 1), max(end - start, 1), end - start, rows)
        return [(self._setup.place, share)]

    def _share(
        self,
        step: TrainStep,
        batch: Batch,
        place: Place,
        share: Share,
        model: TreeLayout,
        arrays: list[Array],
        clock: Array,
    ) -> Gradients:
        if not isinstance(share, OwnShare):
            return super()._share(step, batch, place, share, model, arrays, clock)
        if batch.arrays:
            try:
                given = model, arrays, clock, batch.arrays, self._own_view
                return self._run(step, batch, place, *given)
            except Exception as error:  # which this rank's data alone may cause
                if self.collective:
                    raise
                self._fault = error
        trained = Parameters(self._setup.rule, model.fill(arrays)[0]).paths
        return Gradients([None] * len(trained), {}, {}, {}, {})

    def _all_reduce(
        self, call: Any, given: list[Named], weights: Sequence[float], fault: Exception | None
    ) -> tuple[Named, dict[Any, float], float]:
        if call not in self._buckets:
            self._buckets[call] = NamedBuckets(self._world, *self._setup.place)
        fault, self._fault = self._fault or fault, None
        return self._buckets[call].mean(given[0], weights[0], fault)

    def _all_gather(self, given: list[Writes]) -> list[Writes]:
        found = self._world.all_gather(list(given[0].items()))
        return self._setup.place.put([dict(own) for own in found], "the buffers")
