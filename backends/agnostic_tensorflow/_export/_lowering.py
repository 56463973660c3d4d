"""The walk over a TensorFlow graph, which turns each operation into calls of a `Builder`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from agnostic.port._internal import Builder, Frame, Node
from agnostic_tensorflow._export import _folding
from agnostic_tensorflow._export._emitter import ShapedBuilder
from agnostic_tensorflow._export._values import (
    ComplexPair,
    HostTensor,
    NeedsValues,
    NotLowered,
    SeedKey,
    VariableState,
    parts,
    sizes,
)
from agnostic_tensorflow._internals import get_func_graph, get_read_write_resource_inputs

Rule = Callable[..., Any]
"""``rule(t, *inputs, **attributes)`` gives the result of an operation, or a list of them. By a
keyword-only argument it may also ask for the `op`, and for `out`, the dtype of its result."""
Match = tuple[Rule, Sequence[Any]]
"""A rule for several operations at once, and the tensors that are its inputs."""

RULES: dict[str, Rule] = {}
PATTERNS: dict[str, Callable[[Any, Any], Match | None]] = {}
"""By the type of the last operation."""
MISSING: Any = object()
"""The result of what could not be lowered. The walk goes on, to find all such operations."""
MAX_CONSTANT = 2**20
"""Larger tensors are computed by the graph even if they are constant, rather than saved."""

_KEEPS_SEED = ("Cast", "FloorMod", "Identity", "StatelessRandomGetKeyCounter")
_TAKES_COMPLEX = re.compile("ComplexAbs|Identity|Imag|Real|Shape|I?FFT([23]D)?|IRFFT")
_PART_BY_PART = re.compile("ConcatV2|ExpandDims|Pad|Reshape|(Strided)?Slice|Squeeze|Transpose")


def lowers(*types: str) -> Callable[[Rule], Rule]:
    """Enter a rule in the table."""

    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(types, rule))
        return rule

    return enter


@dataclass
class TraceMarks:
    """What the names of a trace's operations stand for."""

    frames: dict[str, Frame] = field(default_factory=dict)
    """The layer of each name scope."""
    fused: dict[str, Rule] = field(default_factory=dict)
    """The rule of each `IdentityN` that holds the results and the inputs of a layer."""
    graphs: dict[str, Any] = field(default_factory=dict)
    """The branches, bodies and functions that have been read, by name."""


class GraphLowering(ShapedBuilder):
    """One pass over a trace."""

    def __init__(
        self, g: Builder, example: Mapping[str, int], marks: TraceMarks, own: Mapping[str, Any]
    ) -> None:
        super().__init__(g, example)
        self.marks, self._own = marks, own
        self.needs_values: list[str] = []
        """The problems that fewer free axes might solve."""
        self.frozen = False
        """Whether the model is for inference, so that custom gradients may be left out."""

    def call(self, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a function's graph."""
        return self.run(graph, dict(zip(names(graph.inputs), inputs, strict=True)), graph.outputs)

    def run(self, graph: Any, given: Mapping[str, Any], wanted: Sequence[Any]) -> list[Any]:
        """The values of the `wanted` tensors from those `given` by name. Variables are updated."""
        values, outer = dict(given), self.g.scope
        for op, rule, inputs in self.plan(graph, given, wanted):
            frames = [self.marks.frames.get(x) for x in re.findall(r"layer_at_[0-9]+", op.name)]
            self.g.scope = tuple(dict.fromkeys([*outer, *filter(None, frames)]))
            results = self._lowered(op, rule, [values[x.name] for x in inputs])
            values.update(zip(names(op.outputs), results, strict=False))
        self.g.scope = outer
        return [values[x.name] for x in wanted]

    def plan(
        self, graph: Any, given: Mapping[str, Any], wanted: Sequence[Any]
    ) -> list[tuple[Any, Rule | None, Sequence[Any]]]:
        """The operations that matter, in order, each with its rule and inputs."""
        needed, steps = set(names(wanted)), []
        for op in reversed(graph.get_operations()):
            used = needed.intersection(names(op.outputs)).difference(given)
            if used or self.written(op, given):
                match = PATTERNS[op.type](self, op) if op.type in PATTERNS else None
                rule, inputs = match or (RULES.get(op.type), op.inputs)
                if op.type in self._own:
                    rule, inputs = GraphLowering._substituted, op.inputs
                needed.update(names(inputs))
                steps.append((op, rule, inputs))
        return steps[::-1]

    def written(self, op: Any, given: Mapping[str, Any]) -> list[VariableState]:
        """The variables that `op` assigns to, apart from those of metrics and seeds."""
        if not any(x.dtype == tf.resource for x in op.inputs):
            return []
        written = [given.get(x.name) for x in get_read_write_resource_inputs(op)[1]]
        found = [x for x in written if isinstance(x, VariableState)]
        return sorted((x for x in found if x.kind not in ("metric", "seed")), key=lambda x: x.name)

    def subgraph(self, op: Any, attribute: str, skip: int = 0) -> Any:
        """The function in an attribute of `op`, which takes all its inputs but the first `skip`."""
        name = op.get_attr(attribute).name
        if name not in self.marks.graphs:
            self.marks.graphs[name] = get_func_graph(op, [x.shape for x in op.inputs][skip:], name)
        return self.marks.graphs[name]

    def _lowered(self, op: Any, rule: Rule | None, inputs: list[Any]) -> list[Any]:
        nested = any(x.HasField("func") for x in op.node_def.attr.values())
        try:
            if any(x is MISSING for x in inputs) and not (rule and nested):
                if rule is None:
                    raise NotLowered
                return [MISSING] * len(op.outputs)
            if not nested and any(isinstance(x, ComplexPair) for x in inputs):
                if _PART_BY_PART.fullmatch(op.type):
                    halves = zip(*map(parts, inputs), strict=True)
                    found = [self._computed(op, rule, [*x], plain=False)[0] for x in halves]
                    return [ComplexPair(*map(self.node, found))]
                if not _TAKES_COMPLEX.fullmatch(op.type):
                    raise NotLowered("of complex numbers")
            results = self._computed(
                op, rule, inputs, plain=rule is RULES.get(op.type) and not nested
            )
        except NotLowered as error:
            what = f"{op.type} {error}".strip()
            self.needs_values += [what] * isinstance(error, NeedsValues)
            self.g.unsupported(what)
            return [MISSING] * len(op.outputs)
        for x, tensor in zip(results, op.outputs, strict=False):
            if isinstance(x, Node) and tensor.shape.rank is not None:
                pairs = zip(x.shape, tensor.shape, strict=True)
                x.shape = tuple([n if m is None else self.lengths.same(n, m) for n, m in pairs])
        return results

    def _computed(self, op: Any, rule: Rule | None, inputs: list[Any], *, plain: bool) -> list[Any]:
        seeds = [x for x in inputs if isinstance(x, SeedKey)]
        if seeds and plain and not (rule and op.type.startswith("Stateless")):
            copied = (
                op.type == "Mul" and isinstance(inputs[1], HostTensor) and sizes(inputs[1]) == 1
            )
            if not copied and op.type not in _KEEPS_SEED:
                raise NotLowered("on the state of a seed generator")
            return seeds * len(op.outputs)
        numeric = all(x.dtype.is_numeric or x.dtype.is_bool for x in op.outputs)
        if plain and inputs and numeric and not op.op_def.is_stateful:
            on_host = all(isinstance(x, HostTensor) for x in inputs)
            large = any((x.shape.num_elements() or 0) > MAX_CONSTANT for x in op.outputs)
            if on_host and all(x.is_constant for x in inputs) and not (large and rule):
                return _folding.folded(op, inputs)
            if found := _folding.on_sizes(self, op, inputs):
                return found
            if on_host and rule is None:
                return self.fixed_results(op, inputs)
        if rule is None:
            raise NotLowered
        results = rule(self, *inputs, **_attributes(rule, op))
        return results if isinstance(results, list) else [results]

    def fixed_results(self, op: Any, inputs: Sequence[HostTensor]) -> list[HostTensor]:
        """The results of `op` as constants, for which the axes that they depend on are fixed."""
        arrays = [HostTensor(tf.constant(self.static(x), x.dtype).numpy(), x.dtype) for x in inputs]
        return _folding.folded(op, arrays)

    def _substituted(self, *inputs: Any, op: Any) -> list[Any]:
        """The rule for an operation that the user has written with other ones."""
        own, function = self._own, self._own[op.type]
        constants = {at: x for at, x in enumerate(inputs) if getattr(x, "is_constant", False)}

        def call(*tensors: Any) -> Any:
            given = [
                tf.constant(constants[at].values) if at in constants else x
                for at, x in enumerate(tensors)
            ]
            return tf.nest.flatten(function(*given, **_attributes(function, op)))

        shapes = [[n if isinstance(n, int) else None for n in x.shape] for x in inputs]
        specs = map(tf.TensorSpec, shapes, [x.dtype for x in inputs])
        concrete = tf.function(call, autograph=False).get_concrete_function(*specs)
        captured = [HostTensor(np.asarray(x), x.dtype.name) for x in concrete.captured_inputs]
        self._own = {
            name: x for name, x in own.items() if name != op.type
        }  # it may use the original
        results = self.call(concrete.graph, [*inputs, *captured])
        self._own = own
        return results


def names(tensors: Sequence[Any]) -> list[str]:
    """A tensor's name is its key within its graph."""
    return [x.name for x in tensors]


def _attributes(rule: Rule, op: Any) -> dict[str, Any]:
    def value(name: str) -> Any:
        if name in ("op", "out"):
            return op if name == "op" else op.outputs[0].dtype.name
        found = op.get_attr(name)
        return found.decode() if isinstance(found, bytes) else found

    known = {"op", "out", *op.node_def.attr}
    asked = inspect.signature(rule).parameters.values()
    return {x.name: value(x.name) for x in asked if x.kind is x.KEYWORD_ONLY and x.name in known}
