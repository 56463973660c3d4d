"""Engines hold what is on the device and take steps, reading nothing back.

`StagedEngine` makes three calls for a step: the compiled gradient, the optimizer in place, and a
small compiled one that keeps the books. `WholeEngine`, for small models under XLA, makes one.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from agnostic.backend._arrays import Array
from agnostic.optim._execution import Execution
from agnostic.train._metrics import WEIGHT, Names, appended
from agnostic.train._passes import (
    Held,
    Outcome,
    PerStep,
    Setup,
    context,
    split_changes,
    with_changes,
)
from agnostic.train._phases import Phases
from agnostic.train._source import Batch, Layout
from agnostic.train._steps import Context, TrainStep, mean_of
from agnostic.train._updates import BoundUpdate, PureUpdate, Sets
from agnostic.tree._structure import Tree, flatten
from agnostic.tree._structure import map as tree_map


class Engine(ABC):
    """The parameters, buffers and optimizer of a run."""

    execution: Execution

    def without_state(self) -> AbstractContextManager[None]:
        """Around `load`. It may free the optimizer's state, and resets that if `load` fails."""
        return nullcontext()

    @abstractmethod
    def load(self, held: Held) -> None:
        """Take over the arrays of `held`, which is known to fit. An error changes nothing."""

    @abstractmethod
    def load_state(self, state: Tree) -> None:
        """Go on from a copy of another state of the optimizer."""

    @abstractmethod
    def held(self) -> Held:
        """Everything, valid until the next step."""

    @abstractmethod
    def begin(self, clock: Array) -> None:
        """Start a pass, or go on with one."""

    @abstractmethod
    def steps(
        self, step: TrainStep, batch: Batch, inputs: dict[str, Any], most: int, room: int
    ) -> tuple[Names, int]:
        """Train on `batch` from 1 to `most` times, appending at most `room` numbers to the log.

        Returns the names of each step's metrics, and how many steps there were.
        """

    @abstractmethod
    def log(self) -> np.ndarray:
        """The log, read from the device."""


class StagedEngine(Engine):
    """The gradient and the update as calls of their own."""

    def __init__(
        self,
        setup: Setup,
        held: Held,
        update: type[BoundUpdate | PureUpdate],
        phases: Phases | None,
    ) -> None:
        self._setup, self._backend = setup, setup.place.backend
        self._update, self._phases = update(setup, held.params, held.state), phases
        self._log = setup.new_log()
        self._outcome = PerStep(setup, self._outcome_of)
        self._books = setup.compiled(self._books_after)
        self._settled = setup.compiled(setup.settled)
        self._buffers, self._structure = flatten(held.buffers)
        self.execution = self._update.execution

    def without_state(self) -> AbstractContextManager[None]:
        update = self._update
        return update.without_state() if isinstance(update, BoundUpdate) else nullcontext()

    def load(self, held: Held) -> None:
        self._update.load(held.params, held.state)
        self._buffers, self._structure = flatten(held.buffers)
        self.execution = self._update.execution

    def load_state(self, state: Tree) -> None:
        self._update.load_state(state)

    def held(self) -> Held:
        buffers = self._structure.unflatten(self._buffers)
        return Held(self._update.params(), buffers, self._update.state())

    def begin(self, clock: Array) -> None:
        self._clock = clock

    def log(self) -> np.ndarray:
        return self._backend.to_host(self._log)

    def steps(
        self, step: TrainStep, batch: Batch, inputs: dict[str, Any], most: int, room: int
    ) -> tuple[Names, int]:
        if self._phases is not None:
            for predicted, during in self._phases.predictions(inputs):
                self._apply(step, [predicted], during, {})
        sets, changes, metrics = self._gradients(step, batch)
        if self._phases is not None:
            grads = sets[0] if len(sets) == 1 else mean_of(sets)
            self._phases.observe(grads, metrics.get("loss"), last=batch.last)
        if inputs and WEIGHT in metrics:
            weight = float(self._backend.to_host(metrics[WEIGHT]))
            # The guard skips a step with any other weight.
            inputs = {**inputs, "weight": weight if 0 <= weight < math.inf else 0.0}
        overwritten: dict[int, Array] = {}
        if changes:
            changes, overwritten = split_changes(changes, len(self._buffers))
        self._apply(step, sets, inputs, overwritten)
        old = {at: self._buffers[at] for at in changes}
        counter = self._update.shared_slot(self._setup.counter)
        self._clock, self._log, changes = self._books(
            self._clock, self._log, counter, metrics, changes, old
        )
        for at, x in changes.items():
            self._buffers[at] = x
        if batch.doubt is not None:
            batch.doubt(tuple(metrics))
        return tuple(metrics), 1

    def _apply(
        self, step: TrainStep, sets: Sets, inputs: dict[str, Any], overwritten: dict[int, Array]
    ) -> None:
        """Update from what the forward pass left in the parameters, and then constrain them."""
        update, backend = self._update, self._backend
        if not (overwritten or self._setup.constraints):
            return update.apply(step, sets, inputs)
        leaves = flatten(update.params())[0]
        before = self._setup.place.put({at: leaves[at] for at in overwritten}, "a step", copy=True)
        if overwritten:
            update.set_params(with_changes(update.params(), overwritten))
        update.apply(step, sets, inputs)
        skipped = backend.wrap(update.shared_slot(self._setup.counter)) > 0
        update.set_params(self._settled(skipped, update.params(), before))

    def _gradients(self, step: TrainStep, batch: Batch) -> tuple[list[Any], Any, Any]:
        """The sets of gradients, the buffers that change, and the metrics."""
        grads, changes, metrics = self._outcome[step](
            self._update.params(), self._buffers, self._clock, batch.arrays, batch.layout
        )
        return [grads], changes, metrics

    def _outcome_of(
        self,
        step: TrainStep,
        params: Tree,
        buffers: list[Any],
        clock: Array,
        arrays: list[Array],
        layout: Layout,
        window: Any = None,
    ) -> Outcome:
        backend = self._backend
        params = tree_map(lambda x: backend.wrap(x) if backend.owns(x) else x, params)
        ctx = context(clock, self._structure.unflatten(buffers), train=True)
        return self._outcome_on(step, params, layout.batch(backend, arrays, clock[1]), ctx, window)

    def _outcome_on(
        self, step: TrainStep, params: Tree, batch: Tree, ctx: Context, window: Any
    ) -> Outcome:
        """The step on a batch. A subclass may take only the rows that its `window` describes."""
        return self._setup.outcome(step, params, batch, ctx)

    def _books_after(
        self, clock: Array, log: Array, counter: Array, metrics: Any, new: Any, old: Any
    ) -> tuple[Array, Array, dict[int, Array]]:
        setup, counter = self._setup, self._backend.wrap(counter)
        log = appended(self._backend, log, counter, metrics)
        return setup.ticked(clock), log, setup.unless_skipped(counter > 0, new, old)
