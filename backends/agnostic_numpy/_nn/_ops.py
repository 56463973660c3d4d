"""The kernels as operations of the tape.

A primitive is two functions on plain arrays. `name(*args)` gives its results, and after them what
it saves. `name_gradients(wanted, *gs, *saved, *args)` gives a gradient for each leading argument,
or anything for one that is not `wanted`. Higher derivatives are those of the portable twin.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from agnostic.backend._internal import index_error
from agnostic.nn._internal import TWINS
from agnostic_trace import Op, TapeBackend, apply, concrete, items

_MODULES = {
    "_elementwise": ("binary_cross_entropy", "gelu", "relu", "sigmoid", "silu"),
    "_norms": ("batch_norm", "group_norm", "layer_norm", "rms_norm"),
    "_products": ("linear",),
    "_recurrent": ("gru", "lstm"),
    "_softmax": ("attention", "cross_entropy", "log_softmax", "softmax"),
    "_windows": ("avg_pool", "conv", "conv_transpose", "max_pool"),
}
_RESULTS = {"batch_norm": 3, "gru": 2, "lstm": 3}
_DIFFERENTIABLE = {"gru": 2, "lstm": 3}
"""How many results carry a gradient. The others count as saved."""


class KernelPair:
    """The primitive `name`, whose two functions are in `module`."""

    def __init__(self, backend: TapeBackend, module: str, name: str) -> None:
        self._backend, self._module, self._name = backend, f"{__package__}.{module}", name
        self._outputs = _DIFFERENTIABLE.get(name, 1)
        self._forward = Op(f"nn.{name}", self._run, rule=self._first_rule)
        self._backward = Op(f"nn.{name}_gradients", self._run_backward, rule=self._second_rule)

    def __call__(self, *args: Any) -> Any:
        if args[0].dtype != np.float32:
            return NotImplemented
        y = apply(self._forward, *args)
        if type(concrete(y)) is not tuple:
            return y
        return items(y)[: _RESULTS[self._name]] if self._name in _RESULTS else items(y)[0]

    @np.errstate(all="ignore")
    def _run(self, *args: Any, suffix: str = "") -> Any:
        kernel = getattr(importlib.import_module(self._module), self._name + suffix)
        return kernel(*map(_native, args))

    def _run_backward(self, *operands: Any, wanted: tuple[bool, ...]) -> tuple[Any, ...]:
        return tuple(_chosen(self._run(wanted, *operands, suffix="_gradients"), wanted))

    def _first_rule(self, xp: Any, wanted: tuple[bool, ...], g: Any, y: Any, *args: Any) -> Any:
        g, y = (g, y) if type(g) is list else ([g], [y])
        gs = _or_zeros(g[: self._outputs], y)
        found = apply(self._backward, *gs, *y[self._outputs :], *args, wanted=wanted)
        return _placed(items(found), wanted, [None] * len(args))

    def _second_rule(
        self, xp: Any, needed: tuple[bool, ...], g: Any, y: Any, *operands: Any, wanted: Any
    ) -> Any:
        """What was saved gets no gradient: the twin computes it anew from the arguments."""
        saved = range(self._outputs, len(operands) - len(wanted))
        needed = tuple(need and at not in saved for at, need in enumerate(needed))

        def twin(*args: Any) -> Sequence[Any]:
            results = TWINS[self._name](self._backend, *args)
            return results if type(results) is tuple else [results]

        def first(*operands: Any) -> Sequence[Any]:
            return self._vjp(twin, operands[saved.stop :], wanted, operands[: saved.start])

        found = self._vjp(first, operands, needed, _or_zeros(g, y))
        return _placed(found, needed, [None] * len(operands))

    def _vjp(self, fn: Any, args: Sequence[Any], wanted: Sequence[bool], gs: Sequence[Any]) -> Any:
        def weighted(chosen: list[Any]) -> list[Any]:
            results = fn(*_placed(chosen, wanted, args))
            return [sum(self._backend.xp.sum(y * g) for y, g in zip(results, gs, strict=False))]

        return self._backend.differentiate(weighted, _chosen(args, wanted))[1]


def _native(x: Any) -> Any:
    """Kernels read raw memory, so they must never meet another order of bytes."""
    return np.asarray(x, np.float32) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x


def _chosen(values: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return [x for x, want in zip(values, wanted, strict=False) if want]


def _placed(chosen: Sequence[Any], wanted: Sequence[bool], others: Sequence[Any]) -> list[Any]:
    """The inverse of `_chosen`."""
    rest = iter(chosen)
    return [next(rest) if want else x for x, want in zip(others, wanted, strict=True)]


def _or_zeros(gs: Sequence[Any], ys: Sequence[Any]) -> list[Any]:
    zero = np.float32(0)
    return [
        np.broadcast_to(zero, y.shape) if g is None else g for g, y in zip(gs, ys, strict=False)
    ]


def _check_range(indices: np.ndarray, name: str, limit: int) -> np.ndarray:
    if indices.min() < 0 or indices.max() >= limit:
        at = int(np.argmax((indices < 0) | (indices >= limit)))
        raise index_error(name, at, int(indices.flat[at]), limit)
    return indices.copy()  # a compiled program may write to it


_CHECK_RANGE = Op("nn.check_range", _check_range, flat=True)


def nn_primitives(backend: TapeBackend) -> dict[str, Callable[..., Any]]:
    pairs = {
        name: KernelPair(backend, at, name) for at, names in _MODULES.items() for name in names
    }

    def avg_pool(x: Any, kernel: Any, stride: Any, padding: Any) -> Any:
        # The kernel's gradient makes one pass for each place within a stride.
        few = math.prod(stride) <= 16
        return pairs["avg_pool"](x, kernel, stride, padding) if few else NotImplemented

    return {**pairs, "avg_pool": avg_pool, "check_range": lambda *args: apply(_CHECK_RANGE, *args)}
