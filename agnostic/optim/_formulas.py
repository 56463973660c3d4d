"""Pieces of mathematics that several rules or schedules share."""

from __future__ import annotations

import math
from typing import Any

from agnostic.backend import array_namespace
from agnostic.backend._internal import Array, Namespace, Slots, dtype_name, is_array
from agnostic.optim._step import CLEARED_AT, scalar_beside


def age(state: Slots, slot: str, step: Array) -> Array:
    """How many updates `slot` holds: `step`, unless the slot has been cleared on the way."""
    if slot + CLEARED_AT not in state:
        return step
    xp, cleared = array_namespace(step), state[slot + CLEARED_AT]
    if dtype_name(cleared.dtype) != "int32":
        return xp.maximum(step - cleared, xp.ones_like(step))
    # Above 2**24, float32 cannot tell one step from the next.
    return xp.astype(state["step"] - cleared + 1, step.dtype)


def is_on(setting: Any) -> bool:
    """Whether a setting takes part in the step: it is not 0, or it is scheduled and may not be."""
    return is_array(setting) or bool(setting)


def like_array(xp: Namespace, setting: Any, x: Array) -> Any:
    """A setting that keeps the dtype of `x` when they meet, as a number does."""
    return xp.astype(setting, x.dtype) if is_array(setting) else setting


def filled(xp: Namespace, x: Array, setting: Any) -> Array:
    """`xp.full_like` for a setting, which may be an array."""
    if isinstance(setting, (int, float)):
        return xp.full_like(x, setting)
    return xp.zeros_like(x) + like_array(xp, setting, x)


def clamped(xp: Namespace, x: Array, least: Any, most: Any = None) -> Array:
    """`xp.clip` between settings, which may be arrays."""
    if isinstance(least, (int, float)) and (most is None or isinstance(most, (int, float))):
        return xp.clip(x, float(least), None if most is None else float(most))
    x = xp.maximum(x, least if is_array(least) else filled(xp, x, least))
    return x if most is None else xp.minimum(x, most if is_array(most) else filled(xp, x, most))


def logarithm(xp: Namespace, base: Any) -> Any:
    """The logarithm of a setting, which is not rounded first. That of 0 is −69, to stay finite."""
    if is_array(base):
        return xp.log(xp.clip(base, 1e-30, None))
    return math.log(base or 1e-30) if isinstance(base, (int, float)) else base.log()


def bias_correction(xp: Namespace, beta: float | Array, t: Array) -> Array:
    """`1 − β^t`, accurate to rounding. Raising a rounded β to the power would lose five digits.

    A β that changes counts with its present value, as in PyTorch and optax.
    """
    return -xp.expm1(t * logarithm(xp, beta)) if is_on(beta) else xp.ones_like(t)


def power(xp: Namespace, base: float | Array, t: Array) -> Array:
    """`base^t` for a base above 0, without rounding the base first."""
    return xp.exp(t * logarithm(xp, base))


def ema(beta: Any, average: Array, value: Array) -> Array:
    """One step of an exponential moving average."""
    return beta * average + (1 - beta) * value


def adaptive(xp: Namespace, rate: Any, m: Array, v: Array, c2: Array, eps: float) -> Array:
    """`rate × m / (√(v / c2) + eps)`, with one root and one division for each element."""
    root = xp.sqrt(c2)
    return (rate * root) * m / (xp.sqrt(v) + eps * root)


def norm(xp: Namespace, x: Array) -> Array:
    """The Euclidean norm of a whole tensor."""
    return xp.sqrt(xp.sum(x * x))


def rms(xp: Namespace, x: Array) -> Array:
    """The root of the mean square of a whole tensor, and 0 for an empty one."""
    return norm(xp, x) / math.sqrt(max(math.prod(x.shape), 1))


def trust_ratio(xp: Namespace, wanted: Array, length: Array, eps: float = 0.0) -> Array:
    """`wanted / (length + eps)`, or 1 if either is 0, so that a tensor of zeros can move."""
    idle = (wanted == 0) | (length == 0)
    return xp.where(idle, 1.0, wanted / xp.where(idle, 1.0, length + eps))


def scalar_slot(xp: Namespace, p: Array, value: float = 0.0) -> Array:
    """The first value of a slot that holds one number for the tensor `p`."""
    return scalar_beside(xp, p, value, p.dtype)


def decayed(rule: Any, p: Array, g: Array, *, decoupled: bool = False) -> tuple[Array, Array]:
    """`p` and `g` after weight decay: added to the gradient, or taken from the parameter.

    Keras decouples the decay of every optimizer.
    """
    if not is_on(rule.weight_decay):
        return p, g
    if decoupled or getattr(rule, "like", None) == "keras":
        # The factor 1 − lr × decay would round to 1 in float32 at common settings.
        return p - (rule.lr * rule.weight_decay) * p, g
    return p, g + rule.weight_decay * p


def remaining(xp: Namespace, t: Array, steps: Any) -> Array:
    """The share of `steps` that is left at `t`: from 1 down to exactly 0, where it stays."""
    return xp.clip((steps - t) / steps, 0.0, 1.0)


def half_cosine(xp: Namespace, left: Array) -> Array:
    """`(1 + cos πx) / 2` at `x = 1 − left`, in a form that keeps its digits near 0."""
    sine = xp.sin(math.pi / 2 * left)
    return sine * sine


def between(start: Any, end: Any, weight: Array) -> Array:
    """`start` at a weight of 1, and `end` at 0."""
    return weight * start + (1 - weight) * end


def periods(xp: Namespace, t: Array, length: int) -> Array:
    """`t // length`, which stays right when a compiler multiplies by the reciprocal."""
    nearest = xp.round(t / length)
    return xp.where(nearest * length > t, nearest - 1, nearest)
