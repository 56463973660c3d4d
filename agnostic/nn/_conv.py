"""Convolutions and transposed convolutions in one to three dimensions."""

import math

from agnostic.backend import Backend
from agnostic.backend._internal import Array
from agnostic.errors import DataError
from agnostic.nn._operands import Operands, Shape, Sizes, choice, per_channel, primitive, sizes
from agnostic.nn._windows import Padding, as_given, batched, padded, unfolded, window_counts


def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate `input[N, C, L]` with `weight[O, C / groups, k]`."""
    call = Operands({"input": input, "weight": weight}, bias=bias)
    return _convolve(call, 1, stride, padding, dilation, groups)


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate `input[N, C, H, W]` with `weight[O, C / groups, kH, kW]`.

    The batch axis may be left out. `padding` is of zeros, and may be ``"valid"`` or ``"same"``.

    >>> import numpy as np
    >>> conv2d(np.ones((8, 3, 32, 32)), np.ones((16, 3, 3, 3)), stride=2, padding=1).shape
    (8, 16, 16, 16)
    """
    call = Operands({"input": input, "weight": weight}, bias=bias)
    return _convolve(call, 2, stride, padding, dilation, groups)


def conv3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate `input[N, C, D, H, W]` with `weight[O, C / groups, kD, kH, kW]`."""
    call = Operands({"input": input, "weight": weight}, bias=bias)
    return _convolve(call, 3, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """The transpose of `conv1d`, with `weight[C, O / groups, k]`."""
    call = Operands({"input": input, "weight": weight}, bias=bias)
    return _spread(call, 1, stride, padding, output_padding, dilation, groups)


def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """The transpose of `conv2d`, with `weight[C, O / groups, kH, kW]`."""
    call = Operands({"input": input, "weight": weight}, bias=bias)
    return _spread(call, 2, stride, padding, output_padding, dilation, groups)


def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """The transpose of `conv3d`, with `weight[C, O / groups, kD, kH, kW]`."""
    call = Operands({"input": input, "weight": weight}, bias=bias)
    return _spread(call, 3, stride, padding, output_padding, dilation, groups)


def _convolve(
    call: Operands, dims: int, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
) -> Array:
    x, weight, bias, groups = _checked(call, dims, groups, transposed=False)
    stride, dilation = sizes("stride", stride, dims), sizes("dilation", dilation, dims)
    kernel = tuple(weight.shape[2:])
    if not isinstance(padding, str):
        totals = [2 * n for n in sizes("padding", padding, dims, 0)]
    elif choice("padding", padding, ("valid", "same")) == "valid":
        totals = [0] * dims
    elif max(stride) == 1:
        totals = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    else:
        raise DataError(f"Expected a stride of 1 with padding='same', but got stride={stride}.")
    pairs = tuple([(n // 2, n - n // 2) for n in totals])
    if min(window_counts(x.shape[2:], kernel, stride, pairs, dilation)) < 1:
        fits = f"a kernel that fits the input, with padding={padding!r} and dilation={dilation}"
        raise call.misfit(fits, "input", "weight")
    return _result(call, _conv(call.backend, x, weight, bias, stride, pairs, dilation, groups))


def _spread(
    call: Operands,
    dims: int,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Array:
    x, weight, bias, groups = _checked(call, dims, groups, transposed=True)
    stride, dilation = sizes("stride", stride, dims), sizes("dilation", dilation, dims)
    cut, extra = (
        sizes("padding", padding, dims, 0),
        sizes("output_padding", output_padding, dims, 0),
    )
    if any(n >= max(s, d) for n, s, d in zip(extra, stride, dilation, strict=True)):
        raise DataError(
            f"Expected output_padding below either stride or dilation, but got {extra} with "
            f"stride={stride} and dilation={dilation}."
        )
    pairs = tuple([(n, n - more) for n, more in zip(cut, extra, strict=True)])
    axes = zip(x.shape[2:], weight.shape[2:], stride, pairs, dilation, strict=True)
    if any((n - 1) * s + d * (k - 1) < sum(pair) for n, k, s, pair, d in axes):
        raise call.misfit(f"some output to be left by padding={cut}", "input", "weight")
    y = _conv_transpose(call.backend, x, weight, bias, stride, pairs, dilation, groups)
    return _result(call, y)


def _result(call: Operands, y: Array) -> Array:
    return as_given(call, y, call.dtype("input", "weight", "bias"))


def _checked(
    call: Operands, dims: int, groups: int, *, transposed: bool
) -> tuple[Array, Array, Array, int]:
    x, weight, bias = call.factors("input", "weight", "bias")
    x, (groups,) = batched(call, x, dims), sizes("groups", groups, 1)
    whole, share = (*weight.shape, 0, 0)[:2]
    inputs, outputs = (whole, share * groups) if transposed else (share * groups, whole)
    if weight.ndim != x.ndim or 0 in tuple(weight.shape) or whole % groups or inputs != x.shape[1]:
        layout = "C, O / groups" if transposed else "O, C / groups"
        expected = f"weight[{layout}, *kernel] for input[N, C, *size], with groups={groups}"
        raise call.misfit(expected, "input", "weight")
    call.expect([outputs], "weight", "bias")
    return x, weight, bias, groups


@primitive
def _conv(
    backend: Backend,
    x: Array,
    weight: Array,
    bias: Array,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Array:
    """One matrix product for each group, with every window as a column."""
    xp, (outputs, _, *kernel), rows = backend.xp, weight.shape, x.shape[0]
    counts = window_counts(x.shape[2:], tuple(kernel), stride, padding, dilation)
    x = padded(backend, x, padding)
    for axis in reversed(range(len(kernel))):
        x = unfolded(backend, x, 2 + axis, kernel[axis], stride[axis], dilation[axis])
    x = xp.permute_dims(x, (1, *range(2, x.ndim, 2), 0, *range(3, x.ndim, 2)))
    terms = math.prod(weight.shape[1:])
    columns = xp.reshape(x, (groups, terms, rows * math.prod(counts)))
    y = xp.matmul(xp.reshape(weight, (groups, outputs // groups, terms)), columns)
    y = xp.reshape(y, (outputs, rows, *counts))
    y = xp.permute_dims(y, (1, 0, *range(2, y.ndim)))
    return y if bias is None else y + per_channel(backend, bias, y.ndim)


@primitive
def _conv_transpose(
    backend: Backend,
    x: Array,
    weight: Array,
    bias: Array,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Array:
    """A convolution with the mirrored kernel, of the input with zeros between its entries."""
    xp, (inputs, share, *kernel), lengths = backend.xp, weight.shape, tuple(x.shape[2:])
    x = xp.reshape(x, (*x.shape[:2], *[n for length in lengths for n in (length, 1)]))
    x = padded(backend, x, tuple([pair for s in stride for pair in ((0, 0), (0, s - 1))]))
    x = xp.reshape(x, (*x.shape[:2], *[n * s for n, s in zip(lengths, stride, strict=True)]))
    axes = zip(kernel, stride, padding, dilation, strict=True)
    margins = [(d * (k - 1) - cut[0], d * (k - 1) - cut[1] - (s - 1)) for k, s, cut, d in axes]
    weight = xp.reshape(weight, (groups, inputs // groups, share, math.prod(kernel)))
    weight = xp.permute_dims(xp.flip(weight, axis=3), (0, 2, 1, 3))
    weight = xp.reshape(weight, (groups * share, inputs // groups, *kernel))
    x, dims = padded(backend, x, tuple(margins)), len(kernel)
    return _conv(backend, x, weight, bias, (1,) * dims, ((0, 0),) * dims, dilation, groups)
