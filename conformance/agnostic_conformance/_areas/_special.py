"""Special functions and sparse products with two derivatives, by primitive and by twin."""

from typing import Any

import numpy as np

import agnostic as ag
from agnostic.extend import Array
from agnostic.special._internal import (
    TWINS,
    portable_digamma,
    portable_einsum,
    portable_erf,
    portable_erfc,
    portable_lgamma,
    portable_top_k,
)
from agnostic_conformance._areas._derivatives import Inputs, derivatives
from agnostic_conformance._case import Case, CaseContext, normal, rounded

_DENSE_TWINS = {
    "digamma": portable_digamma,
    "erf": portable_erf,
    "erfc": portable_erfc,
    "lgamma": portable_lgamma,
}


def _dense(context: CaseContext, inputs: Inputs, order: int, twin: bool = False) -> list[Any]:
    def apply(name: str, fixed: None, x: Array) -> Array:
        if twin:
            return _DENSE_TWINS[name](context.backend.xp, x)
        return getattr(ag.special, name)(x, **({"axis": 0} if name == "logsumexp" else {}))

    return derivatives(context, apply, inputs, order)


def _edges(context: CaseContext, inputs: dict[str, np.ndarray]) -> list[Any]:
    def compute(inputs: dict[str, Array]) -> dict[str, Array]:
        return {name: getattr(ag.special, name)(x) for name, x in inputs.items()}

    return [context.function(compute)(context.place(inputs))]


def _einsum(context: CaseContext, inputs: Inputs, twin: bool) -> list[Any]:
    def apply(subscripts: str, fixed: None, *operands: Array) -> Array:
        if twin:
            return portable_einsum(context.backend.xp, subscripts, *operands)
        return ag.special.einsum(subscripts, *operands)

    return derivatives(context, apply, inputs, 1)


def _top_k(context: CaseContext, x: np.ndarray, k: int) -> list[Any]:
    backend, xp = context.backend, context.backend.xp

    def loss(x: Array) -> tuple[Array, dict[str, Array]]:
        values, indices = ag.special.top_k(x, k)
        twin = portable_top_k(xp, backend.stop_gradient(x), k)
        return xp.sum(values[:, -1]), {"values": values, "indices": indices, "twin": twin}

    def compute(x: Array) -> dict[str, Array]:
        (_, results), gradient = backend.value_and_grad(loss, has_aux=True)(x)
        return {**results, "gradient": gradient}

    return [context.function(compute)(context.place(x))]


def _sparse(
    context: CaseContext, inputs: Inputs, indices: list[np.ndarray], size: int, twin: bool
) -> list[Any]:
    def apply(name: str, indices: list[Array], *arrays: Array) -> Array:
        arguments = {
            "scatter_add": [*arrays, indices[0], size],
            "sparse_matmul": [*indices, *arrays, size],
            "sampled_matmul": [*indices, *arrays],
        }[name]
        if twin:
            return TWINS[name](context.backend.xp, *arguments)
        return getattr(ag.special, name)(*arguments)

    return derivatives(context, apply, inputs, 1 if twin else 2, indices)


_EXPONENTIAL = {
    name: [2 * normal(0, 3, 4)]
    for name in ("logsumexp", "softmax", "log_softmax", "sigmoid", "softplus")
}
_LGAMMA = {"lgamma": [rounded([[0.1, 0.5, 1.25, 2], [2.5, 3, 7.75, 8], [9, 12, -0.5, -2.25]])]}
_ERF = {
    name: [rounded([[-4, -1.5, -0.5, -0.25], [0, 0.001, 0.49, 0.51], [1, 2, 3.5, 9]])]
    for name in ("erf", "erfc")
}
_DIGAMMA = {"digamma": [rounded([[0.5, 0.75, 1.25, 1.5], [2.0, 3, 4, 8], [12, 99, -0.5, -9.25]])]}
_PRODUCT = {"bij,kjb->kbi": [normal(6, 2, 3, 4), normal(7, 3, 4, 2)]}
_EQUATIONS = {**_PRODUCT, "...ii,...j,ij": [normal(8, 2, 3, 3), normal(9, 1, 4), normal(10, 3, 4)]}
_TIED = rounded([[1.0, 3, 1, 3], [np.inf, 2, np.nan, -np.inf], [-0.0, -1, 0, 5]])
_EDGES = {
    "lgamma": rounded([0, -3, 1e6, np.inf]),
    "logsumexp": rounded([1000, 1000, 0, -np.inf]),
    "softmax": rounded([1000, 999, 0, -np.inf]),
    "log_softmax": rounded([0, -1, -200, -np.inf]),
    "sigmoid": rounded([-1000, 0, 20, 1000]),
    "softplus": rounded([-1000, 0, 20, 1000]),
}
# The entries are unsorted, one is repeated, and row 1 has none.
_SPARSE = {
    "inputs": {
        "scatter_add": [normal(1, 7, 4)],
        "sparse_matmul": [normal(2, 7), normal(3, 3, 4)],
        "sampled_matmul": [normal(4, 3, 4), normal(5, 3, 4)],
    },
    "indices": list(np.array([[2, 0, 0, 2, 2, 0, 0], [1, 2, 0, 2, 0, 2, 1]], np.int32)),
    "size": 3,
}

# A twin is made of calls that the namespace's cases hold to account one by one.
_COMPILED = ("compiled",)

CASES = [
    Case("special/exponential", _dense, {"inputs": _EXPONENTIAL, "order": 1}),
    Case("special/lgamma", _dense, {"inputs": _LGAMMA, "order": 2}),
    Case(
        "special/lgamma-twin",
        _dense,
        {"inputs": _LGAMMA, "order": 1, "twin": True},
        modes=_COMPILED,
    ),
    Case("special/erf", _dense, {"inputs": _ERF, "order": 2}),
    Case("special/erf-twin", _dense, {"inputs": _ERF, "order": 1, "twin": True}, modes=_COMPILED),
    Case("special/digamma", _dense, {"inputs": _DIGAMMA, "order": 1}),
    Case(
        "special/digamma-twin",
        _dense,
        {"inputs": _DIGAMMA, "order": 1, "twin": True},
        modes=_COMPILED,
    ),
    Case("special/einsum", _einsum, {"inputs": _EQUATIONS, "twin": False}, modes=_COMPILED),
    Case("special/einsum-twin", _einsum, {"inputs": _PRODUCT, "twin": True}, modes=_COMPILED),
    Case("special/top_k", _top_k, {"x": _TIED, "k": 3}, 0),
    Case("special/edges", _edges, {"inputs": _EDGES}, quick=True),
    Case("special/sparse", _sparse, {**_SPARSE, "twin": False}),
    Case("special/sparse-twin", _sparse, {**_SPARSE, "twin": True}, modes=_COMPILED),
]
