"""Changing an array's size: padding and interpolation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array, is_whole
from agnostic.errors import DataError
from agnostic.nn._operands import Operands, Shape, Sizes, choice, number, primitive, sizes
from agnostic.nn._pooling import adaptive_means
from agnostic.nn._windows import along, batched, cropped, gathered, padded, resampled


def pad(
    input: Array, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Array:
    """Pad the last axes, by pairs `(before, after)` from the last one back. Negative amounts crop.

    `mode` is ``"constant"``, ``"reflect"``, ``"replicate"`` or ``"circular"``.

    >>> import numpy as np
    >>> pad(np.array([[1, 2, 3]]), (2, 1), "reflect").tolist()
    [[3, 2, 1, 2, 3, 2]]
    """
    call = Operands({"input": input})
    x, mode = call["input"], choice("mode", mode, ("constant", "reflect", "replicate", "circular"))
    listed = isinstance(pad, (list, tuple)) and all(map(is_whole, pad))
    if not listed or len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise call.misfit(f"pad={pad!r} to hold two whole numbers for each padded axis", "input")
    pairs = tuple([(int(pad[at - 2]), int(pad[at - 1])) for at in range(len(pad), 0, -2)])
    for n, (before, after) in zip(x.shape[x.ndim - len(pairs) :], pairs, strict=True):
        left = n + min(before, 0) + min(after, 0)
        most = {"reflect": n - 1, "circular": left, "replicate": n and math.inf}.get(mode, math.inf)
        if n + before + after < 0 or max(before, after) > max(most, 0):
            raise call.misfit(f"an input long enough for pad={tuple(pad)} in {mode} mode", "input")
    if mode == "constant":
        return call.result(padded(call.backend, x, pairs, _fill(call, value)))
    if value:
        raise DataError(f"Expected a value only in constant mode, but mode is {mode!r}.")
    for axis, (before, after) in enumerate(pairs, x.ndim - len(pairs)):
        x = _extended(call.xp, x, axis, before, after, mode)
    return call.result(x)


def _fill(call: Operands, value: Any) -> Any:
    """`value` as the kind of Python number that the input holds."""
    xp, dtype, value = call.xp, call["input"].dtype, 0 if value is None else value
    real = number("value", value) if value == value else math.nan
    if xp.isdtype(dtype, "bool"):
        return bool(value)
    if not xp.isdtype(dtype, "integral"):
        return real
    if not (real.is_integer() and xp.iinfo(dtype).min <= int(value) <= xp.iinfo(dtype).max):
        raise call.misfit(f"value={value!r} to fit the dtype of input", "input")
    return int(value)


def _extended(xp: Any, x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    if mode == "circular":  # it wraps what is left after cropping; the others crop last
        x, before, after = cropped(x, axis, before, after), max(before, 0), max(after, 0)
    n = x.shape[axis]

    def margin(width: int, at_end: bool) -> Array:
        if mode == "replicate":
            edge = along(x, axis, n - 1, n) if at_end else along(x, axis, 0, 1)
            return xp.broadcast_to(edge, (*x.shape[:axis], width, *x.shape[axis + 1 :]))
        if mode == "circular":
            return along(x, axis, 0, width) if at_end else along(x, axis, n - width, n)
        start = n - 1 - width if at_end else 1
        return xp.flip(along(x, axis, start, start + width), axis=axis)

    parts = [*([margin(before, False)] if before > 0 else []), x]
    parts += [margin(after, True)] if after > 0 else []
    return cropped(xp.concat(parts, axis=axis), axis, before, after)


_SMOOTH = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "lanczos": 2}
"""The modes that blend neighbours, with the number of axes that each is for."""

_REACH = {"linear": 1, "cubic": 2, "lanczos": 3}
"""How far each filter extends to either side."""


def interpolate(
    input: Array,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """Resize the one to three spatial axes of `input[N, C, *]`, to `size` or by `scale_factor`.

    `mode` is ``"nearest"``, ``"nearest-exact"``, ``"area"``, ``"linear"``, ``"bilinear"``,
    ``"trilinear"``, ``"bicubic"`` or, with `antialias`, ``"lanczos"``.
    """
    call = Operands({"input": input})
    (x,), mode = (
        call.reals("input"),
        choice("mode", mode, ["nearest", "nearest-exact", "area", *_SMOOTH]),
    )
    dims = x.ndim - 2
    if not 1 <= dims <= 3 or dims != _SMOOTH.get(mode, dims):
        axes = _SMOOTH.get(mode, "1 to 3")
        raise call.misfit(f"input[N, C, *] with {axes} spatial axes for mode={mode!r}", "input")
    if (align_corners is not None and mode not in _SMOOTH) or (
        antialias and _SMOOTH.get(mode) != 2
    ):
        option = "antialias" if antialias else "align_corners"
        raise DataError(f"Expected no {option} with mode={mode!r}, which has no use for it.")
    if mode == "lanczos" and (align_corners or not antialias):
        raise DataError("Expected antialias=True and no align_corners with mode='lanczos'.")
    size, scales = _target(call, batched(call, x, dims), size, scale_factor)
    if mode == "area":
        return adaptive_means(input, dims, size)
    kind = mode.removeprefix("bi").removeprefix("tri")
    options = None if recompute_scale_factor else scales, kind, bool(align_corners), bool(antialias)
    return call.result(_interpolate(call.backend, x, size, *options))


def _target(call: Operands, x: Array, size: Any, factor: Any) -> tuple[Shape, Any]:
    """The new size, and the scale factors unless they follow from that."""
    lengths = tuple(x.shape[2:])
    if (size is None) == (factor is None):
        raise DataError("Expected either size or scale_factor, and not both.")
    if factor is None:
        return sizes("size", size, len(lengths)), None
    given = factor if isinstance(factor, (list, tuple)) else [factor] * len(lengths)
    scales = tuple([number("scale_factor", s, 0, 2**31) for s in given])
    exact = [n * s for n, s in zip(lengths, scales, strict=False)]
    if len(scales) != len(lengths) or min(exact) < 1:
        raise call.misfit(f"scale_factor={factor!r} to leave a size for each spatial axis", "input")
    return tuple(map(math.floor, exact)), None if all(n.is_integer() for n in exact) else scales


@primitive
def _interpolate(
    backend: Backend, x: Array, size: Shape, scales: Any, mode: str, corners: bool, antialias: bool
) -> Array:
    """One axis at a time, by tables of positions and weights that depend only on the sizes."""
    for axis, new in reversed(list(enumerate(size, 2))):
        old, at = x.shape[axis], np.arange(new)
        step = old / new if scales is None else 1 / scales[axis - 2]
        if corners:
            step = (old - 1) / (new - 1) if new > 1 else 0
        if new == old and (step == 1 or mode == "linear" or antialias):
            continue
        if mode.startswith("nearest"):
            # PyTorch finds positions in float32, which decides those that fall on a border.
            found = np.float32(at + (0.5 if mode == "nearest-exact" else 0)) * np.float32(step)
            x = gathered(backend, x, axis, np.minimum(np.floor(found).astype(int), old - 1))
        elif antialias:
            x = resampled(backend, x, axis, *_filtered(step * (at + 0.5), old, max(step, 1), mode))
        else:
            centres = step * at if corners else step * (at + 0.5) - 0.5
            reach = _REACH[mode]
            table = np.floor(centres).astype(int) + np.arange(1 - reach, 1 + reach)[:, None]
            x = resampled(backend, x, axis, table, _weights(table - centres, mode, -0.75))
    return x


def _filtered(centres: np.ndarray, old: int, width: float, mode: str) -> tuple[Any, Any]:
    """The table and weights of a filter stretched by `width`, scaled to sum to 1 everywhere."""
    reach = width * _REACH[mode]
    table = np.floor(centres - reach).astype(int) + np.arange(2 * math.ceil(reach) + 1)[:, None]
    weights = _weights((table + 0.5 - centres) / width, mode, -0.5) * ((table >= 0) & (table < old))
    return table, weights / weights.sum(axis=0)


def _weights(offsets: np.ndarray, mode: str, a: float) -> np.ndarray:
    """The triangle, the Lanczos window, or Keys's cubic with the parameter `a`."""
    t = np.abs(offsets)
    if mode == "linear":
        return np.maximum(1 - t, 0)
    if mode == "lanczos":
        return np.where(t < 3, np.sinc(t) * np.sinc(t / 3), 0)
    near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4)
    return np.where(t < 1, near, np.where(t < 2, far, 0))
