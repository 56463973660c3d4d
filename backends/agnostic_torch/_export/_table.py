"""The table of PyTorch's operations, and what an entry is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from agnostic.port._internal import Builder, DType, Node, formula, nodes_in, noted

LOWERINGS: dict[str, Callable[..., Any]] = {}
"""By ATen's name: a function of an `AtenCall` and the operation's arguments, which returns nodes.

It may raise `NotImplementedError`, and PyTorch's decomposition is then tried. Arguments have their
shapes and dtypes noted; what an entry computes on the way has not.
"""


def lowers(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Enter a function under each of these names."""

    def enter(function: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return enter


class AtenCall:
    """The builder, and the shape and dtype of the operation's first result."""

    def __init__(self, g: Builder, results: list[Node], write: Callable[[Any, Node], None]) -> None:
        self.g, self.xp, self.nn, self.special = g, g.xp, g.nn, g.special
        self.results, self.shape, self.dtype = results, results[0].shape, results[0].dtype
        self.write = write
        """Gives an argument a new value, for an operation that writes to it."""

    def cast(self, x: Any, dtype: str | None = None) -> Any:
        """An array or a number as the result's dtype, or as another. None stays None."""
        dtype = dtype or self.dtype
        if isinstance(x, Node):
            return self.g.cast(x, dtype)
        if isinstance(x, int | float):
            return float(x) if "float" in dtype else bool(x) if dtype == "bool" else int(x)
        return x

    def array(self, x: Any, dtype: str | None = None) -> Node:
        """`cast`, with an array of no axes for a number."""
        x = self.cast(x, dtype)
        return x if isinstance(x, Node) else self.g.full((), x, dtype or self.dtype)

    def spread(self, x: Node, shape: Any = None) -> Node:
        """`x` broadcast to the result's shape, or to another."""
        shape = self.shape if shape is None else tuple(shape)
        return x if x.shape == shape else noted(self.xp.broadcast_to(x, shape), shape, x.dtype)

    def arange(self, count: Any, after: int = 0, dtype: str = "int32") -> Node:
        """The numbers below `count`, with this many axes of length 1 after theirs."""
        x = self.xp.arange(count, dtype=DType(dtype))
        return x[(slice(None), *[None] * after)] if after else x

    def within(self, indices: Node, length: Any) -> None:
        """Where `indices` count up from a number, make it a condition that they fit.

        Compiled code cannot raise an error for an index, but a condition is checked before it runs.
        """
        x, start = indices, 0
        while x.op in ("xp.expand_dims", "xp.astype", "xp.broadcast_to", "xp.reshape", "xp.add"):
            if x.op == "xp.add" and not isinstance(x.args[1], int):
                return
            x, start = x.args[0], start + (x.args[1] if x.op == "xp.add" else 0)
        if x.op == "xp.arange" and x.args[0] + start != length:
            self.g.require(formula("{} <= {}", x.args[0] + start, length))


def lacking(g: Builder, what: str, operands: Any) -> Node:
    """A node for what cannot be lowered, which is a fault only if a result depends on it."""
    g.nodes.append(Node("unsupported", (what, nodes_in(operands)), {}, g.scope, g))
    return g.nodes[-1]


def along(x: Node, dim: int, key: Any) -> Node:
    """`x` indexed along one axis."""
    return x[(*[slice(None)] * (dim % x.ndim), key)]
