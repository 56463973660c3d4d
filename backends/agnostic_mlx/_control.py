"""Custom gradients. The rest is the core's: `mx.vmap` and `mx.checkpoint` would lose gradients."""

import mlx.core as mx

from agnostic.extend import Array, FlatBackward

Arrays = list[Array]


def attach_vjp(
    outputs: Arrays, inputs: Arrays, residuals: Arrays, backward: FlatBackward
) -> Arrays:
    # As arguments, the others would get zeros, which an infinite slope turns into NaN.
    attached = mx.custom_function(lambda inputs: [mx.stop_gradient(x) for x in outputs])
    attached.vjp(lambda inputs, g, results: backward(residuals, list(g)))
    return list(attached(inputs))
