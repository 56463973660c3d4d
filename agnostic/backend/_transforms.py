"""`value_and_grad`, `hvp` and `compile` over trees, on top of an adapter's flat versions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic.backend._arrays import FLOATING, Array, describe_array, dtype_name, is_array
from agnostic.backend._registry import backend_of
from agnostic.errors import BackendError
from agnostic.tree._path import describe
from agnostic.tree._structure import Structure, Tree, align, flatten

if TYPE_CHECKING:
    from agnostic.backend._protocol import Backend

MAX_TRACES = 64
"""Traces kept for one compiled function; beyond it the oldest is dropped."""

_ARRAY = object()


def branch_error() -> BackendError:
    """The error for reading a traced value, worded the same on every backend."""
    return BackendError(
        "A compiled function cannot branch on an array's value or read it as a Python number, "
        "because the result would be frozen at the first call. Use xp.where, return the value, or "
        "run without compiling (compile=False)."
    )


class _Split:
    """A tree split into its wrapped arrays and the frame that is left without them."""

    def __init__(self, backend: Backend, tree: Tree, what: str) -> None:
        self.frame, self.structure = flatten(tree)
        self.arrays: list[Array] = []
        self.wrapped = False
        for position, leaf in enumerate(self.frame):
            if backend.owns(leaf):
                self.wrapped = self.wrapped or backend.is_wrapped(leaf)
                self.arrays.append(backend.wrap(leaf))
                self.frame[position] = _ARRAY
            elif is_array(leaf) and not isinstance(leaf, np.generic):
                raise BackendError(
                    f"Expected {backend.name} arrays in {what}, but {self.path(position)} is a "
                    f"{backend_of(leaf).name} array. Use ag.convert(tree, {backend.name!r})."
                )

    def path(self, position: int) -> str:
        return describe(self.structure.paths()[position])


def _fill(structure: Structure, frame: Sequence[Any], arrays: Sequence[Array]) -> Tree:
    source = iter(arrays)
    return structure.unflatten([next(source) if leaf is _ARRAY else leaf for leaf in frame])


def _returned(backend: Backend, arrays: list[Array], wrapped: bool) -> list[Array]:
    """Results are wrapped when arguments were, so that nested calls stay portable."""
    return arrays if wrapped else [backend.unwrap(x) for x in arrays]


def _parameters(backend: Backend, params: Tree) -> _Split:
    split = _Split(backend, params, "the parameters")
    for position, leaf in enumerate(flatten(params)[0]):
        floating = split.frame[position] is _ARRAY and dtype_name(leaf.dtype) in FLOATING
        if not floating and leaf is not None:
            raise BackendError(
                f"Gradients need real floating-point arrays, but {split.path(position)} is "
                f"{describe_array(leaf)}. Make it one, or pass it as a later argument."
            )
    return split


def _loss_and_aux(backend: Backend, result: Any, has_aux: bool) -> tuple[Array, Tree]:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise BackendError(
            f"With has_aux=True the function must return (loss, aux), not {describe_array(result)}."
        )
    loss, aux = result if has_aux else (result, None)
    if not backend.owns(loss) or tuple(loss.shape) != () or dtype_name(loss.dtype) not in FLOATING:
        fix = "Pass has_aux=True" if isinstance(loss, tuple) else "Reduce it with xp.sum or xp.mean"
        raise BackendError(
            f"The loss must be a floating-point scalar array of {backend.name}, but it is "
            f"{describe_array(loss)}. {fix}."
        )
    return loss, aux


def value_and_grad(backend: Backend, fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def with_gradient(params: Tree, *args: Any, **kwargs: Any) -> Any:
        inputs = _parameters(backend, params)
        args, kwargs = _wrap_arguments(backend, args, kwargs)
        seen: list[_Split] = []

        def flat(arrays: list[Array]) -> list[Array]:
            result = fn(_fill(inputs.structure, inputs.frame, arrays), *args, **kwargs)
            seen.append(_Split(backend, _loss_and_aux(backend, result, has_aux), "the result"))
            return seen[-1].arrays

        values, grads = backend.differentiate(flat, inputs.arrays)
        outputs = seen[-1]
        values, grads = (_returned(backend, x, inputs.wrapped) for x in (values, grads))
        loss, aux = _fill(outputs.structure, outputs.frame, values)
        return ((loss, aux) if has_aux else loss), _fill(inputs.structure, inputs.frame, grads)

    return with_gradient


def _wrap_arguments(backend: Backend, args: Any, kwargs: Any) -> Any:
    """Arguments with their arrays wrapped. One that needs no change is passed on as it is."""

    def wrap(argument: Tree) -> Tree:
        leaves, structure = flatten(argument)
        wrapped = [backend.wrap(x) if backend.owns(x) else x for x in leaves]
        unchanged = all(new is old for new, old in zip(wrapped, leaves, strict=True))
        return argument if unchanged else structure.unflatten(wrapped)

    return [wrap(x) for x in args], {name: wrap(x) for name, x in kwargs.items()}


def hvp(backend: Backend, fn: Callable[..., Any], params: Tree, vector: Tree, args: Any) -> Tree:
    leaves, structure = flatten(params)
    aligned = align(structure, vector)
    for path, p, v in zip(structure.paths(), leaves, aligned, strict=True):
        if describe_array(p) != describe_array(v):
            raise BackendError(
                f"The vector must match the parameters, but at {describe(path)} it is "
                f"{describe_array(v)} and the parameter is {describe_array(p)}."
            )
    directions = _Split(backend, structure.unflatten(aligned), "the vector").arrays

    def slope(params: Tree) -> Array:
        grads = _Split(backend, backend.value_and_grad(fn)(params, *args)[1], "the gradient").arrays
        return sum(backend.xp.sum(g * v) for g, v in zip(grads, directions, strict=True))

    return backend.value_and_grad(slope)(params)[1]


class _Trace:
    """One function, traced for one signature."""

    def __init__(self, backend: Backend, fn: Callable[..., Any], inputs: _Split) -> None:
        structure, frame = inputs.structure, inputs.frame

        def flat(arrays: list[Array]) -> list[Array]:
            call = _fill(structure, frame, arrays)
            outputs = _Split(backend, fn(*call["args"], **call["kwargs"]), "the result")
            self.structure, self.frame = outputs.structure, outputs.frame
            return outputs.arrays

        self.run = backend.trace(flat, inputs.arrays)


def compile(backend: Backend, fn: Callable[..., Any]) -> Callable[..., Any]:
    traces: dict[Any, _Trace] = {}

    @functools.wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        inputs = _Split(backend, {"args": args, "kwargs": kwargs}, "a compiled call")
        # 1 == 1.0 == True and 0.0 == -0.0, but they compute different things.
        fixed = [(type(x), repr(x) if isinstance(x, float) else x) for x in inputs.frame]
        key = (inputs.structure, *fixed, *map(backend.signature, inputs.arrays))
        try:
            trace = traces.get(key)
        except TypeError as error:
            raise BackendError(
                f"Arguments of a compiled function must be arrays or hashable ({error}). "
                "Convert the value to an array, or close over it."
            ) from None
        if trace is None:
            trace = _Trace(backend, fn, inputs)
        results = trace.run(inputs.arrays)
        if traces.setdefault(key, trace) is trace and len(traces) > MAX_TRACES:
            traces.pop(next(iter(traces)), None)
        return _fill(trace.structure, trace.frame, _returned(backend, results, inputs.wrapped))

    return compiled
