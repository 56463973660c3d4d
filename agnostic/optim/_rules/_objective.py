"""The user's loss as a function of one flat vector, which is how second-order rules see it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend._internal import Array, Leaf, describe_array, is_array
from agnostic.errors import OptimError
from agnostic.optim._parameters import Parameters
from agnostic.optim._step import StepContext
from agnostic.tree import map as tree_map
from agnostic.tree._internal import Tree


class Point(NamedTuple):
    """Parameters with their loss and gradient."""

    x: Array
    loss: float
    g: Array
    steepness: float
    """The largest magnitude in `g`."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.steepness)


def dot(a: Array, b: Array) -> float:
    return float(a @ b)


class Objective:
    """The vector holds the leaves that have a gradient, or all of them if none has."""

    def __init__(self, ctx: StepContext, leaves: list[Leaf]) -> None:
        self.xp, self._dtype = ctx.xp, ctx.dtype
        self._tree: Parameters = ctx.inputs["parameters"]
        self._fn: Any = ctx.inputs.get("fn")
        self._value_and_grad: Any = ctx.inputs.get("value_and_grad")
        given = [x for x in (self._fn, self._value_and_grad) if x is not None]
        if len(given) > 1 or not all(map(callable, given)):
            raise OptimError(
                "Give one function of the parameters, as fn= or as value_and_grad=, but got "
                f"{' and '.join(map(describe_array, given))}."
            )
        self.has_function = bool(given)
        self.evaluations = 0
        self._leaves = leaves
        self.active = [leaf for leaf in leaves if leaf.g is not None] or leaves

    def join(self, arrays: Sequence[Array], rows: tuple[int, ...] = ()) -> Array:
        """One array for each active leaf as a vector, or as `rows` vectors."""
        xp, stop = self.xp, self._tree.backend.stop_gradient
        flat = [
            xp.astype(
                xp.reshape(stop(x), (*rows, math.prod(leaf.p.shape))), self._dtype, copy=False
            )
            for x, leaf in zip(arrays, self.active, strict=True)
        ]
        return xp.concat(flat, axis=-1)

    def split(self, x: Array) -> list[Array]:
        """The inverse of `join`. The results share no memory."""
        xp, end, arrays = self.xp, 0, []
        for leaf in self.active:
            start, end = end, end + math.prod(leaf.p.shape)
            shaped = xp.reshape(x[..., start:end], (*x.shape[:-1], *leaf.p.shape))
            arrays.append(xp.astype(shaped, leaf.p.dtype, copy=True))
        return arrays

    def largest(self, x: Array) -> float:
        """The largest magnitude in a vector; NaN if it holds one."""
        xp = self.xp
        if bool(xp.any(xp.isnan(x))):  # not every framework's maximum passes NaN on
            return math.nan
        return float(xp.max(xp.abs(x))) if x.shape[0] else 0.0

    def given(self) -> Point:
        """The leaves' parameters and gradients, whose loss is not known."""
        g = self.join([leaf.g for leaf in self.active])
        return Point(self.position(), 0.0, g, self.largest(g))

    def position(self) -> Array:
        return self.join([leaf.p for leaf in self.active])

    def at(self, x: Array) -> Point:
        """The loss and gradient at `x`."""
        self.evaluations += 1
        tree, arrays = self._tree, self.split(x)
        if self._fn is not None:
            loss, grads = tree.backend.value_and_grad(self._loss)(arrays)
        else:
            loss, grads = self._called(arrays)
        g = self.join(grads)
        return Point(
            x, float(tree.backend.to_numpy(loss)) if is_array(loss) else loss, g, self.largest(g)
        )

    def hessian_times(self, x: Array, v: Array) -> Array:
        """The Hessian at `x` times `v`. From `value_and_grad`, it is a central difference."""
        if self._fn is not None:
            return self.join(self._tree.backend.hvp(self._loss, self.split(x), self.split(v)))
        h = self.rounding() ** (1 / 3) * (1 + self.largest(x)) / self.largest(v)
        return (self.at(x + h * v).g - self.at(x - h * v).g) / (2 * h)

    def rounding(self) -> float:
        """The relative spacing of numbers in the least precise parameter."""
        bits = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
        return 2.0 ** -min([bits[dtype] for _, dtype in self._tree.expected])

    def _params(self, arrays: list[Array]) -> list[Array]:
        """Every trained parameter in its own dtype, with `arrays` for the active ones."""
        backend = self._tree.backend
        moved = dict(zip([leaf.path for leaf in self.active], arrays, strict=True))
        return [
            self.xp.astype(moved.get(leaf.path, leaf.p), backend.native_dtype(dtype), copy=False)
            for leaf, (_, dtype) in zip(self._leaves, self._tree.expected, strict=True)
        ]

    def _loss(self, arrays: list[Array]) -> Array:
        backend = self._tree.backend
        params = self._tree.rebuild(self._params(arrays))
        return self._fn(tree_map(lambda x: backend.wrap(x) if backend.owns(x) else x, params))

    def _called(self, arrays: list[Array]) -> tuple[Any, list[Array]]:
        tree = self._tree
        result: Tree = self._value_and_grad(
            tree.rebuild([tree.returned(p) for p in self._params(arrays)])
        )
        loss: Any = result[0] if isinstance(result, (tuple, list)) and len(result) == 2 else None
        if not (tuple(loss.shape) == () if is_array(loss) else isinstance(loss, (int, float))):
            raise OptimError(
                "value_and_grad must return (loss, grads) with a scalar loss, but it gave "
                f"{describe_array(result if loss is None else loss)}. Pass a function that gives "
                "only the loss as fn=."
            )
        grads = dict(zip(tree.paths, tree.gradients(result[1]), strict=True))
        return loss, [
            self.xp.zeros_like(x.p) if grads[x.path] is None else grads[x.path] for x in self.active
        ]


def quietly() -> Any:
    """Trials may overflow or leave the loss's domain, which is no cause for NumPy to warn."""
    return np.errstate(all="ignore")
