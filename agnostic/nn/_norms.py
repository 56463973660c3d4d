"""Normalization. Each result has the dtype of its input, whatever that of the weights."""

import math

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array, widened
from agnostic.errors import DataError
from agnostic.nn._operands import (
    Operands,
    Shape,
    Sizes,
    axis_of,
    number,
    per_channel,
    primitive,
    sizes,
)


def layer_norm(
    input: Array,
    normalized_shape: Sizes,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias` over the last axes, of `normalized_shape`."""
    call = Operands({"input": input}, weight=weight, bias=bias)
    y = _layer_norm(call.backend, *_as_rows(call, normalized_shape), number("eps", eps, 0))
    return _restored(call, y)


def rms_norm(
    input: Array, normalized_shape: Sizes, weight: Array | None = None, eps: float | None = None
) -> Array:
    """`x / sqrt(mean(x²) + eps) * weight`. By default `eps` is that of float32, or of float64."""
    call = Operands({"input": input}, weight=weight)
    x, weight, _ = _as_rows(call, normalized_shape)
    eps = (
        float(np.finfo(widened(call.dtype("input"))).eps) if eps is None else number("eps", eps, 0)
    )
    return _restored(call, _rms_norm(call.backend, x, weight, eps))


def group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """`layer_norm` over each group of the channels of `input[N, C, *]`, with `weight[C]`."""
    call = Operands({"input": input}, weight=weight, bias=bias)
    (x, weight, bias), (groups,) = (
        call.reals("input", "weight", "bias"),
        sizes("num_groups", num_groups, 1),
    )
    if x.ndim < 2 or x.shape[1] % groups:
        raise call.misfit(f"input[N, C, *] with C a multiple of num_groups={groups}", "input")
    call.expect(x.shape[1:2], "input", "weight", "bias")
    return _restored(
        call, _group_norm(call.backend, x, groups, weight, bias, number("eps", eps, 0))
    )


def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, Array | None, Array | None]:
    """Normalize each channel of `input[N, C, *]`: `(output, running_mean, running_var)`.

    Training uses the batch's statistics, and returns new running ones, which carry no gradient:
    `momentum` of the way to the batch's mean and unbiased variance. Nothing is written in place.
    """
    running = {"running_mean": running_mean, "running_var": running_var}
    call = Operands({"input": input}, weight=weight, bias=bias, **running)
    backend, eps = call.backend, number("eps", eps, 0)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise DataError("Expected both running_mean and running_var, or in training neither.")
    x, weight, bias, mean, var = call.reals("input", "weight", "bias", *running, wide=True)
    count = math.prod(x.shape[:1]) * math.prod(x.shape[2:])
    if x.ndim < 2 or (training and count == 1):
        raise call.misfit(
            "input[N, C, *], with several values for each channel in training", "input"
        )
    call.expect(x.shape[1:2], "input", "weight", "bias", *running)
    if not count:
        return _restored(call, _affine(backend, x, weight, bias)), running_mean, running_var
    if not training:
        scale = (1.0 if weight is None else weight) / call.xp.sqrt(var + eps)
        y = _affine(backend, x - per_channel(backend, mean, x.ndim), scale, bias)
        return _restored(call, y), running_mean, running_var
    y, batch_mean, batch_var = _batch_norm(backend, x, weight, bias, eps)
    if mean is None:
        return _restored(call, y), None, None
    share = number("momentum", momentum, 0, 1)
    mean = backend.stop_gradient((1 - share) * mean + share * batch_mean)
    var = backend.stop_gradient((1 - share) * var + share * count / (count - 1) * batch_var)
    mean, var = (
        call.result(mean, call.dtype("running_mean")),
        call.result(var, call.dtype("running_var")),
    )
    return _restored(call, y), mean, var


def normalize(input: Array, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Array:
    """`x / max(‖x‖ₚ, eps)` along `dim`."""
    call = Operands({"input": input})
    xp, (x,) = call.xp, call.reals("input", wide=True)
    norm = xp.linalg.vector_norm(x, axis=axis_of(x, dim), keepdims=True, ord=number("p", p))
    return _restored(call, x / xp.clip(norm, number("eps", eps, 0), None))


def _as_rows(call: Operands, normalized_shape: Sizes) -> list[Array]:
    """The input, weight and bias, with the normalized axes as one."""
    arrays = call.reals("input", "weight", "bias")
    count = max(len(normalized_shape), 1) if isinstance(normalized_shape, (list, tuple)) else 1
    shape = sizes("normalized_shape", normalized_shape, count)
    if tuple(arrays[0].shape)[-count:] != shape:
        raise call.misfit(f"an input that ends in normalized_shape={list(shape)}", "input")
    call.expect(shape, "input", "weight", "bias")
    if count == 1:
        return arrays
    width = math.prod(shape)
    return [x if x is None else call.xp.reshape(x, (*x.shape[:-count], width)) for x in arrays]


def _restored(call: Operands, y: Array) -> Array:
    x = call["input"]
    y = y if y.ndim == x.ndim else call.xp.reshape(y, tuple(x.shape))
    return call.result(y, call.dtype("input"))


def _standardized(
    backend: Backend, x: Array, axes: Shape, eps: float
) -> tuple[Array, Array, Array]:
    """`x` with mean 0 and variance 1 over `axes`, and its mean and biased variance."""
    xp, count = backend.xp, max(math.prod(x.shape[axis] for axis in axes), 1)

    def average(x: Array) -> Array:
        for axis in reversed(axes):  # over several at once, a framework may add entry by entry
            x = xp.sum(x, axis=axis, keepdims=True)
        return x / count

    # Measured from the first entry, equal entries give exactly 0 however small `eps` is.
    first = backend.stop_gradient(
        x[tuple([slice(1 if a in axes else None) for a in range(x.ndim)])]
    )
    x = x - first
    mean = average(x)
    centred = x - mean
    var = average(centred * centred)
    return centred * (1 / xp.sqrt(var + eps)), first + mean, var


def _affine(backend: Backend, x: Array, weight: Array, bias: Array) -> Array:
    x = x if weight is None else x * per_channel(backend, weight, x.ndim)
    return x if bias is None else x + per_channel(backend, bias, x.ndim)


@primitive
def _layer_norm(backend: Backend, x: Array, weight: Array, bias: Array, eps: float) -> Array:
    y = _standardized(backend, x, (x.ndim - 1,), eps)[0]
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@primitive
def _rms_norm(backend: Backend, x: Array, weight: Array, eps: float) -> Array:
    xp = backend.xp
    y = x * (1 / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) / x.shape[-1] + eps))
    return y if weight is None else y * weight


@primitive
def _group_norm(
    backend: Backend, x: Array, groups: int, weight: Array, bias: Array, eps: float
) -> Array:
    xp = backend.xp
    rows = xp.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    y = xp.reshape(_standardized(backend, rows, (2,), eps)[0], tuple(x.shape))
    return _affine(backend, y, weight, bias)


@primitive
def _batch_norm(
    backend: Backend, x: Array, weight: Array, bias: Array, eps: float
) -> tuple[Array, ...]:
    y, *statistics = _standardized(backend, x, (0, *range(2, x.ndim)), eps)
    vectors = [backend.xp.reshape(backend.stop_gradient(s), (x.shape[1],)) for s in statistics]
    return _affine(backend, y, weight, bias), *vectors
