"""Tracing a Keras model with unknown lengths, and lowering the trace until its axes are settled."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from agnostic import tree
from agnostic.port._internal import Builder, Frame, Free, Inputs, Size, noted, symbol
from agnostic_tensorflow._export import _rules  # noqa: F401
from agnostic_tensorflow._export._layers import Call, intercepted, marking
from agnostic_tensorflow._export._lowering import MISSING, GraphLowering, TraceMarks
from agnostic_tensorflow._export._reference import KerasFunction
from agnostic_tensorflow._export._values import ComplexPair, HostTensor, LookupTable, VariableState

_ON_VALUES = "Python control flow that depends on values"


class KerasTrace:
    """One mode of a model, as a TensorFlow graph in which the `free` axes are unknown."""

    def __init__(
        self,
        source: KerasFunction,
        own: Mapping[str, Call],
        inputs: Inputs,
        train: bool,
        free: Free,
    ) -> None:
        self._source, self._own, self._marks = source, own, TraceMarks()
        self._arrays = {path: x for path, x in tree.to_paths(inputs).items() if tf.is_tensor(x)}
        self._shapes: dict[str, list[Any]] = {}
        self._example: dict[str, int] = {}
        for path, x in self._arrays.items():
            self._shapes[path] = list(x.shape)
            for axis in free[path]:
                name = symbol(path, axis)
                while name.text in self._example:  # paths that differ only in punctuation
                    name = Size(f"{name}_{axis}")
                self._shapes[path][axis], self._example[name.text] = name, x.shape[axis]
        self._branching: list[Frame] = []
        try:
            self._trace(inputs, train)
        except Exception as error:
            if self._example or not _reads_a_value(error):  # the branch may be on a size
                raise ValueError(re.sub(r"\x1b\[[0-9]+m", "", str(error))) from error  # less colour
            self._trace_past_branches(inputs, train)

    def lowered(self, g: Builder, params: Any) -> tuple[Any, dict[str, Any]]:
        """The outputs and the changed buffers, as nodes of `g`."""
        for frame in self._branching:
            g.scope = (frame,)
            g.unsupported(_ON_VALUES)
        g.scope = ()
        while bound := self._pass(Builder(), params)[0]:
            for shape in self._shapes.values():
                shape[:] = [bound.get(str(n), n) for n in shape]
        return self._pass(g, params)[1:]

    def _trace(self, inputs: Inputs, train: bool) -> None:
        leaves, structure = tree.flatten(inputs)

        def call(*tensors: Any) -> list[Any]:
            given = dict(zip(self._arrays, tensors, strict=True))
            arguments = [
                given.get(path, x) for path, x in zip(structure.paths(), leaves, strict=True)
            ]
            self._outputs = self._source.call(structure.unflatten(arguments), train)
            return [x for x in tree.leaves(self._outputs) if tf.is_tensor(x)]

        specs = [
            tf.TensorSpec([n if isinstance(n, int) else None for n in self._shapes[path]], x.dtype)
            for path, x in self._arrays.items()
        ]
        with marking(self._source.model, self._marks, self._own):
            self._concrete = tf.function(call, autograph=False).get_concrete_function(*specs)

    def _trace_past_branches(self, inputs: Inputs, train: bool) -> None:
        """Find every layer that reads a value, by standing in for the results of each."""
        results: dict[int, Any] = {}

        def noting(path: str, layer: Any, call: Call) -> Call:
            def keep(*args: Any, **kwargs: Any) -> Any:
                results[id(layer)] = call(*args, **kwargs)
                return results[id(layer)]

            return keep

        def standing_in(path: str, layer: Any, call: Call) -> Call:
            def attempt(*args: Any, **kwargs: Any) -> Any:
                try:
                    return call(*args, **kwargs)
                except Exception as error:
                    if not _reads_a_value(error):
                        raise
                self._branching.append(Frame(path, type(layer).__name__))
                return tf.nest.map_structure(_unknown, results[id(layer)])

            return attempt

        with self._source.restoring({}), intercepted(self._source.model, noting):
            self._source.call(inputs, train)
        with intercepted(self._source.model, standing_in):
            self._trace(inputs, train)

    def _pass(self, g: Builder, params: Any) -> tuple[dict[str, Any], Any, dict[str, Any]]:
        t = GraphLowering(g, self._example, self._marks, self._own)
        t.frozen = not self._source.model.trainable
        inputs = [
            g.input(path, self._shapes[path], x.dtype.name) for path, x in self._arrays.items()
        ]
        captured = self._captured(g, params)
        found = iter(t.call(self._concrete.graph, [*inputs, *captured]))
        if t.needs_values and any(isinstance(n, Size) for x in inputs for n in x.shape):
            raise ValueError(f"{t.needs_values[0]}, or on a free axis")

        def node(x: Any) -> Any:
            if isinstance(x, ComplexPair):
                return g.unsupported("a complex output")
            return None if x is MISSING else t.node(x)

        outputs = tree.map(lambda x: node(next(found)) if tf.is_tensor(x) else x, self._outputs)
        written = [x for x in captured if isinstance(x, VariableState) and x.written]
        return t.lengths.bound, outputs, {x.name: node(x.value) for x in written}

    def _captured(self, g: Builder, params: Any) -> list[Any]:
        """What stands for each variable and constant that the trace closes over."""
        weights = {id(x.value.handle): name for name, x in self._source.variables.items()}
        metrics = {id(x.value.handle) for x in self._source.model.metrics_variables}
        variables = {id(x.handle): x for x in self._concrete.graph.variables}

        def value(tensor: Any) -> Any:
            if tensor.dtype != tf.resource:
                return HostTensor(np.asarray(tensor.numpy()), tensor.dtype.name)
            if (x := variables.get(id(tensor))) is None:
                return LookupTable(tensor)
            if (name := weights.get(id(tensor))) is not None:
                read = noted(g.weight(name), tuple(x.shape), x.dtype.name)
                return VariableState(name, "parameter" if name in params else "buffer", read)
            if "seed_generator_state" in x.name or id(tensor) in metrics:
                return VariableState(x.name, "metric" if id(tensor) in metrics else "seed")
            return VariableState(x.name, "outside", value(x.read_value()))

        return list(map(value, self._concrete.captured_inputs))


def _reads_a_value(error: Exception) -> bool:
    """Whether this is what ``if x``, ``x.numpy()`` or ``int(x)`` raise in a trace."""
    symbolic = re.search("SymbolicTensor|symbolic tf.Tensor", str(error))
    return isinstance(error, tf.errors.OperatorNotAllowedInGraphError) or bool(symbolic)


def _unknown(x: Any) -> Any:
    return tf.raw_ops.FakeParam(dtype=x.dtype, shape=x.shape) if tf.is_tensor(x) else x
