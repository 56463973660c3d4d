"""Initial weights, with the distributions and arguments of `torch.nn.init`.

Each function returns a new array on the backend and device of its key. A weight's shape is
`[outputs, inputs, *kernel]`.

>>> import agnostic as ag
>>> ag.nn.init.kaiming_uniform(ag.random.key(0), (16, 3, 5, 5), nonlinearity="relu").shape
(16, 3, 5, 5)
"""

import math
from collections.abc import Sequence
from typing import Any

from agnostic import random
from agnostic.backend._internal import Array, dtype_name, widened
from agnostic.errors import DataError
from agnostic.nn._operands import Operands, Sizes, choice, number, sizes

__all__ = [
    "calculate_gain",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "orthogonal",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
]

_LINEAR = [f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)]
_GAINS = dict.fromkeys(["linear", *_LINEAR, "sigmoid"], 1.0)
_GAINS |= {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's standard deviation that suits an activation.

    `param` is the slope of ``"leaky_relu"``, 0.01 by default.
    """
    if choice("nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"]) in _GAINS:
        return _GAINS[nonlinearity]
    return math.sqrt(2 / (1 + (0.01 if param is None else number("param", param)) ** 2))


def uniform(
    key: Array, shape: Sizes, a: float = 0.0, b: float = 1.0, *, dtype: Any = "float32"
) -> Array:
    """Uniform from `a` to `b`."""
    call, a = Operands({"key": key}), number("a", a)
    draw = random.uniform(call["key"], shape, widened(dtype_name(dtype)))
    return call.result(a + (number("b", b, a) - a) * draw, dtype_name(dtype))


def normal(
    key: Array, shape: Sizes, mean: float = 0.0, std: float = 1.0, *, dtype: Any = "float32"
) -> Array:
    """Normal."""
    call = Operands({"key": key})
    draw = random.normal(call["key"], shape, widened(dtype_name(dtype)))
    return call.result(number("mean", mean) + number("std", std, 0) * draw, dtype_name(dtype))


def trunc_normal(
    key: Array,
    shape: Sizes,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    *,
    dtype: Any = "float32",
) -> Array:
    """Normal, within the bounds `a` and `b`. These are values, and not multiples of `std`."""
    call, mean, std = Operands({"key": key}), number("mean", mean), number("std", std, math.ulp(0))
    a, b = number("a", a), number("b", b, a)
    bounds = (a - mean) / std, (b - mean) / std
    draw = random.truncated_normal(call["key"], *bounds, shape, widened(dtype_name(dtype)))
    return call.result(call.xp.clip(mean + std * draw, a, b), dtype_name(dtype))


def xavier_uniform(
    key: Array, shape: Sequence[int], gain: float = 1.0, *, dtype: Any = "float32"
) -> Array:
    """Uniform with variance `gain² * 2 / (fan_in + fan_out)`, also called Glorot's."""
    bound = math.sqrt(3) * _xavier_std(shape, gain)
    return uniform(key, shape, -bound, bound, dtype=dtype)


def xavier_normal(
    key: Array, shape: Sequence[int], gain: float = 1.0, *, dtype: Any = "float32"
) -> Array:
    """Normal with the variance of `xavier_uniform`."""
    return normal(key, shape, 0.0, _xavier_std(shape, gain), dtype=dtype)


def kaiming_uniform(
    key: Array,
    shape: Sequence[int],
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: Any = "float32",
) -> Array:
    """Uniform with variance `calculate_gain(nonlinearity, a)² / fan`, also called He's."""
    bound = math.sqrt(3) * _kaiming_std(shape, a, mode, nonlinearity)
    return uniform(key, shape, -bound, bound, dtype=dtype)


def kaiming_normal(
    key: Array,
    shape: Sequence[int],
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: Any = "float32",
) -> Array:
    """Normal with the variance of `kaiming_uniform`."""
    return normal(key, shape, 0.0, _kaiming_std(shape, a, mode, nonlinearity), dtype=dtype)


def orthogonal(
    key: Array, shape: Sequence[int], gain: float = 1, *, dtype: Any = "float32"
) -> Array:
    """`gain` times a random matrix of `shape[0]` rows, with orthonormal rows or columns."""
    call, columns = Operands({"key": key}), _fans(shape)["fan_in"]
    xp, tall = call.xp, (max(shape[0], columns), min(shape[0], columns))
    q, r = xp.linalg.qr(random.normal(call["key"], tall, widened(dtype_name(dtype))))
    q = xp.where(xp.linalg.diagonal(r) < 0, -q, q)  # the one factorization that all backends share
    q = q if shape[0] >= columns else xp.matrix_transpose(q)
    return call.result(xp.reshape(number("gain", gain) * q, tuple(shape)), dtype_name(dtype))


def _fans(shape: Sequence[int]) -> dict[str, int]:
    if not isinstance(shape, (list, tuple)) or len(shape) < 2:
        raise DataError(f"Expected a shape [outputs, inputs, *kernel], but got {shape!r}.")
    outputs, inputs, *kernel = sizes("shape", shape, len(shape), 0)
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def _xavier_std(shape: Sequence[int], gain: float) -> float:
    return number("gain", gain, 0) * math.sqrt(2 / max(sum(_fans(shape).values()), 1))


def _kaiming_std(shape: Sequence[int], a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(shape)
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fans[choice("mode", mode, fans)], 1))
