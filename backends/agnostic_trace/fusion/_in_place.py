"""`InPlaceStepper`: loops that write through raw addresses, and the checks that make that safe."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Cost, ParametersMoved, StepFunction, Tuning
from agnostic.errors import BackendError
from agnostic.extend import Array, Slots, Stepper, StepSpec, dtype_name, numpy_dtype
from agnostic.tree._internal import describe
from agnostic_trace.fusion._passes import cost, rounds
from agnostic_trace.fusion._plan import Scalars, StepEngine, StepPlan
from agnostic_trace.fusion._recipe import PARAM
from agnostic_trace.fusion._recording import StepRecorder


class Memory(ABC):
    """How an adapter's arrays lie in memory."""

    @abstractmethod
    def strides(self, x: Array) -> tuple[int, ...] | None:
        """The strides of `x` in elements; `None` unless its memory plainly holds its values."""

    @abstractmethod
    def writable(self, x: Array) -> bool:
        """Whether `x` may be written to."""

    @abstractmethod
    def fingerprint(self, arrays: Sequence[Any]) -> Any:
        """Something quick to get that is equal only for equal types, shapes, strides and devices.

        For what is not a plain array it may raise the error that reading its layout gives.
        """

    @abstractmethod
    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        """Where the first element of each array is."""

    @abstractmethod
    def copy_like(self, x: Array, p: Array) -> Array:
        """A copy of `x` with the strides of `p`."""

    def data_pointers(self, params: Sequence[Array], state: Sequence[Array]) -> Any:
        """Something that changes if the framework gives one of these arrays other memory."""
        return None

    def wrote(self, arrays: Sequence[Array]) -> None:  # noqa: B027 (most need do nothing)
        """Tell the framework that these arrays have changed."""

    def lies_like(self, x: Array, p: Array) -> bool:
        """Whether the elements of `x` are in the order of those of `p`."""
        strides, wanted = self.strides(x), self.strides(p)
        if strides is None or wanted is None:
            return False
        return all(a == b or n == 1 for a, b, n in zip(strides, wanted, p.shape, strict=True))

    def in_c_order(self, x: Array) -> bool:
        """Whether `x` fills one block of memory, its last axis running fastest."""
        strides, shape = self.strides(x), tuple(x.shape)
        return strides is not None and all(
            size == 1 or strides[axis] == math.prod(shape[axis + 1 :])
            for axis, size in enumerate(shape)
        )

    def dense(self, p: Array) -> bool:
        """Whether the elements of `p` fill one block of memory, in any order of its axes."""
        strides = self.strides(p)
        if strides is None:
            return False
        expected = 1
        for stride, size in sorted(zip(strides, p.shape, strict=True)):
            if size != 1 and stride != expected:
                return 0 in tuple(p.shape)
            expected *= size
        return True


MAX_PLANS = 64
"""Patterns of missing gradients that are remembered; beyond it the oldest is laid out again."""


class _Pattern(NamedTuple):
    """The plan for one choice of which gradients are there, and what those last looked like."""

    plan: StepPlan
    present: list[int]
    nbytes: np.ndarray
    written: list[Array]
    seen: dict[str, Any]


class InPlaceStepper(Stepper):
    """Steps the given arrays themselves. The state takes the memory order of its parameter."""

    def __init__(
        self, backend: Backend, spec: StepSpec, memory: Memory, engine: StepEngine
    ) -> None:
        self.engine = engine.name
        self._backend, self._memory, self._engine = backend, memory, engine
        self._finish, self._validate = spec._finish, spec.validate
        self._params = [leaf.p for leaf in spec.leaves]
        self._device = backend.device_of(self._params[0])
        for leaf in spec.leaves:
            here = backend.device_of(leaf.p) == self._device
            if not (here and memory.dense(leaf.p) and memory.writable(leaf.p)):
                raise BackendError(
                    f"the parameter at {describe(leaf.path)} is read-only, strided or on another "
                    "device"
                )
        self._recorder = self._recorder_of(spec)
        self._sizes = np.array([math.prod(p.shape) for p in self._params])
        self._take_state(spec)
        self._slots = [x for slots in self._per_element for x in slots.values()]
        self._locate()
        self._function = spec._function
        self._patterns: dict[tuple[Any, ...], _Pattern] = {}
        self._latest = self._pattern(tuple(p.dtype for p in self._params))

    def _recorder_of(self, spec: StepSpec) -> StepRecorder:
        return StepRecorder(spec)

    def _take_state(self, spec: StepSpec) -> None:
        host, count = self._backend.to_numpy, len(spec.leaves)
        self._per_element: list[Slots] = [{} for _ in spec.leaves]
        scalars: dict[tuple[str, str], np.ndarray] = {}
        for index, (leaf, layout) in enumerate(
            zip(spec.leaves, self._recorder.leaves, strict=True)
        ):
            if layout.ordered and not self._memory.in_c_order(leaf.p):
                raise BackendError(
                    f"the parameter at {describe(leaf.path)} has rounded state, and is not in "
                    "C order"
                )
            for name, dtype, per_element in layout.slots:
                x = leaf.state[name]
                if name in layout.blocked:
                    fits = self._memory.in_c_order(x) and self._memory.writable(x)
                    self._per_element[index][name] = x if fits else self._in_new_memory(x)
                elif per_element:
                    fits = self._memory.lies_like(x, leaf.p) and self._memory.writable(x)
                    self._per_element[index][name] = (
                        x if fits else self._memory.copy_like(x, leaf.p)
                    )
                else:
                    if (name, dtype) not in scalars:
                        scalars[name, dtype] = np.zeros(count, numpy_dtype(dtype))
                    scalars[name, dtype][index] = host(x)
        place = self._engine.keep
        self._scalars = Scalars(
            {key: place(x) for key, x in scalars.items()},
            {name: place(host(x)) for name, x in spec.shared.items()},
        )

    def _locate(self) -> None:
        memory = self._memory
        self._known = memory.data_pointers(self._params, self._slots)
        named = [
            {PARAM: p, **slots} for p, slots in zip(self._params, self._per_element, strict=True)
        ]
        self._addresses = {}
        for name in {name for arrays in named for name in arrays}:
            leaves = [index for index, arrays in enumerate(named) if name in arrays]
            arrays = [named[index][name] for index in leaves]
            self._addresses[name] = self._handles(arrays, leaves, memory.addresses(arrays))
        arrays = [*self._params, *self._slots]
        starts, nbytes = np.array(memory.addresses(arrays), np.int64), _nbytes(arrays)
        order = np.argsort(starts[nbytes > 0])
        # Address 0 counts as written too, since a gradient that lies there has no memory.
        self._starts = np.append(0, starts[nbytes > 0][order])
        self._ends = self._starts + np.append(1, nbytes[nbytes > 0][order])
        if (self._starts[1:] < self._ends[:-1]).any():
            raise BackendError("some parameters share memory")

    def _handles(self, arrays: Sequence[Array], leaves: Sequence[int], starts: Any) -> np.ndarray:
        """A table over all leaves, with what the engine finds the arrays of `leaves` by."""
        table = np.zeros(len(self._params), np.int64)
        table[leaves] = starts
        return table

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        memory = self._memory
        if memory.data_pointers(self._params, self._slots) != self._known:
            raise ParametersMoved("A parameter has moved in memory. Use compile=False.")
        # `_copies` keeps alive what the plan points to.
        pattern, _copies = self._as_before(grads) or self._anew(grads)
        self._latest, write = pattern, pattern.plan.prepare(hyperparams)

        def commit() -> None:
            write()
            memory.wrote(pattern.written)

        self._finish(commit)

    def _as_before(self, grads: Sequence[Any]) -> tuple[_Pattern, list[Array]] | None:
        """A plan that points to `grads`, if they are laid out like some that were validated."""
        try:
            pattern = self._patterns[tuple([None if g is None else g.dtype for g in grads])]
            whole = len(pattern.present) == len(grads)
            present = list(grads) if whole else [grads[index] for index in pattern.present]
            same = self._memory.fingerprint(present) == pattern.seen.get("fingerprint")
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return None  # not arrays, or not plain ones
        return (pattern, present) if same and self._point(pattern, present) else None

    def _anew(self, grads: Sequence[Any]) -> tuple[_Pattern, list[Array]]:
        """A plan that points to `grads` once they are validated, or to copies where it must."""
        memory, grads = self._memory, self._validate(self._params, grads)
        pattern = self._pattern(tuple([None if g is None else g.dtype for g in grads]))
        pairs = [(grads[index], self._params[index]) for index in pattern.present]
        present = [g if memory.lies_like(g, p) else memory.copy_like(g, p) for g, p in pairs]
        pattern.seen["fingerprint"] = memory.fingerprint(present)
        if not self._point(pattern, present):
            present = [memory.copy_like(g, p) for g, p in pairs]
            self._point(pattern, present)
        return pattern, present

    def _point(self, pattern: _Pattern, present: list[Array]) -> bool:
        """Give the plan these gradients, unless one lies in memory that the step writes."""
        addresses = self._memory.addresses(present)
        if addresses != pattern.seen.get("addresses"):
            starts = np.array(addresses, np.int64)
            begun = self._starts.searchsorted(starts + pattern.nbytes)
            if begun.tobytes() != self._ends.searchsorted(starts, "right").tobytes():
                return False
            pattern.seen["addresses"] = None  # until the whole table is filled
            pattern.plan.point(self._handles(present, pattern.present, starts))
            pattern.seen["addresses"] = addresses
        return True

    def _pattern(self, key: tuple[Any, ...]) -> _Pattern:
        if key not in self._patterns:
            names = [None if dtype is None else dtype_name(dtype) for dtype in key]
            recipe, constants = self._recorder.record(self._function, names)
            plan = self._engine.plan(recipe, self._sizes, self._addresses, self._scalars)
            plan.tune(self._recorder.hyperparams, constants)
            present = [index for index, name in enumerate(names) if name is not None]
            itemsizes = [numpy_dtype(names[index]).itemsize for index in present]
            written = [
                self._params[index] if name == PARAM else self._per_element[index][name]
                for batch, name, _ in recipe.stores
                for index in (() if batch is None else recipe.batches[batch])
                if name == PARAM or name in self._per_element[index]
            ]
            if len(self._patterns) == MAX_PLANS:
                del self._patterns[next(iter(self._patterns))]
            nbytes = self._sizes[present] * np.array(itemsizes, np.int64)
            self._patterns[key] = _Pattern(plan, present, nbytes, written, {})
        return self._patterns[key]

    def _retune(self, function: StepFunction) -> None:
        key = next(reversed(self._patterns))
        pattern, names = self._patterns[key], [None if x is None else dtype_name(x) for x in key]
        recipe, constants = self._recorder.record(function, names)
        if recipe != pattern.plan.recipe:
            raise BackendError("the step has another form")
        pattern.plan.tune(self._recorder.hyperparams, constants)
        self._function, self._patterns = function, {key: pattern}

    def _cost(self) -> Cost:
        return cost(self._latest.plan.recipe, tuple(self._sizes.tolist()))

    def _vector_bits(self) -> int | None:
        loops = {x.made.loop for passes in rounds(self._latest.plan.recipe) for x in passes}
        widths: list[Any] = [self._engine.vector_bits(loop) for loop in loops]
        return None if None in widths else min(widths, default=None)

    def _tunings(self) -> list[Tuning]:
        return self._engine.tunings()

    def _tune(self, tuning: Tuning) -> None:
        if self._engine.tunings():
            self._engine.tuning, self._patterns = tuning, {}
            self._latest = self._pattern(tuple(p.dtype for p in self._params))

    def write(self, params: list[Array]) -> None:
        for p, values in zip(self._params, params, strict=True):
            self._backend.stop_gradient(self._backend.wrap(p))[...] = values

    def params(self) -> list[Array]:
        return self._params

    def state(self) -> tuple[list[Slots], Slots]:
        states = [dict(slots) for slots in self._per_element]
        for index, (slots, layout) in enumerate(zip(states, self._recorder.leaves, strict=True)):
            for name, dtype, per_element in layout.slots:
                if not per_element:
                    slots[name] = self._scalar(self._scalars.leaves[name, dtype][index])
        return states, self._shared()

    def _shared(self) -> Slots:
        return {name: self._scalar(x) for name, x in self._scalars.shared.items()}

    def _shared_slot(self, name: str) -> Array:
        return self._scalar(self._scalars.shared[name])

    def _shared_number(self, name: str) -> Any:
        x = self._scalars.shared[name]
        return x.item() if isinstance(x, (np.ndarray, np.generic)) else self._scalar(x)

    def _scalar(self, x: Any) -> Array:
        return self._backend.asarray(x, device=self._device)

    def _in_new_memory(self, x: Array) -> Array:
        backend, xp = self._backend, self._backend.xp
        return backend.unwrap(xp.reshape(backend.asarray(xp.reshape(x, (-1,))), tuple(x.shape)))


def _nbytes(arrays: Sequence[Array]) -> np.ndarray:
    return np.array([x.nbytes for x in arrays], np.int64)
