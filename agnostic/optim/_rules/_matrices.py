"""What the rules share that see a tensor as a matrix, or as a stack of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from agnostic.backend._internal import Array, Namespace, Slots, device_near
from agnostic.optim._formulas import age, bias_correction, ema, is_on
from agnostic.optim._step import scalar_beside

SIDES = ("left", "right")


class Matrices:
    """A tensor as a stack of matrices along its two longest axes after the first `stack_axes`."""

    def __init__(self, xp: Namespace, p: Array, stack_axes: int) -> None:
        self._xp, self._shape = xp, tuple(p.shape)
        self._stack, rest = self._shape[:stack_axes], self._shape[stack_axes:]
        self._column = (*self._stack, math.prod(rest), 1)
        self.exist = 0 not in self._shape and len([n for n in rest if n > 1]) > 1
        """False for a vector or a stack of them, each of which is seen as one column."""
        # Of equal axes, the later count as longer.
        ranked = sorted([(at >= stack_axes, n, at) for at, n in enumerate(self._shape)])
        order = [at for _, _, at in ranked]
        self.axes = tuple(sorted(order[-2:]))
        self._order = (*sorted(order[:-2]), *self.axes)

    def of(self, x: Array) -> Array:
        """The matrices of an array like the tensor."""
        if not self.exist:
            return self._xp.reshape(x, self._column)
        return self._permuted(x, self._order)

    def back(self, matrices: Array) -> Array:
        """The inverse of `of`."""
        if not self.exist:
            return self._xp.reshape(matrices, self._shape)
        order = self._order
        return self._permuted(matrices, tuple([order.index(at) for at in range(len(order))]))

    def _permuted(self, x: Array, order: tuple[int, ...]) -> Array:
        return x if list(order) == sorted(order) else self._xp.permute_dims(x, order)

    def dense_sides(self, limit: int) -> list[str]:
        """The sides that are short enough for a square factor."""
        sides = zip(SIDES, self.axes, strict=True) if self.exist else ()
        return [side for side, at in sides if self._shape[at] <= limit]

    def upright(self, x: Array) -> Array:
        """The matrices `x`, transposed if the tensor's have more columns than rows."""
        rows, columns = [self._shape[at] for at in self.axes]
        return self._xp.matrix_transpose(x) if rows < columns else x


def facing(xp: Namespace, x: Array, side: str) -> Array:
    """The matrices with the axis that a factor on `side` acts on as their rows."""
    return x if side == "left" else xp.matrix_transpose(x)


def identity(xp: Namespace, x: Array, columns: int | None = None) -> Array:
    """For each matrix of `x`, an identity with as many rows, or its first columns."""
    eye = xp.eye(x.shape[-2], columns, dtype=x.dtype, device=device_near(x))
    return xp.broadcast_to(eye, (*x.shape[:-2], *eye.shape))


def placeholders(xp: Namespace, p: Array, names: tuple[str, ...]) -> Slots:
    """A scalar for each slot that a tensor may not need, and for a count of `failures`."""
    return {x: scalar_beside(xp, p, 0, xp.int32 if x == "failures" else p.dtype) for x in names}


def gram(xp: Namespace, x: Array) -> Array:
    """`X Xᵀ`."""
    return x @ xp.matrix_transpose(x)


def squares(xp: Namespace, x: Array, axis: int | tuple[int, ...] = (-2, -1)) -> Array:
    """The sum of squares of each matrix, or along one of its axes."""
    return xp.sum(x * x, axis=axis, keepdims=True)


def nonzero(xp: Namespace, divisor: Array) -> Array:
    """`divisor`, with 1 in place of 0."""
    return xp.where(divisor == 0, 1.0, divisor)


def factorized(xp: Namespace, factorize: Callable[[Array], Array], x: Array) -> Array:
    """`factorize(x)`, or infinity if a matrix is not finite, which some libraries would hide."""
    finite = xp.all(xp.isfinite(x), axis=(-2, -1), keepdims=True)
    return xp.where(finite, factorize(xp.where(finite, x, 0.0)), math.inf)


def aligned(xp: Namespace, basis: Array, reference: Array) -> Array:
    """`basis`, with the sign of each column that points it along that column of `reference`."""
    return xp.where(xp.sum(basis * reference, axis=-2, keepdims=True) < 0, -basis, basis)


def is_due(state: Slots, frequency: int, warmup: int) -> Array:
    """Whether this step is among the first `warmup`, or a multiple of `frequency`."""
    return (state["step"] < warmup) | (state["step"] % frequency == frequency - 1)


def adam(
    xp: Namespace, rule: Any, g: Array, state: Slots, step: Array, floor: tuple[int, ...] = ()
) -> tuple[Array, Slots]:
    """Adam's direction `m̂ / (√v̂ + ε)` with the `betas` and `eps` of `rule`, and its moments.

    With axes as `floor`, ε grows by `rule.damping` times the root of the mean `v̂` along them.
    """
    m, v = ema(rule.betas[0], state["m"], g), ema(rule.betas[1], state["v"], g * g)
    c1 = bias_correction(xp, rule.betas[0], age(state, "m", step))
    root = xp.sqrt(bias_correction(xp, rule.betas[1], age(state, "v", step)))
    eps = rule.eps * root
    if floor:
        eps = eps + rule.damping * xp.sqrt(xp.mean(v, axis=floor, keepdims=True))
    return (root / c1) * m / (xp.sqrt(v) + eps), {"m": m, "v": v}


def descend(rule: Any, p: Array, direction: Array) -> Array:
    """`p − lr (direction + λ p)`."""
    if is_on(rule.weight_decay):
        direction = direction + rule.weight_decay * p
    return p - rule.lr * direction


def low_rank_slots(xp: Namespace, p: Array, view: Matrices, rank: int) -> Slots:
    """A `projector` of the shorter axis to at most `rank`, and moments of what it gives."""
    if not view.exist:
        return {}
    x = view.upright(view.of(p))
    rank = min(rank, x.shape[-1])
    zeros = xp.zeros_like(x[..., :rank])
    return {"m": zeros, "v": zeros, "projector": identity(xp, xp.matrix_transpose(x), rank)}
