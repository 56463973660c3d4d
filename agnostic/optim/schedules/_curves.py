"""The pieces that schedules are made of."""

import math
from typing import Any

from agnostic.backend._arrays import Array, Namespace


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
