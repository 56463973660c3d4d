"""One pass over data without gradients."""

from __future__ import annotations

from collections.abc import Callable

from agnostic.backend._internal import Array
from agnostic.errors import DataError
from agnostic.train._compiling import Fallback, TreeLayout
from agnostic.train._effects import Effects
from agnostic.train._metrics import Names, Totals, Unread
from agnostic.train._model import ModelState
from agnostic.train._source import DataPass, Source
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
        self._backend = setup.backend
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
        """
        setup, unread, totals = self._setup, Unread(), Totals()
        if setup.fallback.reason is not None:  # the model may keep state that a trace would freeze
            self._fallback.run_eagerly(setup.fallback.reason)
        model, changes = setup.place.put(model, "the model"), list[Writes]([{}, {}])
        layout, arrays = TreeLayout.of(self._backend, model)
        clock, log, seen = setup.new_clock(trained, 0, visit.key), setup.new_log(), False

        def read() -> None:
            for _, *entry in unread.read(self._backend.to_host(log)):
                totals.add(*entry)  # type: ignore[arg-type]

        for batch in (x for x in source.batches(visit) for _ in range(x.times)):
            if stopping():
                return None
            given, seen = [log, clock, *arrays, *batch.arrays], True
            clock, log, names, (buffers, params) = self._step(step, given, (layout, batch.layout))
            if buffers or params:
                changes = [changes[0] | params, changes[1] | buffers]
                layout, arrays = TreeLayout.of(
                    self._backend, tuple(map(with_writes, model, changes))
                )
            if batch.doubt is not None:
                batch.doubt(names)
            if unread.add(names, batch.rows):
                read()
        if not seen:
            raise DataError(
                "The data to evaluate has no batches. Check its source, and that it can be gone "
                "through more than once."
            )
        read()
        return totals, changes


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
    changes = writes(setup, ctx, output, effects) if effects.ran else ({}, {})
    return clock, log, tuple(metrics), changes
