"""Functions of exponentials, arranged so that nothing overflows in a value or in a gradient."""

import math

from agnostic.backend import Backend
from agnostic.backend._internal import Array, describe_array, is_whole
from agnostic.errors import DataError
from agnostic.special._precision import of_real

Axis = int | tuple[int, ...] | None


def logsumexp(x: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))` over `axis`. Where every term is -inf, it is -inf with a zero gradient.

    >>> import numpy as np
    >>> round(float(logsumexp(np.array([1000.0, 1000.0]))), 6)
    1000.693147
    """

    def compute(backend: Backend, x: Array) -> Array:
        xp, axes = backend.xp, _axes(x, axis)
        peak = _peak(backend, x, axes)
        total = xp.sum(xp.exp(x - peak), axis=axes, keepdims=True)
        nothing = total == 0
        result = xp.where(nothing, -math.inf, xp.log(xp.where(nothing, 1.0, total)) + peak)
        return result if keepdims else xp.squeeze(result, axis=axes)

    return of_real(compute, x)


def softmax(x: Array, axis: Axis = -1) -> Array:
    """`exp(x)`, scaled to sum to 1 over `axis`. An entry of -inf gets 0."""

    def compute(backend: Backend, x: Array) -> Array:
        xp, axes = backend.xp, _axes(x, axis)
        weights = xp.exp(x - _peak(backend, x, axes))
        return weights / xp.sum(weights, axis=axes, keepdims=True)

    return of_real(compute, x)


def log_softmax(x: Array, axis: Axis = -1) -> Array:
    """`log(softmax(x))`, which stays finite where `softmax` rounds to 0."""

    def compute(backend: Backend, x: Array) -> Array:
        xp, axes = backend.xp, _axes(x, axis)
        shifted = x - _peak(backend, x, axes)
        return shifted - xp.log(xp.sum(xp.exp(shifted), axis=axes, keepdims=True))

    return of_real(compute, x)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`."""

    def compute(backend: Backend, x: Array) -> Array:
        negative, decay = _decay(backend, x)
        small = decay / (1 + decay)
        return backend.xp.where(negative, small, 1 - small)

    return of_real(compute, x)


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`."""

    def compute(backend: Backend, x: Array) -> Array:
        negative, decay = _decay(backend, x)
        return backend.xp.where(negative, 0.0, x) + backend.xp.log1p(decay)

    return of_real(compute, x)


def _decay(backend: Backend, x: Array) -> tuple[Array, Array]:
    """`x < 0` and `exp(-|x|)`. With `abs`, derivatives at 0 would be wrong."""
    negative = x < 0
    return negative, backend.xp.exp(backend.xp.where(negative, x, -x))


def _peak(backend: Backend, x: Array, axes: tuple[int, ...]) -> Array:
    """The largest entry, as a constant. It is finite, so subtracting it never gives inf - inf."""
    xp, x = backend.xp, backend.stop_gradient(x)
    if 0 in tuple(x.shape):
        return xp.sum(x, axis=axes, keepdims=True)
    limit = float(xp.finfo(x.dtype).max)
    return xp.clip(xp.max(x, axis=axes, keepdims=True), -limit, limit)


def _axes(x: Array, axis: Axis) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    given = axis if isinstance(axis, (tuple, list)) else (axis,)
    valid = {int(at) % x.ndim for at in given if is_whole(at) and -x.ndim <= at < x.ndim}
    if len(valid) != len(given):
        raise DataError(f"Expected distinct axes of {describe_array(x)}, but got axis={axis!r}.")
    return tuple(sorted(valid))
