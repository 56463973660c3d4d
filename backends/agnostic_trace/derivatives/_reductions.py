"""Derivatives of reductions and running totals."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple


def _axes(x: Any, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def _count(x: Any, axis: Any) -> int:
    return math.prod(x.shape[a] for a in _axes(x, axis))


def _kept(xp: Any, reduced: Any, x: Any, axis: Any) -> Any:
    """A reduction of `x` with its axes put back, so that it broadcasts against `x`."""
    if reduced.ndim in (0, x.ndim):
        return reduced
    axes = _axes(x, axis)
    return xp.reshape(reduced, tuple(1 if a in axes else n for a, n in enumerate(x.shape)))


def _sum(
    xp: Any, g: Any, y: Any, x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> Any:
    return xp.broadcast_to(_kept(xp, g, x, axis), x.shape)


def _wide(xp: Any, g: Any) -> Any:
    """`g` ready to be divided by a count, which may be beyond the range of half precision."""
    return xp.astype(g, xp.float32) if g.dtype.itemsize < 4 else g


def _mean(xp: Any, g: Any, y: Any, x: Any, axis: Any = None, **options: Any) -> Any:
    return _sum(xp, _wide(xp, g) / _count(x, axis), y, x, axis, **options)


def _extreme(xp: Any, g: Any, y: Any, x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Ties share the gradient evenly."""
    g, chosen = _wide(xp, g), x == _kept(xp, y, x, axis)
    ties = xp.astype(xp.sum(chosen, axis=axis, keepdims=True), g.dtype)
    return _kept(xp, g, x, axis) / ties * chosen


def _var(
    xp: Any,
    g: Any,
    y: Any,
    x: Any,
    axis: Any = None,
    *,
    correction: float = 0,
    keepdims: Any = None,
) -> Any:
    slope = 2 * _kept(xp, _wide(xp, g), x, axis) / max(_count(x, axis) - correction, 0)
    return slope * (x - xp.mean(x, axis=axis, keepdims=True))


def _std(xp: Any, g: Any, y: Any, x: Any, axis: Any = None, **options: Any) -> Any:
    """Centres twice, or equal entries with a rounded mean would get rounding over rounding."""
    zero, x = y == 0, x - xp.mean(x, axis=axis, keepdims=True)
    return _var(xp, xp.where(zero, 0, g / (2 * xp.where(zero, 1, y))), y, x, axis, **options)


def _before(xp: Any, x: Any) -> Any:
    """The product of the entries before each one on the last axis."""
    return xp.cumulative_prod(x, axis=-1, include_initial=True)[..., :-1]


def _prod(
    xp: Any, g: Any, y: Any, x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> Any:
    """The product of the other entries, found without dividing so that zeros are right."""
    axes = _axes(x, axis)
    last = tuple(range(x.ndim - len(axes), x.ndim))
    moved = xp.moveaxis(x, axes, last)
    rows = xp.reshape(moved, (*moved.shape[: x.ndim - len(axes)], _count(x, axis)))
    others = _before(xp, rows) * _before(xp, rows[..., ::-1])[..., ::-1]
    return _kept(xp, g, x, axis) * xp.moveaxis(xp.reshape(others, moved.shape), last, axes)


def _running(rule: Any) -> Any:
    """A rule for any axis of a running total, from one for the last axis."""

    def on_any_axis(
        xp: Any,
        g: Any,
        y: Any,
        x: Any,
        *,
        axis: int | None = None,
        dtype: Any = None,
        include_initial: bool = False,
    ) -> Any:
        if not x.ndim:
            return g[-1]
        g, x = xp.moveaxis(g, axis or 0, -1), xp.moveaxis(x, axis or 0, -1)
        return xp.moveaxis(rule(xp, g[..., 1:] if include_initial else g, x), -1, axis or 0)

    return on_any_axis


def _cumulative_sum(xp: Any, g: Any, x: Any) -> Any:
    return xp.cumulative_sum(g[..., ::-1], axis=-1)[..., ::-1]


def _cumulative_prod(xp: Any, g: Any, x: Any) -> Any:
    """Solves `s[i] = g[i] + x[i + 1] * s[i + 1]` by doubling, which needs no division."""
    factors, reach = x[..., 1:], 1
    while reach < x.shape[-1]:
        g = xp.concat([g[..., :-reach] + factors * g[..., reach:], g[..., -reach:]], axis=-1)
        factors = factors[..., :-reach] * factors[..., reach:]
        reach *= 2
    return _before(xp, x) * g


RULES: dict[str, Any] = {
    "cumulative_prod": (_running(_cumulative_prod),),
    "cumulative_sum": (_running(_cumulative_sum),),
    "max": (_extreme,),
    "mean": (_mean,),
    "min": (_extreme,),
    "prod": (_prod,),
    "std": (_std,),
    "sum": (_sum,),
    "var": (_var,),
}
