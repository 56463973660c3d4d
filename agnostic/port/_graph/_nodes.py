"""Nodes and graphs, and the `Builder` with which exporters and the reader make them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from agnostic._internal import digest
from agnostic.backend._internal import dtype_name
from agnostic.port._findings import Remarks
from agnostic.port._graph._operations import OPERATIONS
from agnostic.port._graph._sizes import Size
from agnostic.tree._internal import Tree

LEAVES = ("input", "weight", "constant", "key", "argument")
"""``input(path, shape, dtype)``, ``weight(name)``, ``constant(name)``, the call's random ``key``,
and an ``argument`` of a scan's body."""


@dataclass(frozen=True)
class DType:
    """A dtype as an argument. A backend without 64-bit types takes the 32-bit one."""

    name: str


class Frame(NamedTuple):
    """A layer whose code is running."""

    path: str
    kind: str


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Node]:
    def method(self: Node, *others: Any) -> Node:
        return self.builder.call(name, *((*others, self) if reflected else (self, *others)))

    return method


@dataclass(eq=False, repr=False)
class Node:
    """One call. Its arguments are nodes, sizes, dtypes, plain values, and containers of those."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scope: tuple[Frame, ...]
    """The layers that made the call, outermost first."""
    builder: Any = None
    shape: Any = None
    dtype: Any = None
    """An exporter notes these two from its trace, the dtype by name. Neither is saved."""

    def __repr__(self) -> str:
        return f"<{self.op}>"

    def __bool__(self) -> bool:
        raise TypeError("A node has no value before the model runs.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "builder": None}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def layer(self) -> str:
        """The path of the innermost layer."""
        return self.scope[-1].path if self.scope else ""

    def operands(self) -> Iterator[Node]:
        """The nodes that this one reads, and for a scan those that its body reads."""
        for x in parts((self.args, self.kwargs)):
            if isinstance(x, Body):
                yield from (y for node in x.nodes for y in node.operands())
                yield from x.results
            elif isinstance(x, Node):
                yield x

    def __getitem__(self, key: Any) -> Node:
        """Basic indexing, with steps that are positive."""
        key = key if isinstance(key, tuple) else (key,)
        return self.builder.call("getitem", self, key if ... in key else (*key, ...))

    __iter__ = None
    __add__, __radd__ = _operator("xp.add"), _operator("xp.add", reflected=True)
    __sub__, __rsub__ = _operator("xp.subtract"), _operator("xp.subtract", reflected=True)
    __mul__, __rmul__ = _operator("xp.multiply"), _operator("xp.multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("xp.divide"), _operator("xp.divide", reflected=True)
    __floordiv__, __mod__, __pow__ = map(_operator, ("xp.floor_divide", "xp.remainder", "xp.pow"))
    __and__, __or__ = _operator("xp.bitwise_and"), _operator("xp.bitwise_or")
    __lt__, __le__ = _operator("xp.less"), _operator("xp.less_equal")
    __gt__, __ge__ = _operator("xp.greater"), _operator("xp.greater_equal")
    __neg__, __invert__ = _operator("xp.negative"), _operator("xp.bitwise_invert")
    __matmul__ = _operator("xp.matmul")


@dataclass(frozen=True, eq=False)
class Body:
    """One step of ``scan(body, carry, xs, length=, reverse=)``. It may read the nodes outside."""

    arguments: tuple[Node, ...]
    """The carry, and then a slice of each of `xs`."""
    nodes: list[Node]
    results: tuple[Node, ...]
    """The new carry, and then what is stacked. The scan returns a tuple in the same order."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A model in one mode."""

    nodes: list[Node]
    inputs: dict[str, Tree]
    """By the name of the source's argument: trees of ``input`` nodes and of fixed values."""
    outputs: Tree
    updates: dict[str, Node]
    """The new values of the buffers that change."""
    conditions: tuple[Size, ...] = ()
    """What the free axes must satisfy."""

    def __deepcopy__(self, memo: Any) -> Graph:
        return self  # it never changes

    @functools.cached_property
    def last_uses(self) -> dict[Node | None, list[Node]]:
        """The values that are not needed after each node."""
        last: dict[Node, Node | None] = {x: node for node in self.nodes for x in node.operands()}
        last.update(dict.fromkeys(nodes_in((self.outputs, self.updates))))
        found: dict[Node | None, list[Node]] = {}
        for x, node in last.items():
            found.setdefault(node, []).append(x)
        return found

    def walk(self) -> Iterator[Node]:
        """Every node, those in the bodies of scans too."""
        return _walk(self.nodes)

    def pruned(self) -> Graph:
        """Without the nodes that no result depends on."""
        needed = set(nodes_in((self.inputs, self.outputs, self.updates)))
        return dataclasses.replace(self, nodes=_needed(self.nodes, needed))


def _walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.op == "scan":
            yield from _walk(node.args[0].nodes)
        yield node


def _needed(nodes: list[Node], needed: set[Node]) -> list[Node]:
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.operands())
    return [node for node in nodes if node in needed]


def parts(x: Any) -> Iterator[Any]:
    """All that is no container in an argument."""
    if isinstance(x, slice):
        x = x.start, x.stop, x.step
    if isinstance(x, tuple | list | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from parts(item)
    else:
        yield x


def nodes_in(x: Any) -> list[Node]:
    """The nodes in an argument or a tree."""
    return [part for part in parts(x) if isinstance(part, Node)]


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """An argument or a tree, with `function` applied to each of its `parts`."""
    if isinstance(x, tuple | list):
        return (list if isinstance(x, list) else tuple)([mapped(function, item) for item in x])
    if isinstance(x, dict):
        return {key: mapped(function, item) for key, item in x.items()}
    if isinstance(x, slice):
        return slice(*map(function, (x.start, x.stop, x.step)))
    return function(x)


class _Calls:
    """``g.xp``, ``g.nn`` and so on."""

    def __init__(self, call: Callable[..., Node], prefix: str) -> None:
        self._call, self._prefix = call, prefix

    def __getattr__(self, name: str) -> Callable[..., Node]:
        return functools.partial(self._call, f"{self._prefix}.{name}")


class Builder:
    """Collects the nodes of one graph. It infers no shapes and casts nothing by itself."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.scope: tuple[Frame, ...] = ()
        """Set it to the layers that are running."""
        self.inputs: dict[str, Node] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.conditions: dict[Size, None] = {}
        self.problems = Remarks()
        self.notes: list[str] = []
        """Sentences for the report, such as what was left out of the outputs."""
        self.xp, self.nn, self.special, self.random = (
            _Calls(self.call, prefix) for prefix in ("xp", "nn", "special", "random")
        )
        self._top, self._draws = self.nodes, 0
        self._leaves: dict[tuple[Any, ...], Node] = {}
        self._steps: list[Node] = []

    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Node:
        """A call of an entry of `OPERATIONS`."""
        OPERATIONS[op].signature.bind(*args, **kwargs)
        return self._add(op, args, kwargs)

    def items(self, results: Node, count: int) -> tuple[Node, ...]:
        """Each result of a call that has several."""
        return tuple([self.call("item", results, at) for at in range(count)])

    def cast(self, x: Node, dtype: str) -> Node:
        """`x` as `dtype`, with no call if that is noted as its own."""
        return x if x.dtype == dtype else noted(self.xp.astype(x, DType(dtype)), x.shape, dtype)

    def full(self, shape: Sequence[Any], value: Any, dtype: str) -> Node:
        """An array of one number, which may be a `Size`."""
        return noted(self.xp.full(tuple(shape), value, dtype=DType(dtype)), tuple(shape), dtype)

    def input(self, path: str, shape: Sequence[int | Size], dtype: str) -> Node:
        """The array at `path` of the inputs. Each symbol must be the whole length of some axis."""
        self.inputs[path] = noted(self._leaf("input", path, tuple(shape), dtype), shape, dtype)
        return self.inputs[path]

    def weight(self, name: str) -> Node:
        """A parameter or a buffer."""
        return self._leaf("weight", name)

    def constant(self, values: np.ndarray) -> Node:
        """An array that is neither, such as a table that the source computed while tracing."""
        values = np.array(values, order="C")
        dtype = dtype_name(values.dtype)
        name = "_".join(map(str, (dtype, *values.shape, digest(values))))
        self.constants[name] = values
        return noted(self._leaf("constant", name), values.shape, dtype)

    def key(self) -> Node:
        """A random key for one draw, which also differs between the steps of a scan."""
        self._draws += 1
        return self.random.fold(self._leaf("key"), self._draws - 1, *self._steps)

    def scan(
        self,
        step: Callable[[list[Node], list[Node]], tuple[Sequence[Node], Sequence[Node]]],
        carry: Sequence[Node],
        xs: Sequence[Node],
        length: int | Size,
        reverse: bool = False,
    ) -> tuple[list[Node], list[Node]]:
        """`Backend.scan` on lists of nodes. `step` is called once."""
        count, *arguments = (
            Node("argument", (), {}, self.scope, self) for _ in range(1 + len(carry) + len(xs))
        )
        for argument, x, skipped in zip(
            arguments, (*carry, *xs), [0] * len(carry) + [1] * len(xs), strict=True
        ):
            noted(argument, None if x.shape is None else x.shape[skipped:], x.dtype)
        outer, scope, self.nodes = self.nodes, self.scope, []
        self._steps.append(count)
        try:
            last, ys = step(arguments[: len(carry)], arguments[len(carry) :])
            inner = _needed(self.nodes, {*last, *ys})
        finally:
            self.nodes, self.scope = outer, scope
            self._steps.pop()
        if any(x is count for node in inner for x in node.operands()):
            arguments, xs = [*arguments, count], [*xs, self.xp.arange(length, dtype=DType("int32"))]
        body = Body(tuple(arguments), inner, (*last, *ys))
        node = self._add("scan", (body, carry, xs), {"length": length, "reverse": reverse})
        results = list(self.items(node, len(body.results)))
        return results[: len(carry)], results[len(carry) :]

    def require(self, condition: Size | bool) -> None:
        """Refuse inputs whose sizes do not satisfy `condition`."""
        if isinstance(condition, Size):
            self.conditions[condition] = None
        elif not condition:
            raise ValueError("The sizes contradict each other.")

    def unsupported(self, what: str) -> Node:
        """Note that the running layer uses `what`, and stand in for its result to find the rest."""
        frame = self.scope[-1] if self.scope else Frame("", "")
        self.problems.add(what, frame.path or frame.kind or "the model")
        return self._add("unsupported", (), {})

    def graph(self, inputs: dict[str, Tree], outputs: Tree, updates: Mapping[str, Node]) -> Graph:
        """The graph that computes `outputs` and the new values of buffers."""
        return Graph(self._top, inputs, outputs, dict(updates), tuple(self.conditions)).pruned()

    def _add(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        self.nodes.append(Node(op, _plain(args), _plain(kwargs), self.scope, self))
        return self.nodes[-1]

    def _leaf(self, op: str, *args: Any) -> Node:
        if (op, *args) not in self._leaves:
            self._leaves[op, *args] = Node(op, args, {}, (), self)
            self._top.append(self._leaves[op, *args])
        return self._leaves[op, *args]


def noted(node: Node, shape: Sequence[Any] | None, dtype: str | None) -> Node:
    """`node`, with its shape and dtype noted."""
    node.shape, node.dtype = None if shape is None else tuple(shape), dtype
    return node


def _plain(x: Any) -> Any:
    """An argument with tuples for lists, and Python's numbers for NumPy's."""
    if isinstance(x, tuple | list):
        return tuple([_plain(item) for item in x])
    if isinstance(x, dict):
        return {key: _plain(item) for key, item in x.items()}
    if isinstance(x, slice):
        return slice(*map(_plain, (x.start, x.stop, x.step)))
    if isinstance(x, np.generic):
        return x.item()
    if x is ... or isinstance(x, Node | Body | Size | DType | str | int | float | None):
        return x
    raise TypeError(f"A graph cannot hold a {type(x).__name__} as an argument.")
