"""Losses. They are computed in at least float32, and returned in the dtype of their operands."""

import math

from agnostic import special
from agnostic.backend import Backend
from agnostic.backend._internal import FLOATING, Array, dtype_name, is_whole
from agnostic.errors import DataError
from agnostic.nn._activations import _log_softmax
from agnostic.nn._operands import (
    Operands,
    broadcasts,
    checked_indices,
    choice,
    nan_unless,
    number,
    primitive,
)


def cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The cross-entropy of the logits `input[N, C, *]`, with labels `target[N, *]`.

    A floating-point `target` of the input's shape holds probabilities instead. `weight[C]` weighs
    the classes. The mean of labels divides by their total weight, and is NaN if all are ignored.

    >>> import numpy as np
    >>> round(float(cross_entropy(np.zeros((3, 2)), np.array([0, 1, -100]))), 6)
    0.693147
    """
    call = Operands({"input": input, "target": target}, weight=weight)
    backend, xp, smoothing = call.backend, call.xp, number("label_smoothing", label_smoothing, 0, 1)
    if dtype_name(target.dtype) in FLOATING:
        return _soft_cross_entropy(call, ignore_index, reduction, smoothing)
    logits, weight = _class_rows(call)
    labels = _Labels(call, logits, weight, ignore_index)
    if not smoothing:
        return labels.reduced(
            labels.weighted(_cross_entropy(backend, logits, labels.index)), reduction
        )
    log_p = _log_softmax(backend, logits, 1)
    spread = xp.sum(log_p if weight is None else log_p * weight, axis=1) / logits.shape[1]
    chosen = labels.weighted(_picked(backend, log_p, labels.index))
    return labels.reduced(-(1 - smoothing) * chosen - smoothing * spread, reduction)


@primitive
def _cross_entropy(backend: Backend, logits: Array, target: Array) -> Array:
    return -_picked(backend, _log_softmax(backend, logits, 1), target)


def nll_loss(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """`cross_entropy` with labels, for an `input` that holds log-probabilities already."""
    call = Operands({"input": input, "target": target}, weight=weight)
    log_p, weight = _class_rows(call)
    labels = _Labels(call, log_p, weight, ignore_index)
    return labels.reduced(labels.weighted(-_picked(call.backend, log_p, labels.index)), reduction)


def _class_rows(call: Operands) -> tuple[Array, Array]:
    """The input as one row of classes for each label, and the weights of the classes."""
    x, weight = call.reals("input", "weight", wide=True)
    if not x.ndim or not (classes := x.shape[min(x.ndim - 1, 1)]):
        raise call.misfit("input[C] or input[N, C, *] with at least one class", "input")
    call.expect([classes], "input", "weight")
    if x.ndim > 2:
        x = call.xp.permute_dims(x, (0, *range(2, x.ndim), 1))
    return x if x.ndim == 2 else call.xp.reshape(x, (math.prod(x.shape[:-1]), classes)), weight


def _picked(backend: Backend, rows: Array, index: Array) -> Array:
    return backend.xp.take_along_axis(rows, index[:, None], axis=1)[:, 0]


class _Labels:
    """The target of a classification: checked, flat, and with 0 in place of what is ignored."""

    def __init__(self, call: Operands, rows: Array, weight: Array, ignore_index: int) -> None:
        xp, shape = call.xp, tuple(call["input"].shape)
        if not is_whole(ignore_index) or not -(2**31) <= ignore_index < 2**31:
            raise DataError(f"Expected an int32 for ignore_index, but got {ignore_index!r}.")
        call.expect(shape[:1] + shape[2:] if len(shape) > 1 else (), "input", "target")
        target = xp.reshape(call.integers("target"), (rows.shape[0],))
        self.call, self.kept = call, target != int(ignore_index)
        target = xp.where(self.kept, target, 0)
        self.index, self.valid = checked_indices(call.backend, "target", target, rows.shape[1])
        self.weights = None if weight is None else xp.take(weight, self.index, axis=0)

    def weighted(self, losses: Array) -> Array:
        return losses if self.weights is None else losses * self.weights

    def reduced(self, losses: Array, reduction: str) -> Array:
        call, xp = self.call, self.call.xp
        losses = nan_unless(call.backend, self.valid, xp.where(self.kept, losses, 0))
        if reduction == "none":
            losses = xp.reshape(losses, tuple(call["target"].shape))
        counted = self.weighted(xp.astype(self.kept, losses.dtype))
        return _reduced(call, losses, reduction, ("input", "weight"), counted)


def _soft_cross_entropy(
    call: Operands, ignore_index: int, reduction: str, smoothing: float
) -> Array:
    backend, xp, names = call.backend, call.xp, ("input", "target", "weight")
    x, target, weight = call.reals(*names, wide=True)
    if tuple(target.shape) != tuple(x.shape):
        expected = "integer labels as target, or probabilities in the shape of input"
        raise call.misfit(expected, "target", "input")
    if not is_whole(ignore_index) or ignore_index >= 0:
        raise DataError(
            "Expected no ignore_index, since target holds probabilities and not labels."
        )
    classes, axis = _class_rows(call)[0].shape[1], min(x.ndim - 1, 1)
    target = target * (1 - smoothing) + smoothing / classes if smoothing else target
    if weight is not None:
        target = target * xp.reshape(weight, (classes, *[1] * (x.ndim - axis - 1)))
    return _reduced(
        call, -xp.sum(target * _log_softmax(backend, x, axis), axis=axis), reduction, names
    )


def binary_cross_entropy_with_logits(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Array | None = None,
) -> Array:
    """`-weight * (pos_weight * t * log σ(x) + (1 - t) * log σ(-x))`. Both weights broadcast."""
    call = Operands({"input": input, "target": target}, weight=weight, pos_weight=pos_weight)
    names = ("input", "target", "weight", "pos_weight")
    x, target, weight, pos_weight = call.reals(*names, wide=True)
    call.expect(x.shape, "input", "target")
    for name in names[2:]:
        if call[name] is not None and not broadcasts(call[name].shape, x.shape):
            raise call.misfit(f"{name} to broadcast to input", name, "input")
    if pos_weight is None:
        losses = _binary_cross_entropy(call.backend, x, target)
    else:
        losses = pos_weight * target * special.softplus(-x) + (1 - target) * special.softplus(x)
    return _reduced(call, losses if weight is None else losses * weight, reduction, names)


@primitive
def _binary_cross_entropy(backend: Backend, x: Array, target: Array) -> Array:
    xp, negative = backend.xp, x < 0
    linear = x * xp.where(negative, -target, 1 - target)
    return linear + xp.log1p(xp.exp(xp.where(negative, x, -x)))


_ELEMENTWISE = ("input", "target", "weight")


def mse_loss(
    input: Array, target: Array, *, reduction: str = "mean", weight: Array | None = None
) -> Array:
    """The squared error. With `weight`, of the same shape, the mean is a weighted one."""
    call, error, weight = _errors(input, target, weight)
    losses = error * error
    return _reduced(
        call, losses if weight is None else losses * weight, reduction, _ELEMENTWISE, weight
    )


def l1_loss(
    input: Array, target: Array, *, reduction: str = "mean", weight: Array | None = None
) -> Array:
    """The absolute error. With `weight`, of the same shape, the mean is a weighted one."""
    call, error, weight = _errors(input, target, weight)
    losses = call.xp.abs(error)
    return _reduced(
        call, losses if weight is None else losses * weight, reduction, _ELEMENTWISE, weight
    )


def huber_loss(
    input: Array,
    target: Array,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Array | None = None,
) -> Array:
    """Half the squared error up to `delta`, and linear beyond. The mean divides by the count."""
    call, error, weight = _errors(input, target, weight)
    losses = _huber(call, error, number("delta", delta, math.ulp(0)))
    return _reduced(call, losses if weight is None else losses * weight, reduction, _ELEMENTWISE)


def smooth_l1_loss(
    input: Array, target: Array, *, reduction: str = "mean", beta: float = 1.0
) -> Array:
    """`huber_loss` with `delta=beta`, divided by `beta`. At 0 that is the absolute error."""
    (call, error, _), beta = _errors(input, target, None), number("beta", beta, 0)
    losses = _huber(call, error, beta) / beta if beta else call.xp.abs(error)
    return _reduced(call, losses, reduction, _ELEMENTWISE)


def _errors(input: Array, target: Array, weight: Array) -> tuple[Operands, Array, Array]:
    """Shapes must be equal: broadcasting `[n, 1]` against `[n]` is the usual silent mistake."""
    call = Operands({"input": input, "target": target}, weight=weight)
    x, target, weight = call.reals(*_ELEMENTWISE, wide=True)
    call.expect(x.shape, "input", "target", "weight")
    return call, x - target, weight


def _huber(call: Operands, error: Array, delta: float) -> Array:
    xp = call.xp
    near = xp.abs(error) < delta
    small = xp.where(near, error, 0)
    return xp.where(near, 0.5 * small * small, delta * (xp.abs(error) - 0.5 * delta))


def kl_div(
    input: Array, target: Array, *, reduction: str = "mean", log_target: bool = False
) -> Array:
    """`t * (log t - x)`, for log-probabilities `input` and probabilities `target`.

    ``reduction="batchmean"`` gives the KL divergence, averaged over the first axis.
    """
    call = Operands({"input": input, "target": target})
    xp, (x, target) = call.xp, call.reals("input", "target", wide=True)
    call.expect(x.shape, "input", "target")
    if log_target:
        losses = xp.exp(target) * (target - x)
    else:
        losses = target * (xp.log(xp.where(target == 0, 1, target)) - x)
    if choice("reduction", reduction, ("none", "mean", "sum", "batchmean")) == "batchmean":
        return _reduced(call, losses, "mean", _ELEMENTWISE, count=math.prod(x.shape[:1]))
    return _reduced(call, losses, reduction, _ELEMENTWISE)


def _reduced(
    call: Operands,
    losses: Array,
    reduction: str,
    names: tuple[str, ...],
    weights: Array = None,
    count: int | None = None,
) -> Array:
    """The result, in the dtype of the operands `names`. A mean over nothing is NaN.

    The mean divides by the sum of `weights`, or by `count`, or else by the number of losses.
    """
    xp = call.xp
    if choice("reduction", reduction, ("none", "mean", "sum")) != "none":
        count = math.prod(losses.shape) if count is None else count
        losses = xp.sum(losses)
        if reduction == "mean" and weights is None:
            losses = losses / (count or math.nan)
        elif reduction == "mean":
            nothing = (total := xp.sum(weights)) == 0
            losses = xp.where(nothing, math.nan, losses / xp.where(nothing, 1, total))
    return call.result(losses, None if call.backend._autocasting() else call.dtype(*names))
