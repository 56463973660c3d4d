"""Turning Ctrl-C and SIGTERM into a request to stop after the current step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def stopping_on_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """Call `request_stop` at the first signal. The next Ctrl-C acts as it would have before.

    Only the main thread can have handlers. A signal that the process ignores stays ignored.
    """
    before: dict[int, Any] = {}

    def handle(number: int, frame: Any) -> None:
        # Launchers and schedulers may repeat SIGTERM, which must not cut the save short.
        if number == signal.SIGINT:
            signal.signal(number, before[number])
        request_stop()

    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # A handler that was installed outside Python reads as None, and cannot be put back.
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    before[number] = handler
                    signal.signal(number, handle)
        yield
    finally:
        for caught, handler in before.items():
            signal.signal(caught, handler)
