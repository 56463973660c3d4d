"""Replacing a file all at once and durably, whatever happens to the process or the machine."""

import errno
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

if sys.platform != "win32":
    import fcntl

_TEMPORARY = re.compile(r"\.agnostic-[0-9a-f]{16}\.tmp")


@contextmanager
def atomic_write(path: str | os.PathLike[str], mode: str = "wb") -> Iterator[IO[Any]]:
    """A file that takes the place of `path` if the block ends without an error.

    Until then `path` is untouched, and afterwards the new contents survive a loss of power.
    Mode ``"w"`` gives UTF-8 text without translation of line ends. Missing folders are made, a
    symbolic link is followed, and a file that is replaced passes on its permissions. What killed
    writers left in the folder is removed.
    """
    target = Path(os.path.realpath(path))
    permissions = _permissions(target)
    make_folder(target.parent)
    remove_leftovers(target.parent)
    try:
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
            os.fsync(descriptor)
            if sys.platform == "win32":
                file.close()  # an open file cannot be renamed there
            os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
    sync_folder(target.parent)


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
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def remove_leftovers(folder: Path) -> None:
    """Remove the temporary files of writers that died.

    A live writer holds a lock on its file, which ends with its process. On Windows, an open file
    cannot be removed at all.
    """
    with suppress(OSError):
        for name in filter(_TEMPORARY.fullmatch, os.listdir(folder)):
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
