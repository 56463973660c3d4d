"""A loop as `torch._foreach_*` calls, for devices on which no generated kernel can be launched.

Each line of the loop is one call on a list of tensors. Scalars are worked out on the host and go
in as lists of numbers, so a rule that takes a norm waits for the device once in each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from agnostic.backend._internal import Commit
from agnostic.errors import BackendError
from agnostic.extend import numpy_dtype
from agnostic_torch import _namespace
from agnostic_torch._host import torch_dtype
from agnostic_torch._internals import foreach
from agnostic_trace.fusion import InPlaceStepper, Launch, Launcher, Line, Loop

GROUP = 1 << 24
"""About how many elements go into one call, which bounds the memory that temporaries take."""

_UNARY = {"negative": "neg"} | {
    name: name for name in ["abs", "exp", "expm1", "floor", "log", "log1p", "reciprocal", "sqrt"]
}
_BINARY = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "pow": "pow"}
_BINARY |= {"maximum": "maximum", "minimum": "minimum"}
_SYMMETRIC = ("add", "multiply", "maximum", "minimum")
_IDENTITIES = {"sum": 0.0, "max": -np.inf, "min": np.inf}

Value = list[Any]
"""For each tensor of a group, a tensor or a Python number."""

Copies = list[tuple[Value, Value]]
"""Tensors to write, each list with the values for it."""


class _ForeachLaunch(Launch):
    def __init__(self, loop: Loop, sizes: np.ndarray) -> None:
        self._loop = loop
        self.scalars = np.zeros((loop.scalars, sizes.size))
        self._tensors = np.empty((len(loop.arrays), sizes.size), object)
        self._results = np.zeros((len(loop.reductions), sizes.size))
        for row, (kind, _) in enumerate(loop.reductions):
            self._results[row] = _IDENTITIES[kind]
        filled = np.flatnonzero(sizes)
        labels = (np.cumsum(sizes) - sizes)[filled] // GROUP
        self._groups = [filled[labels == label] for label in np.unique(labels)]
        self._last_use = {x: n for n, line in enumerate(loop.lines) for x in line.operands}
        self._last_use |= {x: len(loop.lines) for _, x in (*loop.stores, *loop.reductions)}

    def point(self, row: int, addresses: np.ndarray) -> None:
        self._tensors[row] = addresses

    def reduced(self, row: int) -> np.ndarray:
        return self._results[row]

    def run(self, left: dict[int, Copies]) -> None:
        """`left` holds what remains to be written of each group that has been worked out."""
        for number, group in enumerate(self._groups):
            if number not in left:
                left.setdefault(number, self._worked_out(group))
            for targets, values in left[number]:
                foreach("copy_")(targets, values)
            left[number] = []

    def _worked_out(self, group: np.ndarray) -> Copies:
        tensors = self._tensors[:, group].tolist()
        values = self._values(tensors, self.scalars[:, group])
        for row, (kind, number) in enumerate(self._loop.reductions):
            results = torch.stack([getattr(x, kind)() for x in values[number]])
            self._results[row, group] = results.cpu().numpy()
        written = {id(x) for row, _ in self._loop.stores for x in tensors[row]}
        # A slot may be given the old value of another, which is about to be overwritten.
        return [
            (tensors[row], [x.clone() if id(x) in written else x for x in values[number]])
            for row, number in self._loop.stores
        ]

    def _values(self, tensors: list[Value], scalars: np.ndarray) -> dict[int, Value]:
        """The lines that are stored or reduced. The others are dropped after their last use."""
        lines, values = self._loop.lines, dict[int, Value]()
        for number, line in enumerate(lines):
            if line.op == "load":
                values[number] = tensors[line.args[0]]
            elif line.op == "scalar":
                values[number] = scalars[line.args[0]].astype(numpy_dtype(line.dtype)).tolist()
            else:
                operands = [values[x] for x in line.args]
                values[number] = _at_once(line, operands) or [
                    _alone(line, row, [lines[x].dtype for x in line.args], like)
                    for like, *row in zip(tensors[0], *operands, strict=True)
                ]
            for operand in set(line.operands):
                if self._last_use[operand] == number:
                    del values[operand]
        for _, number in (*self._loop.stores, *self._loop.reductions):
            pairs = zip(values[number], tensors[0], strict=True)
            values[number] = [_spread(x, lines[number].dtype, like) for x, like in pairs]
        return values


def _at_once(line: Line, operands: list[Value]) -> Value | None:
    """The line in one call, or in none, if there is a way."""
    op, numbers = line.op, [not isinstance(x[0], torch.Tensor) for x in operands]
    if op == "where" and numbers == [True, False, False]:
        return [a if chosen else b for chosen, a, b in zip(*operands, strict=True)]
    if op == "square":
        return foreach("mul")(operands[0], operands[0])
    if op in _UNARY and line.dtype.startswith("float"):
        return foreach(_UNARY[op])(operands[0])
    if op in _BINARY and line.dtype.startswith("float"):
        if not numbers[0]:
            return foreach(_BINARY[op])(*operands)
        if op in _SYMMETRIC:
            return foreach(_BINARY[op])(*reversed(operands))
    return None


def _alone(line: Line, operands: list[Any], dtypes: list[str], like: torch.Tensor) -> torch.Tensor:
    """The line for one tensor."""
    arrays = [_spread(x, dtype, like) for x, dtype in zip(operands, dtypes, strict=True)]
    if line.op == "astype":
        return arrays[0].to(torch_dtype(line.dtype))
    return getattr(_namespace, line.op)(*arrays)


def _spread(x: Any, dtype: str, like: torch.Tensor) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x
    return torch.full((), x, dtype=torch_dtype(dtype), device=like.device).expand(like.shape)


class ForeachEngine(Launcher):
    name = "foreach"
    xp = np

    def prepare(self, loop: Loop, sizes: np.ndarray) -> Launch:
        if loop.blocked:
            raise BackendError("quantized state is fused on a GPU only if CuPy is installed")
        return _ForeachLaunch(loop, sizes)

    def job(self, launches: Sequence[_ForeachLaunch]) -> Commit:
        return partial(_run, [(launch, {}) for launch in launches], torch.is_grad_enabled())


def _run(launches: list[tuple[_ForeachLaunch, dict[int, Copies]]], grad_enabled: bool) -> None:
    try:  # `torch.no_grad()`, interrupted on the way in or out, leaves gradients off
        torch.set_grad_enabled(False)
        for launch, left in launches:
            launch.run(left)
    finally:
        torch.set_grad_enabled(grad_enabled)


class ForeachStepper(InPlaceStepper):
    """Its plan holds the tensors themselves where others hold their addresses."""

    def _handles(self, arrays: Sequence[Any], leaves: Sequence[int], starts: Any) -> np.ndarray:
        table = np.empty(len(self._params), object)
        for leaf, x in zip(leaves, arrays, strict=True):
            table[leaf] = x
        return table

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        try:
            super().step(grads, hyperparams)
        finally:  # a gradient that is held could not be freed
            if self._latest.seen.pop("addresses", None) is not None:
                self._latest.plan.point(self._handles([], [], []))
