"""The fused step on this process's parts of tensors that are split among several.

The rule is recorded for the whole tensors, so every process gets the same recipe. Each round's
reductions are then combined among the processes, and all that follows from them is equal too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from agnostic.backend._internal import STRIDE, StepFunction, int32
from agnostic_trace.fusion._recipe import RANDOM_ROUND, Recipe, Value
from agnostic_trace.fusion._recording import StepRecorder

_SIZE, _SHIFT = ("(size)", "float64"), ("(shift)", "int32")


class SplitRecorder(StepRecorder):
    """Its recipes read `tables` as if they were scalar slots."""

    def tables(self, starts: Sequence[int]) -> dict[tuple[str, str], np.ndarray]:
        """For parts that begin at these positions in their tensors."""
        return {
            _SIZE: np.array([math.prod(leaf.shape) for leaf in self.leaves], _SIZE[1]),
            _SHIFT: np.array([int32(STRIDE * start) for start in starts], _SHIFT[1]),
        }

    def record(
        self, function: StepFunction, grads: Sequence[str | None]
    ) -> tuple[Recipe, list[float]]:
        recipe, constants = super().record(function, grads)
        values, moved = list[Value](), list[int]()

        def add(op: str, args: tuple[int, ...], dtype: str, name: str | None = None) -> int:
            values.append(Value(op, args, dtype, value.batch, False, name))
            return len(values) - 1

        for value in recipe.values:
            args = [moved[arg] for arg in value.args]
            if value.op == "size":
                value, args = value._replace(op="astype"), [add("load", (), *_SIZE[::-1])]
            elif value.op == RANDOM_ROUND:
                args[1] = add("add", (args[1], add("load", (), *_SHIFT[::-1])), "int32")
            values.append(value._replace(args=tuple(args)))
            moved.append(len(values) - 1)
        stores = tuple([(batch, name, moved[index]) for batch, name, index in recipe.stores])
        return Recipe(tuple(values), recipe.batches, stores), constants
