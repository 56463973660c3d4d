"""Products in half precision, for the adapters whose namespaces make them.

A product's operands are rounded, and its result is given the dtype that it would have had anyway.
So no code around it meets another dtype.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from agnostic.backend._arrays import HALF, Array, dtype_name


class _Autocast(threading.local):  # which `torch.compile` can read, unlike a `ContextVar`
    dtype: str | None = None
    backend: Any = None


_AUTOCAST = _Autocast()


def autocast_dtype() -> str | None:
    """The dtype that this thread's products run in, or `None` if in that of their operands."""
    return _AUTOCAST.dtype


@contextmanager
def autocast(dtype: str | None, backend: Any = None) -> Iterator[None]:
    """Set `autocast_dtype`, for the arrays of `backend`."""
    before = _AUTOCAST.dtype, _AUTOCAST.backend
    _AUTOCAST.dtype, _AUTOCAST.backend = dtype, backend
    try:
        yield
    finally:
        _AUTOCAST.dtype, _AUTOCAST.backend = before


def is_dense_product(rows: int, terms: int, columns: int) -> bool:
    """Not so an outer product or a dot product of vectors, which gain nothing from half precision.

    They make rotary angles of positions, and weighted sums of losses, which it would spoil.
    """
    return terms > 1 and rows * columns > 1


def product_dtype(operands: Sequence[Array]) -> str | None:
    """That of the result, or `None` if these operands are never rounded to half precision."""
    dtypes = {dtype_name(x.dtype) for x in operands}
    if not dtypes <= {"float32", *HALF}:
        return None
    return dtypes.pop() if len(dtypes) == 1 else "float32"


def autocast_matmul(matmul: Callable[..., Array], x: Array, y: Array) -> Array:
    """`matmul(x, y)`, in half precision inside the step of a learner that has `precision=`."""
    return _product(matmul, x, y, _matmul_sizes) if _AUTOCAST.dtype else matmul(x, y)


def autocast_tensordot(tensordot: Callable[..., Array], x: Array, y: Array, axes: Any) -> Array:
    """`autocast_matmul` for `tensordot(x, y)`, which sums over `axes`."""

    def sizes(x: Array, y: Array) -> Sequence[int]:
        summed = axes[0] if isinstance(axes, Sequence) else range(-axes, 0)
        summed = summed if isinstance(summed, Sequence) else [summed]
        terms = math.prod(x.shape[axis] for axis in summed) or 1
        return math.prod(x.shape) // terms, terms, math.prod(y.shape) // terms

    return _product(tensordot, x, y, sizes) if _AUTOCAST.dtype else tensordot(x, y)


def _matmul_sizes(x: Array, y: Array) -> Sequence[int]:
    return *(1, 1, *x.shape)[-2:], y.shape[-1] if y.ndim > 1 else 1


def _product(fn: Callable[..., Array], x: Array, y: Array, sizes: Callable[..., Any]) -> Array:
    def cast(z: Array, dtype: str | None) -> Array:
        same = dtype_name(z.dtype) == dtype
        return z if same else backend.xp.astype(z, backend.native_dtype(dtype))

    half, backend = _AUTOCAST.dtype, _AUTOCAST.backend
    with autocast(None):
        if not (backend.owns(x) and backend.owns(y) and (dtype := product_dtype((x, y)))):
            return fn(x, y)
        inside = half if is_dense_product(*sizes(x, y)) else dtype
        return cast(fn(cast(x, inside), cast(y, inside)), dtype)
