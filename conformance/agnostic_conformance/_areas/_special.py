"""Special functions and sparse products with two derivatives, by primitive and by twin."""

from typing import Any

import numpy as np

import agnostic as ag
from agnostic.backend._arrays import Array
from agnostic.special import _twins
from agnostic.special._gamma import portable_lgamma
from agnostic_conformance._areas._derivatives import Inputs, derivatives
from agnostic_conformance._case import Case, Context
from agnostic_conformance._inputs import normal, rounded


def _dense(context: Context, inputs: Inputs, twin: bool = False) -> list[Any]:
    def apply(name: str, fixed: None, x: Array) -> Array:
        if twin:
            return portable_lgamma(context.backend.xp, x)
        return getattr(ag.special, name)(x, **({"axis": 0} if name == "logsumexp" else {}))

    return derivatives(context, apply, inputs, 1 if twin else 2)


def _edges(context: Context, inputs: dict[str, np.ndarray]) -> list[Any]:
    def compute(inputs: dict[str, Array]) -> dict[str, Array]:
        return {name: getattr(ag.special, name)(x) for name, x in inputs.items()}

    return [context.function(compute)(context.place(inputs))]


def _sparse(
    context: Context, inputs: Inputs, indices: list[np.ndarray], size: int, twin: bool
) -> list[Any]:
    def apply(name: str, indices: list[Array], *arrays: Array) -> Array:
        arguments = {
            "scatter_add": [*arrays, indices[0], size],
            "sparse_matmul": [*indices, *arrays, size],
            "sampled_matmul": [*indices, *arrays],
        }[name]
        if twin:
            return getattr(_twins, name)(context.backend.xp, *arguments)
        return getattr(ag.special, name)(*arguments)

    return derivatives(context, apply, inputs, 1 if twin else 2, indices)


_EXPONENTIAL = ("logsumexp", "softmax", "log_softmax", "sigmoid", "softplus")
_LGAMMA = {"lgamma": [rounded([0.1, 0.5, 1.25, 2.5, 3.0, 7.75, 9.0, -0.5, -2.25])]}
_EDGES = {
    "lgamma": rounded([0.0, -3.0, 1e6]),
    "logsumexp": rounded([1000.0, 1000.0, -np.inf]),
    "softmax": rounded([1000.0, 999.0, -np.inf]),
    "log_softmax": rounded([0.0, -200.0]),
    "sigmoid": rounded([-1000.0, 0.0, 1000.0]),
    "softplus": rounded([-1000.0, 0.0, 1000.0]),
}
# The entries are unsorted, one is repeated, and row 2 has none.
_SPARSE = {
    "inputs": {
        "scatter_add": [normal(1, 7, 3)],
        "sparse_matmul": [normal(2, 7), normal(3, 5, 3)],
        "sampled_matmul": [normal(4, 4, 3), normal(5, 5, 3)],
    },
    "indices": list(np.array([[3, 0, 0, 1, 3, 0, 1], [4, 2, 0, 2, 1, 2, 4]], np.int32)),
    "size": 4,
}

CASES = [
    Case(
        "special/exponential",
        _dense,
        {"inputs": {name: [2 * normal(0, 3, 4)] for name in _EXPONENTIAL}},
    ),
    Case("special/lgamma", _dense, {"inputs": _LGAMMA}, quick=True),
    Case("special/lgamma-twin", _dense, {"inputs": _LGAMMA, "twin": True}),
    Case("special/edges", _edges, {"inputs": _EDGES}),
    Case("special/sparse", _sparse, {**_SPARSE, "twin": False}),
    Case("special/sparse-twin", _sparse, {**_SPARSE, "twin": True}),
]
