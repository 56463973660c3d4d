"""`PureEngine` runs the step as it is written, in one compiled call where it can."""

from __future__ import annotations

import math
from itertools import compress
from typing import Any

from agnostic.backend import Backend
from agnostic.backend._internal import Array, is_array, is_sharded
from agnostic.optim import Execution
from agnostic.optim._internal import Parameters, split_state, state_tree
from agnostic.train._compiling import TreeLayout
from agnostic.train._engine import Engine
from agnostic.train._metrics import Names
from agnostic.train._source import Batch
from agnostic.train._steps import TrainStep
from agnostic.train._train_step import (
    Gradients,
    Setup,
    TrainState,
    apply_gradients,
    logged,
    ticked,
    train_step,
)
from agnostic.tree import flatten
from agnostic.tree._internal import Tree, align


def is_small(backend: Backend, state: TrainState) -> bool:
    """Whether writing new arrays at each call costs less than the calls that it saves."""
    arrays = list(filter(is_array, flatten(state[:2])[0]))
    if any(map(is_sharded, arrays)):
        return False
    return sum(math.prod(x.shape) for x in arrays) <= backend._call_cost


class PureEngine(Engine):
    """Carries the state from call to call as a flat list, and writes new arrays at every step."""

    def __init__(self, setup: Setup, state: TrainState, *others: Any, whole: bool) -> None:
        super().__init__(setup, *others)
        self._whole = setup.compiled(_whole_step, setup.fallback) if whole else None
        self._update = setup.compiled(_second_half)
        # A loop inside compiled code starts by copying what it carries.
        self._loops = is_small(self._backend, state)
        self._widths: dict[tuple[Any, ...], int] = {}
        """How many numbers each kind of step appends to the log."""
        self.execution = Execution("compiled" if setup.compile else "plain")
        self.execution.engine = self._backend.name
        self.execution.reason = (
            "it is part of the compiled training step"
            if whole
            else "the step has an optimize of its own"
        )
        self.load(state._replace(opt_state=setup.rule.init(state.params)))

    def state(self) -> TrainState:
        return self._layout.fill(self._arrays)

    def load(self, state: TrainState) -> None:
        rule = self._setup.rule
        tree = Parameters(rule, state.params)
        ordered = state_tree(tree, *split_state(rule, tree, state.opt_state), lambda x: x)
        # Committed to the device from the start, as every later result is, or JAX compiles twice.
        state = self._setup.place.put(state._replace(opt_state=ordered), "the state")
        self._layout, self._arrays = TreeLayout.of(self._backend, state)
        self._model = TreeLayout.of(self._backend, state[:2])[0]

    def load_opt_state(self, opt_state: Tree) -> None:
        self.load(self.state()._replace(opt_state=opt_state))

    def _run(
        self, step: TrainStep, batch: Batch, inputs: dict[str, Any], most: int, room: int
    ) -> tuple[Names, int]:
        if self._whole is None:
            return super()._run(step, batch, inputs, most, room)
        arrays = [self._clock, self._log, *self._arrays, *batch.arrays]
        inputs = {**inputs, "watched": self.watched}
        static, times, repeat = (self._layout, batch.layout, *inputs.items()), 1, None
        if self._loops and batch.layout.repeats:
            kind = id(step), batch.layout, self.watched
            times = min(most, room // self._widths.get(kind, room))
            repeat = times, 2 + len(self._arrays)
        self._clock, self._log, self._arrays, names = self._whole(step, arrays, static, (), repeat)
        if repeat is not None:
            self._widths[kind] = 1 + len(names)
        return names, times

    def _model_arrays(self) -> tuple[list[Array], list[Array]]:
        arrays = self._arrays[: self._model.count]
        return arrays, arrays

    def _apply(self, step: TrainStep, found: Gradients, inputs: dict[str, Any]) -> None:
        layout, given = TreeLayout.of(self._backend, found)
        static = self._layout, layout, *inputs.items()
        arrays = [self._log, *self._arrays, *given]
        self._log, self._arrays = self._update(step, arrays, static, self._arrays)


def _whole_step(
    setup: Setup,
    step: TrainStep,
    arrays: list[Array],
    own: TreeLayout,
    data: TreeLayout,
    *inputs: Any,
) -> Any:
    clock, log, *rest = arrays
    batch = data.batch(setup.backend, rest[own.count :], clock[1])
    state, metrics, finite = train_step(setup, step, own.fill(rest), batch, clock, **dict(inputs))
    log = logged(setup, log, metrics, finite)
    return ticked(setup, clock), log, _flat(setup, own, state, rest), tuple(metrics)


def _second_half(
    setup: Setup,
    step: TrainStep,
    arrays: list[Array],
    own: TreeLayout,
    given: TreeLayout,
    *inputs: Any,
) -> Any:
    log, *rest = arrays
    found = given.fill(rest[own.count :])
    state, finite = apply_gradients(setup, step, own.fill(rest), found, **dict(inputs))
    if "predicted" not in dict(inputs):
        log = logged(setup, log, found.metrics, finite)
    return log, _flat(setup, own, state, rest)


def _flat(setup: Setup, layout: TreeLayout, state: TrainState, old: list[Array]) -> list[Array]:
    new = compress(align(layout.structure, state), layout.is_array)
    return setup.place.pinned([*map(setup.backend.wrap, new)], old)
