"""`value_and_grad`, `hvp` and `compile` over trees, on top of an adapter's flat functions."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic.backend import _probing
from agnostic.backend._arrays import (
    FLOATING,
    Array,
    describe_array,
    dtype_name,
    non_parameters,
)
from agnostic.backend._autocast import autocast_dtype
from agnostic.backend._operands import GAP, Split
from agnostic.backend._tracing import traced
from agnostic.errors import BackendError
from agnostic.tree import flatten
from agnostic.tree._internal import Tree, align, describe, filler, flattener

if TYPE_CHECKING:
    from agnostic.backend._protocol import Backend


def _parameters(backend: Backend, params: Tree) -> tuple[Split, dict[int, Any]]:
    """The parameters, with `None` for the leaves that get no gradient, and those by position."""
    split = Split(backend, params, "the parameters")
    for position, leaf in enumerate(split.leaves):
        floating = split.frame[position] is GAP and dtype_name(leaf.dtype) in FLOATING
        if not floating and leaf is not None:
            others = {at: split.leaves[at] for at in non_parameters(split.leaves, split.structure)}
            if position not in others:
                raise BackendError(
                    f"Gradients need real floating-point arrays, but {split.path(position)} is "
                    f"{describe_array(leaf)}. Make it one, or pass it as a later argument."
                )
            rest = [None if at in others else x for at, x in enumerate(split.leaves)]
            return _parameters(backend, split.structure.unflatten(rest))[0], others
    return split, {}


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
        inputs, others = _parameters(backend, params)
        args, kwargs = _wrap_arguments(backend, args, kwargs)
        seen: list[Split] = []

        def flat(arrays: list[Array]) -> list[Array]:
            result = fn(_with_leaves(backend, inputs.fill(arrays), others), *args, **kwargs)
            seen.append(Split(backend, _loss_and_aux(backend, result, has_aux), "the result"))
            return seen[-1].arrays

        if backend._attaches:
            values, grads = backend.differentiate(flat, inputs.arrays)
        else:
            values, grads = _probing.differentiate(backend, flat, inputs.arrays)
        outputs = seen[-1]
        values, grads = inputs.returned(backend, values), inputs.returned(backend, grads)
        loss, aux = outputs.fill(values)
        return ((loss, aux) if has_aux else loss), inputs.fill(grads)

    return with_gradient


def _with_leaves(backend: Backend, tree: Tree, others: dict[int, Any]) -> Tree:
    if not others:
        return tree
    leaves, structure = flatten(tree)
    for position, x in others.items():
        leaves[position] = backend.wrap(x) if backend.owns(x) else x
    return structure.unflatten(leaves)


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
    for position in non_parameters(leaves, structure):
        leaves[position] = aligned[position] = None
    for path, p, v in zip(structure.paths(), leaves, aligned, strict=True):
        if describe_array(p) != describe_array(v):
            raise BackendError(
                f"The vector must match the parameters, but at {describe(path)} it is "
                f"{describe_array(v)} and the parameter is {describe_array(p)}."
            )
    directions = Split(backend, structure.unflatten(aligned), "the vector").arrays

    def slope(params: Tree) -> Array:
        grads = Split(backend, backend.value_and_grad(fn)(params, *args)[1], "the gradient").arrays
        return sum(backend.xp.sum(g * v) for g, v in zip(grads, directions, strict=True))

    return backend.value_and_grad(slope)(params)[1]


MAX_TRACES = 64
"""Traces kept for one compiled function; beyond it the oldest is dropped."""


def _fixed(x: Any) -> Any:
    # 1 == 1.0 == True and 0.0 == -0.0, but they compute different things. And NaN != NaN.
    return repr(x) if isinstance(x, (float, complex, np.inexact)) else x


class _Trace:
    """One function, traced for one signature."""

    fill: Callable[[list[Array]], Tree]

    def __init__(self, backend: Backend, fn: Callable[..., Any], inputs: Split) -> None:
        trace = weakref.proxy(self)  # or `fn` and all that it holds would be in a cycle

        def flat(arrays: list[Array]) -> list[Array]:
            call = inputs.fill(arrays)
            outputs = Split(backend, fn(*call["args"], **call["kwargs"]), "the result")
            # An adapter that cannot replay runs this at every call: generate code only at first.
            first = not hasattr(trace, "fill")
            trace.fill = filler(outputs.structure, outputs.frame, GAP) if first else outputs.fill
            return outputs.release()

        self.backend, self.inputs = backend, inputs
        self.flatten = flattener(inputs.structure)
        self.types = list(map(type, inputs.leaves))
        self.is_array = [x is GAP for x in inputs.frame]
        self.fixed = [(at, _fixed(x)) for at, x in enumerate(inputs.frame) if x is not GAP]
        self.signatures = list(map(backend.signature, inputs.arrays))
        self.run = traced(backend, flat, inputs.release())

    def match(self, call: Tree) -> list[Array] | None:
        """The arrays of `call`, if it has this trace's signature."""
        leaves = self.flatten(call)
        if leaves is None or list(map(type, leaves)) != self.types:
            return None
        for at, value in self.fixed:
            if leaves[at] is not value and (_fixed(leaves[at]) == value) is not True:
                return None
        given = compress(leaves, self.is_array) if self.fixed else leaves
        arrays = list(map(self.backend.wrap, given) if self.backend._wraps else given)
        return arrays if list(map(self.backend.signature, arrays)) == self.signatures else None


def compile(backend: Backend, fn: Callable[..., Any]) -> Callable[..., Any]:
    traces: dict[Any, _Trace] = {}
    latest: _Trace | None = None
    lock = threading.Lock()

    @functools.wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if autocast_dtype():  # a trace holds the precision that it was made in
            return fn(*args, **kwargs)
        call, trace = {"args": args, "kwargs": kwargs}, latest
        if trace is None or (arrays := trace.match(call)) is None:
            return search(Split(backend, call, "a compiled call"))
        results = trace.run(arrays)
        return trace.fill(trace.inputs.returned(backend, results) if backend._wraps else results)

    def search(inputs: Split) -> Any:
        nonlocal latest
        arrays, fixed = inputs.arrays, [(type(x), _fixed(x)) for x in inputs.frame]
        key = (inputs.structure, *fixed, *map(backend.signature, arrays))
        try:
            trace = traces.get(key)
        except TypeError as error:
            raise BackendError(
                f"Arguments of a compiled function must be arrays or hashable ({error}). "
                "Convert the value to an array, or close over it."
            ) from None
        trace = trace or _Trace(backend, fn, inputs)
        results = inputs.returned(backend, trace.run(arrays))
        with lock:
            latest = traces[key] = trace
            if len(traces) > MAX_TRACES:
                del traces[next(iter(traces))]
        return trace.fill(results)

    return compiled
