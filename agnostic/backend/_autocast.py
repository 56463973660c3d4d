"""Products in half precision, for the adapters that make `Backend._autocast` of their namespace.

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


_AUTOCAST = _Autocast()


def autocast_dtype() -> str | None:
    """The dtype that this thread's products run in, or `None` if in that of their operands."""
    return _AUTOCAST.dtype


@contextmanager
def autocast(dtype: str | None) -> Iterator[None]:
    """Set `autocast_dtype`."""
    before, _AUTOCAST.dtype = _AUTOCAST.dtype, dtype
    try:
        yield
    finally:
        _AUTOCAST.dtype = before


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


def autocast_matmul(backend: Any, matmul: Callable[..., Array], x: Array, y: Array) -> Array:
    """`matmul(x, y)`, in `autocast_dtype`."""
    rows, terms = (1, 1, *x.shape)[-2:]
    return _product(backend, matmul, x, y, rows, terms, y.shape[-1] if y.ndim > 1 else 1)


def autocast_tensordot(
    backend: Any, tensordot: Callable[..., Array], x: Array, y: Array, axes: Any
) -> Array:
    """`tensordot(x, y)`, which sums over `axes`, in `autocast_dtype`."""
    summed = axes[0] if isinstance(axes, Sequence) else range(-axes, 0)
    terms = math.prod(x.shape[a] for a in (summed if isinstance(summed, Sequence) else [summed]))
    rows, columns = (math.prod(z.shape) // max(terms, 1) for z in (x, y))
    return _product(backend, tensordot, x, y, rows, terms, columns)


def _product(backend: Any, fn: Callable[..., Array], x: Array, y: Array, *sizes: int) -> Array:
    def cast(z: Array, dtype: str) -> Array:
        same = dtype_name(z.dtype) == dtype
        return z if same else backend.xp.astype(z, backend.native_dtype(dtype))

    half, dtype = autocast_dtype(), product_dtype((x, y))
    with autocast(None):
        if half is None or dtype is None:
            return fn(x, y)
        inside = half if is_dense_product(*sizes) else dtype
        return cast(fn(cast(x, inside), cast(y, inside)), dtype)
