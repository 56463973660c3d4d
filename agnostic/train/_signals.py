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
import warnings
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, process_time, sleep
from typing import Any, Self

_STOPS = (signal.SIGINT, signal.SIGTERM)
_SIGCHLD = getattr(signal, "SIGCHLD", None)
_PATIENCE = 2.0
"""The seconds for which a run that is ending waits for its data."""
_CALLBACK_PATIENCE = 5.0
"""The same for a callback that is idle."""


class LoaderAbandoned(BaseException):
    """Raised inside a loader that does not answer while the run is ending."""


class _Handler:
    """Ours, in front of the one that was there. It acts only while it has an `owner`."""

    def __init__(self, number: int, owner: Interruptions) -> None:
        self.number, self.before = number, signal.getsignal(number)
        self.owner: Interruptions | None = owner

    def __call__(self, number: int, frame: Any) -> None:
        if self.owner is not None:
            (self.owner._on_stop if number in _STOPS else self.owner._on_child)(self, frame)
        elif callable(self.before):  # a handler that was installed later passes signals on to it
            self.before(number, frame)

    def in_place(self) -> bool:
        return signal.getsignal(self.number) is self


class _Watchdog(threading.Thread):
    """Calls `tick` again and again once it is roused, which SIGINT and SIGTERM do by themselves.

    Python runs handlers in the main thread, and that sleeps on if a signal reaches another thread,
    or comes just before it waits. Only the wakeup descriptor tells of such a signal.
    """

    def __init__(self, tick: Callable[[bytes], None]) -> None:
        super().__init__(name="agnostic-signals", daemon=True)
        self._tick, self._over = tick, threading.Event()
        self._out, self._in = os.pipe()
        os.set_blocking(self._in, False)
        self._before = signal.set_wakeup_fd(self._in, warn_on_full_buffer=False)

    def run(self) -> None:
        while not {0, *_STOPS}.intersection(numbers := os.read(self._out, 512)):
            self._pass_on(numbers)
        self._pass_on(numbers)
        while not self._over.wait(_PATIENCE / 8):
            self._tick(numbers)

    def rouse(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._in, b"\0")

    def end(self) -> None:
        self._over.set()
        self.rouse()
        if self.is_alive():
            self.join()

    def close(self) -> None:
        signal.set_wakeup_fd(self._before)
        os.close(self._in)
        os.close(self._out)

    def _pass_on(self, numbers: bytes) -> None:
        if self._before >= 0:  # an event loop's
            with suppress(OSError):
                os.write(self._before, numbers.replace(b"\0", b""))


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
        self._watchdog: _Watchdog | None = None
        self._ending_since: float | None = None
        self._overdue = self._in_callback = False
        self._worked = 0.0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            if sys.platform != "win32":
                self._watchdog = _Watchdog(self._wake)
                self._watchdog.start()
            for number in _STOPS:
                # A handler that was installed outside Python reads as None, and cannot be put back.
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._install(number)
            self.hold_worker_errors()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if self._watchdog is not None:
                self._watchdog.end()
                self._let_workers_die()
        finally:
            self._restore()
            self.faults.clear()

    def _restore(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.close()
        while self._handlers:
            handler = self._handlers.pop()
            if handler.number in _STOPS or handler.in_place():
                signal.signal(handler.number, handler.before)
            handler.owner = None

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

    def call_back(self, callbacks: Callable[[], None]) -> None:
        """Run the user's callbacks, which may have workers too. After a signal they may fail."""
        try:
            try:
                self._in_callback, self.waiting_since = True, monotonic()
                callbacks()
            finally:
                self._in_callback, self.waiting_since = False, None
        except (Exception, LoaderAbandoned) as error:
            if not self.signals:
                raise
            warnings.warn(
                f"A signal cut a callback short ({error!r}). The run ends as usual, with the "
                "callbacks' state as it is.",
                RuntimeWarning,
                stacklevel=2,
            )

    def hold_worker_errors(self) -> None:
        """Keep a SIGCHLD handler, which a loader installs when it starts, from cutting a step."""
        if self._handlers and _SIGCHLD is not None:
            found = signal.getsignal(_SIGCHLD)
            if callable(found) and found not in self._handlers:
                self._install(_SIGCHLD)

    def _install(self, number: int) -> None:
        self._handlers.append(_Handler(number, self))
        signal.signal(number, self._handlers[-1])

    def _on_stop(self, handler: _Handler, frame: Any) -> None:
        if self._overdue and handler.number == signal.SIGTERM:
            self._overdue = False
            if self.waiting_since is not None:
                raise LoaderAbandoned("The run is ending, and this does not answer.")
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
        self._ending_since = self._ending_since or monotonic()
        if self._watchdog is not None:
            self._watchdog.rouse()

    def _wake(self, received: bytes) -> None:
        """Make the main thread notice a signal, and leave a wait for data that lasts too long."""
        ours = [handler.number for handler in self._handlers if handler.in_place()]
        if (since := self.waiting_since) is None or signal.SIGTERM not in ours:
            return
        patience, worked, self._worked = _PATIENCE, self._worked, process_time()
        if self._in_callback and self._ending_since is not None:
            patience = _CALLBACK_PATIENCE
            if self._worked - worked > _PATIENCE / 80:  # it is working, and not waiting
                self._ending_since = monotonic()
        if self._ending_since is None:
            if not any(number in received and number in ours for number in _STOPS):
                return
        elif monotonic() - max(since, self._ending_since) > patience:
            self._ending_since, self._overdue = monotonic(), True
        else:
            return
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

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
        for number in _STOPS:
            while isinstance(handler := signal.getsignal(number), _Handler) and handler.owner:
                handler.owner._restore()
    _after_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
