"""The statements of one graph, tidied in ways that change no number."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from agnostic.port._graph._nodes import LEAVES, Graph, Node, mapped, nodes_in
from agnostic.port._graph._operations import OPERATIONS
from agnostic.port._graph._source._hints import give_hints
from agnostic.port._graph._source._shapes import shape_of
from agnostic.port._graph._source._statements import Block, Statement, Table, Variable

_SEVERAL = {
    "nn.gru": ("ys", "state"),
    "nn.lstm": ("ys", "state"),
    "nn.batch_norm": ("x", "mean", "var"),
    "special.top_k": ("values", "indices"),
}
_PER_AXIS = ("kernel_size", "stride", "padding", "output_padding", "dilation")


def lowered(graph: Graph, shapes: Mapping[Any, Any], *, fuse: bool) -> Block:
    """`graph`, whose weights have `shapes`. With `fuse`, a dropout and its draw become one."""
    updates = {k: x.args[0] if x.op == "stop_gradient" else x for k, x in graph.updates.items()}
    block = _Lowering(dataclasses.replace(graph, updates=updates).pruned(), shapes, fuse).block()
    give_hints(block)
    return block


class _Lowering:
    def __init__(self, graph: Graph, shapes: Mapping[Any, Any], fuse: bool) -> None:
        self._graph, self._shapes, self._fuse, self._draws = graph, shapes, fuse, 0
        self._variables: dict[Node, Variable] = {}
        self._statements: list[Statement] = []
        self._widened: dict[Variable, Any] = {}
        self._absorbed: set[Variable] = set()
        self._updates: dict[Node, list[str]] = defaultdict(list)
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for name, node in graph.updates.items():
            self._updates[node].append(name)
        for node in nodes_in((graph.outputs, graph.updates)):
            self._readers[node].append(Node("output", (), {}, ()))
        for node in graph.walk():
            results = node.args[0].results if node.op == "scan" else ()
            for x in nodes_in((node.args, node.kwargs, results)):
                self._readers[x].append(node)

    def block(self) -> Block:
        inputs = nodes_in(self._graph.inputs)
        for node in inputs:
            self._variables[node] = Variable(node.args[0], shape=shape_of("input", node.args, {}))
        return self._block(inputs, self._graph.nodes, self._graph.outputs, ())

    def _block(self, arguments: Any, nodes: list[Node], results: Any, scope: Any) -> Block:
        outer, self._statements = self._statements, []
        ranges: dict[str, Node] = {}  # the running layer's: a mask takes several equal ones
        running = scope
        for node in nodes:
            if node.op not in LEAVES and node.scope != running:
                running, ranges = node.scope, {}
            if node.op == "xp.arange" and not nodes_in((node.args, node.kwargs)):
                first = ranges.setdefault(repr((node.args, node.kwargs)), node)
                if first is not node:
                    self._variables[node] = self._variables[first]
            if node not in self._variables and node.op not in LEAVES and not self._sinks(node):
                self._lower(node)
            for name in self._updates.get(node, ()):
                args = name, self._value(node, node.scope)
                self._statements.append(Statement("update", args, scope=node.scope))
        results = self._value(results, scope)
        statements = [x for x in self._statements if self._absorbed.isdisjoint(x.results)]
        self._statements = outer
        return Block(tuple([self._variables[x] for x in arguments]), statements, results)

    def _value(self, x: Any, scope: Any) -> Any:
        """An argument. Weights, constants and derived keys are made where they are used."""

        def variable(x: Any) -> Any:
            if not isinstance(x, Node):
                return x
            if x in self._variables:
                return self._variables[x]
            args = (Table(*x.args),) if x.op == "constant" else x.args
            if x.op == "random.fold":
                pieces, key = list[Any](), x
                while self._sinks(key):
                    pieces[:0], key = key.args[1:], key.args[0]
                args = variable(key), *pieces
            hint = (
                re.split(r"[./]", x.args[0])[-1]
                if x.op == "weight"
                else x.op.replace("random.fold", "key")
            )
            result = Variable(hint, shape=self._shapes.get((x.op, *x.args[:1])))
            self._statements.append(Statement(x.op, args, {}, (result,), scope=scope))
            return result

        return mapped(variable, x)

    def _sinks(self, node: Node) -> bool:
        """Whether it derives a key from another for one reader, and so is best written there."""
        return (
            node.op == "random.fold"
            and nodes_in((node.args, node.kwargs)) == list(node.args[:1])
            and bool(node.args)
            and node.args[0].op != "key"
            and len(self._readers[node]) == 1
        )

    def _lower(self, node: Node) -> None:
        op, (args, kwargs), block = node.op, _bound(node), None
        if op == "scan":
            body, carry, xs = args
            hints = ["carry"] * len(carry) + ["x"] * len(xs)
            self._variables.update(zip(body.arguments, map(Variable, hints), strict=True))
            block = self._block(body.arguments, body.nodes, body.results, node.scope)
            args = carry, xs
        elif op == "random.fold" and _is_draw(args):
            op, args, self._draws = "draw", (args[1] - self._draws, *args[2:]), args[1] + 1
        elif op == "nn.dropout" and self._has_own_draw(kwargs):
            self._statements.pop()
            op, args, kwargs = "dropout", (*args, kwargs["p"]), {}
        args, kwargs = self._value((args, kwargs), node.scope)
        result = Variable("", shape=shape_of(op, args, kwargs))
        if op == "getitem":
            args = args[0], _shortened(args[1], args[0].shape)
        elif op == "xp.expand_dims" and result.shape is not None:
            op, args, kwargs = "getitem", self._with_new_axis(node, args[0], kwargs["axis"]), {}
            self._widened[result] = args
        self._variables[node] = result
        statement = Statement(op, args, kwargs, (result,), scope=node.scope, block=block)
        self._statements.append(statement)
        if op == "scan":
            self._unpack(node, hints[: len(carry)] + ["ys"] * (len(body.results) - len(carry)))
        elif op in _SEVERAL and self._only_items(node, len(_SEVERAL[op])):
            self._unpack(node, _SEVERAL[op])
            if op == "nn.batch_norm" and isinstance(args[0], Variable):
                statement.results[0].shape = args[0].shape

    def _with_new_axis(self, node: Node, x: Variable, axis: int) -> tuple[Variable, Any]:
        """The arguments of ``x[:, None]``, which takes in the one before if only it reads that."""
        key: list[Any] = [slice(None)] * len(x.shape or ())
        if x in self._widened and len(self._readers[node.args[0]]) == 1:
            self._absorbed.add(x)
            x, key = self._widened[x][0], list(self._widened[x][1])
        key.insert(range(len(key) + 1)[axis], None)
        return x, tuple(key)

    def _has_own_draw(self, kwargs: dict[str, Any]) -> bool:
        """Whether a dropout's key is the plain draw just before it, which nothing else reads."""
        if not (self._fuse and self._statements and isinstance(kwargs["key"], Node)):
            return False
        last = self._statements[-1]
        return (
            (last.op, last.args, kwargs["training"]) == ("draw", (0,), True)
            and last.results[0] is self._variables.get(kwargs["key"])
            and len(self._readers[kwargs["key"]]) == 1
        )

    def _only_items(self, node: Node, count: int) -> bool:
        return all(x.op == "item" and 0 <= x.args[1] < count for x in self._readers[node])

    def _unpack(self, node: Node, hints: Any) -> None:
        """Give each result of the last statement a variable, which its items then share."""
        results = self._statements[-1].results = tuple(map(Variable, hints))
        self._variables.update({x: results[x.args[1]] for x in self._readers[node]})


def _is_draw(args: tuple[Any, ...]) -> bool:
    return len(args) > 1 and getattr(args[0], "op", None) == "key" and type(args[1]) is int


def _bound(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """One spelling for a call of `ag.nn`: its arrays by position, and every option by name."""
    if not node.op.startswith("nn."):
        return node.args, node.kwargs
    call = OPERATIONS[node.op].signature.bind(*node.args, **node.kwargs)
    call.apply_defaults()
    args, kwargs = list[Any](), {}
    for at, (name, x) in enumerate(call.arguments.items()):
        parameter = call.signature.parameters[name]
        if name in _PER_AXIS and isinstance(x, tuple) and node.op.endswith(f"{len(x)}d"):
            x = x[0] if all(type(n) is int and n == x[0] for n in x) else x
        is_weight = name in ("weight", "bias") and x is not None and at == len(args)
        by_position = parameter.default is parameter.empty or is_weight
        if by_position and parameter.kind is not parameter.KEYWORD_ONLY:
            args.append(x)
        else:
            kwargs[name] = x
    return tuple(args), kwargs


def _shortened(key: tuple[Any, ...], shape: Any) -> tuple[Any, ...]:
    """An index without a last ``...`` that stands for no axis, if the result stays an array."""
    plain = all(x is None or type(x) in (int, slice) for x in key[:-1])
    if key[-1:] == (...,) and plain and shape is not None and slice in map(type, key):
        return key[:-1] if sum(x is not None for x in key[:-1]) == len(shape) else key
    return key
