"""An engine holds a `TrainState` on the device, and runs the training step without reading back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from agnostic.backend._internal import Array
from agnostic.optim import Execution, Sophia
from agnostic.optim._internal import Parameters
from agnostic.train._compiling import TreeLayout
from agnostic.train._joining import check_rows
from agnostic.train._mesh import MeshSetup
from agnostic.train._metrics import Names
from agnostic.train._more_passes import HessianPass, with_hessian
from agnostic.train._parallel import DataParallel
from agnostic.train._phases import Phases
from agnostic.train._source import Batch
from agnostic.train._statistics import StepStatistics
from agnostic.train._steps import TrainStep
from agnostic.train._train_step import (
    Gradients,
    Setup,
    TrainState,
    Writes,
    gradients,
    ticked,
    unpacked,
)
from agnostic.tree import flatten
from agnostic.tree._internal import Tree


class Engine(ABC):
    """Runs the step split in two: the gradients, reduced if they are shared, then the update."""

    execution: Execution
    watched = False
    """Whether each step also logs its `statistics`."""
    _model: TreeLayout
    """Of `(params, buffers)`."""
    _clock: Array
    _batches_done: int
    _rows_checked = False

    def __init__(self, setup: Setup, parallel: DataParallel | None, phases: Phases | None) -> None:
        self._setup, self._backend = setup, setup.backend
        self._parallel, self._phases = parallel, phases
        self._gradients = setup.compiled(_gradients, setup.fallback)
        self._tick = setup.compiled_on_trees(ticked)
        self._statistics = StepStatistics(setup)
        self._log = setup.new_log()
        self._prepared: dict[tuple[int, ...], Array] = {}
        self._hessian_passes: dict[int, HessianPass] = {}
        self._with_shared: dict[TreeLayout, TreeLayout] = {}

    def begin(self, step: int, index: int, key: np.ndarray) -> None:
        """Start a pass at its batch `index`. `key` is the root of its batches' keys."""
        clock = self._prepared.pop((step, index, *key.tolist()), None)
        self._clock = self._setup.new_clock(step, index, key) if clock is None else clock
        self._batches_done = step

    def prepare(self, step: int, key: np.ndarray) -> None:
        """Do some of the work of beginning the next pass, while the device is busy with this."""
        self._prepared = {(step, 0, *key.tolist()): self._setup.new_clock(step, 0, key)}

    def steps(self, step: TrainStep, batch: Batch, most: int, room: int) -> tuple[Names, int]:
        """Train on `batch` from 1 to `most` times, appending at most `room` numbers to the log.

        Returns the names of each step's metrics, and how many steps there were.
        """
        if batch.layout.guessed_rows and not self._rows_checked:
            self._rows_checked = True
            arrays = [self._clock, *self._model_arrays()[0], *batch.arrays]
            check_rows(self._setup, step, arrays, self._model, batch)
        known = ("weight", batch.rows), ("last", batch.last)
        inputs = {name: x for name, x in known if name in self._setup.inputs}
        if self._setup.more.sophia is not None:
            most = min(most, self._estimate_hessian(self._setup.more.sophia, step, batch))
        names, times = self._run(step, batch, inputs, most, room)
        self._batches_done += times
        if batch.doubt is not None:  # shares go by rows, whatever the step weighs the batch by
            batch.doubt(names if self._parallel is None or batch.share is not None else ())
        return names, times

    def _run(
        self, step: TrainStep, batch: Batch, inputs: dict[str, Any], most: int, room: int
    ) -> tuple[Names, int]:
        if self._phases is not None:
            for predicted, during in self._phases.predictions(inputs):
                self._apply(step, Gradients(predicted, {}, {}, {}, {}), during)
        self._clock, found = self._pass(step, batch)
        if self._phases is not None:
            self._phases.observe(found, last=batch.last)
        if self.watched:
            seen = self._statistics(found.grads, self, inputs | found.inputs)
            found = found._replace(metrics=seen | found.metrics)
        self._apply(step, found, inputs)
        return tuple(found.metrics), 1

    def _pass(self, step: TrainStep, batch: Batch) -> tuple[Array, Gradients]:
        """The next clock, and the whole batch's gradients."""
        # These end with the call, as TensorFlow would copy parameters that are still referred to.
        model, (arrays, varying) = self._model, self._model_arrays()
        if reads := self._setup.more.reads:
            shared = {name: self._backend.wrap(self._shared_slot(name)) for name in reads}
            if model not in self._with_shared:
                whole = (*model.fill(arrays), shared)
                self._with_shared[model] = TreeLayout.of(self._backend, whole)[0]
            model, arrays = self._with_shared[model], [*arrays, *flatten(shared)[0]]
        if self._parallel is not None:
            found = self._parallel.gradients(step, batch, model, arrays, self._clock)
            return self._tick(self._clock), found
        arrays = [self._clock, *arrays, *batch.arrays]
        clock, *rest = self._gradients(step, arrays, (model, batch.layout), varying)
        return clock, Gradients(*rest)

    def _estimate_hessian(self, sophia: Sophia, step: TrainStep, batch: Batch) -> int:
        """Update Sophia's `h` if that is due. Returns the number of batches until it next is.

        It goes by batches, skipped ones included, so that nothing is read from the device.
        """
        rule, inner = self._setup.rule, self._setup.more.hessian_step or step
        period = sophia.update_period * self._setup.batches_per_update
        if self._batches_done % period == 0:
            own = self._hessian_passes.setdefault(id(inner), HessianPass(inner, sophia, rule))
            found = self._pass(own, batch)[1].grads
            self.load_opt_state(with_hessian(self._backend, own, found, self.state().opt_state))
        return period - self._batches_done % period

    def _shared_slot(self, name: str) -> Array:
        return self.state().opt_state["shared"][name]

    def log(self) -> np.ndarray:
        """The log, read from the device."""
        return self._backend.to_host(self._log)

    def making_room(self) -> AbstractContextManager[None]:
        """Around `load`. It may free an optimizer's state that can be made again if that fails."""
        return nullcontext()

    @abstractmethod
    def state(self) -> TrainState:
        """Everything, valid until the next step."""

    @abstractmethod
    def load(self, state: TrainState) -> None:
        """Take over the arrays of `state`, which is known to fit. An error changes nothing."""

    @abstractmethod
    def load_opt_state(self, opt_state: Tree) -> None:
        """Load a copy of another state of the optimizer."""

    @abstractmethod
    def _model_arrays(self) -> tuple[list[Array], list[Array]]:
        """The arrays of `_model`, and those of them whose strides a step may have changed."""

    @abstractmethod
    def _apply(self, step: TrainStep, found: Gradients, inputs: dict[str, Any]) -> None:
        """Update the state, and log the step unless it is a predicted one."""


def _gradients(setup: Setup, step: TrainStep, arrays: list[Array], *layouts: TreeLayout) -> Any:
    params, batch, ctx = unpacked(setup, arrays, *layouts)
    found = gradients(setup, step, params, batch, ctx)
    if isinstance(setup, MeshSetup):
        found = found._replace(
            grads=setup.place.pinned(found.grads, Parameters(setup.rule, params).arrays),
            buffers=pinned_writes(setup, found.buffers, flatten(ctx.buffers)[0]),
            params=pinned_writes(setup, found.params, flatten(params)[0]),
        )
    return ticked(setup, arrays[0]), *found


def pinned_writes(setup: Setup, new: Writes, old: Any) -> Writes:
    """`Place.pinned`, with the models at the same positions in `old`."""
    return dict(zip(new, setup.place.pinned([*new.values()], [old[at] for at in new]), strict=True))
