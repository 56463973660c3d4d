"""`ReplayStepper`: a recipe as one XLA program whose buffers are updated in place.

Calling such a program costs time for each buffer. So the scalar slots of all leaves are one buffer
for each name, and small tensors of one shape keep their other slots stacked.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Cost, StepFunction
from agnostic.errors import BackendError
from agnostic.extend import Array, Slots, Stepper, StepSpec, dtype_name, numpy_dtype
from agnostic_trace.fusion._evaluation import Blocks, Key, evaluate
from agnostic_trace.fusion._passes import cost
from agnostic_trace.fusion._recipe import Recipe
from agnostic_trace.fusion._recording import StepRecorder
from agnostic_trace.fusion._sharing import KernelSharing, offsets

SMALL = 1 << 12
"""The most elements that a tensor may have on a device to be stacked with others."""

HEIGHT = 32
"""The most tensors in a stack. Stacks of one height share their kernels."""

MAX_PROGRAMS = 64
_NUMBERS = (float, int, np.generic)

Arrays = list[Array]

Program = Callable[[Arrays, Arrays, Arrays, Array, Arrays], tuple[Arrays, Arrays]]
"""From parameters, state buffers, gradients, numbers and `offsets` to the new first two."""

Run = Callable[[Sequence[Array], Array], None]
"""Steps with these gradients and numbers, or raises `Misfit`."""


class Misfit(BackendError):
    """A program was given gradients that it was not built for, and has changed nothing."""

    def __init__(self) -> None:
        super().__init__("The step cannot run on these gradients. Use compile=False.")


class _Compiled(NamedTuple):
    recipe: Recipe
    constants: list[float]
    present: list[int]
    run: Run


class ReplayStepper(Stepper):
    """What JAX and TensorFlow share. They differ in how buffers are held and programs called."""

    index_dtype: str

    def __init__(self, backend: Backend, spec: StepSpec) -> None:
        self.backend, self._validate = backend, spec.validate
        devices = {backend.device_of(leaf.p) for leaf in spec.leaves}
        if len(devices) > 1:
            raise BackendError("the parameters are on several devices")
        (self.device,) = devices
        self._recorder, self._function = StepRecorder(spec), spec._function
        self._programs: dict[tuple[Any, ...], _Compiled] = {}
        self._numbers: tuple[list[float], Array] = [], None
        key = tuple(leaf.p.dtype for leaf in spec.leaves)
        recipe, _ = self._recorder.record(self._function, [dtype_name(dtype) for dtype in key])
        self._latest = recipe
        scalars = [np.array(x, self.index_dtype) for x in offsets(len(spec.leaves))]
        self.offsets = [self.from_host(x) for x in scalars]
        """Unwrapped scalars, for every call of a program."""
        self._stack(recipe, [x.p for x in spec.leaves], [x.state for x in spec.leaves], spec.shared)

    @abstractmethod
    def hold(self, params: list[Array], buffers: list[Array]) -> None:
        """Take over these unwrapped arrays, before any program is built."""

    @abstractmethod
    def overwrite(self, params: list[Array], buffers: list[Array] | None) -> None:
        """Take over unwrapped arrays like those held, for the programs that there are."""

    @abstractmethod
    def buffers(self, positions: Sequence[int]) -> list[Array]:
        """The values of some of the state buffers, unwrapped."""

    @abstractmethod
    def build(self, program: Program, grads: list[tuple[tuple[int, ...], str]]) -> Run:
        """Compile `program`, on wrapped arrays, for gradients of these shapes and dtypes."""

    @staticmethod
    @abstractmethod
    def dynamic_slice(x: Array, start: Array, count: int) -> Array:
        """The entries of ``x[start : start + count]``, within a program and on wrapped arrays."""

    def local_size(self, p: Array) -> int:
        """How many elements of `p` one device holds."""
        return math.prod(p.shape)

    def from_host(self, values: np.ndarray) -> Array:
        """These values as an unwrapped array that can meet any parameter."""
        return self.backend.from_host(values, self.device, copy=False)

    def stacked(self, parts: list[Array]) -> Array:
        """`parts` along a new first axis. On the device, each count would compile a program."""
        return self.from_host(np.stack([self.backend.to_host(part) for part in parts]))

    def unstacked(self, x: Array, leaf: int | None) -> Sequence[Array]:
        """The inverse of `stacked`, for scalars or else for slots like the parameter `leaf`."""
        return self.backend.xp.unstack(self.backend.wrap(x))

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        # A flag that is an array is passed like a gradient, so that it need not be waited for.
        flags = tuple([at for at, x in enumerate(hyperparams) if not isinstance(x, _NUMBERS)])
        if compiled := self._programs.get((_dtypes(grads), flags)):
            with suppress(Misfit):
                return self._run(compiled, grads, hyperparams, flags)
        grads = self._validate(self.params(), grads)
        key = _dtypes(grads), flags
        return self._run(self._programs.get(key) or self._compile(*key), grads, hyperparams, flags)

    def _run(self, compiled: _Compiled, grads: Any, hyperparams: Any, flags: Sequence[int]) -> None:
        self._latest = compiled.recipe
        numbers = [*hyperparams, *compiled.constants]
        for at in flags:
            numbers[at] = 0.0
        if numbers != self._numbers[0] or self._numbers[1] is None:
            values = np.array(numbers, self._recorder.dtype)
            self._numbers = numbers, self.from_host(values)
        given = [grads[index] for index in compiled.present]
        compiled.run(given + [hyperparams[at] for at in flags], self._numbers[1])

    def _retune(self, function: StepFunction) -> None:
        programs = {}
        for key, compiled in self._programs.items():
            recipe, constants = self._recorder.record(function, _names(key[0]))
            if recipe == compiled.recipe:
                programs[key] = compiled._replace(constants=constants)
        if not programs:
            self._recorder.record(function, [leaf.dtype for leaf in self._recorder.leaves])
        self._function, self._programs = function, programs

    def _cost(self) -> Cost:
        return cost(self._latest, tuple(math.prod(leaf.shape) for leaf in self._recorder.leaves))

    def write(self, params: list[Array]) -> None:
        placed = [self.backend.asarray(p, device=self.device, copy=False) for p in params]
        self.overwrite([self.backend.unwrap(p) for p in placed], None)

    def _reload(self, spec: StepSpec) -> bool:
        if StepRecorder(spec).leaves != self._recorder.leaves:
            return False
        buffers = self._gathered(self._keys, [leaf.state for leaf in spec.leaves], spec.shared)
        self.overwrite([self.backend.unwrap(leaf.p) for leaf in spec.leaves], buffers)
        return True

    def state(self) -> tuple[list[Slots], Slots]:
        backend, leaves = self.backend, self._recorder.leaves
        states: list[Slots] = [{} for _ in leaves]
        for key, x in zip(self._keys, self.buffers(range(len(self._keys))), strict=True):
            if key.leaves:
                alone = key.per_element and len(key.leaves) == 1
                first = key.leaves[0] if key.per_element else None
                rows = [x] if alone else self.unstacked(x, first)
                for index, row in zip(key.leaves, rows, strict=True):
                    states[index][key.name] = backend.unwrap(row)
        return states, self._shared()

    def _shared(self) -> Slots:
        names = list(self._recorder.shared)
        return dict(zip(names, self.buffers(range(len(names))), strict=True))

    def _shared_slot(self, name: str) -> Array:
        return self.buffers([list(self._recorder.shared).index(name)])[0]

    def _compile(self, dtypes: tuple[Any, ...], flags: tuple[int, ...]) -> _Compiled:
        names, leaves, backend = _names(dtypes), self._recorder.leaves, self.backend
        recipe, constants = self._recorder.record(self._function, names)
        present = [index for index, name in enumerate(names) if name is not None]
        blocks, keys = self._blocks, self._keys
        sharing = partial(KernelSharing, backend.xp, self.dynamic_slice, len(leaves))

        def program(
            params: Arrays, buffers: Arrays, given: Arrays, numbers: Array, offsets: Arrays
        ) -> Any:
            by_key = dict(zip(keys, buffers, strict=True))
            held = Blocks(leaves, blocks, params, by_key, sharing(offsets))
            scalars = list(backend.xp.unstack(numbers)) if numbers.shape[0] else []
            for at, flag in zip(flags, given[len(present) :], strict=True):
                scalars[at] = backend.xp.astype(flag, numbers.dtype)
            evaluate(backend, recipe, held, dict(zip(present, given, strict=False)), scalars)
            return held.params, [held.buffers[key] for key in keys]

        specs = [(leaves[index].shape, str(names[index])) for index in present]
        run, key = self.build(program, specs + [((), "bool")] * len(flags)), (dtypes, flags)
        if len(self._programs) == MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        self._programs[key] = _Compiled(recipe, constants, present, run)
        return self._programs[key]

    def _stack(
        self, recipe: Recipe, params: list[Array], states: list[Slots], shared: Slots
    ) -> None:
        """Lay the state out for good, so that no step's rounding depends on the steps before."""
        backend, leaves = self.backend, self._recorder.leaves
        found: dict[Hashable, list[int]] = {}
        for number, batch in enumerate(recipe.batches):
            for index in batch:
                small = self.local_size(params[index]) <= SMALL and not leaves[index].blocked
                form = leaves[index].shape, backend._sharding(params[index])
                label = form, number if small else (number, index)
                found.setdefault(label, []).append(index)
        blocks = [
            tuple(alike[start : start + HEIGHT])
            for alike in found.values()
            for start in range(0, len(alike), HEIGHT)
        ]
        scalars: dict[tuple[str, str], list[int]] = {}
        for index, leaf in enumerate(leaves):
            for name, dtype, per_element in leaf.slots:
                if not per_element:
                    scalars.setdefault((name, dtype), []).append(index)
        keys = [Key(name, (), False) for name in self._recorder.shared]
        keys += [Key(name, tuple(members), False) for (name, _), members in scalars.items()]
        keys += [Key(x[0], block, True) for block in blocks for x in leaves[block[0]].slots if x[2]]
        self.hold([backend.unwrap(p) for p in params], self._gathered(keys, states, shared))
        self._blocks, self._keys = blocks, keys

    def _gathered(self, keys: list[Key], states: list[Slots], shared: Slots) -> list[Array]:
        backend, buffers = self.backend, []
        for key in keys:
            parts = [states[index][key.name] for index in key.leaves] or [shared[key.name]]
            if len(parts) == 1 and (key.per_element or not key.leaves):
                buffers.append(backend.unwrap(parts[0]))
            else:
                buffers.append(self.stacked(parts))
        return buffers


def _dtypes(grads: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([None if g is None else getattr(g, "dtype", object) for g in grads])


def _names(key: tuple[Any, ...]) -> list[str | None]:
    return [None if dtype is None else numpy_dtype(dtype).name for dtype in key]
