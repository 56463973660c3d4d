"""Functions of exponentials, arranged so that nothing overflows, and the dtypes of all."""

import math
from collections.abc import Callable, Sequence

from agnostic.backend import Backend
from agnostic.backend._internal import (
    FLOATING,
    Array,
    Namespace,
    describe_array,
    dtype_name,
    is_whole,
    portable,
)
from agnostic.errors import DataError


def cast(backend: Backend, x: Array, dtype: str) -> Array:
    """`x` in `dtype`, which costs nothing if it has that already."""
    return x if dtype_name(x.dtype) == dtype else backend.xp.astype(x, backend.native_dtype(dtype))


def widened_integers(backend: Backend, x: Array) -> Array:
    """Integers as int32 or int64, the two that primitives take."""
    wide = dtype_name(x.dtype) in ("int64", "uint32", "uint64")
    return cast(backend, x, backend.stored_dtype("int64") if wide else "int32")


def on_reals(backend: Backend, compute: Callable[..., Array], *arrays: Array) -> Array:
    """`compute(*arrays)` in float32, or in float64 if one of them has it.

    The result has the arrays' floating-point dtype if they share one, half precision included.
    """
    names = [dtype_name(x.dtype) for x in arrays]
    for name, x in zip(names, arrays, strict=True):
        if name not in FLOATING and not name.startswith(("int", "uint", "bool")):
            raise DataError(f"Expected real numbers, but got {describe_array(x)}.")
    working = "float64" if "float64" in names else "float32"
    floating = {name for name in names if name in FLOATING}
    result = compute(*[cast(backend, x, working) for x in arrays])
    return cast(backend, result, floating.pop() if len(floating) == 1 else working)


def of_real(compute: Callable[[Backend, Array], Array], x: Array) -> Array:
    """`compute(backend, x)` as a public function of one real array."""
    return portable(lambda backend, x: on_reals(backend, lambda x: compute(backend, x), x), x=x)


def by_primitive(name: str, twin: Callable[[Namespace, Array], Array], x: Array) -> Array:
    """The backend's primitive `name` of one real array, or else its twin."""

    def compute(backend: Backend, x: Array) -> Array:
        native = backend.primitives.get(name)
        return twin(backend.xp, x) if native is None else native(x)

    return of_real(compute, x)


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """By Horner's rule. The highest power's coefficient comes first."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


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
