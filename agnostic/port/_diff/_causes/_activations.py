"""The activations that a difference may come from."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from agnostic.port._diff._numbers import arranged, gap, wide

SAMPLE = 20_000
"""About how many entries an activation is tried on."""
_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _log_softmax(x: np.ndarray) -> np.ndarray:
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def _leaky(slope: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: np.maximum(x, slope * x)


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "no activation": lambda x: x,
    "the exact GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "the tanh GELU": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "the sigmoid GELU": lambda x: x * _sigmoid(1.702 * x),
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "the squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    "hard SiLU": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "SiLU": lambda x: x * _sigmoid(x),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "tanh": np.tanh,
    "a sigmoid": _sigmoid,
    "a softplus": lambda x: np.logaddexp(x, 0),
    "a softmax": lambda x: np.exp(_log_softmax(x)),
    "a log-softmax": _log_softmax,
    **{f"a leaky ReLU of slope {x}": _leaky(x) for x in (0.01, 0.1, 0.2, 0.3)},
}


def activation_of(x: np.ndarray, y: np.ndarray, limit: float) -> str | None:
    """The function that best turns `x` into `y`, if one does."""
    rows = max(1, SAMPLE * len(x) // x.size) if len(x) == len(y) else None
    x, y = wide(x[:rows]), y[:rows]
    errors = {}
    for name, function in ACTIVATIONS.items():
        if (z := function(x)).shape != y.shape:  # a flatten lies between, in whichever order
            errors[name] = gap(np.sort(z, None), np.sort(y, None))
        else:
            errors[name] = gap(arranged(z, y), y)
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= limit else None


def kind_of(ours: str, theirs: str) -> str:
    """What to call the difference between two activations."""
    return "the GELU form" if "GELU" in ours and "GELU" in theirs else "the activation"
