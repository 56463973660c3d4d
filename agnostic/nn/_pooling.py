"""Max, average and adaptive pooling in one to three dimensions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array, device_near
from agnostic.errors import DataError
from agnostic.nn._operands import Operands, Shape, Sizes, constant, primitive, sizes
from agnostic.nn._windows import (
    Padding,
    as_given,
    batched,
    gathered,
    padded,
    resampled,
    unfolded,
    window_counts,
)

OutputSize = int | Sequence[int | None]
"""`None` keeps the size of an axis."""


def max_pool1d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of `input[N, C, L]`."""
    return _maxima(input, 1, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of `input[N, C, H, W]`.

    The first maximum of a window gets all of its gradient. With `return_indices`, the second result
    is its flat position within the channel.
    """
    return _maxima(input, 2, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of `input[N, C, D, H, W]`."""
    return _maxima(input, 3, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window of `input[N, C, L]`."""
    return _means(input, 1, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window of `input[N, C, H, W]`."""
    return _means(
        input, 2, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window of `input[N, C, D, H, W]`."""
    return _means(
        input, 3, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def adaptive_max_pool1d(input: Array, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool1d`, with windows chosen to give `output_size`."""
    return _adaptive_maxima(input, 1, output_size, return_indices)


def adaptive_max_pool2d(input: Array, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool2d`, with windows chosen to give `output_size`."""
    return _adaptive_maxima(input, 2, output_size, return_indices)


def adaptive_max_pool3d(input: Array, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool3d`, with windows chosen to give `output_size`."""
    return _adaptive_maxima(input, 3, output_size, return_indices)


def adaptive_avg_pool1d(input: Array, output_size: OutputSize) -> Array:
    """`avg_pool1d`, with windows chosen to give `output_size`."""
    return adaptive_means(input, 1, output_size)


def adaptive_avg_pool2d(input: Array, output_size: OutputSize) -> Array:
    """`avg_pool2d`, with windows chosen to give `output_size`."""
    return adaptive_means(input, 2, output_size)


def adaptive_avg_pool3d(input: Array, output_size: OutputSize) -> Array:
    """`avg_pool3d`, with windows chosen to give `output_size`."""
    return adaptive_means(input, 3, output_size)


def _geometry(
    call: Operands,
    x: Array,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Shape, Shape, Padding, Shape]:
    """The options for each axis. `ceil_mode` becomes the padding that its last window needs."""
    dims, lengths = x.ndim - 2, tuple(x.shape[2:])
    kernel, dilation = sizes("kernel_size", kernel, dims), sizes("dilation", dilation, dims)
    stride = kernel if stride is None or stride in ((), []) else sizes("stride", stride, dims)
    padding, pairs = sizes("padding", padding, dims, 0), []
    for n, k, s, p, d in zip(lengths, kernel, stride, padding, dilation, strict=True):
        if 2 * p > k:
            raise DataError(
                f"Expected padding of at most half of kernel_size, but got {padding} for {kernel}."
            )
        spare = n + 2 * p - d * (k - 1) - 1
        extra = -spare % s if ceil_mode else 0
        starts_inside = spare + extra < n + p
        pairs.append((p, p + extra if starts_inside else p))
    if min(window_counts(lengths, kernel, stride, tuple(pairs), dilation)) < 1:
        fits = f"kernel_size={kernel} to fit, with padding={padding} and dilation={dilation}"
        raise call.misfit(fits, "input")
    return kernel, stride, tuple(pairs), dilation


def _adaptive_windows(x: Array, output_size: OutputSize) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each axis, where its windows start and end."""
    lengths = tuple(x.shape[2:])
    if isinstance(output_size, (list, tuple)) and len(output_size) == len(lengths):
        output_size = [n if m is None else m for n, m in zip(lengths, output_size, strict=True)]
    pairs = zip(lengths, sizes("output_size", output_size, len(lengths)), strict=True)
    return [(np.arange(m) * n // m, -(-np.arange(1, m + 1) * n // m)) for n, m in pairs]


def _table(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A column of positions for each window. Those of the shorter windows run past their ends."""
    return starts + np.arange((ends - starts).max())[:, None]


# Maxima


def _maxima(
    input: Array,
    dims: int,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    call = Operands({"input": input})
    x = batched(call, call.reals("input", wide=return_indices)[0], dims)
    geometry = _geometry(call, x, kernel, stride, padding, dilation, ceil_mode)
    if not return_indices:
        return as_given(call, _max_pool(call.backend, x, *geometry))
    y, indices = _sliding_maxima(call.backend, x, _positions(call.backend, x), *geometry)
    return as_given(call, y, call.dtype("input")), as_given(call, indices)


@primitive
def _max_pool(backend: Backend, x: Array, *geometry: Any) -> Array:
    return _sliding_maxima(backend, x, None, *geometry)[0]


def _sliding_maxima(
    backend: Backend,
    x: Array,
    positions: Array,
    kernel: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
) -> tuple[Array, Array]:
    def windows(x: Array, at: int) -> Array:
        return unfolded(backend, x, 2 + at, kernel[at], stride[at], dilation[at])

    positions = None if positions is None else padded(backend, positions, padding, -1)
    return _first_maxima(backend, padded(backend, x, padding, -math.inf), positions, windows)


def _adaptive_maxima(input: Array, dims: int, output_size: OutputSize, return_indices: bool) -> Any:
    call = Operands({"input": input})
    backend, x = call.backend, batched(call, call.reals("input", wide=True)[0], dims)
    tables = [np.minimum(_table(*span), span[1] - 1) for span in _adaptive_windows(x, output_size)]
    positions = _positions(backend, x) if return_indices else None
    y, indices = _first_maxima(
        backend, x, positions, lambda x, at: gathered(backend, x, 2 + at, tables[at])
    )
    y = as_given(call, y, call.dtype("input"))
    return (y, as_given(call, indices)) if return_indices else y


def _positions(backend: Backend, x: Array) -> Array:
    xp, whole = backend.xp, backend.native_dtype(backend.stored_dtype("int64"))
    flat = xp.arange(math.prod(x.shape[2:]), dtype=whole, device=device_near(x))
    return xp.reshape(flat, (1, 1, *x.shape[2:]))


def _first_maxima(
    backend: Backend, x: Array, positions: Array, windows: Callable[[Array, int], Array]
) -> tuple[Array, Array]:
    """The first maximum of each window and its position, where NaN counts as the largest.

    The axes are pooled one by one, from the last, which finds the first in row-major order.
    """
    xp = backend.xp
    for axis in reversed(range(2, x.ndim)):
        x = windows(x, axis - 2)
        values, size = backend.stop_gradient(x), x.shape[axis]
        rank = xp.arange(size, dtype=xp.int32, device=device_near(x))
        rank = xp.reshape(rank, (size, *[1] * (x.ndim - axis - 1)))
        if positions is not None:  # padding comes last among equals
            positions = windows(positions, axis - 2)
            rank = xp.where(positions < 0, rank + size, rank)
        largest = (values == xp.max(values, axis=axis, keepdims=True)) | xp.isnan(values)
        rank = xp.where(largest, rank, 2 * size)
        first = rank == xp.min(rank, axis=axis, keepdims=True)
        x = xp.sum(xp.where(first, x, 0), axis=axis)
        if positions is not None:
            positions = xp.max(xp.where(first, positions, -1), axis=axis)
    return x, positions


# Means


def _means(
    input: Array,
    dims: int,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Array:
    call = Operands({"input": input})
    x = batched(call, call.reals("input", wide=True)[0], dims)
    kernel, stride, pairs, _ = _geometry(call, x, kernel, stride, padding, 1, ceil_mode)
    y = _avg_pool(call.backend, x, kernel, stride, pairs)
    if divisor is not None:
        y = y * (math.prod(kernel) / sizes("divisor_override", divisor, 1)[0])
        return as_given(call, y, call.dtype("input"))
    # Each sum was divided by the whole kernel, of which an edge window may count only a part.
    factors = []
    for n, count, k, s, (p, _) in zip(x.shape[2:], y.shape[2:], kernel, stride, pairs, strict=True):
        starts, counted = np.arange(count) * s - p, p if count_include_pad else 0
        factors.append(k / (np.minimum(starts + k, n + counted) - np.maximum(starts, -counted)))
    if (factor := functools.reduce(np.multiply.outer, factors)).max() > 1:
        y = y * constant(call.backend, factor, y)
    return as_given(call, y, call.dtype("input"))


@primitive
def _avg_pool(backend: Backend, x: Array, kernel: Shape, stride: Shape, padding: Padding) -> Array:
    x = padded(backend, x, padding)
    for axis, (k, s) in enumerate(zip(kernel, stride, strict=True), 2):
        x = backend.xp.sum(unfolded(backend, x, axis, k, s, 1), axis=axis)
    return x / math.prod(kernel)


def adaptive_means(input: Array, dims: int, output_size: OutputSize) -> Array:
    """Adaptive average pooling over `dims` axes."""
    call = Operands({"input": input})
    xp, x = call.xp, batched(call, call.reals("input", wide=True)[0], dims)
    for axis, (starts, ends) in enumerate(_adaptive_windows(x, output_size), 2):
        size, rest = divmod(x.shape[axis], len(starts))
        if rest:
            table = _table(starts, ends)
            x = resampled(call.backend, x, axis, table, (table < ends) / (ends - starts))
        else:
            split = (*x.shape[:axis], len(starts), size, *x.shape[axis + 1 :])
            x = xp.sum(xp.reshape(x, split), axis=axis + 1) / size
    return as_given(call, x, call.dtype("input"))
