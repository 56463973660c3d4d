"""Files and folders that survive a crash, and a lock that holds a folder against other runs."""

import errno
import os
import re
import secrets
import stat
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

if sys.platform != "win32":
    import fcntl

_TEMPORARY = re.compile(r"\.agnostic-[0-9a-f]{16}\.tmp")

Stamp = tuple[int, ...]


class FolderWatch:
    """Tells whether anyone else has added, removed or replaced a name in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: tuple[int, ...] | None = None

    def reset(self) -> None:
        """Call this before reading the folder."""
        self._seen = self._stamp()

    def changed(self) -> bool:
        return self._seen is None or self._seen != self._stamp()

    @contextmanager
    def own_change(self) -> Iterator[None]:
        """A short block whose changes do not count."""
        changed = self.changed()
        yield
        self._seen = None if changed else self._stamp()

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            revalidate(self._folder)
        except OSError:
            return None
        return stamp_of(self._folder)


def revalidate(folder: Path) -> None:
    """NFS answers from its cache until a folder is opened."""
    with suppress(PermissionError):
        os.close(os.open(folder, os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)))


def stamp_of(path: Path) -> Stamp | None:
    """What changes whenever a file or folder does, or `None` if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], mode: str = "wb", watch: FolderWatch | None = None
) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` if the block ends without an error.

    Until then `path` is untouched, and afterwards the new contents survive a loss of power.
    Mode ``"w"`` gives UTF-8 text without translation of line ends. Missing folders are made, a
    symbolic link is followed, and a file that is replaced passes on its permissions. What killed
    writers left in the folder is removed, unless the caller has a `watch` on it and sees to that.
    """
    target = Path(os.path.realpath(path))
    permissions = _permissions(target)
    make_folder(target.parent)
    if watch is None:
        remove_leftovers(target.parent)
    changing = nullcontext if watch is None else watch.own_change
    try:
        with changing():
            temporary, descriptor = _create(target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    try:
        with open(descriptor, mode, **options) as file:
            if permissions is not None:
                with suppress(OSError):  # some file systems have none
                    temporary.chmod(permissions)
            yield file
            file.flush()
            sync(descriptor)
            if sys.platform == "win32":
                file.close()  # an open file cannot be renamed there
            with changing():
                os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
    sync_folder(target.parent)


def sync(descriptor: int) -> None:
    """Make a file durable. On macOS, `fsync` alone leaves it in the drive's cache."""
    if sys.platform != "win32" and (full := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def make_folder(folder: Path) -> None:
    """Make `folder` and those above it, durably."""
    if not folder.exists() and folder.parent != folder:
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` durable, where the platform has a way to."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows, or a folder that may be written but not listed
        return
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def remove_leftovers(folder: Path, names: Iterable[str] | None = None) -> None:
    """Remove the temporary files of writers that died, among `names` or in all of `folder`.

    A live writer holds a lock on its file, which ends with its process. On Windows, an open file
    cannot be removed at all.
    """
    with suppress(OSError):
        for name in filter(_TEMPORARY.fullmatch, os.listdir(folder) if names is None else names):
            with suppress(OSError):
                _remove_if_unlocked(folder / name)


def _remove_if_unlocked(path: Path) -> None:
    if sys.platform == "win32":
        path.unlink()
    elif stat.S_ISREG(path.lstat().st_mode):
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()


def _create(folder: Path) -> tuple[Path, int]:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    while True:
        path = folder / f".agnostic-{secrets.token_hex(8)}.tmp"
        descriptor = os.open(path, flags, 0o666)
        if sys.platform != "win32":
            with suppress(OSError):  # where there are no locks, no one removes leftovers either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        if path.exists():
            return path, descriptor
        os.close(descriptor)  # another writer took it for a leftover before it was locked


def _permissions(target: Path) -> int | None:
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "It is a folder", str(target))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "It is not a regular file", str(target))
    return stat.S_IMODE(mode)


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

    def __init__(self, folder: Path, name: str = LOCK_FILE) -> None:
        self._path = folder / name
        while True:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            _open.add(self)
            try:
                self._lock()
                if self._is_in_place():  # else its holder removed it just before letting go
                    return
            except BaseException:
                self.close()
                raise
            self.close()

    def release(self) -> None:
        """Let go, and leave no file."""
        if self in _open:
            with suppress(OSError):
                if sys.platform == "win32":  # an open file cannot be removed there
                    self.close()
                    self._path.unlink()
                elif self._is_in_place():
                    self._path.unlink()
            self.close()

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

    def close(self) -> None:
        """Let go, and leave the file."""
        if self in _open:
            _open.remove(self)
            os.close(self._descriptor)


def is_locked(path: Path) -> bool:
    """Whether a `FolderLock` is seen to hold this file."""
    if sys.platform != "win32":
        with suppress(OSError), open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return True
    return False


def _close_inherited() -> None:
    """A forked worker would hold the lock on after its parent was killed."""
    for lock in list(_open):
        lock.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited)
