"""`FusedEngine` puts the fused optimizer, which writes in place, in place of `apply_gradients`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array
from agnostic.optim._internal import Binding
from agnostic.train._compiling import TreeLayout
from agnostic.train._engine import Engine, pinned_writes
from agnostic.train._metrics import Names
from agnostic.train._steps import TrainStep
from agnostic.train._train_step import (
    Gradients,
    Setup,
    TrainState,
    Writes,
    constrained,
    if_finite,
    logged,
    with_writes,
)
from agnostic.tree import flatten
from agnostic.tree import map as tree_map
from agnostic.tree._internal import Tree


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
        self._kept = setup.compiled(_kept)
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
        keys, new = tuple(found.buffers), found.buffers
        both = [*new.values(), *map(self._buffers.__getitem__, keys)]
        if step._overflows and keys:  # only the gradients overflowed, if the loss is finite
            self._keep(self._kept(None, [found.inputs["finite"], *both], (keys,), both))
            keys, new, both = (), {}, []
        if type(skips) is int:  # the optimizer keeps its scalars on the host, so no call is needed
            self._unlogged += self._flags[not skips], *found.metrics.values()
            new = {} if skips else new
        else:
            arrays = [self._whole_log(), backend.wrap(skips), *found.metrics.values(), *both]
            self._log, new = self._finish(None, arrays, (tuple(found.metrics), keys), both)
        self._keep(new)

    def _keep(self, buffers: Writes) -> None:
        for at, x in buffers.items():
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


def _finish(setup: Setup, _: None, arrays: list[Array], names: Names, keys: Any) -> Any:
    """The log, and the buffers that `apply_gradients` would keep, from the skips in a row."""
    log, finite, rest = arrays[0], arrays[1] == 0, arrays[2:]
    log = logged(setup, log, dict(zip(names, rest, strict=False)), finite)
    return log, _kept(setup, None, [finite, *rest[len(names) :]], keys)


def _kept(setup: Setup, _: None, arrays: list[Array], keys: Any) -> Writes:
    """From a flag, and then the new and the old buffers at `keys`: the new ones, if it is set."""
    rest = iter(arrays[1:])
    new, old = (dict(zip(keys, rest, strict=False)) for _ in range(2))
    return pinned_writes(setup, if_finite(setup, arrays[0], new, old), old)
