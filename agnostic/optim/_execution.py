"""Choosing how a bound optimizer runs: fused if it can be, else compiled, else call by call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import (
    Array,
    Leaf,
    LeavesFunction,
    Slots,
    StepFunction,
    Stepper,
    StepSpec,
    compute_dtype,
    is_sharded,
    place_of,
    placed_like,
    plain_total,
)
from agnostic.errors import BackendError
from agnostic.optim._base import BaseRule
from agnostic.optim._pure import rule_compiles
from agnostic.tree import flatten
from agnostic.tree import map as tree_map

Assign = Callable[[list[Array], list[Array]], None]
"""Writes new values into parameters. If interrupted, it is called again with the same two lists."""


class Execution(str):
    """How an optimizer runs: ``"fused"``, ``"compiled"`` or ``"plain"``."""

    engine: str = ""
    """What runs the step, such as ``"numba"``."""
    reason: str | None = None
    """Why the step is not fused."""


def choose(
    backend: Backend, rule: BaseRule, spec: StepSpec, *, compile: bool, assign: Assign | None
) -> tuple[Stepper, Execution]:
    """The fastest stepper for `spec`, which is a step of `rule`."""
    if len({place_of(leaf.p) for leaf in spec.leaves}) > 1 and "cpu" in backend.devices():
        several = SeveralDevicesStepper(backend, spec, assign)
        return _labelled(several, "plain", "the parameters are on several devices")
    if not compile:
        return _labelled(CallStepper(backend, spec, assign), "plain", "compile=False was given")
    if not rule_compiles(rule):
        return _labelled(CallStepper(backend, spec, assign), "plain", "the rule reads values back")
    try:
        elementwise = all(part._elementwise for part in rule._walk())
        stepper = backend.fused_step(spec) if elementwise else backend._stacked_step(spec)
        return _labelled(stepper, "fused", None)
    except BackendError as error:
        reason = str(error)
    if backend.compiles_to_kernels:
        try:
            return _labelled(CompiledStepper(backend, spec, assign), "compiled", reason)
        except BackendError as error:
            reason = str(error)
    return _labelled(CallStepper(backend, spec, assign), "plain", reason)


def _labelled(stepper: Stepper, path: str, reason: str | None) -> tuple[Stepper, Execution]:
    execution = Execution(path)
    execution.engine, execution.reason = stepper.engine, reason
    return stepper, execution


class CallStepper(Stepper):
    """Runs the step's Array API calls one by one."""

    def __init__(self, backend: Backend, spec: StepSpec, assign: Assign | None) -> None:
        self.engine = backend.name
        self._backend, self._assign, self._finish = backend, assign, spec._finish
        self._leaves, self._scalars, self._validate = spec.leaves, spec.shared, spec.validate
        self._retune(spec._function)

    def _retune(self, function: StepFunction) -> None:
        self._function = self._backend._keeping_shardings(self._whole(function), self._leaves)

    def _whole(self, function: StepFunction) -> LeavesFunction:
        return partial(function, self._backend.xp, plain_total(self._backend.xp))

    def _run(self, leaves: list[Leaf], shared: Slots, hyperparams: Any) -> tuple[list[Leaf], Slots]:
        backend = self._backend
        given = [backend.wrap(x) if backend.owns(x) else x for x in hyperparams]
        if backend._wraps:  # how to wrap may depend on the device that is current
            leaves = [x._replace(state=self._wrapped(x.state)) for x in leaves]
            shared = self._wrapped(shared)
        return self._function(leaves, shared, given)

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        grads = self._validate(self.params(), grads)
        wrap, stop = self._backend.wrap, self._backend.stop_gradient
        given = [
            Leaf(leaf.path, stop(leaf.p), None if g is None else stop(wrap(g)), leaf.state)
            for leaf, g in zip(self._leaves, grads, strict=True)
        ]
        stepped, shared = self._run(given, self._scalars, hyperparams)
        moved = [i for i, leaf in enumerate(stepped) if leaf.p is not given[i].p]
        params = [stepped[index].p for index in moved]
        leaves = [x._replace(state=new.state) for x, new in zip(self._leaves, stepped, strict=True)]

        def commit() -> None:
            self._leaves, self._scalars = leaves, shared
            self._put(moved, params)

        self._finish(commit)
        if self._backend.lazy:  # else what is seldom read would keep every earlier step alive
            for x in flatten([shared, [(x.p, x.state) for x in stepped]])[0]:
                self._backend.wait(x)

    def write(self, params: list[Array]) -> None:
        placed = [self._beside(p, leaf.p) for p, leaf in zip(params, self._leaves, strict=True)]
        self._put(range(len(params)), placed)

    def _beside(self, x: Array, like: Array) -> Array:
        return x if place_of(x) == place_of(like) else self._backend.wrap(placed_like(x, like))

    def _put(self, indices: Sequence[int], params: list[Array]) -> None:
        if self._assign is not None:
            self._assign([self._leaves[index].p for index in indices], params)
        else:
            for index, p in zip(indices, params, strict=True):
                self._leaves[index] = self._leaves[index]._replace(p=p)

    def _reload(self, spec: StepSpec) -> bool:
        self._leaves, self._scalars = spec.leaves, spec.shared
        return True

    def params(self) -> list[Array]:
        return [self._backend.unwrap(leaf.p) for leaf in self._leaves]

    def state(self) -> tuple[list[Slots], Slots]:
        return [self._unwrapped(leaf.state) for leaf in self._leaves], self._shared()

    def _shared(self) -> Slots:
        return self._unwrapped(self._scalars)

    def _wrapped(self, slots: Slots) -> Slots:
        return {name: self._backend.wrap(x) for name, x in slots.items()}

    def _unwrapped(self, slots: Slots) -> Slots:
        return {name: self._backend.unwrap(x) for name, x in slots.items()}


class SeveralDevicesStepper(CallStepper):
    """Works out what the leaves share on the host, whose scalars can meet any device's arrays."""

    def _portable(self, x: Any) -> Any:
        backend = self._backend
        return backend.wrap(backend._portable(x)) if backend.owns(x) else x

    def _whole(self, function: StepFunction) -> LeavesFunction:
        xp, portable = self._backend.xp, self._portable

        def total(values: list[Array]) -> Array:
            return plain_total(xp)([portable(x) for x in values])

        return lambda leaves, *rest: function(xp, total, leaves, *tree_map(portable, rest))

    def _run(self, leaves: list[Leaf], shared: Slots, hyperparams: Any) -> tuple[list[Leaf], Slots]:
        def moved(x: Array, like: Array) -> Array:
            return self._beside(self._backend.wrap(x), like)

        stepped, new = self._function(leaves, shared, list(hyperparams))
        return [
            x._replace(p=moved(x.p, old.p), state={k: moved(y, old.p) for k, y in x.state.items()})
            for x, old in zip(stepped, leaves, strict=True)
        ], tree_map(moved, new, shared)


class CompiledStepper(CallStepper):
    """Runs the step through `Backend.compile`."""

    def _retune(self, function: StepFunction) -> None:
        backend, whole = self._backend, self._whole(function)
        kept = backend._keeping_shardings(whole, self._leaves, compile=True)
        self._function = backend.compile(whole) if kept is whole else kept

    def __init__(self, backend: Backend, spec: StepSpec, assign: Assign | None) -> None:
        if len({backend.device_of(leaf.p) for leaf in spec.leaves}) > 1:
            raise BackendError("the parameters are on several devices")
        super().__init__(backend, spec, assign)
        self._dtype = np.dtype(compute_dtype([leaf.p for leaf in spec.leaves])).type
        self._device = backend.device_of(spec.leaves[0].p)
        self._array: Callable[[Any], Array] = partial(backend.asarray, device=self._device)
        if is_sharded(first := spec.leaves[0].p):
            self._array = partial(placed_like, like=placed_like(self._dtype(0), first))
        elif assign is None and not backend._tracing():
            self._leaves, self._scalars = tree_map(self._pinned, (spec.leaves, spec.shared))
        # The step is pure, so a trial changes nothing, and shows now whether it can be traced.
        trial = [Leaf(leaf.path, leaf.p, leaf.p, leaf.state) for leaf in self._leaves]
        self._run(trial, self._scalars, [1.0] * spec.n_hyperparams)

    def _pinned(self, x: Any) -> Any:
        """`x` tied to its device, as a result will be. Else the second step would compile anew."""
        if getattr(x, "committed", True):
            return x
        return self._backend.asarray(x, device=self._device, copy=False)

    def _run(self, leaves: list[Leaf], shared: Slots, hyperparams: Any) -> tuple[list[Leaf], Slots]:
        backend = self._backend
        arrays = [x if backend.owns(x) else self._array(self._dtype(x)) for x in hyperparams]
        return self._function(leaves, shared, [backend.wrap(x) for x in arrays])
