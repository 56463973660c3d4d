"""Reading a value inside nested gradients, without cutting the outer gradient's graph.

MLX drops the graph of an evaluated array unless it is marked as traced, and an inner gradient takes
that mark off everything that it reaches. The outer gradient would then be silently incomplete.
MLX keeps all graphs while it runs a custom backward function, so such a read is made inside one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

from agnostic.extend import Array

_FINISHED: ContextVar[list[bool] | None] = ContextVar("finished", default=None)
"""Inside a gradient, it gets an entry for each inner one that has ended."""


@contextmanager
def differentiating() -> Iterator[None]:
    """Around each gradient."""
    finished = _FINISHED.get()
    token = _FINISHED.set([] if finished is None else finished)
    try:
        yield
    finally:
        _FINISHED.reset(token)
        if finished is not None:
            finished.append(True)


def unmarked() -> bool:
    """Whether evaluating an array now could cut a graph."""
    return bool(_FINISHED.get())


def keeping_graphs(read: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`read`, which evaluates its argument, made safe."""

    def safe(x: Array) -> Any:
        if not unmarked():
            return read(x)
        values = []

        def backward(primal: Array, g: Array, result: Array) -> Array:
            values.append(read(x))
            return g

        identity = mx.custom_function(lambda x: x)
        identity.vjp(backward)
        mx.grad(identity)(mx.array(0.0))
        return values[0]

    return safe


for _name in ("__bool__", "__float__", "__int__", "item", "tolist"):
    setattr(mx.array, _name, keeping_graphs(getattr(mx.array, _name)))
