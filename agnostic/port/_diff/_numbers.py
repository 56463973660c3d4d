"""Measuring how far apart two arrays are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

GROSS = 100
"""An error this many times its limit cannot be a matter of degree."""


def wide(x: Any) -> np.ndarray:
    """`x` in float64."""
    return np.asarray(x, np.float64)


def rms(x: Any) -> float:
    """The root mean square of the finite entries."""
    x = wide(x)
    x = x if np.isfinite(x).all() else x[np.isfinite(x)]
    return math.sqrt(np.vdot(x, x) / x.size) if x.size else 0.0


def gap(a: Any, b: Any, *, floor: float = 0.0, slack: Any = 0.0) -> float:
    """The size of `b - a` over that of the larger, or over `floor` if that is larger still.

    Each entry may be off by its `slack` at no cost. Entries that are not finite must be the same.
    """
    a, b = wide(a), wide(b)
    odd = ~(np.isfinite(a) & np.isfinite(b))
    if odd.any() and not np.array_equal(a[odd], b[odd], equal_nan=True):
        return math.inf
    excess = rms(np.maximum(np.abs(b - a) - slack, 0))
    return excess and excess / max(rms(a), rms(b), floor)


def spacing(x: np.ndarray) -> float:
    """The relative distance between neighbouring values of the dtype of `x`."""
    if x.dtype.kind == "f" and x.dtype.itemsize > 1:
        return float(np.finfo(x.dtype).eps)
    return 2.0**-7 if x.dtype.name == "bfloat16" else 0.0


def factor(a: Any, b: Any, limit: float) -> float | None:
    """The number other than 0 and 1 that turns `a` into `b`, if there is one."""
    a, b = wide(a), wide(b)
    ratio = float(np.vdot(a, b) / np.vdot(a, a))
    fits = math.isfinite(ratio) and ratio and gap(ratio * a, b) <= limit
    return ratio if fits and abs(ratio - 1) > limit else None


def least_squares(residual: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """A point near `x` with a least norm of `residual`, by damped Gauss-Newton steps."""
    now, nudge = residual(x), 1e-7
    for _ in range(20):
        slopes = np.stack([residual(x + dx) - now for dx in nudge * np.eye(len(x))], 1) / nudge
        if not np.isfinite(slopes).all():
            break
        step = np.linalg.lstsq(slopes, now, rcond=1e-6)[0]
        tried = [(y := x - step / 2**n, residual(y)) for n in range(5)]
        better = [both for both in tried if np.linalg.norm(both[1]) < 0.999 * np.linalg.norm(now)]
        if not better:
            break
        x, now = min(better, key=lambda both: np.linalg.norm(both[1]))
    return x


def arranged(x: np.ndarray, like: np.ndarray) -> np.ndarray | None:
    """`x` in the usual layout that brings it nearest to `like`, or None if none fits."""
    fitting = [y.reshape(like.shape) for y in _layouts(x, like) if y.size == like.size]
    return min(fitting, key=lambda y: gap(y, like)) if len(fitting) > 1 else [*fitting, None][0]


def _layouts(x: np.ndarray, like: np.ndarray) -> Iterator[np.ndarray]:
    """Heads may be split off, channels may come first, and time may come before the batch."""
    moved = [np.moveaxis(x, 1, -1), np.moveaxis(x, -1, 1)] if x.ndim > 2 else []
    moved += [x.swapaxes(0, 1)] if x.ndim > 1 else []
    moved = [y for y in moved if y.shape == like.shape]
    if x.shape == like.shape or not moved:
        yield x
    yield from moved
