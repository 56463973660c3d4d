"""Holding a folder against other runs, in this process or another, for no longer than we live."""

import errno
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

LOCK_FILE = ".agnostic.lock"
_open: set["FolderLock"] = set()


class FolderLock:
    """Takes the lock of `folder`, or raises `BlockingIOError`.

    The lock is the system's, on a file that is open for writing, as NFS demands. The file that a
    killed process leaves behind therefore holds nobody up.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / LOCK_FILE
        while True:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            _open.add(self)
            try:
                self._lock()
                if self._is_in_place():  # else its holder removed it just before letting go
                    return
            except BaseException:
                self._close()
                raise
            self._close()

    def release(self) -> None:
        """Let go, and leave no file."""
        if self in _open:
            with suppress(OSError):
                if sys.platform == "win32":  # an open file cannot be removed there
                    self._close()
                    self._path.unlink()
                elif self._is_in_place():
                    self._path.unlink()
            self._close()

    def _lock(self) -> None:
        try:
            if sys.platform == "win32":
                msvcrt.locking(self._descriptor, msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise BlockingIOError(errno.EAGAIN, "It is in use", str(self._path.parent)) from None
        except OSError as error:
            message = (
                f"{self._path.parent} cannot be locked ({error.strerror}), so a second run that "
                "starts there will not be refused. Give each run a folder of its own."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except FileNotFoundError:
            return False

    def _close(self) -> None:
        if self in _open:
            _open.remove(self)
            os.close(self._descriptor)


def _close_inherited() -> None:
    """A forked worker would hold the lock on after its parent was killed."""
    for lock in list(_open):
        lock._close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited)
