"""Matrix products, convolutions and pooling."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from agnostic.port._internal import Node, noted
from agnostic_jax._export._arrays import (
    NoPortableForm,
    Rule,
    Shape,
    Target,
    along,
    is_float,
    lengths,
    like,
    merged,
    others,
    padded,
    permuted,
    reshaped,
    sliced,
    unpermuted,
)
from agnostic_jax._export._elementwise import apply, cast


def _dot_general(out: Target, x: Node, y: Node, *, dimension_numbers: Any, **_: Any) -> Node:
    g, ((x_summed, y_summed), (x_batch, y_batch)) = out.g, dimension_numbers
    dtype = "int32" if out.dtype == "bool" else out.dtype
    x, y = cast(x, dtype), cast(y, dtype)
    x_free, y_free = others(x.ndim, (*x_summed, *x_batch)), others(y.ndim, (*y_summed, *y_batch))
    if x_batch or not is_float(dtype):
        rows = merged(x, *[[axis] for axis in x_batch], x_free, x_summed)
        columns = merged(y, *[[axis] for axis in y_batch], y_summed, y_free)
        if is_float(dtype):
            product = rows @ columns
        else:  # which not every backend can multiply as matrices
            terms = noted(rows[..., None] * columns[..., None, :, :], None, dtype)
            product = g.cast(g.xp.sum(terms, axis=-2), out.dtype)
        shape = (*rows.shape[:-1], columns.shape[-1])
        return reshaped(noted(product, shape, out.dtype), out.shape)
    if x.op == "weight" and y.op != "weight":  # as Equinox writes it
        order = [*range(len(x_free), len(out.shape)), *range(len(x_free))]
        return unpermuted(_linear(y, y_free, y_summed, x, x_free, x_summed), order)
    return _linear(x, x_free, x_summed, y, y_free, y_summed)


def _linear(x: Node, rows: Any, summed: Any, weight: Node, outputs: Any, inputs: Any) -> Node:
    if len(outputs) > 1 or len(inputs) > 1:  # so that the usual kernel is reshaped in place
        matrix = permuted(merged(weight, inputs, outputs), (1, 0))
    else:
        matrix = merged(weight, outputs, inputs)
    y = x.builder.nn.linear(merged(x, *[[axis] for axis in rows], summed), matrix)
    y = noted(y, (*lengths(x, rows), matrix.shape[0]), x.dtype)
    return reshaped(y, (*lengths(x, rows), *lengths(weight, outputs)))


def _conv(
    out: Target,
    x: Node,
    kernel: Node,
    *,
    window_strides: Shape,
    padding: Any,
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: Any,
    feature_group_count: Any,
    batch_group_count: Any,
    **_: Any,
) -> Node:
    g, dims, groups = out.g, x.ndim - 2, feature_group_count
    if batch_group_count != 1 or not 1 <= dims <= 3 or not is_float(out.dtype):
        raise NoPortableForm("of integers, with batch groups or in more than three dimensions")
    x = permuted(cast(x, out.dtype), dimension_numbers.lhs_spec)
    kernel = permuted(cast(kernel, out.dtype), dimension_numbers.rhs_spec)
    shape = tuple([out.shape[axis] for axis in dimension_numbers.out_spec])
    zero, unpadded = g.full((), 0.0, out.dtype), [(0, 0, 0)] * 2
    if set(lhs_dilation) != {1} and groups == 1:
        mirrored = g.xp.flip(permuted(kernel, (1, 0, *range(2, x.ndim))), axis=(*range(2, x.ndim),))
        y = g.call(
            f"nn.conv_transpose{dims}d", x, mirrored, None, lhs_dilation, dilation=rhs_dilation
        )
        reach = [d * (k - 1) for d, k in zip(rhs_dilation, kernel.shape[2:], strict=True)]
        full = [
            (n - 1) * s + 1 + r for n, s, r in zip(x.shape[2:], lhs_dilation, reach, strict=True)
        ]
        margins = [(low - r, high - r, 0) for (low, high), r in zip(padding, reach, strict=True)]
        y = padded(noted(y, (*shape[:2], *full), out.dtype), zero, unpadded + margins)
        if set(window_strides) != {1}:
            y = sliced(y, [0] * y.ndim, shape, (1, 1, *window_strides))
    else:
        margins = [(*pair, s - 1) for pair, s in zip(padding, lhs_dilation, strict=True)]
        even = all(isinstance(a, int) and a == b >= gap == 0 for a, b, gap in margins)
        x = x if even else padded(x, zero, unpadded + margins)
        both = tuple([low if even else 0 for low, _ in padding])
        y = g.call(f"nn.conv{dims}d", x, kernel, None, window_strides, both, rhs_dilation, groups)
    return unpermuted(noted(y, shape, out.dtype), dimension_numbers.out_spec)


def _reduce_window(
    name: str,
    out: Target,
    x: Node,
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Any,
    base_dilation: Shape,
    window_dilation: Shape,
) -> Node:
    g, geometry = out.g, (window_dimensions, window_strides, window_dilation)
    margins = [(*pair, d - 1) for pair, d in zip(padding, base_dilation, strict=True)]
    x = padded(x, g.full((), _identity(name, x.dtype), x.dtype), margins)
    axes = [at for at in range(x.ndim) if (window_dimensions[at], window_strides[at]) != (1, 1)]
    size, stride, dilation = (tuple([part[axis] for axis in axes]) for part in geometry)
    if not (is_float(x.dtype) and 1 <= len(axes) <= 3) or (name == "add" and max(dilation) > 1):
        if is_float(x.dtype) and axes and name != "add":
            raise NoPortableForm("over more than three axes")
        for axis, k, s, d in zip(axes, size, stride, dilation, strict=True):
            shifts = [along(x, axis, at * d, out.shape[axis], s) for at in range(k)]
            x = functools.reduce(functools.partial(apply, f"xp.{name}"), shifts)
        return x
    rest = others(x.ndim, axes)
    images = merged(x, rest[:1], rest[1:], *[[axis] for axis in axes])
    if name == "add":
        y = g.call(f"nn.avg_pool{len(axes)}d", images, size, stride) * math.prod(size)
    else:
        images = images if name == "maximum" else like(images, -images)
        y = g.call(f"nn.max_pool{len(axes)}d", images, size, stride, dilation=dilation)
        y = y if name == "maximum" else -y
    y = noted(y, (*images.shape[:2], *[out.shape[axis] for axis in axes]), x.dtype)
    return unpermuted(reshaped(y, [out.shape[axis] for axis in (*rest, *axes)]), (*rest, *axes))


def _identity(name: str, dtype: str) -> Any:
    if name == "add":
        return 0
    if dtype == "bool":
        return name == "minimum"
    low, high = (
        (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return low if name == "maximum" else high


PRODUCTS: dict[str, Rule] = {
    "conv_general_dilated": _conv,
    "dot_general": _dot_general,
    "reduce_window_max": functools.partial(_reduce_window, "maximum"),
    "reduce_window_min": functools.partial(_reduce_window, "minimum"),
    "reduce_window_sum": functools.partial(_reduce_window, "add"),
}
