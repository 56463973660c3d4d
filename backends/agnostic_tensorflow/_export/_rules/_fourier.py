"""Fourier transforms, as products with matrices, and the complex numbers around them."""

from __future__ import annotations

import math
from typing import Any

from agnostic.port._internal import Node, noted
from agnostic_tensorflow._export._lengths import Length, simplified
from agnostic_tensorflow._export._lowering import RULES, GraphLowering, lowers
from agnostic_tensorflow._export._values import ComplexPair, NotLowered, Value, parts, sizes

MAX_POINTS = 8192
"""The matrices grow with the square of this."""


def _waves(t: GraphLowering, rows: Length, columns: Length, n: Length, dtype: str) -> list[Node]:
    """The cosines and the sines of ``2 pi row column / n``."""
    if not t.lengths.ordered(n, MAX_POINTS):
        raise NotLowered(f"of more than {MAX_POINTS} points")
    steps = noted((t.arange(rows)[:, None] * t.arange(columns)) % n, (rows, columns), "int32")
    angles = t.cast(steps, dtype) / n * (2 * math.pi)
    return [t.g.xp.cos(angles), t.g.xp.sin(angles)]


@lowers("Complex")
def _complex(t: GraphLowering, real: Value, imag: Value) -> ComplexPair:
    shape = t.lengths.broadcast(real.shape, imag.shape)
    return ComplexPair(t.broadcast_to(real, shape), t.broadcast_to(imag, shape))


RULES.update(Real=lambda t, z: z.real, Imag=lambda t, z: z.imag)


@lowers("ComplexAbs")
def _magnitude(t: GraphLowering, z: ComplexPair) -> Node:
    """Its slope at 0 is 0."""
    xp, real, imag = t.g.xp, z.real, z.imag
    zero = xp.equal(real, 0) & xp.equal(imag, 0)
    return t.like(xp.where(zero, 0.0, xp.hypot(xp.where(zero, 1.0, real), imag)), real)


@lowers("FFT", "FFT2D", "FFT3D", "IFFT", "IFFT2D", "IFFT3D")
def _fft(t: GraphLowering, z: ComplexPair, *, op: Any) -> ComplexPair:
    pair, inverse = list(parts(z)), op.type.startswith("I")
    for axis in range(-int(op.type[-2]) if op.type.endswith("D") else -1, 0):
        real, imag = (t.move(x, axis, -1) for x in pair)
        cos, sin = _waves(t, n := real.shape[-1], n, n, real.dtype)
        cos, sin = (cos / n, sin / n) if inverse else (cos, -sin)
        turned = real @ cos - imag @ sin, real @ sin + imag @ cos
        pair = [t.move(t.like(x, real), -1, axis) for x in turned]
    return ComplexPair(*pair)


@lowers("RFFT")
def _rfft(t: GraphLowering, x: Value, length: Value) -> ComplexPair:
    (n,) = sizes(length)
    x, shape = t.pad(x, [(0, n - x.shape[-1])]), (*x.shape[:-1], simplified(n // 2 + 1))
    cos, sin = _waves(t, n, shape[-1], n, x.dtype)
    return ComplexPair(noted(x @ cos, shape, x.dtype), noted(x @ -sin, shape, x.dtype))


@lowers("IRFFT")
def _irfft(t: GraphLowering, z: ComplexPair, length: Value, *, out: str) -> Node:
    (n,) = sizes(length)
    bins = simplified(n // 2 + 1)
    real, imag = (t.pad(x, [(0, bins - x.shape[-1])]) for x in parts(z))
    cos, sin = _waves(t, bins, n, n, out)
    mirrored = noted((t.arange(bins) * 2) % n > 0, (bins,), "bool")
    share = (t.cast(mirrored, out) + 1.0) / n
    return noted((real * share) @ cos - (imag * share) @ sin, (*real.shape[:-1], n), out)
