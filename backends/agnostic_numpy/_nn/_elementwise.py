"""Activations and binary cross-entropy, in whatever order their input lies in memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from agnostic_numpy._nn._launch import In, Kernel, Out, inline, share
from agnostic_numpy._nn._math import exp, log1p, logistic, normal
from agnostic_numpy._nn._memory import Arrays, dense, empty
from agnostic_numpy._nn._simd import LANES, load, store, where

_CHUNK = 1 << 12
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


class Elementwise:
    """`formula(x, g)` gives a value and a gradient, of which a pass keeps one."""

    def __init__(self, formula: Any) -> None:
        formula = inline(formula)

        def loop(tasks: Out, x: In, g: In, out: Out, backward: bool) -> None:
            for task in share(tasks):
                for i in range(task * _CHUNK, min(x.size, (task + 1) * _CHUNK), LANES):
                    y, gradient = formula(load(x, (i,)), load(g, (i,)))
                    store(out, (i,), gradient if backward else y)

        loop.__name__ = formula.__name__
        self._kernel = Kernel(loop)

    def __call__(self, x: Any, other: Any = None, *, backward: bool = False) -> np.ndarray:
        order = sorted(range(x.ndim), key=lambda axis: -x.strides[axis])
        first = dense(x.transpose(order))
        second = first if other is None else dense(other.transpose(order))
        out = empty(*first.shape)
        flat = first.ravel(), second.ravel(), out.ravel()
        self._kernel(-(-x.size // _CHUNK), _CHUNK, *flat, backward)
        return out.transpose([order.index(axis) for axis in range(x.ndim)])

    def gradients(self, wanted: Any, g: Any, x: Any) -> Arrays:
        return (self(x, g, backward=True),)


def _relu(x: Any, g: Any) -> Any:
    return where(x <= 0, 0, x), where(x <= 0, 0, g)


def _sigmoid(x: Any, g: Any) -> Any:
    y = logistic(x)[0]
    return y, g * (y * (1 - y))


def _silu(x: Any, g: Any) -> Any:
    gate, slope = logistic(x)
    return x * gate, g * (gate + x * slope)


def _gelu(x: Any, g: Any) -> Any:
    gate, slope = normal(x)
    return x * gate, g * (gate + x * slope)


def _gelu_tanh(x: Any, g: Any) -> Any:
    cubic = _GELU_CUBIC * x * x
    gate, slope = logistic(_GELU_SCALE * x * (1 + cubic))
    return x * gate, g * (gate + where(slope == 0, 0, x * slope * _GELU_SCALE * (1 + 3 * cubic)))


def _binary_cross_entropy(x: Any, target: Any) -> Any:
    loss = x * (where(x < 0, 0, 1) - target) + log1p(exp(-abs(x)))
    return loss, logistic(x)[0] - target


relu, sigmoid, silu = map(Elementwise, (_relu, _sigmoid, _silu))
relu_gradients, sigmoid_gradients, silu_gradients = (f.gradients for f in (relu, sigmoid, silu))
binary_cross_entropy = Elementwise(_binary_cross_entropy)
_GELUS = {"none": Elementwise(_gelu), "tanh": Elementwise(_gelu_tanh)}


def gelu(x: Any, approximate: str) -> np.ndarray:
    return _GELUS[approximate](x)


def gelu_gradients(wanted: Any, g: Any, x: Any, approximate: str) -> Arrays:
    return _GELUS[approximate].gradients(wanted, g, x)


def binary_cross_entropy_gradients(wanted: Any, g: Any, x: Any, target: Any) -> Arrays:
    slope = binary_cross_entropy(x, target, backward=True)
    return np.multiply(slope, g, out=slope), wanted[1] and -x * g
