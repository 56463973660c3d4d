"""Values and derivatives of several functions at once, so that they share one compilation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import agnostic as ag
from agnostic.extend import Array
from agnostic_conformance._case import CaseContext

Inputs = Mapping[str, list[np.ndarray]]
"""The arguments of each function, by its name."""


def derivatives(
    context: CaseContext, apply: Callable[..., Array], inputs: Inputs, order: int, fixed: Any = None
) -> list[Any]:
    """Each `y = apply(name, fixed, *arguments)`, and the gradient of `Σ (y + ½)²` in the arguments.

    With an `order` of 2, also the Hessian times the cosine of the arguments.
    """
    backend, xp = context.backend, context.backend.xp

    def loss(params: dict[str, list[Array]], fixed: Any) -> tuple[Array, dict[str, Array]]:
        values = {name: apply(name, fixed, *arguments) for name, arguments in params.items()}
        shifted = xp.concat([xp.reshape(y, (-1,)) for y in values.values()]) + 0.5
        return xp.sum(shifted * shifted), values

    def compute(params: Any, vector: Any, fixed: Any) -> dict[str, Any]:
        (_, values), gradient = backend.value_and_grad(loss, has_aux=True)(params, fixed)
        results = {"value": values, "gradient": gradient}
        if order == 2:
            results["hvp"] = backend.hvp(lambda x, fixed: loss(x, fixed)[0], params, vector, fixed)
        return results

    arguments = context.place([inputs, ag.tree.map(np.cos, inputs), fixed])
    return [context.function(compute)(*arguments)]
