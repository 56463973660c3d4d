"""Padding and sliding windows along spatial axes, for convolution, pooling and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array, device_near
from agnostic.nn._operands import Operands, Shape, constant

Padding = tuple[tuple[int, int], ...]
"""What is added before and after each of the last axes. A negative amount is cut off."""

MAX_SLICES = 16
"""A longer window is gathered in one call, which keeps a compiled program small."""


def along(x: Array, axis: int, start: Any, stop: Any, step: Any = None) -> Array:
    """`x[start:stop:step]` on `axis`."""
    return x[(*[slice(None)] * axis, slice(start, stop, step), ...)]


def cropped(x: Array, axis: int, before: int, after: int) -> Array:
    """`x` without what the negative ones of `before` and `after` cut from `axis`."""
    if before >= 0 and after >= 0:
        return x
    return along(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))


def padded(backend: Backend, x: Array, padding: Padding, value: Any = 0) -> Array:
    """`x` with `padding` of a constant `value`."""
    xp = backend.xp
    for axis, (before, after) in enumerate(padding, x.ndim - len(padding)):
        shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (before, after) if n > 0]
        if x.shape[axis] and backend._sharding(x) is not None:  # `concat` needs equal shardings
            parts = [xp.broadcast_to(xp.full_like(along(x, axis, 0, 1), value), n) for n in shapes]
        else:
            parts = [xp.full(n, value, dtype=x.dtype, device=device_near(x)) for n in shapes]
        if parts:
            parts.insert(int(before > 0), x)
            x = xp.concat(parts, axis=axis)
        x = cropped(x, axis, before, after)
    return x


def gathered(backend: Backend, x: Array, axis: int, table: np.ndarray) -> Array:
    """`x` with `axis` replaced by the axes of `table`, which holds positions along it."""
    xp = backend.xp
    taken = xp.take(x, constant(backend, table.ravel(), x, xp.int32), axis=axis)
    return xp.reshape(taken, (*x.shape[:axis], *table.shape, *x.shape[axis + 1 :]))


def unfolded(backend: Backend, x: Array, axis: int, size: int, stride: int, dilation: int) -> Array:
    """`x` with `axis` replaced by two: the place within a window, and then the window."""
    reach = x.shape[axis] - dilation * (size - 1)
    if size > MAX_SLICES:
        table = dilation * np.arange(size)[:, None] + np.arange(0, reach, stride)
        return gathered(backend, x, axis, table)
    starts = range(0, dilation * size, dilation)
    return backend.xp.stack([along(x, axis, at, at + reach, stride) for at in starts], axis=axis)


def resampled(
    backend: Backend, x: Array, axis: int, table: np.ndarray, weights: np.ndarray
) -> Array:
    """Weighted sums along `axis`. Column `i` of `table` and of `weights` makes output `i`."""
    xp, terms = backend.xp, gathered(backend, x, axis, np.clip(table, 0, x.shape[axis] - 1))
    factors = constant(backend, weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1)), x)
    # An infinite neighbour that has no weight must not turn the sum into NaN.
    return xp.sum(
        (terms if weights.all() else xp.where(factors != 0, terms, 0)) * factors, axis=axis
    )


def batched(call: Operands, x: Array, dims: int) -> Array:
    """The input `x`, which has channels and `dims` spatial axes, with a batch axis."""
    if x.ndim not in (dims + 1, dims + 2) or 0 in tuple(x.shape)[-dims:]:
        axes = ("L", "H, W", "D, H, W")[dims - 1]
        raise call.misfit(f"input[N, C, {axes}] or input[C, {axes}] with no empty {axes}", "input")
    return x if x.ndim == dims + 2 else x[None, ...]


def as_given(call: Operands, y: Array, dtype: str | None = None) -> Array:
    """The result `y`, without a batch axis if the input had none."""
    return call.result(y if y.ndim == call["input"].ndim else y[0, ...], dtype)


def window_counts(
    lengths: Sequence[int], kernel: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> Shape:
    """How many windows fit along each axis."""
    axes = zip(lengths, kernel, stride, padding, dilation, strict=True)
    return tuple([(n + sum(pad) - d * (k - 1) - 1) // s + 1 for n, k, s, pad, d in axes])
