"""Tracing a model: at fixed shapes to run it, and at free ones to make its graph."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from agnostic._internal import digest
from agnostic.backend._internal import is_array
from agnostic.errors import PortError
from agnostic.extend import Tree
from agnostic.port._internal import DTYPES, Builder, Free, Inputs, Weights, noted, refusal
from agnostic.tree import flatten, to_paths
from agnostic.tree._internal import describe_all
from agnostic_jax._export._calls import PureCall
from agnostic_jax._export._layers import NEEDS_VALUES, LayerWatch
from agnostic_jax._export._lowering import JaxprLowering
from agnostic_jax._export._random import first_key, steadied
from agnostic_jax._export._shapes import FreeAxes, size_of
from agnostic_jax._export._substitutes import substituted
from agnostic_jax._flax import stored
from agnostic_jax._internals import core, dce_jaxpr

Shapes = Mapping[str, tuple[Any, ...]]
REGISTER = (
    "To register a primitive, or a function under jax.jit or with a custom derivative, compute it "
    "with others of JAX: export_model(..., operations={'name': function}). "
    "Write a branch on values with jnp.where, and a loop with lax.scan."
)


class _Traced(NamedTuple):
    jaxpr: Any
    """From the weights, the arrays among the inputs and a key, to those among the outputs and the
    weights after the call."""
    outputs: Callable[[list[Any]], Tree]
    """Puts arrays in their places."""
    watch: LayerWatch


class Tracing:
    """The two functions that the core asks of an adapter."""

    def __init__(self, call: PureCall, operations: Mapping[str, Callable[..., Any]]) -> None:
        self._call, self._operations, self._weights = call, operations, call.variables.arrays
        self._fixed: dict[Any, _Traced] = {}
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def run(
        self, params: Weights, buffers: Weights, inputs: Inputs, train: bool
    ) -> tuple[Tree, Weights]:
        """The source, compiled by JAX, with steady draws."""
        weights, key = params | buffers, jax.random.key(0)
        try:
            traced = self._at_example(inputs, train)
        except NEEDS_VALUES:  # `trace` will list the places
            outputs, after = self._call(weights, inputs, train, key, LayerWatch())
            return outputs, {name: after[name] for name in buffers}
        if (meaning := _meaning(traced.jaxpr)) not in self._compiled:
            function = core.jaxpr_as_fun(steadied(traced.jaxpr, [True]))
            self._compiled[meaning] = jax.jit(function)
        arrays = *map(weights.__getitem__, self._weights), *_arrays(inputs).values()
        results = self._compiled[meaning](*arrays, key)
        outputs, after = self._split(results)
        return traced.outputs(outputs), {name: after[name] for name in buffers}

    def trace(self, g: Builder, inputs: Inputs, train: bool, free: Free) -> tuple[Tree, Weights]:
        """Emit the model with `g`."""
        shapes = {path: x.shape for path, x in _arrays(inputs).items()}
        try:
            fixed = self._at_example(inputs, train)
        except NEEDS_VALUES:
            raise self._branches(inputs, shapes, train) from None
        if not train:
            self._check_modes(g, fixed, inputs)
        with substituted():
            found = FreeAxes(shapes, free, lambda x: self._traced(inputs, x, train)).traced()
        for condition in found.conditions:
            g.require(condition)
        results = self._emit(g, found.result, inputs, found.shapes)
        if problems := g.problems.lines():
            self._emit(trial := Builder(), fixed, inputs, shapes)
            if not trial.problems.lines():
                raise NotImplementedError("; ".join(problems))  # so fewer axes will do
        return results

    def uses_half(self) -> bool:
        """Whether evaluation computes in half precision somewhere, if it can be traced."""
        with contextlib.suppress(Exception):  # which the core will report
            return bool(
                re.search(r"\bb?f16\[", str(self._at_example(self._call.inputs, False).jaxpr))
            )
        return False

    def _at_example(self, inputs: Inputs, train: bool) -> _Traced:
        shapes = {path: x.shape for path, x in _arrays(inputs).items()}
        if (case := (train, *shapes.values())) not in self._fixed:
            try:
                self._fixed[case] = self._traced(inputs, shapes, train)
            except NameError as error:
                if "unbound axis name" not in str(error):
                    raise
                raise PortError(
                    "A layer reduces over a batch, so pass one, and in_axes=0."
                ) from error
        return self._fixed[case]

    def _traced(self, inputs: Inputs, shapes: Shapes, train: bool, watch: Any = None) -> _Traced:
        watch, (leaves, structure) = watch or LayerWatch(), flatten(inputs)
        seen: list[Any] = []

        def flat(weights: list[Any], arrays: list[Any], key: Any) -> list[Any]:
            given = structure.unflatten(_in_place_of_arrays(leaves, arrays))
            named = dict(zip(self._weights, weights, strict=True))
            outputs, after = self._call(named, given, train, key, watch)
            if changed := after.keys() ^ named.keys():
                raise PortError(
                    f"The call creates or removes the variables {describe_all(sorted(changed))}. "
                    "Call the model once before the export."
                )
            seen[:] = flatten(outputs)
            return [*filter(is_array, seen[0]), *map(after.__getitem__, named)]

        def outputs(arrays: list[Any]) -> Tree:
            return seen[1].unflatten(_in_place_of_arrays(list(map(size_of, seen[0])), arrays))

        abstract = [jax.ShapeDtypeStruct(shapes[k], x.dtype) for k, x in _arrays(inputs).items()]
        weights = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._weights.values()]
        return _Traced(jax.make_jaxpr(flat)(weights, abstract, jax.random.key(0)), outputs, watch)

    def _split(self, results: list[Any]) -> tuple[list[Any], Weights]:
        count = len(results) - len(self._weights)
        return results[:count], dict(zip(self._weights, results[count:], strict=True))

    def _emit(
        self, g: Builder, traced: _Traced, inputs: Inputs, shapes: Shapes
    ) -> tuple[Tree, Weights]:
        weights = {k: noted(g.weight(k), x.shape, x.dtype.name) for k, x in self._weights.items()}
        arrays = [
            g.input(path, tuple(map(size_of, shapes[path])), x.dtype.name)
            for path, x in _arrays(inputs).items()
        ]
        operands = [*weights.values(), *arrays, first_key(g)]
        outputs, after = self._split(
            JaxprLowering(g, self._operations).emit(traced.jaxpr, operands)
        )
        updates = {name: x for name, x in after.items() if x is not weights[name]}
        for name in updates.keys() & self._call.variables.parameters:
            g.problems.add("a parameter that the call writes to", name)
        for x in outputs:
            if x.dtype not in DTYPES and not g.problems.lines():
                g.unsupported("an output of complex numbers, random keys or random bits")
        return traced.outputs(outputs), updates

    def _branches(self, inputs: Inputs, shapes: Shapes, train: bool) -> PortError:
        """The error for a model that asks for values, with all else that stands in the way."""
        watch, g = LayerWatch(), Builder()
        try:
            with watch.branching():
                traced = self._traced(inputs, shapes, train, watch)
        except Exception as error:  # which may come of a branch that no input takes
            watch.stopped_by(error)
        else:
            self._emit(g, traced, inputs, shapes)
        problems = [*watch.branches.lines(), *g.problems.lines()]
        return refusal("The model cannot be exported:", problems, REGISTER)

    def _check_modes(self, g: Builder, evaluation: _Traced, inputs: Inputs) -> None:
        """Say so if nothing tells the model its mode, and refuse that if a layer has one."""
        call, layers = self._call, evaluation.watch.linen
        if held := call.variables.held_back:
            g.notes.append(f"In training, {describe_all(held)} stay in evaluation mode, as now.")
        if not call.variables.arrays and evaluation.jaxpr.consts:
            g.notes.append(
                "Arrays that a function closes over are constants. Train them by params=."
            )
        if call.told or (call.sets_attributes and not call.flags):
            return
        with contextlib.suppress(Exception):  # the core reports a training mode that fails
            if _meaning(self._at_example(inputs, True).jaxpr) != _meaning(evaluation.jaxpr):
                return
        how = "Give the arguments that differ in training, as in training={'noisy': True}"
        if layers:
            raise refusal(
                "No argument that is known to hold the mode was found, but these layers have one:",
                [f"{path!r}: {kind}" for path, kind in layers.items()],
                f"{how}, or training={{}} if both modes are meant to be the same.",
            )
        g.notes.append(f"Training computes what evaluation does. {how}, if any do.")


def _meaning(closed: Any) -> tuple[str, ...]:
    """Equal for two traces that compute the same."""
    jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    used = {x for eqn in jaxpr.eqns for x in eqn.invars if isinstance(x, core.Var)}
    used.update(x for x in jaxpr.outvars if isinstance(x, core.Var))
    consts = {x: y for x, y in zip(jaxpr.constvars, closed.consts, strict=True) if x in used}
    values = [digest(np.asarray(stored(x))) for x in consts.values()]
    return str(jaxpr.replace(constvars=list(consts))), *values


def _arrays(inputs: Inputs) -> dict[str, Any]:
    return {path: x for path, x in to_paths(inputs).items() if is_array(x)}


def _in_place_of_arrays(leaves: list[Any], arrays: list[Any]) -> list[Any]:
    remaining = iter(arrays)
    return [next(remaining) if is_array(x) else x for x in leaves]
