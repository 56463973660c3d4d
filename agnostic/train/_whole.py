"""The whole step as one compiled call, for models so small that each call's overhead counts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._arrays import Array, is_array
from agnostic.backend._compile import MAX_TRACES
from agnostic.train._engine import Engine
from agnostic.train._metrics import WEIGHT, Names, appended
from agnostic.train._passes import Held, Setup, context, split_changes, with_changes
from agnostic.train._source import Batch, Layout, take_apart
from agnostic.train._step_optimizer import updated
from agnostic.train._steps import TrainStep
from agnostic.train._updates import compiled_execution, first_state
from agnostic.tree._structure import Tree, align, flatten


def is_small(backend: Backend, held: Held) -> bool:
    """Whether writing new arrays at each call costs less than the calls that it saves."""
    arrays = filter(is_array, flatten((held.params, held.buffers))[0])
    return sum(math.prod(x.shape) for x in arrays) <= backend._call_cost


class WholeEngine(Engine):
    """Carries a flat list from call to call: the clock, the log, then all that is held."""

    def __init__(self, setup: Setup, held: Held) -> None:
        self._setup, self._backend = setup, setup.place.backend
        # A loop inside compiled code starts by copying what it carries.
        self._small = is_small(self._backend, held)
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

    def steps(
        self, step: TrainStep, batch: Batch, inputs: dict[str, Any], most: int, room: int
    ) -> tuple[Names, int]:
        key, arrays = (id(step), batch.layout, *inputs.values()), self._carried + batch.arrays
        known = self._traces.get(key)
        trace = known or self._trace(step, batch.layout, inputs)
        times = 1 if known is None else min(most, room // (1 + len(known.names)))
        self._carried = trace.run(times, arrays)
        if known is None:
            self._traces[key] = trace
            if len(self._traces) > MAX_TRACES:
                del self._traces[next(iter(self._traces))]
        if batch.doubt is not None:
            batch.doubt(trace.names)
        return tuple(trace.names), times

    def _trace(self, step: TrainStep, layout: Layout, inputs: dict[str, Any]) -> _Trace:
        setup, backend, count = self._setup, self._backend, len(self._carried)
        own, structure, names = self._layout, self._structure, list[str]()

        def whole_step(arrays: list[Array]) -> list[Array]:
            clock, log, *rest = arrays[:count]
            params, buffers, state = own.fill(rest)
            batch = layout.batch(backend, arrays[count:], clock[1])
            ctx = context(clock, buffers, train=True)
            grads, changes, metrics = setup.outcome(step, params, batch, ctx)
            changes, overwritten = split_changes(changes, len(flatten(buffers)[0]))
            before = {at: flatten(params)[0][at] for at in overwritten}
            weighted = {"weight": metrics[WEIGHT]} if inputs and WEIGHT in metrics else {}
            params = with_changes(params, overwritten)
            params, state = updated(setup, step, params, state, [grads], inputs | weighted)
            skipped = state["shared"][setup.counter] > 0
            params = setup.settled(skipped, params, before)
            changes = setup.unless_skipped(skipped, changes, flatten(buffers)[0])
            held = align(structure, Held(params, with_changes(buffers, changes), state))
            names[:] = metrics
            log = appended(backend, log, skipped, metrics)
            return [setup.ticked(clock), log, *take_apart(backend, held)[0]]

        looped = layout.repeats and self._small
        trace = backend.trace_repeated if looped else partial(Backend.trace_repeated, backend)
        traced: list[Callable[[int, list[Array]], list[Array]]] = []

        def compiled(times: int, arrays: list[Array]) -> list[Array]:
            if not traced:
                traced.append(trace(setup.fallback.traced(whole_step), arrays, count))
            return traced[0](times, arrays)

        def eager(times: int, arrays: list[Array]) -> list[Array]:
            for _ in range(times):
                arrays = whole_step(arrays) + arrays[count:]
            return arrays[:count]

        return _Trace(setup.fallback.either(compiled, eager), names)


class _Trace(NamedTuple):
    run: Callable[[int, list[Array]], list[Array]]
    names: list[str]
    """Of the metrics, once it has run."""
