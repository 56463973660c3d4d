"""Engines hold a `TrainState` on the device, and run the training step without reading back.

`PureEngine` runs the step as it is written, in one compiled call where it can. `FusedEngine` puts
the fused optimizer, which writes in place, where the step has `apply_gradients`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array, is_array
from agnostic.optim import Execution, Sophia
from agnostic.optim._internal import Binding, Parameters, rule_compiles, split_state, state_tree
from agnostic.train._compiling import TreeLayout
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
    apply_gradients,
    constrained,
    gradients,
    if_finite,
    logged,
    ticked,
    train_step,
    unpacked,
    with_writes,
)
from agnostic.tree import flatten
from agnostic.tree import map as tree_map
from agnostic.tree._internal import Tree, align


def engine_for(
    setup: Setup,
    state: TrainState,
    parallel: DataParallel | None,
    phases: Phases | None,
    *,
    custom: bool,
) -> Engine:
    """The fastest engine. `custom` says that steps have an `optimize`, which cannot be fused."""
    one_call = setup.compile and setup.backend.compiles_to_kernels and rule_compiles(setup.rule)
    whole = one_call and parallel is None and phases is None
    if custom or (whole and _is_small(setup.backend, state)):
        return PureEngine(setup, state, parallel, phases, whole=whole)
    return FusedEngine(setup, state, parallel, phases)


def _is_small(backend: Backend, state: TrainState) -> bool:
    """Whether writing new arrays at each call costs less than the calls that it saves."""
    arrays = filter(is_array, flatten(state[:2])[0])
    return sum(math.prod(x.shape) for x in arrays) <= backend._call_cost


class Engine(ABC):
    """Runs the step split in two: the gradients, reduced if they are shared, then the update."""

    execution: Execution
    watched = False
    """Whether each step also logs its `statistics`."""
    _model: TreeLayout
    """Of `(params, buffers)`."""
    _clock: Array
    _batches_done: int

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
        if self._parallel is not None:
            self._parallel.begin()

    def prepare(self, step: int, key: np.ndarray) -> None:
        """Do some of the work of beginning the next pass, while the device is busy with this."""
        self._prepared = {(step, 0, *key.tolist()): self._setup.new_clock(step, 0, key)}

    def steps(self, step: TrainStep, batch: Batch, most: int, room: int) -> tuple[Names, int]:
        """Train on `batch` from 1 to `most` times, appending at most `room` numbers to the log.

        Returns the names of each step's metrics, and how many steps there were.
        """
        known = ("weight", batch.rows), ("last", batch.last)
        inputs = {name: x for name, x in known if name in self._setup.inputs}
        if self._setup.more.sophia is not None:
            most = min(most, self._estimate_hessian(self._setup.more.sophia, step, batch))
        names, times = self._run(step, batch, inputs, most, room)
        self._batches_done += times
        if batch.doubt is not None:  # shares go by rows, whatever the step weighs the batch by
            batch.doubt(names if self._parallel is None else ())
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
    return ticked(setup, arrays[0]), *gradients(setup, step, *unpacked(setup, arrays, *layouts))


class PureEngine(Engine):
    """Carries the state from call to call as a flat list, and writes new arrays at every step."""

    def __init__(self, setup: Setup, state: TrainState, *others: Any, whole: bool) -> None:
        super().__init__(setup, *others)
        self._whole = setup.compiled(_whole_step, setup.fallback) if whole else None
        self._update = setup.compiled(_second_half)
        # A loop inside compiled code starts by copying what it carries.
        self._loops = _is_small(self._backend, state)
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
    return ticked(setup, clock), log, _flat(setup, own, state), tuple(metrics)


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
    return log, _flat(setup, own, state)


def _flat(setup: Setup, layout: TreeLayout, state: TrainState) -> list[Array]:
    return [*map(setup.backend.wrap, compress(align(layout.structure, state), layout.is_array))]


class FusedEngine(Engine):
    """Holds the parameters and the optimizer's state in a `Binding`, and so never copies them."""

    def __init__(self, setup: Setup, state: TrainState, *others: Any) -> None:
        super().__init__(setup, *others)
        params = tree_map(self._backend.unwrap, state.params)
        self._binding = Binding(setup.rule, params, donate=True, compile=setup.compile)
        # Most backends' arrays need neither, and a step has many.
        self._wraps = self._backend.is_wrapped(self._log)
        self._unwraps = type(self._backend).unwrap is not Backend.unwrap
        self._finish = setup.compiled(_finish)
        self._flags = [setup.place.put(np.array(x, setup.log_dtype), "the log") for x in (0, 1)]
        self._unlogged: list[Array] = []
        """The flags and metrics of the latest steps, which join the log in one operation."""
        self._constrained = setup.compiled_on_trees(_constrained)
        self._untouched, self._skips = True, setup.rule._skip_slot
        self._hold(state.buffers)

    def _hold(self, buffers: Tree) -> None:
        self._buffers, self._structure = flatten(buffers)
        self._model = TreeLayout.of(self._backend, (self._binding.params(), buffers))[0]
        self.execution = self._binding.execution

    def state(self) -> TrainState:
        buffers = self._structure.unflatten(self._buffers)
        return TrainState(self._binding.params(), buffers, self._binding.state())

    def _shared_slot(self, name: str) -> Array:
        return self._binding.shared_slot(name)

    def making_room(self) -> AbstractContextManager[None]:
        # The other paths hold two states during a step anyway, and would compile again.
        frees = self._untouched and self.execution == "fused"
        return self._binding.without_state() if frees else nullcontext()

    def load(self, state: TrainState) -> None:
        self._binding.take_over(tree_map(self._backend.unwrap, state.params), state.opt_state)
        self._untouched = False
        self._hold(state.buffers)

    def load_opt_state(self, opt_state: Tree) -> None:
        self._binding.load_state(opt_state)
        self._hold(self._structure.unflatten(self._buffers))

    def _model_arrays(self) -> tuple[list[Array], list[Array]]:
        params = self._binding.param_leaves()
        arrays = list(compress(params + self._buffers, self._model.is_array))
        if self._wraps:
            arrays = list(map(self._backend.wrap, arrays))
        if self.execution != "fused":
            return arrays, arrays
        return arrays, arrays[sum(self._model.is_array[: len(params)]) :]

    def _apply(self, step: TrainStep, found: Gradients, inputs: dict[str, Any]) -> None:
        backend, binding, grads = self._backend, self._binding, found.grads
        self._untouched, unwritten = False, {}
        if found.params:
            leaves = binding.param_leaves()
            unwritten = {at: leaves[at] for at in found.params}
            unwritten = self._setup.place.put(unwritten, "a step", copy=True)
            self._set_params(with_writes(binding.params(), found.params))
        if self._unwraps:
            grads = [None if g is None else backend.unwrap(g) for g in grads]
        binding.step_leaves(grads, inputs | found.inputs)
        # Means over ranks lie in buckets that the next step reuses, so they must be copied now.
        read = binding.shared_number if self._parallel is None else binding.shared_slot
        skips = read(self._skips)
        if unwritten or self._setup.constraints:
            on_device = backend.wrap(binding.shared_slot(self._skips))
            self._set_params(self._constrained(on_device, binding.params(), unwritten))
        if "predicted" in inputs:
            return
        if type(skips) is int:  # the optimizer keeps its scalars on the host, so no call is needed
            self._unlogged += self._flags[not skips], *found.metrics.values()
            new = {} if skips else found.buffers
        else:
            both = [*found.buffers.values(), *map(self._buffers.__getitem__, found.buffers)]
            arrays = [self._whole_log(), backend.wrap(skips), *found.metrics.values(), *both]
            keys = tuple(found.metrics), tuple(found.buffers), tuple(found.buffers)
            self._log, new = self._finish(None, arrays, keys, both)
        for at, x in new.items():
            self._buffers[at] = x

    def log(self) -> np.ndarray:
        return self._backend.to_host(self._whole_log())

    def _whole_log(self) -> Array:
        if rest := self._unlogged:
            xp = self._backend.xp
            self._log, self._unlogged = xp.concat([self._log[len(rest) :], xp.stack(rest)]), []
        return self._log

    def _set_params(self, params: Tree) -> None:
        self._binding.set_params(tree_map(self._backend.unwrap, params))


def _constrained(setup: Setup, skips: Array, params: Tree, unwritten: Writes) -> Tree:
    return constrained(setup, skips == 0, params, unwritten)


def _finish(setup: Setup, _: None, arrays: list[Array], *keys: Any) -> Any:
    """The log, and the buffers that `apply_gradients` would keep, from the skips in a row."""
    log, finite, rest = arrays[0], arrays[1] == 0, iter(arrays[2:])
    metrics, new, old = (dict(zip(own, rest, strict=False)) for own in keys)
    return logged(setup, log, metrics, finite), if_finite(setup, finite, new, old)
