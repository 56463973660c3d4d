"""Derivatives of factorizations. `g` has `None` for a factor that is not used.

As in PyTorch, those of eigenvectors and singular vectors are not finite where two values are equal.
"""

from typing import Any


def _over_gaps(xp: Any, x: Any, values: Any) -> Any:
    """`x[i, j] / (values[j] - values[i])` off the diagonal, and 0 on it."""
    same = xp.eye(values.shape[-1], dtype=xp.bool)
    return xp.where(same, 0, x / xp.where(same, 1, values[..., None, :] - values[..., None]))


def _skew(x: Any) -> Any:
    return x - x.mT


def _eigh(xp: Any, g: list[Any], y: Any, x: Any) -> list[Any]:
    """The symmetric gradient, as the input is taken to be symmetric."""
    (of_values, of_vectors), (values, vectors), parts = g, y, []
    if of_values is not None:
        parts.append(vectors * of_values[..., None, :])
    if of_vectors is not None:
        parts.append(vectors @ _over_gaps(xp, _skew(vectors.mT @ of_vectors) / 2, values))
    return [sum(parts[1:], parts[0]) @ vectors.mT]


def _svd(xp: Any, g: list[Any], y: Any, x: Any) -> list[Any]:
    """Of the reduced form."""
    (of_u, of_s, of_vh), (u, s, vh), parts = g, y, []

    def through_vectors(left: Any, of_left: Any, right: Any) -> Any:
        inner, scale = left.mT @ of_left, s[..., None, :]
        part = left @ _over_gaps(xp, _skew(inner) * scale, s * s)
        if left.shape[-2] > left.shape[-1]:  # what turns the vectors out of their span
            part = part + (of_left - left @ inner) / scale
        return part @ right

    if of_s is not None:
        parts.append((u * of_s[..., None, :]) @ vh)
    if of_u is not None:
        parts.append(through_vectors(u, of_u, vh))
    if of_vh is not None:
        parts.append(through_vectors(vh.mT, of_vh.mT, u.mT).mT)
    return [sum(parts[1:], parts[0])]


def _qr(xp: Any, g: list[Any], y: Any, x: Any) -> list[Any]:
    """Of the reduced form. In a wide matrix, the leading square alone decides `q`."""
    (q, r), k = y, y[0].shape[-1]
    of_q, of_r = (xp.zeros_like(z) if part is None else part for part, z in zip(g, y, strict=True))
    of_q, square = of_q + x[..., k:] @ of_r[..., k:].mT, r[..., :k]
    inner = square @ of_r[..., :k].mT - of_q.mT @ q
    right = of_q + q @ (xp.tril(inner) + xp.tril(inner, k=-1).mT)
    return [xp.concat([xp.linalg.solve(square, right.mT).mT, q @ of_r[..., k:]], axis=-1)]


def _pinv(xp: Any, g: Any, y: Any, x: Any, rtol: Any) -> Any:
    """For changes that keep the rank."""
    left, right = g.mT @ (y @ y.mT), y.mT @ (y @ g.mT)
    return left - x @ (y @ left) + right - (right @ y) @ x - y.mT @ (g @ y.mT)


RULES: dict[str, Any] = {
    # Any basis of the complement will do, so it is taken to turn only as far as it must.
    "complement": (lambda xp, g, y, basis: -y @ (g.mT @ basis),),
    "eigh": _eigh,
    "pinv": (_pinv, None),
    "qr": _qr,
    "svd": _svd,
}
