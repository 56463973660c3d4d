"""An open snapshot: its outline at once, and each tensor when it is asked for."""

import errno
import io
import math
import os
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from agnostic.backend._internal import Block
from agnostic.errors import SnapshotError
from agnostic.snapshot import _dtypes
from agnostic.snapshot._faults import DamagedError, ReplacedError, brief, reporting
from agnostic.snapshot._header import DIGEST_DIGITS, DIGEST_SPAN, Header, SpanHash, read_header
from agnostic.snapshot._manifest import (
    ShardFile,
    block_name,
    shape_of,
    shard_folder,
    tiling_fault,
    whole,
)
from agnostic.snapshot._outline import Stored, read_outline
from agnostic.snapshot._tensors import PIECE

_THREADS = min(4, os.cpu_count() or 1)
_HUGE_PAGE = 2 << 20


Request = tuple[Stored, list[Block] | None]
"""A tensor, and the blocks that are wanted of it, unless all of it is."""


class Reader:
    """Reads from an open file, so a save that replaces its path meanwhile does no harm.

    Shard files are looked for beside `path`, and only opened when a block is read from them.
    """

    def __init__(self, file: io.BufferedIOBase, path: Path | None = None) -> None:
        self._file, self.path, self._lock = file, path, threading.Lock()
        self._positional = isinstance(file, io.BufferedReader) and hasattr(os, "preadv")
        self._shards: dict[ShardFile, Reader] = {}
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self.header = read_header(file, self.size)
        self.tree, self.tensors = read_outline(self.header)

    def read(self, stored: Stored, block: Block | None = None) -> np.ndarray:
        """The checked values of one tensor, or of a block of it, in memory of their own."""
        request = stored, None if block is None else [block]
        return self._fill(_allocate(*request), *request)[0]

    def read_each(self, requests: Iterable[Request]) -> Generator[list[np.ndarray], None, None]:
        """The arrays for each request in turn, with a few large ones read ahead by threads.

        Most of a read's time goes into first touching its memory, which cores can do side by side.
        """
        with ThreadPoolExecutor(_THREADS, "agnostic-load") as pool:
            ahead: deque[Callable[[], list[np.ndarray]]] = deque()
            for stored, blocks in requests:
                ahead.append(partial(self._fill, _allocate(stored, blocks), stored, blocks))
                if stored.entry.end - stored.entry.begin >= PIECE:
                    with suppress(RuntimeError):  # no new threads while the interpreter exits
                        ahead[-1] = pool.submit(ahead[-1]).result
                if len(ahead) > 2 * _THREADS:
                    yield ahead.popleft()()
            while ahead:
                yield ahead.popleft()()

    def _fill(
        self, arrays: list[np.ndarray], stored: Stored, blocks: list[Block] | None
    ) -> list[np.ndarray]:
        if stored.layout is None and blocks is None:
            self._stream(stored, 0, stored.entry.end - stored.entry.begin, arrays)
            return [_decode(arrays[0], stored)]
        targets = list(
            zip([whole(stored.shape)] if blocks is None else blocks, arrays, strict=True)
        )
        if stored.layout is None:
            self._scatter(stored, whole(stored.shape), targets)
        elif fault := tiling_fault(stored.layout, stored.shape):
            raise _damaged(stored, f"its blocks do not make it up ({fault})")
        for tile, (file, alias) in (stored.layout or {}).items():
            if any(_overlap(tile, block) is not None for block, _ in targets):
                with self._opened(file) as shard:
                    part = shard.tensors.get(alias or block_name(stored.name, tile))
                    if part is None or (part.dtype, part.shape) != (stored.dtype, shape_of(tile)):
                        raise _damaged(stored, "a block of it is not there")
                    shard._scatter(part, tile, targets)
        return [_decode(array, stored) for array in arrays]

    def _scatter(
        self, stored: Stored, tile: Block, targets: list[tuple[Block, np.ndarray]]
    ) -> None:
        """Copy `stored`, which is the block `tile` of a tensor, to other blocks that overlap it."""
        if not tile:
            tile, targets = ((0, 1),), [(((0, 1),), x.reshape(1)) for _, x in targets]
        rows = [common[0] for block, _ in targets if (common := _overlap(tile, block))]
        if not rows:
            return
        first, last = min(rows)[0], max(stop for _, stop in rows)
        row_bytes = (stored.entry.end - stored.entry.begin) // (tile[0][1] - tile[0][0])

        def buffers() -> Iterator[np.ndarray]:
            """Where to read to. Rows that do not lie together in one target go through a buffer."""
            needed = ((first, last), *tile[1:])
            for block, array in targets if len(rows) == 1 else ():
                if block[1:] == tile[1:] and _overlap(block, needed):
                    yield array[_within(needed, block)]
                    return
            count = min(max(1, PIECE // row_bytes), last - first)
            buffer = np.empty((count, *shape_of(tile[1:])), targets[0][1].dtype)
            for start in range(first, last, count):
                strip = ((start, min(start + count, last)), *tile[1:])
                yield buffer[: last - start]
                for block, array in targets:
                    if common := _overlap(strip, block):
                        array[_within(common, block)] = buffer[_within(common, strip)]

        begin, end = [(row - tile[0][0]) * row_bytes for row in (first, last)]
        self._stream(stored, begin, end, buffers())

    def _stream(self, stored: Stored, begin: int, end: int, buffers: Iterable[np.ndarray]) -> None:
        """Fill `buffers` with these bytes of a tensor, and check all that their digests cover."""
        size, digest = stored.entry.end - stored.entry.begin, stored.digest
        state: xxh3_64 | SpanHash = xxh3_64()
        start, stop = (begin, end) if digest is None else (0, size)
        if digest is not None and self.header.version != 1:
            first, last = begin // DIGEST_SPAN, -(-end // DIGEST_SPAN)
            state, digest = SpanHash(), digest[first * DIGEST_DIGITS : last * DIGEST_DIGITS]
            start, stop = first * DIGEST_SPAN, min(last * DIGEST_SPAN, size)
        if (start, stop) != (begin, end):
            buffers = chain(_scratch(begin - start), buffers, _scratch(stop - end))
        position = self.header.size + stored.entry.begin + start
        for buffer in buffers:
            data = buffer.reshape(-1).view(np.uint8).data
            while data:
                count = self._read_at(data[:PIECE], position)
                if not count:
                    raise _damaged(stored, "the file was cut off while it was read")
                state.update(data[:count])
                data, position = data[count:], position + count
        if digest not in (None, state.hexdigest()):
            raise _damaged(stored, "its checksum does not match")

    def _read_at(self, buffer: memoryview, position: int) -> int:
        if self._positional:
            return os.preadv(self._file.fileno(), [buffer], position)
        with self._lock:
            self._file.seek(position)
            return self._file.readinto(buffer)

    @contextmanager
    def _opened(self, wanted: ShardFile) -> Iterator["Reader"]:
        """A shard file. Its header is read once, but there may be too many to keep them open."""
        if self.path is None:
            raise SnapshotError("It is sharded, and its shard files can only be found by its path.")
        path = self._shards[wanted].path if wanted in self._shards else None
        path = path or _shard_path(self.path, wanted)
        try:
            with reporting(f"read its shard {path}"), open_file(path) as file:
                if wanted not in self._shards:
                    self._shards[wanted] = Reader(file, path)
                shard = copy(self._shards[wanted])
                if shard.header.checksum != wanted.checksum:
                    raise DamagedError("It is not the file that was saved with this snapshot.")
                shard._file = file
                yield shard
        except SnapshotError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            if _checksum_at(self.path) != self.header.checksum:
                raise ReplacedError("It was replaced or removed while it was read.") from None
            raise DamagedError(
                f"Its shard {path} is missing. Copy the folder {wanted.folder} with it."
            ) from None


def _shard_path(snapshot: Path, wanted: ShardFile) -> Path:
    """The snapshot may be a link, or have been renamed with its folder."""
    real = Path(os.path.realpath(snapshot))
    folders = snapshot.parent / wanted.folder, real.parent / wanted.folder, shard_folder(real)
    paths = [folder / wanted.name for folder in folders]
    return next(filter(os.path.exists, paths), paths[0])


def header_at(path: Path) -> Header:
    with open_file(path) as file:
        return read_header(file, os.fstat(file.fileno()).st_size)


def _checksum_at(path: Path) -> str | None:
    with suppress(FileNotFoundError):
        return header_at(path).checksum
    return None


def _overlap(a: Block, b: Block) -> Block | None:
    common = tuple([(max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True)])
    return common if all(start < stop for start, stop in common) else None


def _within(block: Block, outer: Block) -> tuple[slice, ...]:
    return tuple([slice(a - at, b - at) for (a, b), (at, _) in zip(block, outer, strict=True)])


def _scratch(size: int) -> Iterator[np.ndarray]:
    buffer = np.empty(min(size, PIECE), np.uint8)
    return (buffer[: size - start] for start in range(0, size, PIECE))


def _allocate(stored: Stored, blocks: list[Block] | None) -> list[np.ndarray]:
    if stored.dtype in _dtypes.RAGGED:
        return [np.empty(stored.entry.shape, np.uint8)]
    dtype = _dtypes.file_dtype(stored.dtype)
    try:
        if blocks is None:
            return [np.empty(stored.shape, dtype)]
        return [_aligned(shape_of(block), dtype) for block in blocks]
    except ValueError as error:  # too many axes, or huge ones beside an empty one
        raise _damaged(stored, error) from None


def _aligned(shape: _dtypes.Shape, dtype: np.dtype[Any]) -> np.ndarray:
    """Memory that JAX adopts without a copy. Huge pages, if it fills them, spare page faults."""
    size = math.prod(shape) * dtype.itemsize
    unit = _HUGE_PAGE if -size % _HUGE_PAGE < size // 8 else 64
    memory = np.empty(size + -size % unit + unit, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % unit)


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
