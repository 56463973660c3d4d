"""Custom gradients. Control flow and `vmap` are the core's loops."""

from typing import Any

import mlx.core as mx

from agnostic.extend import Array, FlatBackward

Arrays = list[Array]


def attach_vjp(
    outputs: Arrays, inputs: Arrays, residuals: Arrays, backward: FlatBackward
) -> Arrays:
    # As arguments, the residuals would get zeros, which an infinite slope turns into NaN.
    attached = mx.custom_function(lambda outputs, inputs: list(outputs))

    @attached.vjp
    def _(arguments: Any, g: Arrays, results: Arrays) -> Any:
        return list(g), backward(residuals, list(g))

    return list(attached(outputs, inputs))
