"""One pass over data without gradients."""

from __future__ import annotations

from collections.abc import Callable

from agnostic.backend._arrays import Array
from agnostic.errors import DataError
from agnostic.train._effects import Effects
from agnostic.train._fallback import Fallback
from agnostic.train._metrics import Names, Totals, Unread, appended
from agnostic.train._passes import PerStep, Setup, context, with_changes
from agnostic.train._source import Layout, Pass, Source
from agnostic.train._steps import InferenceStep, TrainOutput
from agnostic.tree._structure import Tree, flatten


class Evaluator:
    """Keeps the compiled steps from one pass to the next."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._backend = setup, setup.place.backend
        self._fallback = Fallback()
        self._steps = PerStep(setup, self._step, self._fallback)

    def totals(
        self,
        step: InferenceStep,
        model: tuple[Tree, Tree],
        source: Source,
        visit: Pass,
        *,
        trained: int = 0,
        stopping: Callable[[], bool] = lambda: False,
    ) -> tuple[Totals, dict[int, Array]] | None:
        """The sums for these parameters and buffers; `None` if `stopping` cut the pass short.

        With them comes what a framework's model wrote to its own state on the way, as in `Outcome`.
        """
        setup, run, unread, totals = self._setup, self._steps[step], Unread(), Totals()
        if setup.fallback.reason is not None:  # the model may keep state that a trace would freeze
            self._fallback.run_eagerly(setup.fallback.reason)
        (params, buffers), changes = setup.place.put(model, "the model"), dict[int, Array]()
        clock, log, seen = setup.new_clock(trained, 0, visit.key), setup.new_log(), False

        def read() -> None:
            for _, *entry in unread.read(self._backend.to_host(log)):
                totals.add(*entry)  # type: ignore[arg-type]

        for batch in (x for x in source.batches(visit) for _ in range(x.times)):
            if stopping():
                return None
            clock, log, names, new = run(params, buffers, clock, log, batch.arrays, batch.layout)
            if new:
                buffers, params = with_changes((buffers, params), new)
            changes, seen = changes | new, True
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

    def _step(
        self,
        step: InferenceStep,
        params: Tree,
        buffers: Tree,
        clock: Array,
        log: Array,
        arrays: list[Array],
        layout: Layout,
    ) -> tuple[Array, Array, Names, dict[int, Array]]:
        setup, backend, ctx = self._setup, self._backend, context(clock, buffers, train=False)
        effects = Effects(params)
        effects.given = flatten(params)[0]
        with effects.collecting():
            item = step.step(params, layout.batch(backend, arrays, clock[1]), ctx)
        output = item if isinstance(item, TrainOutput) else TrainOutput(None, item)
        metrics = setup.measure(output, ctx)
        log = appended(backend, log, backend.xp.zeros_like(ctx.step), metrics)
        changes = setup.changes(ctx, output, effects) if effects.ran else {}
        return setup.ticked(clock, train=False), log, tuple(metrics), changes
