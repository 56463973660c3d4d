"""The saved form of a ported model, which is permanent. The reader trusts nothing in it."""

from __future__ import annotations

import json
import math
import os
from typing import Any, NamedTuple

import numpy as np

from agnostic import snapshot
from agnostic._internal import check_version, printable
from agnostic.backend._internal import FLOATING, Array, describe_array, dtype_name, is_array
from agnostic.errors import AgnosticError, PortError, SnapshotError
from agnostic.port._graph._nodes import Body, DType, Frame, Graph, Node, mapped, nodes_in, parts
from agnostic.port._graph._operations import CREATING, OPERATIONS, OPERATORS
from agnostic.port._graph._sizes import SYMBOL, Size
from agnostic.tree._internal import Tree

FORMAT, VERSION = "agnostic.model", 1
MAX_BYTES, MAX_VALUES = 2**26, 2**22
"""The JSON's length, and its commas and opening brackets, which bound what parsing it costs."""
MAX_NODES, MAX_FORMULAS = 100_000, 2**19
"""The nodes of a mode, and the characters of its different sizes."""
MAX_DEPTH, MAX_LAYERS, MAX_SCANS = 32, 64, 4
"""How deep arguments, layers and scans are nested."""
MAX_NAME = 1000
"""The characters in the name of a weight, a layer or its class."""
DTYPES = ("bool", *FLOATING, *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_REPORT = {
    "shapes": dict,
    "conditions": list,
    "gap": float,
    "gradient_gap": float | None,
    "checked": list,
    "notes": list,
}


class Contents(NamedTuple):
    """All that a model is made of."""

    framework: str
    arguments: tuple[str, ...]
    """The names of those that may go by position."""
    graphs: dict[str, Graph]
    """``eval`` and, if it could be exported, ``train``, which may be the same object."""
    params: dict[str, Array]
    buffers: dict[str, Array]
    constants: dict[str, np.ndarray]
    frozen: tuple[str, ...]
    ties: dict[str, str]
    report: dict[str, Any]
    extras: dict[str, Any]


def to_tree(contents: Contents) -> Tree:
    """The tree of a model's snapshot."""
    tensors = {name: getattr(contents, name) for name in ("params", "buffers", "constants")}
    described = {k: x for k, x in contents._asdict().items() if k not in tensors}
    described["graphs"] = {mode: encoded(graph) for mode, graph in contents.graphs.items()}
    if contents.graphs.get("train") is contents.graphs["eval"]:
        described["graphs"]["train"] = "eval"
    text = np.frombuffer(json.dumps(described, separators=(",", ":")).encode(), np.uint8)
    _parsed(text, tensors)  # a model beyond the limits is refused now, and not when it is needed
    return {"format": FORMAT, "version": VERSION, "description": text, **tensors}


def encoded(graph: Graph) -> dict[str, Any]:
    """A graph as JSON values. Nodes are numbered in the order in which they are computed."""
    numbers: dict[Node, int] = {}
    scopes: dict[tuple[Frame, ...], int] = {}

    def listed(nodes: list[Node]) -> list[Any]:
        found = []
        for node in nodes:
            scope, kwargs = scopes.setdefault(node.scope, len(scopes)), node.kwargs.items()
            found.append([node.op, value(node.args), {k: value(x) for k, x in kwargs}, scope])
            numbers[node] = len(numbers)
        return found

    def value(x: Any) -> Any:
        match x:
            case Node():
                return {"node": numbers[x]}
            case Body():
                numbers.update({a: len(numbers) + at for at, a in enumerate(x.arguments)})
                return {"body": [len(x.arguments), listed(x.nodes), value(x.results)]}
            case Size():
                return {"size": x.text}
            case DType():
                return {"dtype": x.name}
            case slice():
                return {"slice": value((x.start, x.stop, x.step))}
            case tuple():
                return [value(item) for item in x]
            case list():
                return {"list": value(tuple(x))}
            case dict():
                return {"dict": value(tuple(x.items()))}
            case float() if not math.isfinite(x):
                return {"float": str(x)}
        return {"ellipsis": None} if x is ... else x

    return {
        "nodes": listed(graph.nodes),
        **{name: value(getattr(graph, name)) for name in ("inputs", "outputs", "updates")},
        "conditions": [condition.text for condition in graph.conditions],
        "scopes": list(scopes),
    }


def read(path: Any) -> Contents:
    """What a file holds, with NumPy's arrays."""
    try:
        tree = snapshot.load(path)
    except SnapshotError as error:
        raise PortError(f"Expected a file that model.save wrote. {error}") from error
    if not isinstance(tree, dict) or str(tree.get("format")) != FORMAT:
        raise PortError(
            f"Expected a file that model.save wrote, but {os.fspath(path)} holds no graph. Make "
            "one with an adapter's export_model, or with `agnostic port export`."
        )
    check_version("The model", tree.get("version"), VERSION, PortError)
    return _parsed(tree.get("description"), tree)


def _parsed(text: Any, tree: Tree) -> Contents:
    try:
        given = _description(_is(text, np.ndarray))
        params, buffers, constants = (_tensors(tree[x]) for x in ("params", "buffers", "constants"))
        graphs = {"eval": _GraphReader(tree, given["graphs"]["eval"]).graph()}
        if (train := given["graphs"].get("train")) is not None:
            graphs["train"] = (
                graphs["eval"] if train == "eval" else _GraphReader(tree, train).graph()
            )
        if len({repr(mapped(_path, graph.inputs)) for graph in graphs.values()}) > 1:
            raise ValueError("its modes have different inputs")
        frozen, ties, names = _texts(given["frozen"]), _is(given["ties"], dict), {*params, *buffers}
        if len(names) < len(params) + len(buffers) or not names.isdisjoint(ties):
            raise ValueError("two weights have one name")
        if not names.issuperset(ties.values()) or not set(buffers).issuperset(frozen):
            raise ValueError("a tied or frozen weight is missing")
        if any(not graph.updates.keys().isdisjoint(frozen) for graph in graphs.values()):
            raise ValueError("it updates a frozen weight")
        report = {name: _is(given["report"][name], kind) for name, kind in _REPORT.items()}
        _texts(report["conditions"] + report["notes"])
        report["shapes"] = {path: _is(shape, list) for path, shape in report["shapes"].items()}
        first = _is(given["framework"], str), _texts(given["arguments"]), graphs, params, buffers
        return Contents(*first, constants, frozen, ties, report, _is(given["extras"], dict))
    except (AgnosticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as e:
        fault = f"it lacks {e}" if isinstance(e, KeyError) else str(e).rstrip(".")
        raise PortError(f"The model is damaged or too large: {printable(fault[:300])}.") from e


def _description(text: np.ndarray) -> Any:
    if text.nbytes > MAX_BYTES:
        raise ValueError(f"its description has more than {MAX_BYTES:,} bytes")
    data = text.tobytes()
    if sum(map(data.count, b",[{")) > MAX_VALUES:
        raise ValueError(f"its description has more than {MAX_VALUES:,} values")
    return json.loads(data.decode())


def _path(x: Any) -> Any:
    return (x.args[0], x.args[2], len(x.args[1])) if isinstance(x, Node) else x


def _is(x: Any, kind: Any) -> Any:
    if not isinstance(x, kind):
        raise TypeError(f"expected {getattr(kind, '__name__', kind)}, but got {describe_array(x)}")
    return x


def _texts(given: Any) -> tuple[str, ...]:
    return tuple([_is(x, str) for x in _is(given, list)])


def _names(given: Any) -> tuple[str, ...]:
    if any(len(name) > MAX_NAME for name in _texts(given)):
        raise ValueError(f"a name has more than {MAX_NAME:,} characters")
    return tuple(given)


def _tensors(given: Any) -> dict[str, Array]:
    for name in _names(list(_is(given, dict))):
        if not is_array(x := given[name]) or dtype_name(x.dtype) not in DTYPES:
            raise TypeError(f"expected real numbers for {name!r}, but got {describe_array(x)}")
    return given


def _fits(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call stays among arrays of numbers, where Python would also act on other things."""
    if op == "getitem":
        return isinstance(args[0], Node) and isinstance(args[1], tuple)
    if op == "stop_gradient":
        return isinstance(args[0], Node)
    if op.removeprefix("xp.") in OPERATORS:
        return bool(nodes_in(args)) and all(isinstance(x, Node | Size | int | float) for x in args)
    if op in (*CREATING, "xp.astype") and not isinstance(kwargs.get("dtype", args[-1]), DType):
        return False
    options = [x for name, x in kwargs.items() if name != "side"]
    return op[:3] != "xp." or not any(isinstance(x, str) for x in parts((args, options)))


class _GraphReader:
    """Decodes one mode. A node can name only earlier ones, and none inside another's body."""

    def __init__(self, tree: Tree, given: dict[str, Any]) -> None:
        self._tree, self._given, self._count = tree, given, 0
        self._visible: dict[int, Node] = {}
        self._sizes: dict[str, Size] = {}
        self._characters = 0
        self._reserve(max(len(given["nodes"]), len(given["scopes"])))
        if any(len(scope) > MAX_LAYERS for scope in given["scopes"]):
            raise ValueError(f"its layers are nested more than {MAX_LAYERS} deep")
        self._scopes = [tuple(Frame(*_names(x)) for x in scope) for scope in given["scopes"]]

    def graph(self) -> Graph:
        given = self._given
        nodes = self._nodes(given["nodes"], 0)
        inputs, outputs, updates = (
            self._value(given[x], 0) for x in ("inputs", "outputs", "updates")
        )
        conditions = tuple([self._size(x) for x in _texts(given["conditions"])])
        arrays = [node for node in nodes if node.op == "input"]
        if sorted(map(id, arrays)) != sorted(map(id, nodes_in(_is(inputs, dict)))):
            raise ValueError("its inputs are not those of its nodes")
        axes = {n.text for x in arrays for n in x.args[1] if isinstance(n, Size)}
        used = {name for size in self._sizes.values() for name in size.symbols}
        if unbound := used - {x for x in axes if SYMBOL.fullmatch(x)}:
            raise ValueError(f"no input has the axis {min(unbound)}")
        for name, x in _is(updates, dict).items():
            self._tree["buffers"][name], _is(x, Node)
        for x in parts(inputs):
            _is(x, Node | str | int | float | None)
        for x in parts(outputs):
            _is(x, Node | Size | str | int | float | None)
        _texts(list(inputs))
        return Graph(nodes, inputs, outputs, updates, conditions)

    def _nodes(self, given: Any, depth: int) -> list[Node]:
        self._reserve(len(_is(given, list)))
        nodes = []
        for op, args, kwargs, scope in given:
            if op == "scan":
                count, inner, results = args[0]["body"]
                args = (self._body(count, inner, results, depth + 1), *self._value(args[1:], depth))
            elif op == "item":
                args = self._item(*args)
            else:
                args = self._value(_is(args, list), depth)
            kwargs = {name: self._value(x, depth) for name, x in kwargs.items()}
            nodes.append(Node(_is(op, str), args, kwargs, self._scopes[scope]))
            self._check(nodes[-1], depth)
            self._number(nodes[-1])
        return nodes

    def _item(self, results: Any, position: Any) -> tuple[Node, int]:
        """The one way to read a scan."""
        node = self._visible[results["node"]]
        count = len(node.args[0].results) if node.op == "scan" else MAX_NODES
        if type(position) is not int or not 0 <= position < count:
            raise ValueError(f"{node.op} has no result {str(position)[:20]}")
        return node, position

    def _size(self, text: str) -> Size:
        if text not in self._sizes:
            self._characters += len(text)
            if self._characters > MAX_FORMULAS:
                raise ValueError(f"its sizes have more than {MAX_FORMULAS:,} characters")
            self._sizes[text] = Size(text)
        return self._sizes[text]

    def _reserve(self, count: int) -> None:
        if not 0 <= count <= MAX_NODES - self._count:
            raise ValueError(f"it has more than {MAX_NODES:,} nodes")

    def _number(self, node: Node) -> None:
        self._reserve(1)
        self._visible[self._count] = node
        self._count += 1

    def _body(self, count: int, nodes: Any, results: Any, depth: int) -> Body:
        if depth > MAX_SCANS:
            raise ValueError(f"its scans are nested more than {MAX_SCANS} deep")
        self._reserve(count)
        start, arguments = self._count, tuple([Node("argument", (), {}, ()) for _ in range(count)])
        for argument in arguments:
            self._number(argument)
        body = Body(arguments, self._nodes(nodes, depth), self._value(_is(results, list), depth))
        for number in range(start, self._count):
            self._visible.pop(number, None)
        return body

    def _check(self, node: Node, depth: int) -> None:
        match node.op, node.args, sorted(node.kwargs):
            case op, args, _ if op in OPERATIONS:
                OPERATIONS[op].signature.bind(*args, **node.kwargs)
                fits = _fits(op, args, node.kwargs)
            case "scan", (body, tuple(carry), tuple(xs)), ["length", "reverse"]:
                fits = len(body.arguments) == len(carry + xs) and len(body.results) >= len(carry)
                fits = fits and all(isinstance(x, Node) for x in carry + xs + body.results)
            case "input", (str(), tuple(shape), dtype), [] if not depth:
                fits = dtype in DTYPES and all(isinstance(n, int | Size) for n in shape)
            case "weight", (str(name),), [] if not depth:
                fits = name in self._tree["params"] or name in self._tree["buffers"]
            case "constant", (str(name),), [] if not depth:
                fits = name in self._tree["constants"]
            case "key", (), [] if not depth:
                fits = True
            case _:
                raise ValueError(f"this release has no operation {node.op!r} with such arguments")
        if not fits:
            raise ValueError(f"the arguments of {node.op} are wrong")

    def _value(self, x: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"its arguments are nested more than {MAX_DEPTH} deep")
        if isinstance(x, list):
            return tuple([self._value(item, depth + 1) for item in x])
        if isinstance(x, int) and x.bit_length() > 64:
            raise ValueError("an integer has more than 64 bits")
        if not isinstance(x, dict):
            return x
        match list(x.items()):
            case [("node", int(number))] if number in self._visible:
                if self._visible[number].op != "scan":
                    return self._visible[number]
            case [("size", str(text))]:
                return self._size(text)
            case [("dtype", name)] if name in DTYPES:
                return DType(name)
            case [("slice", [_, _, _] as bounds)]:
                return slice(*[_is(n, int | Size | None) for n in self._value(bounds, depth)])
            case [("list", list(items))]:
                return list(self._value(items, depth))
            case [("dict", list(pairs))]:
                return {_is(key, str | int): item for key, item in self._value(pairs, depth)}
            case [("float", "inf" | "-inf" | "nan" as text)]:
                return float(text)
            case [("ellipsis", None)]:
                return ...
        raise ValueError(f"{str(x)[:80]} is no argument")
