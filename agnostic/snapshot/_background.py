"""Saves that run in a thread."""

import threading
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path

_running: dict[Path, threading.Thread] = {}


class PendingSave:
    """A save in the background. The interpreter does not exit before it ends.

    If it fails and `wait` is never called, the error comes as a `RuntimeWarning`.
    """

    def __init__(self, path: Path, work: Callable[[], None]) -> None:
        self.path = path
        self._errors: list[BaseException] = []
        self._unreported = weakref.finalize(self, _warn, self._errors)
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="agnostic-save", daemon=False
        )
        _running[path] = self._thread
        self._thread.start()

    def done(self) -> bool:
        """Whether the save has ended, well or badly."""
        return not self._thread.is_alive()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the file is durable. Raises the save's error, or `TimeoutError`."""
        self._thread.join(timeout)
        if not self.done():
            raise TimeoutError(f"{self.path} is still being saved after {timeout} s.")
        self._unreported.detach()
        if self._errors:
            raise self._errors[0]

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            # A traceback would keep the copied tensors alive, and this handle with them.
            link: BaseException | None = error
            while link is not None:
                link.__traceback__, link = None, link.__cause__ or link.__context__
            self._errors.append(error)
        finally:
            if _running.get(self.path) is self._thread:
                del _running[self.path]


def settle(path: Path) -> None:
    """Wait for this process's save to `path`, so that saves and loads keep their order."""
    thread = _running.get(path)
    if thread is not None and thread.is_alive():
        thread.join()


def _warn(errors: list[BaseException]) -> None:
    if errors:
        warnings.warn(f"A background save failed. {errors[0]}", RuntimeWarning, stacklevel=1)
