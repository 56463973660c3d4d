"""Dense layers, lookups and dropout."""

import math

from agnostic.backend import Backend
from agnostic.backend._internal import Array, device_near, dtype_name, is_whole, widened
from agnostic.errors import DataError
from agnostic.nn._operands import (
    Operands,
    checked_indices,
    half_primitive,
    nan_unless,
    number,
    sizes,
)
from agnostic.random._internal import Words, drawn, form, lengths_of
from agnostic.special._internal import cast, or_nan

MAX_HALF_LOOKUPS = 32
"""More are made in float32, since a frequent row's gradient would stop growing in half precision.
A step of decoding stays below it, and so does not pay for a cast of the whole table."""


def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """`input @ weight.T + bias`, for `input[..., I]`, `weight[O, I]` and `bias[O]`.

    >>> import numpy as np
    >>> linear(np.array([1.0, 2.0]), np.array([[3.0, 4.0]]), np.array([0.5])).tolist()
    [11.5]
    """
    call = Operands({"input": input, "weight": weight}, bias=bias)
    x, w, b = call.factors("input", "weight", "bias")
    if w.ndim != 2 or tuple(x.shape)[-1:] != tuple(w.shape)[1:]:
        raise call.misfit("input[..., I] and weight[O, I]", "input", "weight")
    call.expect(w.shape[:1], "weight", "bias")
    return call.result(_linear(call.backend, x, w, b), call.dtype("input", "weight", "bias"))


@half_primitive
def _linear(backend: Backend, x: Array, weight: Array, bias: Array) -> Array:
    xp = backend.xp
    rows = x if x.ndim == 2 else xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    y = xp.matmul(rows, xp.matrix_transpose(weight))
    if bias is not None:  # whose gradient is a long sum, too long for half precision
        wide = widened(dtype := dtype_name(y.dtype))
        y = cast(backend, cast(backend, y, wide) + cast(backend, bias, wide), dtype)
    return y if x.ndim == 2 else xp.reshape(y, (*x.shape[:-1], weight.shape[0]))


def embedding(input: Array, weight: Array, padding_idx: int | None = None) -> Array:
    """The rows of `weight[V, D]` at the indices `input`. Row `padding_idx` gets no gradient."""
    call = Operands({"input": input, "weight": weight})
    backend, xp = call.backend, call.xp
    (table,) = call.reals("weight", wide=math.prod(input.shape) > MAX_HALF_LOOKUPS)
    if table.ndim != 2 or not table.shape[0]:
        raise call.misfit("weight[V, D] with at least one row", "weight")
    count, width = table.shape
    if padding_idx is not None and not (is_whole(padding_idx) and -count <= padding_idx < count):
        raise call.misfit(f"padding_idx={padding_idx!r} to be a row of weight", "weight")
    indices, valid = checked_indices(backend, "input", _flat(call, "input"), count)
    rows = _embedding(backend, table, indices)
    if padding_idx is not None:
        frozen = (indices == int(padding_idx) % count)[:, None]
        rows = xp.where(frozen, backend.stop_gradient(rows), rows)
    rows = xp.reshape(nan_unless(backend, valid, rows), (*input.shape, width))
    return call.result(rows, call.dtype("weight"))


@half_primitive
def _embedding(backend: Backend, weight: Array, indices: Array) -> Array:
    return backend.xp.take(weight, indices, axis=0)


def one_hot(tensor: Array, num_classes: int = -1) -> Array:
    """A new last axis that is 1 at each index and else 0, in int64 where the backend has that.

    Without `num_classes` the largest index decides, which compiled code cannot read.
    """
    call = Operands({"tensor": tensor})
    backend, xp, indices = call.backend, call.xp, _flat(call, "tensor")
    if is_whole(num_classes) and num_classes == -1 and indices.shape[0]:
        num_classes = max(int(xp.max(indices)), 0) + 1
    (count,) = sizes("num_classes", num_classes, 1)
    indices, valid = checked_indices(backend, "tensor", indices, count)
    classes = xp.arange(count, dtype=indices.dtype, device=device_near(indices))
    hot = cast(backend, indices[:, None] == classes, backend.stored_dtype("int64"))
    hot = hot if valid is None else or_nan(xp, valid, hot)
    return call.result(xp.reshape(hot, (*tensor.shape, count)))


def _flat(call: Operands, name: str) -> Array:
    return call.xp.reshape(call.integers(name), (math.prod(call[name].shape),))


def dropout(
    input: Array, p: float = 0.5, training: bool = True, *, key: Array | None = None
) -> Array:
    """Zero where `ag.random.uniform(key, input.shape) < p`, and elsewhere `input / (1 - p)`."""
    call, p = Operands({"input": input}, key=key), number("p", p, 0, 1)
    if not (training and p):
        return input
    (x,) = call.reals("input", wide=True)
    return call.result(dropped(call.backend, x, p, call["key"]), call.dtype("input"))


def dropped(backend: Backend, x: Array, p: float, key: Array | None) -> Array:
    """`dropout` in training, of checked arguments."""
    if key is None:
        raise DataError(
            "Expected key= for dropout in training, since nothing here keeps random state. Pass "
            "one that is new at each step and place, such as ag.random.fold(ctx.key, 'layer', 0)."
        )
    return x * drawn(backend, key, lengths_of(tuple(x.shape)), _dropout, dtype_name(x.dtype), p)


@form
def _dropout(words: Words, p: float) -> Array:
    return words.xp.astype(words.coarse() >= p, words.dtype) * (1 / (1 - p) if p < 1 else 0.0)
