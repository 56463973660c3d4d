"""The functions of `xp.linalg` that, given a tracer, are written in terms of other operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from agnostic_trace._composites import tensordot, vecdot
from agnostic_trace._tape import items, unsupported


def cross(xp: Any, x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    (a, b, c), (u, v, w) = xp.unstack(x1, axis=axis), xp.unstack(x2, axis=axis)
    return xp.stack([b * w - c * v, c * u - a * w, a * v - b * u], axis=axis)


def diagonal(xp: Any, x: Any, /, *, offset: int = 0) -> Any:
    rows, columns = x.shape[-2:]
    top, left = max(-offset, 0), max(offset, 0)
    start, length = top * columns + left, max(min(rows - top, columns - left), 0)
    flat = xp.reshape(x, (*x.shape[:-2], rows * columns))
    return flat[..., start : start + length * (columns + 1) : columns + 1]


def trace(xp: Any, x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return xp.sum(diagonal(xp, x, offset=offset), axis=-1, dtype=dtype)


def matrix_power(xp: Any, x: Any, n: int, /) -> Any:
    if n == 0:
        return xp.broadcast_to(xp.eye(x.shape[-1], dtype=x.dtype), x.shape)
    if n < 0:
        return matrix_power(xp, xp.linalg.inv(x), -n)
    if n == 1:
        return x
    even = matrix_power(xp, x @ x, n // 2)
    return even @ x if n % 2 else even


def slogdet(xp: Any, x: Any, /) -> Any:
    return xp.base.linalg.SlogdetResult(xp.call("detsign", x), xp.call("logabsdet", x))


def vector_norm(
    xp: Any, x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2
) -> Any:
    over = {"axis": axis, "keepdims": keepdims}
    if ord == 0:
        return xp.sum(xp.sign(xp.abs(x)), **over)
    if ord in (1, math.inf, -math.inf):
        return (xp.sum if ord == 1 else xp.max if ord > 0 else xp.min)(xp.abs(x), **over)
    if ord < 1:  # each term is infinitely steep at zero, where it is taken to be flat
        zero = x == 0
        terms = xp.where(zero, 0 if ord > 0 else math.inf, xp.abs(xp.where(zero, 1, x)) ** ord)
    else:
        terms = xp.square(x) if ord == 2 and x.dtype.kind != "c" else xp.abs(x) ** ord
    total = xp.sum(terms, **over)
    if ord < 0:
        return total ** (1 / ord)
    # The root is infinitely steep at zero, where the norm's gradient is taken to be zero.
    zero = total == 0
    return xp.where(zero, 0, xp.where(zero, 1, total) ** (1 / ord))


def matrix_norm(xp: Any, x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    if ord in ("fro", None):
        return vector_norm(xp, x, axis=(-2, -1), keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        reduce = xp.sum if ord == "nuc" else xp.max if ord > 0 else xp.min
        return reduce(xp.linalg.svdvals(x)[..., None], axis=(-2, -1), keepdims=keepdims)
    if ord not in (1, -1, math.inf, -math.inf):
        raise unsupported(
            f"xp.linalg.matrix_norm(ord={ord!r})", "Use 'fro', 'nuc', ±1, ±2 or ±inf."
        )
    sums = xp.sum(xp.abs(x), axis=-2 if abs(ord) == 1 else -1, keepdims=True)
    return (xp.max if ord > 0 else xp.min)(sums, axis=(-2, -1), keepdims=keepdims)


def eigh(xp: Any, x: Any, /) -> Any:
    return xp.base.linalg.EighResult(*items(xp.call("eigh", x)))


def svd(xp: Any, x: Any, /, *, full_matrices: bool = True) -> Any:
    u, s, vh = items(xp.call("svd", x))
    if full_matrices:
        u, vh = _completed(xp, u), _completed(xp, vh.mT).mT
    return xp.base.linalg.SVDResult(u, s, vh)


def qr(xp: Any, x: Any, /, *, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete"):
        raise unsupported(f"xp.linalg.qr(mode={mode!r})", "Use 'reduced' or 'complete'.")
    q, r = items(xp.call("qr", x))
    if mode == "complete":
        below = xp.zeros_like(x[..., r.shape[-2] :, :])
        q, r = _completed(xp, q), xp.concat([r, below], axis=-2)
    return xp.base.linalg.QRResult(q, r)


def _completed(xp: Any, basis: Any) -> Any:
    """Orthonormal columns, with as many more as make the matrix square."""
    rows, columns = basis.shape[-2:]
    return basis if rows == columns else xp.concat([basis, xp.call("complement", basis)], axis=-1)


LINALG: dict[str, Callable[..., Any]] = {
    "linalg.cross": cross,
    "linalg.diagonal": diagonal,
    "linalg.eigh": eigh,
    "linalg.eigvalsh": lambda xp, x: eigh(xp, x).eigenvalues,
    "linalg.matmul": lambda xp, x1, x2: xp.matmul(x1, x2),
    "linalg.matrix_norm": matrix_norm,
    "linalg.matrix_power": matrix_power,
    "linalg.matrix_rank": lambda xp, x, *, rtol=None: xp.call("matrix_rank", x, rtol),
    "linalg.matrix_transpose": lambda xp, x: xp.matrix_transpose(x),
    "linalg.outer": lambda xp, x1, x2: x1[:, None] * x2[None, :],
    "linalg.pinv": lambda xp, x, *, rtol=None: xp.call("pinv", x, rtol),
    "linalg.qr": qr,
    "linalg.slogdet": slogdet,
    "linalg.svd": svd,
    "linalg.svdvals": lambda xp, x: svd(xp, x, full_matrices=False).S,
    "linalg.tensordot": tensordot,
    "linalg.trace": trace,
    "linalg.vecdot": vecdot,
    "linalg.vector_norm": vector_norm,
}
