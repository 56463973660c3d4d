"""Draws for some rows of a batch that equal those rows of the draw for the whole batch.

Element `i` of a draw comes from block `i` alone, so a rank that holds the rows from `start` on only
has to start counting later. The window is open while that rank's step is traced or run.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from agnostic.backend._arrays import Array, trace_time_constant
from agnostic.random._keys import fold

_WINDOW: ContextVar[tuple[int, int]] = ContextVar("rows", default=(0, 0))


@contextmanager
def row_window(start: int, rows: int) -> Iterator[None]:
    """Inside, a draw whose first axis is `rows` long is taken to be for the rows from `start`."""
    token = _WINDOW.set((start, rows))
    try:
        yield
    finally:
        _WINDOW.reset(token)


def first_position(lengths: tuple[int, ...]) -> int:
    """The block that a draw of this shape starts at."""
    start, rows = _window()
    return start * math.prod(lengths[1:]) if start and lengths[:1] == (rows,) else 0


def apart(key: Array) -> Array:
    """`key` for a framework's own generator, which knows no window: another one in each share."""
    start = _window()[0]
    return fold(key, "share", start) if start else key


@trace_time_constant
def _window() -> tuple[int, int]:
    return _WINDOW.get()
