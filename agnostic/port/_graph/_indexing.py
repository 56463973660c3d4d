"""The reads and writes that the Array API lacks.

`PortedModel.source` copies these functions, so they use only public names and each other.
"""

import math
from typing import Any

from agnostic import nn, special


def row_numbers(be: Any, x: Any, indices: Any) -> Any:
    """The flat positions that `indices` name in the leading axes of `x`; -1 if out of range."""
    xp, rows, inside = be.xp, 0, True
    for length, i in zip(x.shape, indices, strict=False):
        i = xp.astype(i, be.native_dtype(be.stored_dtype("int64")))
        i = xp.where(i < 0, i + length, i)
        rows, inside = rows * length + i, (i >= 0) & (i < length) & inside
    return xp.where(inside, rows, -1)


def as_rows(be: Any, x: Any, axes: int) -> Any:
    """`x` as a matrix, with a row for each position in its leading `axes`."""
    return be.xp.reshape(x, (math.prod(x.shape[:axes]), math.prod(x.shape[axes:])))


def index(be: Any, x: Any, indices: Any) -> Any:
    """``x[*indices]``, for integer arrays that broadcast and stand for the leading axes."""
    xp, rows, table = be.xp, row_numbers(be, x, indices), as_rows(be, x, len(indices))
    if "float" in str(x.dtype):
        found = nn.embedding(rows, table)
    else:
        flat = xp.reshape(xp.where(rows < 0, table.shape[0], rows), (math.prod(rows.shape),))
        found = xp.take(table, flat, axis=0)
    return xp.reshape(found, (*rows.shape, *x.shape[len(indices) :]))


def index_put(be: Any, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    """A copy of `x` after ``x[*indices] = values``, where the last write wins, or after ``+=``."""
    xp, rows, table = be.xp, row_numbers(be, x, indices), as_rows(be, x, len(indices))
    values = xp.broadcast_to(values, (*rows.shape, *x.shape[len(indices) :]))
    values, count = as_rows(be, values, rows.ndim), table.shape[0]
    if values.shape[0] == 0:
        return x
    rows = xp.reshape(rows, (values.shape[0],))
    if accumulate:
        return x + xp.reshape(special.scatter_add(values, rows, count), x.shape)
    order = xp.argsort(rows, stable=True)
    places = xp.arange(count, dtype=rows.dtype, device=getattr(x, "device", None))
    last = xp.clip(xp.searchsorted(xp.take(rows, order), places, side="right") - 1, 0, None)
    written = special.scatter_add(xp.ones_like(rows, dtype=xp.float32), rows, count)[:, None]
    table = xp.where(written > 0, xp.take(values, xp.take(order, last), axis=0), table)
    if "float" in str(x.dtype):  # compiled code makes `written` NaN for a row out of range
        table = table + xp.astype(written * 0, x.dtype)
    return xp.reshape(table, x.shape)


def slice_put(be: Any, x: Any, values: Any, axis: int, where: slice) -> Any:
    """A copy of `x` with `values` in a slice of one axis, whose step is positive."""
    xp, before = be.xp, (slice(None),) * axis
    start, stop, step = where.indices(x.shape[axis])
    if step == 1:
        head, tail = (*before, slice(start), ...), (*before, slice(max(start, stop), None), ...)
        return xp.concat([x[head], values, x[tail]], axis=axis)
    rows = xp.arange(start, stop, step, dtype=xp.int32, device=getattr(x, "device", None))
    moved = index_put(be, xp.moveaxis(x, axis, 0), (rows,), xp.moveaxis(values, axis, 0))
    return xp.moveaxis(moved, 0, axis)
