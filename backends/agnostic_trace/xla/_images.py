"""What lies around a convolution, in the forms that XLA runs soonest on a CPU."""

from typing import Any

from agnostic.backend import Backend
from agnostic.extend import Array
from agnostic_trace.xla._pooling import Padding, Shape


def has_colours(x: Array, dilation: Shape) -> bool:
    """Whether a convolution of `x[N, C, *]` gains from `as_one_channel`."""
    return x.shape[1] == 3 and dilation[-1] == 1


def as_one_channel(
    backend: Backend, x: Array, weight: Array, stride: Shape, padding: Padding
) -> tuple[Array, Array, Shape, Padding]:
    """The same convolution, with each pixel's channels side by side along the last axis.

    XLA takes five times as long for three channels as for one of three times the width.
    """
    xp, channels, (before, after) = backend.xp, x.shape[1], padding[-1]
    x, weight = (
        xp.reshape(xp.moveaxis(a, 1, -1), (a.shape[0], 1, *a.shape[2:-1], a.shape[-1] * channels))
        for a in (x, weight)
    )
    margins = before * channels, after * channels
    return x, weight, (*stride[:-1], stride[-1] * channels), (*padding[:-1], margins)


def batch_norm_channels_last(
    backend: Backend, x: Array, weight: Array, bias: Array, eps: float
) -> tuple[Any, ...]:
    """The primitive `batch_norm`, whose transposes cancel those of the convolutions around it."""
    xp, others = backend.xp, tuple(range(x.ndim - 1))
    x = xp.moveaxis(x, 1, -1)
    # Measured from the first entry, equal entries give exactly 0 however small `eps` is.
    first = backend.stop_gradient(x[(*[0] * len(others), ...)])
    x = x - first
    mean = xp.mean(x, axis=others)
    x = x - mean
    var = xp.mean(x * x, axis=others)
    y = x * ((1 if weight is None else weight) / xp.sqrt(var + eps))
    y = y if bias is None else y + bias
    return xp.moveaxis(y, -1, 1), backend.stop_gradient(first + mean), backend.stop_gradient(var)
