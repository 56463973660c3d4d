"""One batch shared among several devices of one process."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from agnostic.backend._arrays import FLOATING, Array, dtype_name
from agnostic.train._metrics import WEIGHT
from agnostic.train._passes import Outcome, PerStep, context
from agnostic.train._shares import SharingEngine, by_weight, rewritten, written
from agnostic.train._source import Batch, Layout, Place, Share
from agnostic.train._steps import TrainStep
from agnostic.train._windows import View
from agnostic.tree._structure import Tree, flatten


class DevicesEngine(SharingEngine):
    """Each device takes the gradient of its share of the rows, and the first one updates."""

    among = "devices"

    def __init__(self, *args: Any, devices: Sequence[str]) -> None:
        super().__init__(*args)
        self._places = [Place(self._backend, device) for device in devices]
        self._share = self._setup.compiled(self._share_of)
        self._share_outcome = PerStep(self._setup, self._share_outcome_of)
        self._merged = self._setup.compiled(self._merged_of)

    def _gradients(self, step: TrainStep, batch: Batch) -> tuple[list[Any], Any, Any]:
        count = min(len(self._places), batch.rows)
        bounds = [batch.rows * number // count for number in range(count + 1)]
        shares = [Share(at, end - at, end - at, batch.rows) for at, end in pairwise(bounds)]
        given = self._update.params(), self._buffers, self._clock

        def run(place: Place, arrays: list[Array], view: View) -> Outcome:
            rows = self._share(self._clock, arrays, batch.layout, view.share)
            return self._share_outcome[step](*place.put((*given, rows), "a step"), view)

        outcomes = [
            self._on_share(step, batch, share, partial(run, place))
            for place, share in zip(self._places, shares, strict=False)
        ]
        # Gathered only now, so that devices that work asynchronously all have their work first.
        gathered = self._setup.place.put(outcomes, "the gradients")
        first = len(self._buffers)
        changed = {at for outcome in outcomes for at in outcome.buffers if at >= first}
        old = {at: self._backend.wrap(flatten(given[0])[0][at - first]) for at in sorted(changed)}
        return self._merged(gathered, [share.rows for share in shares], old)

    def _share_of(self, clock: Array, arrays: list[Array], layout: Layout, share: Share) -> Tree:
        whole, end = self._whole_of(clock, arrays, layout), share.start + share.length
        return self._cut(whole, share.total, lambda x: x[share.start : end, ...])

    def _share_outcome_of(
        self, step: TrainStep, params: Tree, buffers: Any, clock: Array, rows: Tree, view: View
    ) -> Outcome:
        ctx = context(clock, self._structure.unflatten(buffers), train=True)
        return view.outcome(self._setup, step, params, rows, ctx)

    def _merged_of(
        self, outcomes: list[Outcome], rows: list[int], old: dict[int, Array]
    ) -> tuple[Any, Any, Any]:
        """As on ranks. `old` holds the parameters that a share has written to."""
        backend, xp = self._backend, self._backend.xp
        grads, changes, metrics = zip(*outcomes, strict=True)
        weights: list[Any] = rows
        weighted = next((own for own in metrics if WEIGHT in own), None)
        if weighted is not None:
            zero = xp.zeros_like(weighted[WEIGHT])
            stated = [own.get(WEIGHT, zero + n) for own, n in zip(metrics, rows, strict=True)]
            total, least = sum(stated), reduce(xp.minimum, stated)
            # A whole batch without weight is treated as one device treats it.
            weights = [xp.where(total == 0, zero + n, w) for w, n in zip(stated, rows, strict=True)]

        def by_rows(x: Array, number: int) -> Any:
            """A mean over nothing is NaN, and is left out."""
            if weighted is None:
                return rows[number]
            return xp.where((weights[number] == 0) & xp.any(xp.isnan(x)), zero, zero + rows[number])

        def mean(values: Sequence[dict[Any, Array]], key: Any, *, weigh: bool = False) -> Array:
            """Over the shares that have one. Of integers, the first holds."""
            given = {at: own[key] for at, own in enumerate(values) if key in own}
            if dtype_name((first := next(iter(given.values()))).dtype) not in FLOATING:
                return first
            parts = {at: weights[at] if weigh else by_rows(x, at) for at, x in given.items()}
            whole = sum(parts.values())
            terms = [self._scaled(x, parts[at] / whole) for at, x in given.items()]
            return sum(terms[1:], terms[0])

        sets = [
            [None if g is None else self._scaled(g, w * len(rows) / sum(weights)) for g in own]
            for own, w in zip(grads, weights, strict=True)
        ]
        sent = [
            {at: written(backend, old[at], x) if at in old else x for at, x in own.items()}
            for own in changes
        ]
        new = {at: mean(sent, at) for at in sorted({at for own in sent for at in own})}
        new |= {at: rewritten(backend, x, new[at]) for at, x in old.items()}
        found = {x: mean(metrics, x, weigh=True) for own in metrics for x in by_weight(own)}
        if weighted is not None:
            found[WEIGHT] = xp.where(least < 0, least, total)
            found |= {x: mean(metrics, x) for own in metrics for x in own if x not in found}
        return sets, new, found

    def _scaled(self, x: Array, factor: Any) -> Array:
        """`x * factor`, and zero for a factor of zero whatever `x` holds."""
        if isinstance(factor, float):
            return x * factor
        xp = self._backend.xp
        return xp.where(factor == 0, xp.zeros_like(x), x * xp.astype(factor, x.dtype))
