"""An open snapshot: its outline at once, and each tensor when it is asked for."""

import errno
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from xxhash import xxh3_64

from agnostic.errors import SnapshotError
from agnostic.snapshot import _dtypes
from agnostic.snapshot._faults import DamagedError, brief
from agnostic.snapshot._header import read_header
from agnostic.snapshot._outline import Stored, read_outline
from agnostic.snapshot._tensors import PIECE


class Reader:
    """Reads from an open file, so a save that replaces its path meanwhile does no harm."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self.header = read_header(file, self.size)
        self.tree, self.tensors = read_outline(self.header)

    def read(self, stored: Stored) -> np.ndarray:
        """The checked values of one tensor, in memory of their own."""
        try:
            if stored.dtype in _dtypes.RAGGED:
                data = self._fill(np.empty(stored.entry.shape, np.uint8), stored)
                return _dtypes.unpack_ragged(data.tobytes(), stored.dtype, stored.shape)
            array = self._fill(np.empty(stored.shape, _dtypes.file_dtype(stored.dtype)), stored)
            if array.dtype.kind == "U" and not _is_unicode(array):
                raise ValueError("it holds a character that does not exist")
        except SnapshotError:
            raise
        except ValueError as error:
            raise DamagedError(f"The tensor {brief(stored.name)} is damaged: {error}.") from None
        return array if np.little_endian else array.astype(array.dtype.newbyteorder("="))

    def _fill(self, array: np.ndarray, stored: Stored) -> np.ndarray:
        data, state = array.reshape(-1).view(np.uint8).data, xxh3_64()
        self._file.seek(self.header.size + stored.entry.begin)
        for start in range(0, len(data), PIECE):
            piece = data[start : start + PIECE]
            if self._file.readinto(piece) != len(piece):
                raise ValueError("the file was cut off while it was read")
            state.update(piece)
        if stored.digest not in (None, state.hexdigest()):
            raise ValueError("its checksum does not match")
        return array


def _is_unicode(array: np.ndarray) -> bool:
    return array.reshape(-1).view("<u4").max(initial=0) <= sys.maxunicode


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
