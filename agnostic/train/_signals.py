"""Turning Ctrl-C and SIGTERM into a request to stop after the current step.

A scheduler signals a job's whole process group, so a loader's workers die at the same moment. The
loader may then raise, wait for ever, or (PyTorch's) raise from a SIGCHLD handler in the middle of
whatever is running. None of that may come between the last step and its checkpoint.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import Any, Self

_STOPS = (signal.SIGINT, signal.SIGTERM)
_SIGCHLD = getattr(signal, "SIGCHLD", None)
_PATIENCE = 2.0
"""The seconds for which a run that is ending waits for its data."""


class LoaderAbandoned(BaseException):
    """Raised inside a loader that does not answer while the run is ending."""


class _Handler:
    """Ours, in front of the one that was there. It acts only while it has an `action`."""

    def __init__(self, number: int, action: Callable[[_Handler, Any], None]) -> None:
        self.number, self.before = number, signal.getsignal(number)
        self.action: Callable[[_Handler, Any], None] | None = action

    def __call__(self, number: int, frame: Any) -> None:
        if self.action is not None:
            self.action(self, frame)
        elif callable(self.before):  # a handler that was installed later passes signals on to it
            self.before(number, frame)

    def in_place(self) -> bool:
        return signal.getsignal(self.number) is self


class Interruptions:
    """Calls `stop("interrupted")` at a signal, and `stop("failed")` when the data fails.

    A second Ctrl-C acts as it would have before. Only the main thread can have handlers, and a
    signal that the process ignores stays ignored.
    """

    def __init__(self, stop: Callable[[str], None]) -> None:
        self._stop = stop
        self._handlers: list[_Handler] = []
        self.signals: list[int] = []
        self.faults: list[BaseException] = []
        """What the data has raised."""
        self.waiting_since: float | None = None
        """Set while the main thread runs code that is safe to abandon."""
        self._watchdog: threading.Thread | None = None
        self._over, self._overdue = threading.Event(), False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _STOPS:
                # A handler that was installed outside Python reads as None, and cannot be put back.
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._install(number, self._on_stop)
            self.hold_worker_errors()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self._over.set()
            if self._watchdog is not None:
                self._watchdog.join()
                self._let_workers_die()
        finally:
            for handler in reversed(self._handlers):
                if handler.number in _STOPS or handler.in_place():
                    signal.signal(handler.number, handler.before)
                handler.action = None
            self.faults.clear()

    def attempt(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """The result of a call that leaves the model alone, or `None` if it fails."""
        try:
            try:
                self.waiting_since = monotonic()
                return call(*arguments)
            finally:
                self.waiting_since = None
        except (Exception, LoaderAbandoned) as error:
            self.faults.append(error)
            self._stop("failed")
            return None

    def hold_worker_errors(self) -> None:
        """Keep a SIGCHLD handler, which a loader installs when it starts, from cutting a step."""
        if self._handlers and _SIGCHLD is not None:
            found = signal.getsignal(_SIGCHLD)
            if callable(found) and found not in self._handlers:
                self._install(_SIGCHLD, self._on_child)

    def _install(self, number: int, action: Callable[[_Handler, Any], None]) -> None:
        self._handlers.append(_Handler(number, action))
        signal.signal(number, self._handlers[-1])

    def _on_stop(self, handler: _Handler, frame: Any) -> None:
        if self._overdue and handler.number == signal.SIGTERM:
            self._overdue = False
            if self.waiting_since is not None:
                raise LoaderAbandoned("The run is ending, and its data does not answer.")
            return
        # Launchers and schedulers may repeat SIGTERM, which must not cut the save short.
        if handler.number == signal.SIGINT:
            signal.signal(handler.number, handler.before)
        self.signals.append(handler.number)
        self.hold_worker_errors()
        self._end("interrupted")

    def _on_child(self, handler: _Handler, frame: Any) -> None:
        try:
            if callable(handler.before):
                handler.before(handler.number, frame)
        except Exception as error:
            self.faults.append(error)
            self._end("failed")

    def _end(self, status: str) -> None:
        self._stop(status)
        if self._watchdog is None and not self._over.is_set() and sys.platform != "win32":
            self._watchdog = threading.Thread(target=self._watch, name="agnostic-stop", daemon=True)
            self._watchdog.start()

    def _watch(self) -> None:
        """Wake the main thread from each wait for the data that lasts too long."""
        last, main = monotonic(), threading.main_thread().ident or 0
        while not self._over.wait(_PATIENCE / 8):
            since = self.waiting_since
            ours = any(x.number == signal.SIGTERM and x.in_place() for x in self._handlers)
            if ours and since is not None and monotonic() - max(since, last) > _PATIENCE:
                last, self._overdue = monotonic(), True
                signal.pthread_kill(main, signal.SIGTERM)

    def _let_workers_die(self) -> None:
        """Persistent workers that got SIGTERM too would soon raise in the caller's code."""
        processes, deadline = sys.modules.get("multiprocessing"), monotonic() + _PATIENCE / 2
        held = any(handler.number == _SIGCHLD for handler in self._handlers)
        if processes and held and signal.SIGTERM in self.signals:
            while processes.active_children() and monotonic() < deadline:
                sleep(0.01)


# A forked child must end on SIGTERM as it would have. Python forgets a signal that reaches a child
# before its handlers are put back, so those signals are blocked across the fork.

_forking = threading.local()


def _before_fork() -> None:
    ours = any(isinstance(signal.getsignal(number), _Handler) for number in _STOPS)
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS) if ours else None


def _after_fork() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    with suppress(ValueError):  # an interpreter other than the main one has no handlers
        for number in (*_STOPS, signal.SIGCHLD):
            while isinstance(handler := signal.getsignal(number), _Handler):
                handler.action = None
                signal.signal(number, handler.before)
    _after_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
