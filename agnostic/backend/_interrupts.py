"""Changes that Ctrl-C cannot leave half made.

A signal's handler may run, and raise, after any call. Holding signals back would cost each step
several system calls. So a change first works out all that is new without writing anything, and
then writes it in a *commit*: a function that can be called again, from the start, to no harm.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")
Commit = Callable[[], Any]

_RETRIES = 3
"""Enough for an impatient user. A commit that fails by itself fails each time."""


class Commits:
    """Runs the commits of one object, each to its end."""

    def __init__(self) -> None:
        self.pending: Commit | None = None
        """The one that is running. A signal's handler calls it before it reads the object."""

    def finish(self, commit: Callable[[], Result]) -> Result:
        """Call `commit`. If it is interrupted, call it again, and only then raise the interrupt."""
        try:
            self.pending = commit
            result = commit()
            self.pending = None
        except BaseException:
            try:
                for _ in range(_RETRIES):
                    with suppress(BaseException):
                        commit()
                        break
            finally:
                self.pending = None
            raise
        return result


def finish(commit: Callable[[], Result]) -> Result:
    """`Commits.finish`, for what no handler reads."""
    return Commits().finish(commit)


def uninterrupted(fn: Callable[[], Result]) -> Result:
    """Call `fn`, which cannot be called again, and run the handlers of signals only afterwards."""
    if threading.current_thread() is not threading.main_thread():  # where no handler runs
        return fn()
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    ours = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived: list[tuple[int, Any]] = []

    def restore() -> None:
        for number, handler in ours.items():
            signal.signal(number, handler)
        while arrived:
            number, frame = arrived.pop(0)
            ours[number](number, frame)

    try:
        for number in ours:
            signal.signal(number, lambda *call: arrived.append(call))
        return fn()
    finally:
        finish(restore)
