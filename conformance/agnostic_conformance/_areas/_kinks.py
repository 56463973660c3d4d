"""Derivatives at kinks, ties, bounds and singular points, which must be PyTorch's."""

import math

import numpy as np

from agnostic.extend import Array, Namespace, Tree
from agnostic_conformance._areas._calls import Calls, arguments
from agnostic_conformance._areas._derivatives import Inputs, derivatives
from agnostic_conformance._case import Case, CaseContext

_ARRAYS = {
    "x": np.array([[0.0, 0, 0, 0], [1, 1, 0, -1], [2, -2, 2, 0.5]]),
    "y": np.array([[0.0, 1, -1, 0], [1, 2, 0, 3], [2, 2, 1, 0.5]]),
    "p": np.array([[0.0, 0, 0, 0], [1, 1, 0, 4], [2, 3, 2, 0.5]]),
    "q": np.array([[0.0, 1, 2, 0.5], [1, 2, 3, 0.5], [2, 1, 1, 0.5]]),
}


def _sorted(xp: Namespace, x: Array, descending: bool) -> Array:
    """Each place has a weight of its own, so that the order of ties shows in the gradient."""
    return xp.cumulative_sum(xp.sort(x, axis=1, descending=descending), axis=1)


def _vector_norm(ord: float) -> Calls:
    return {f"vector_norm({ord})": lambda xp, x: xp.linalg.vector_norm(x, axis=1, ord=ord)}


def _matrix_norm(ord: object) -> Calls:
    def norms(xp: Namespace, x: Array) -> Array:
        return xp.linalg.matrix_norm(xp.reshape(x, (3, 2, 2)), ord=ord)

    return {f"matrix_norm({ord})": norms}


_PIECEWISE: Calls = {
    "abs": lambda xp, x: xp.abs(x),
    "abs-operator": lambda xp, x: abs(x),
    "clip": lambda xp, x: xp.clip(x, 0.0, 1.0),
    "clip-min": lambda xp, x, y: xp.clip(x, min=y),
    "clip-max": lambda xp, x, y: xp.clip(x, max=y),
    "clip-arrays": lambda xp, x, y, q: xp.clip(x, y, q),
    "maximum": lambda xp, x, y: xp.maximum(x, y),
    "minimum": lambda xp, x: xp.minimum(x, 1.0),
    "max": lambda xp, x: xp.max(x, axis=1),
    "min": lambda xp, x: xp.min(x, axis=1),
    "sort": lambda xp, x: _sorted(xp, x, False),
    "sort-descending": lambda xp, x: _sorted(xp, x, True),
    "prod": lambda xp, x: xp.prod(x, axis=1),
    "logaddexp": lambda xp, x, y: xp.logaddexp(x, y),
    "powers": lambda xp, x: x**0.0 + x**1.0 + x**2,
}

_SINGULAR: Calls = {
    "atan2": lambda xp, x, y: xp.atan2(x, y),
    "copysign": lambda xp, x, y: xp.copysign(x, y),
    "cumulative_prod": lambda xp, x: xp.cumulative_prod(x, axis=1),
    "hypot": lambda xp, x, y: xp.hypot(x, y),
    "pow": lambda xp, p, q: xp.pow(p, q),
    "pow-operator": lambda xp, x, y: x ** xp.abs(y),
    "sqrt": lambda xp, p: xp.sqrt(p),
    "sqrt-of-clip": lambda xp, x: xp.sqrt(xp.clip(x - 0.25, min=0.0)),
    "sqrt-of-maximum": lambda xp, x: xp.sqrt(xp.maximum(x - 0.25, 0.0)),
    "std": lambda xp, x: xp.std(x, axis=1),
}

_NORMS: Calls = {
    name: call
    for calls in (
        *map(_vector_norm, (2, 1, 3, 0.5, -1, math.inf, -math.inf)),
        *map(_matrix_norm, ("fro", 1, -math.inf)),
    )
    for name, call in calls.items()
}


def _at_kinks(context: CaseContext, calls: Calls, inputs: Inputs, order: int) -> list[Tree]:
    xp = context.backend.xp
    return derivatives(context, lambda name, _, *x: calls[name](xp, *x), inputs, order)


def _case(name: str, calls: Calls, *, order: int = 1, mode: str = "compiled") -> Case:
    """A kink is the same in every dtype, and eager JAX would compile each operation by itself."""
    given = {"calls": calls, "inputs": arguments(calls, _ARRAYS), "order": order}
    quick = mode == "eager"
    return Case(f"kinks/{name}", _at_kinks, given, dtypes=("float32",), modes=(mode,), quick=quick)


def _among(names: str) -> Calls:
    return {name: (_PIECEWISE | _SINGULAR | _NORMS)[name] for name in names.split()}


CASES = [
    _case("piecewise", _PIECEWISE),
    _case("singular", _SINGULAR),
    _case("norms", _NORMS),
    _case("second-order", _among("abs clip maximum powers"), order=2),
    _case("eager", _among("abs-operator clip std vector_norm(2)"), mode="eager"),
]
