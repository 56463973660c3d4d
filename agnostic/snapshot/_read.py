"""An open snapshot: its outline at once, and each tensor when it is asked for."""

import errno
import io
import os
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64

from agnostic.errors import SnapshotError
from agnostic.snapshot import _dtypes
from agnostic.snapshot._faults import DamagedError, brief
from agnostic.snapshot._header import read_header
from agnostic.snapshot._outline import Stored, read_outline
from agnostic.snapshot._tensors import PIECE

_THREADS = min(4, os.cpu_count() or 1)


class Reader:
    """Reads from an open file, so a save that replaces its path meanwhile does no harm."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file, self._lock = file, threading.Lock()
        self._positional = isinstance(file, io.BufferedReader) and hasattr(os, "preadv")
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self.header = read_header(file, self.size)
        self.tree, self.tensors = read_outline(self.header)

    def read(self, stored: Stored) -> np.ndarray:
        """The checked values of one tensor, in memory of their own."""
        return self._fill(_allocate(stored), stored)

    def read_each(self, tensors: Iterable[Stored]) -> Generator[np.ndarray, None, None]:
        """`read` of each tensor in turn, with a few large ones read ahead by threads.

        Most of a read's time goes into first touching its memory, which cores can do side by side.
        """
        with ThreadPoolExecutor(_THREADS, "agnostic-load") as pool:
            ahead: deque[Callable[[], np.ndarray]] = deque()
            for stored in tensors:
                ahead.append(partial(self.read, stored))
                if stored.entry.end - stored.entry.begin >= PIECE:
                    with suppress(RuntimeError):  # no new threads while the interpreter exits
                        ahead[-1] = pool.submit(self._fill, _allocate(stored), stored).result
                if len(ahead) > 2 * _THREADS:
                    yield ahead.popleft()()
            while ahead:
                yield ahead.popleft()()

    def _fill(self, array: np.ndarray, stored: Stored) -> np.ndarray:
        data, state = array.reshape(-1).view(np.uint8).data, xxh3_64()
        position = self.header.size + stored.entry.begin
        while data:
            count = self._read_at(data[:PIECE], position)
            if not count:
                raise _damaged(stored, "the file was cut off while it was read")
            state.update(data[:count])
            data, position = data[count:], position + count
        if stored.digest not in (None, state.hexdigest()):
            raise _damaged(stored, "its checksum does not match")
        return _decode(array, stored)

    def _read_at(self, buffer: memoryview, position: int) -> int:
        if self._positional:
            return os.preadv(self._file.fileno(), [buffer], position)
        with self._lock:
            self._file.seek(position)
            return self._file.readinto(buffer)


def _allocate(stored: Stored) -> np.ndarray:
    if stored.dtype in _dtypes.RAGGED:
        return np.empty(stored.entry.shape, np.uint8)
    dtype = _dtypes.file_dtype(stored.dtype)
    try:
        return np.empty(stored.shape, dtype)
    except ValueError as error:  # too many axes, or huge ones beside an empty one
        raise _damaged(stored, error) from None


def _decode(array: np.ndarray, stored: Stored) -> np.ndarray:
    if stored.dtype in _dtypes.RAGGED:
        try:
            return _dtypes.unpack_ragged(array.tobytes(), stored.dtype, stored.shape)
        except ValueError as error:
            raise _damaged(stored, error) from None
    if array.dtype.kind == "U" and array.reshape(-1).view("<u4").max(initial=0) > sys.maxunicode:
        raise _damaged(stored, "it holds a character that does not exist")
    return array if np.little_endian else array.astype(array.dtype.newbyteorder("="))


def _damaged(stored: Stored, reason: object) -> DamagedError:
    return DamagedError(f"The tensor {brief(stored.name)} is damaged: {reason}.")


@contextmanager
def open_file(path: Path) -> Iterator[io.BufferedReader]:
    """`path` open for reading. Anything but a regular file is refused, as a pipe could hang."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "It is a folder")
    if not stat.S_ISREG(mode):
        raise SnapshotError("It is not a regular file. Copy its contents into one.")
    with open(path, "rb") as file:
        yield file
