"""The whole step as one compiled call, for models so small that each call's overhead counts."""

from __future__ import annotations

from typing import Any

import numpy as np

from agnostic.backend._arrays import Array
from agnostic.backend._compile import MAX_TRACES
from agnostic.backend._protocol import FlatFunction
from agnostic.train._engine import Engine
from agnostic.train._metrics import Names, appended
from agnostic.train._passes import Held, Setup, context, with_changes
from agnostic.train._source import Batch, Layout, take_apart
from agnostic.train._step_optimizer import updated
from agnostic.train._steps import TrainStep
from agnostic.train._updates import compiled_execution, first_state
from agnostic.tree._structure import Tree, align, flatten

MAX_NUMBERS = 2**17
"""The most parameters and buffers for this engine, which writes new arrays at each step."""


class WholeEngine(Engine):
    """Carries a flat list from call to call: the clock, the log, then all that is held."""

    def __init__(self, setup: Setup, held: Held) -> None:
        self._setup, self._backend = setup, setup.place.backend
        self._traces: dict[Any, _Trace] = {}
        self._carried = [None, setup.new_log()]
        self.execution = compiled_execution(setup, "it is part of the compiled training step")
        self.load(held)

    def load(self, held: Held) -> None:
        held = held._replace(state=first_state(self._setup, held.params, held.state))
        # Committed to the device from the start, as every later result is, or JAX compiles twice.
        held = self._setup.place.put(held, "the state")
        self._carried[2:], structure, frame = take_apart(self._backend, held)
        self._layout, self._structure = Layout(structure, frame), structure

    def load_state(self, state: Tree) -> None:
        self.load(self.held()._replace(state=state))

    def held(self) -> Held:
        return self._layout.fill(self._carried[2:])

    def begin(self, clock: Array) -> None:
        self._carried[0] = clock

    def log(self) -> np.ndarray:
        return self._backend.to_host(self._carried[1])

    def step(self, step: TrainStep, batch: Batch, inputs: dict[str, Any]) -> Names:
        key, arrays = (id(step), batch.layout, *inputs.values()), self._carried + batch.arrays
        trace = self._traces.get(key)
        if trace is None:
            trace = self._trace(step, batch.layout, inputs, arrays)
            self._carried = trace.run(arrays)
            self._traces[key] = trace
            if len(self._traces) > MAX_TRACES:
                del self._traces[next(iter(self._traces))]
        else:
            self._carried = trace.run(arrays)
        return trace.names

    def _trace(
        self, step: TrainStep, layout: Layout, inputs: dict[str, Any], example: list[Array]
    ) -> _Trace:
        setup, backend, count, trace = self._setup, self._backend, len(self._carried), _Trace()

        def whole_step(arrays: list[Array]) -> list[Array]:
            clock, log, *rest = arrays[:count]
            params, buffers, state = self._layout.fill(rest)
            batch = layout.batch(backend, arrays[count:], clock[1])
            ctx = context(clock, buffers, train=True)
            grads, changes, metrics = setup.outcome(step, params, batch, ctx)
            params, state = updated(setup, step, params, state, [grads], inputs)
            skipped = state["shared"][setup.counter] > 0
            changes = setup.unless_skipped(skipped, changes, flatten(buffers)[0])
            held = align(self._structure, Held(params, with_changes(buffers, changes), state))
            trace.names = tuple(metrics)
            log = appended(backend, log, skipped, metrics)
            return [setup.ticked(clock), log, *take_apart(backend, held)[0]]

        trace.run = backend.trace(whole_step, example)
        return trace


class _Trace:
    run: FlatFunction
    names: Names
