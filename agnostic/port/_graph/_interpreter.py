"""Running a graph on any backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnostic._internal import printable
from agnostic.backend import Backend
from agnostic.backend._internal import Array
from agnostic.errors import AgnosticError, PortError
from agnostic.port._graph._nodes import LEAVES, Body, DType, Graph, Node, mapped
from agnostic.port._graph._operations import CREATING, OPERATIONS
from agnostic.port._graph._sizes import Size
from agnostic.tree._internal import Tree

Values = dict[Node, Any]
Functions = Mapping[str, Callable[..., Any]]
FUNCTIONS: Functions = {name: operation.function for name, operation in OPERATIONS.items()}


@dataclass
class Interpreter:
    """One call of a model. All arrays in and out are wrapped."""

    backend: Backend
    device: Any
    sizes: Mapping[str, int]
    leaf: Callable[[Node], Array]
    functions: Functions

    def run(self, graph: Graph) -> tuple[Tree, dict[str, Array]]:
        """The outputs, and the buffers that change."""
        values: Values = {}
        # Models take log(0) and then mask it, of which only NumPy would warn.
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                values[node] = self._call(node, values)
                for spent in graph.last_uses.get(node, ()):
                    values.pop(spent, None)
        return mapped(functools.partial(self._value, values), (graph.outputs, graph.updates))

    def _value(self, values: Values, x: Any) -> Any:
        if isinstance(x, Node):
            return values[x]
        if isinstance(x, Size):
            return x.value(self.sizes)
        if isinstance(x, DType):
            return self.backend.native_dtype(self.backend.stored_dtype(x.name))
        return x

    def _call(self, node: Node, values: Values) -> Any:
        if node.op in LEAVES:
            return self.leaf(node)
        args, kwargs = mapped(functools.partial(self._value, values), (node.args, node.kwargs))
        if node.op in CREATING:
            kwargs["device"] = self.device
        try:
            if node.op == "scan":
                return self._scan(values, *args, **kwargs)
            return self.functions[node.op](self.backend, *args, **kwargs)
        except AgnosticError as error:
            error.add_note(f"That was in {_place(node)}.")
            raise
        except Exception as error:
            raise PortError(
                f"On {self.backend.name}, {_place(node)} failed: {type(error).__name__}: {error}"
            ) from error

    def _scan(self, outer: Values, body: Body, carry: Any, xs: Any, **options: Any) -> Any:
        def step(carry: tuple[Array, ...], x: tuple[Array, ...]) -> tuple[Tree, Tree]:
            values = {**outer, **dict(zip(body.arguments, (*carry, *x), strict=True))}
            for node in body.nodes:
                values[node] = self._call(node, values)
            results = tuple([values[node] for node in body.results])
            return results[: len(carry)], results[len(carry) :]

        last, stacked = self.backend.scan(step, carry, xs, **options)
        return tuple([self.backend.wrap(x) for x in (*last, *stacked)])


def _place(node: Node) -> str:
    return printable(f"{node.op} of layer {node.layer!r}" if node.layer else node.op)
