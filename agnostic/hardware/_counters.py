"""The processor's counters of cache use, through Linux's `perf_event_open`."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Event = tuple[int, int]
"""A type and a number from ``linux/perf_event.h``."""

REFERENCES: Event = (0, 2)
MISSES: Event = (0, 3)

_CALL = {"x86_64": 298, "aarch64": 241}.get(platform.machine()) if sys.platform == "linux" else None
_USER_CODE_ONLY = 1 << 5 | 1 << 6
_CLOSE_ON_EXEC = 8


@contextmanager
def counting(event: Event) -> Iterator[Callable[[], int | None]]:
    """A function that gives this thread's count so far, or `None` if there is no such counter."""
    descriptor = -1
    if _CALL is not None:
        attributes = struct.pack("=IIQ24xQ16x", event[0], 64, event[1], _USER_CODE_ONLY)
        rest = map(ctypes.c_long, (0, -1, -1, _CLOSE_ON_EXEC))  # this thread, any core, no group
        descriptor = ctypes.CDLL(None).syscall(ctypes.c_long(_CALL), attributes, *rest)
    if descriptor < 0:
        yield lambda: None
        return
    try:
        yield lambda: int.from_bytes(os.read(descriptor, 8), sys.byteorder)
    finally:
        os.close(descriptor)
