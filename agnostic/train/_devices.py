"""One batch shared among several devices of one process."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from agnostic import random
from agnostic.backend import Backend
from agnostic.backend._arrays import FLOATING, Array, dtype_name
from agnostic.errors import DataError
from agnostic.train._engine import StagedEngine
from agnostic.train._passes import Outcome, PerStep, context
from agnostic.train._source import Batch, Layout, Place
from agnostic.train._steps import TrainStep
from agnostic.tree._structure import Tree, flatten
from agnostic.tree._structure import map as tree_map


class DevicesEngine(StagedEngine):
    """Each device takes the gradient of its share of the rows, and the first one updates."""

    def __init__(self, *args: Any, devices: Sequence[str]) -> None:
        super().__init__(*args)
        self._places = [Place(self._backend, device) for device in devices]
        self._shares = self._setup.compiled(self._shares_of)
        self._share_outcome = PerStep(self._setup, self._share_outcome_of)
        self._merged = self._setup.compiled(self._merged_of)

    def _gradients(self, step: TrainStep, batch: Batch) -> tuple[list[Any], Any, Any]:
        count = min(len(self._places), batch.rows)
        bounds = [batch.rows * number // count for number in range(count + 1)]
        shares = self._shares(self._clock, batch.arrays, batch.layout, bounds)
        given, outcomes = (self._update.params(), self._buffers, self._clock), []
        for number, (place, share) in enumerate(zip(self._places, shares, strict=False)):
            outcome = self._share_outcome[step](*place.put((*given, share), "a step"), number)
            outcomes.append(outcome)
        # Gathered only now, so that devices that work asynchronously all have their work first.
        gathered = self._setup.place.put(outcomes, "the gradients")
        return self._merged(gathered, [(end - at) / batch.rows for at, end in pairwise(bounds)])

    def _shares_of(
        self, clock: Array, arrays: list[Array], layout: Layout, bounds: list[int]
    ) -> list[Tree]:
        batch = layout.batch(self._backend, arrays, clock[1])
        return cut_rows(self._backend, batch, bounds[-1], list(pairwise(bounds)), "devices")

    def _share_outcome_of(
        self, step: TrainStep, params: Tree, buffers: Any, clock: Array, share: Tree, number: int
    ) -> Outcome:
        ctx = context(clock, self._structure.unflatten(buffers), train=True)
        ctx = ctx._replace(key=random.fold(ctx.key, "device", number))
        return self._setup.outcome(step, params, share, ctx)

    def _merged_of(self, outcomes: list[Outcome], weights: list[float]) -> tuple[Any, Any, Any]:
        def mean(*values: Array) -> Array:
            if dtype_name(values[0].dtype) not in FLOATING:
                return values[0]
            terms = [weight * x for weight, x in zip(weights, values, strict=True)]
            return sum(terms[1:], terms[0])

        sets = [
            [None if g is None else g * (weight * len(weights)) for g in outcome.grads]
            for outcome, weight in zip(outcomes, weights, strict=True)
        ]
        changes, metrics = tree_map(mean, *[outcome[1:] for outcome in outcomes])
        return sets, changes, metrics


def cut_rows(
    backend: Backend, batch: Tree, rows: int, spans: list[tuple[int, int]], among: str
) -> list[Tree]:
    """For each span, those rows of a batch that has `rows` in all."""
    leaves, structure = flatten(batch)
    by_row = [backend.owns(x) and len(x.shape) > 0 for x in leaves]
    lengths = {x.shape[0] for x, cut in zip(leaves, by_row, strict=True) if cut}
    if lengths != {rows}:
        raise DataError(
            f"To be shared among {among}, the arrays of a batch must have equally many rows, "
            f"but they have {sorted(lengths)}. Keep what all rows share in the buffers."
        )
    return [
        structure.unflatten(
            [x[at:end, ...] if cut else x for x, cut in zip(leaves, by_row, strict=True)]
        )
        for at, end in spans
    ]
