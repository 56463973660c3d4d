"""Complex numbers inside a model, as in rotary embeddings: each is a pair of real arrays."""

from __future__ import annotations

import copy
import math
from typing import Any

from agnostic.port._internal import Builder, Node, mapped, noted
from agnostic_torch._export._table import LOWERINGS, AtenCall, lacking

REAL = {"complex64": "float32", "complex128": "float64"}
_BY_PARTS = (
    *("_to_copy", "_unsafe_view", "alias", "cat", "clone", "contiguous", "detach", "expand"),
    *("flatten", "index", "lift_fresh_copy", "neg", "permute", "reshape", "select", "slice"),
    *("squeeze", "sum", "to", "transpose", "unsqueeze", "view"),
)
_AS_OUTPUT = "a complex number cannot be an output or a buffer."
_FOURIER = ("fft_fft", "fft_fft2", "fft_fftn")


def pair(g: Builder, real: Node, imaginary: Node) -> Node:
    """A node that holds both parts. No graph can, so it is a fault if an output needs it."""
    return lacking(g, _AS_OUTPUT, (real, imaginary))


def _parts(c: AtenCall, x: Any) -> tuple[Any, Any]:
    if not isinstance(x, Node):
        return (x.real, x.imag) if isinstance(x, complex) else (x, 0.0)
    if x.dtype not in REAL:
        return c.cast(x), c.g.full(x.shape, 0.0, c.dtype)
    if x.args[0] != _AS_OUTPUT:
        raise NotImplementedError
    real, imaginary = (noted(part, x.shape, REAL[x.dtype]) for part in x.args[1])
    return real, imaginary


def lower_complex(name: str, context: AtenCall, *args: Any, **options: Any) -> Node:
    """An operation that takes or gives complex numbers."""
    c = copy.copy(context)
    c.dtype = REAL.get(c.dtype, c.dtype)
    if name in ("real", "imag", "view_as_real"):
        parts = _parts(c, args[0])
        return c.xp.stack(parts, axis=-1) if name == "view_as_real" else parts[name == "imag"]
    if context.dtype not in REAL:
        raise NotImplementedError
    real, imaginary = (c.spread(x) if x.shape else x for x in _result(name, c, args, options))
    return pair(c.g, real, imaginary)


def _result(name: str, c: AtenCall, args: Any, options: Any) -> Any:
    if name == "view_as_complex":
        return args[0][..., 0], args[0][..., 1]
    if name == "complex":
        return args
    if name == "polar":
        return args[0] * c.xp.cos(args[1]), args[0] * c.xp.sin(args[1])
    if name in ("mul", "add", "sub") and not options:
        (a, b), (x, y) = ([c.cast(part) for part in _parts(c, z)] for z in args)
        if name == "mul":
            return a * x - b * y, a * y + b * x
        return (a + x, b + y) if name == "add" else (a - x, b - y)
    if name in _FOURIER:
        return _fourier(name, c, *args, **options)
    if name not in _BY_PARTS:
        raise NotImplementedError
    halves = mapped(lambda x: _parts(c, x)[0], args[0]), mapped(lambda x: _parts(c, x)[1], args[0])
    return [LOWERINGS[name](c, half, *args[1:], **options) for half in halves]


def _fourier(
    name: str, c: AtenCall, x: Node, s: Any = None, dim: Any = None, norm: Any = None
) -> Any:
    """The discrete Fourier transform, as a product with its matrix along each axis."""
    if c.shape != x.shape:
        raise NotImplementedError
    last = {"fft_fft": 1, "fft_fft2": 2}.get(name, x.ndim if s is None else len(s))
    axes = range(-last, 0) if dim is None else [dim] if isinstance(dim, int) else dim
    parts = _parts(c, x)
    for axis in axes:
        n = x.shape[axis]
        angles = c.cast(c.arange(n, 1) * c.arange(n) % n) * (2 * math.pi / n)
        scale = {"forward": 1 / n, "ortho": n**-0.5}.get(norm, 1.0)
        cos, sin = c.xp.cos(angles) * scale, c.xp.sin(angles) * scale
        a, b = (c.xp.moveaxis(part, axis, -1) for part in parts)
        parts = (
            c.xp.moveaxis(a @ cos + b @ sin, -1, axis),
            c.xp.moveaxis(b @ cos - a @ sin, -1, axis),
        )
    return parts
