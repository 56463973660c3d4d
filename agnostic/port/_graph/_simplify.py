"""Rewriting a traced graph into fewer calls, which run sooner and read better as source.

A rule changes a node in place, so that it keeps its scope, or gives an earlier one to use instead.
It relies on the shapes and dtypes that the exporter noted, and does nothing without them.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections import Counter
from typing import Any

import numpy as np

from agnostic.backend import get_backend
from agnostic.errors import AgnosticError
from agnostic.port._graph._interpreter import FUNCTIONS, Interpreter
from agnostic.port._graph._nodes import LEAVES, Body, DType, Graph, Node, mapped, parts
from agnostic.port._graph._sizes import Size


def simplified(graph: Graph) -> Graph:
    """A graph with the same results, up to rounding. It takes over the nodes of `graph`."""
    same: dict[Node, Node] = {}
    is_causal = functools.cache(functools.partial(_is_causal, graph))

    def current(x: Any) -> Any:
        if isinstance(x, Body):
            results = mapped(result, x.results)
            inner = Graph(x.nodes, {}, results, {}).pruned().nodes
            return Body(x.arguments, inner, results)
        return same.get(x, x) if isinstance(x, Node) else x

    def result(x: Any) -> Any:
        """No caller gets its own array back where the source made a copy."""
        return x if isinstance(x, Node) and current(x).op in LEAVES else current(x)

    for node in graph.walk():
        node.args, node.kwargs = mapped(current, (node.args, node.kwargs))
        if node.op == "nn.scaled_dot_product_attention":
            _group_heads(node)
            _drop_causal_mask(node, is_causal)
        elif node.op in ("xp.multiply", "xp.divide") and node.dtype in _ROUNDING:
            _fuse_product(node)
        _merge_rearrangements(node)
        if (x := _unchanged(node)) is not None:
            same[node] = x
    outputs, updates = mapped(result, (graph.outputs, graph.updates))
    return dataclasses.replace(graph, outputs=outputs, updates=updates).pruned()


def _become(node: Node, op: str, *args: Any, **kwargs: Any) -> None:
    node.op, node.args, node.kwargs = op, args, kwargs


def _is(x: Any, *ops: str) -> bool:
    return isinstance(x, Node) and x.op in ops


# Calls that change nothing


def _unchanged(node: Node) -> Node | None:
    """The operand that a node returns as it is."""
    match node.op, node.args:
        case "xp.astype", (x, DType(name)) if x.dtype == name:
            return x
        case "xp.reshape" | "xp.broadcast_to", (x, shape) if x.shape == shape:
            return x
        case "xp.permute_dims", (x, axes) if axes == tuple(range(len(axes))):
            return x
        case ("xp.multiply" | "xp.divide", (Node() as x, 1)) | ("xp.multiply", (1, Node() as x)):
            return x if node.dtype and x.dtype == node.dtype else None
        case "xp.add" | "xp.subtract", (Node() as x, 0) if "int" in (x.dtype or ""):
            return x if x.dtype == node.dtype else None
    return None


def _merge_rearrangements(node: Node) -> None:
    """Two reshapes or two transpositions in a row, within a layer, are one."""
    if (
        not _is(node, "xp.reshape", "xp.permute_dims")
        or (inner := node.args[0]).scope != node.scope
    ):
        return
    if node.op == "xp.reshape" and _is(inner, "xp.reshape", "xp.expand_dims", "xp.squeeze"):
        node.args = inner.args[0], node.args[1]
    elif node.op == inner.op:
        node.args = inner.args[0], tuple([inner.args[1][axis] for axis in node.args[1]])


# Norms and activations

_ROUNDING = {"float32": 2e-7, "float64": 1e-15}
"""How near a constant must be to that of a formula."""
_MOST_FACTORS = 8


class _Product:
    """A node as a number times powers of other nodes, as far as its own layer spells that out."""

    def __init__(self, node: Node, root: Node) -> None:
        self._root, self.number, self._visits = root, 1.0, 0
        self.factors = Counter[tuple[Node, float]]()
        self._take(node, 1)

    def _take(self, x: Any, sign: int) -> None:
        if isinstance(x, int | float) and x:
            self.number *= x**sign
            return
        self._visits += 1
        inside = isinstance(x, Node) and x.scope == self._root.scope
        match (x.op, x.args) if inside and self._visits <= 2 * _MOST_FACTORS else None:
            case "xp.multiply" | "xp.divide", (a, b):
                self._take(a, sign)
                self._take(b, sign if x.op == "xp.multiply" else -sign)
            case "xp.reciprocal", (a,):
                self._take(a, -sign)
            case "xp.negative", (a,):
                self.number *= -1
                self._take(a, sign)
            case ("xp.square", (a,)) | ("xp.pow", (a, 2 | 3)):
                for _ in range(int((*x.args, 2)[1])):
                    self._take(a, sign)
            case ("xp.sqrt", (a,)) | ("xp.pow", (a, 0.5 | -0.5)):
                self.factors[a, sign * (*x.args, 0.5)[1]] += 1
            case _:
                self.factors[x, sign] += 1

    def has(self, number: float) -> bool:
        return math.isclose(self.number, number, rel_tol=_ROUNDING[self._root.dtype])

    def equals(self, number: float, *nodes: Node) -> bool:
        return self.has(number) and self.factors == Counter((x, 1) for x in nodes)


def _fuse_product(node: Node) -> None:
    product = _Product(node, node)
    if not 2 <= product.factors.total() <= 3:
        return
    for (x, one), (other, power), *rest in itertools.permutations(product.factors.elements()):
        if one != 1 or not all(isinstance(y, Node) for y in (x, other)) or x.dtype != node.dtype:
            continue
        if power == -0.5 and product.has(1) and (eps := _rms_eps(x, other, node)) is not None:
            if all(power == 1 and _is_gain(y, x) for y, power in rest):
                return _become(node, "nn.rms_norm", x, x.shape[-1:], *[y for y, _ in rest], eps=eps)
        elif power == 1 and not rest:
            if product.has(1) and _is(other, "nn.sigmoid") and other.args == (x,):
                return _become(node, "nn.silu", x)
            if product.has(0.5) and (options := _gelu_options(x, other, node)) is not None:
                return _become(node, "nn.gelu", x, **options)
            bare = x.op == "nn.rms_norm" and len(x.args) == 2 and set(x.kwargs) == {"eps"}
            if bare and product.has(1) and x.scope == node.scope and _is_gain(other, x, x.args[1]):
                return _become(node, x.op, *x.args, other, **x.kwargs)


def _is_gain(weight: Any, x: Node, shape: Any = None) -> bool:
    """Whether `weight` has an entry for each along the last axis of `x`."""
    fits = isinstance(weight, Node) and x.shape and weight.shape == x.shape[-1:]
    return bool(fits) and weight.dtype == x.dtype and shape in (None, weight.shape)


def _sum_with(node: Any) -> tuple[Any, float | None]:
    """The two terms of a node that adds a number."""
    for x, number in itertools.permutations(node.args) if _is(node, "xp.add") else ():
        if isinstance(x, Node) and isinstance(number, int | float):
            return x, number
    return None, None


def _rms_eps(x: Node, radicand: Node, root: Node) -> float | None:
    """`eps`, if `radicand` is ``mean(x * x, axis=-1, keepdims=True) + eps``."""
    mean, eps = _sum_with(radicand)
    if not (_is(mean, "xp.mean") and x.shape and isinstance(x.shape[-1], int)):
        return None
    last = [y for axis in (-1, x.ndim - 1) for y in (axis, (axis,))]
    if mean.kwargs.get("axis") not in last or not mean.kwargs.get("keepdims"):
        return None
    return eps if eps and eps > 0 and _Product(mean.args[0], root).equals(1, x, x) else None


def _gelu_options(x: Node, gate: Node, root: Node) -> dict[str, str] | None:
    """Those of `gelu`, if it is ``x * gate / 2``."""
    if gate.op == "special.erfc":
        return {} if _Product(gate.args[0], root).equals(-math.sqrt(0.5), x) else None
    curve, one = _sum_with(gate)
    if one != 1 or not _is(curve, "special.erf", "xp.tanh", "nn.tanh"):
        return None
    inner = _Product(curve.args[0], root)
    if curve.op == "special.erf":
        return {} if inner.equals(math.sqrt(0.5), x) else None
    for total, _ in inner.factors:
        if _is(total, "xp.add") and inner.equals(math.sqrt(2 / math.pi), total):
            for first, cubic in itertools.permutations(total.args):
                if first is x and _Product(cubic, root).equals(0.044715, x, x, x):
                    return {"approximate": "tanh"}
    return None


# Attention


def _group_heads(node: Node) -> None:
    """Keys and values whose heads were repeated go in as they were, with `enable_gqa`."""
    q, *repeated = node.args[:3]
    shared = [_before_repeating(x) for x in repeated]
    if None not in shared and q.shape and all(x.shape[1:2] == q.shape[-3:-2] for x in repeated):
        _become(node, node.op, q, *shared, *node.args[3:], **node.kwargs | {"enable_gqa": True})


def _before_repeating(y: Node) -> Node | None:
    """`x[N, G, S, E]`, if `y` has each of its `G` heads several times in a row."""
    match y:
        case Node("xp.repeat", (Node(shape=(_, _, _, _)) as x, int()), {"axis": 1 | -3}) if y.shape:
            return x
        case Node("xp.reshape", (Node("xp.broadcast_to", (spaced, shape)), _)) if (
            spaced.op == "xp.expand_dims" and spaced.kwargs == {"axis": 2} and len(shape) == 5
        ):
            x, (rows, heads, times, *rest) = spaced.args[0], shape
            whole = (rows, heads * times, *rest)
            return x if x.shape == (rows, heads, *rest) and y.shape == whole else None
    return None


def _drop_causal_mask(node: Node, is_causal: Any) -> None:
    """A mask that hides just the later positions becomes `is_causal`."""
    options, (q, k) = dict(node.kwargs), node.args[:2]
    mask = options.pop("attn_mask", None)
    known = (
        len(node.args) == 3 and mask is not None and mask.dtype == "bool" and q.shape and k.shape
    )
    if known and is_causal(mask, q.shape[-2], k.shape[-2]):
        node.kwargs = options | {"is_causal": True}


_COUNTING = re.compile(
    r"getitem|index|xp\.(arange|full|ones_like|tri[lu]|add|subtract|cumulative_sum|astype"
    r"|(not_)?equal|(less|greater)(_equal)?|logical_(and|not)|bitwise_(and|invert)"
    r"|expand_dims|reshape|broadcast_to|concat)"
)
"""Operations that count and compare positions, and multiply nothing."""
_LONGEST = 160


def _is_causal(graph: Graph, mask: Node, queries: Size | int, keys: Size | int) -> bool:
    """Whether `mask` is the lower triangle at all sizes.

    What only counts and compares can change its pattern only at lengths that its own numbers spell
    out, such as a sliding window's. So it is run at small sizes, and at one beyond all of those.
    """
    own = Graph(graph.nodes, {}, mask, {}).pruned()
    given = [*parts([(x.args, x.kwargs) for x in own.nodes]), queries, keys]
    sizes = [x for x in given if isinstance(x, Size)]
    if mask not in own.nodes or not all(_COUNTING.fullmatch(x.op) for x in own.nodes):
        return False
    if any(isinstance(x, DType) and x.name not in ("bool", "int32", "int64") for x in given):
        return False
    numbers = {abs(x) for x in given if isinstance(x, int | float)}
    numbers |= {int(n) for x in sizes for n in re.findall(r"\b\d+", x.text)}
    names, beyond = sorted({name for x in sizes for name in x.symbols}), sum(numbers) + 4
    sums = all(re.fullmatch(r"[\w +-]+", x.text) for x in sizes)
    if not sums or len(names) > 3 or (names and not beyond <= _LONGEST):
        return False
    for lengths in itertools.product((1, 2, 3, int(beyond)), repeat=len(names)):
        at = dict(zip(names, lengths, strict=True))
        try:
            found, _ = Interpreter(get_backend("numpy"), None, at, lambda x: x, FUNCTIONS).run(own)
        except AgnosticError:
            return False
        rows, columns = [x.value(at) if isinstance(x, Size) else x for x in (queries, keys)]
        if found.shape[-2:] != (rows, columns) or (found != np.tri(rows, columns)).any():
            return False
    return True
