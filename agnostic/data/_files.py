"""Opening files, compressed or not, and telling their format from their first bytes."""

import bz2
import gzip
import io
import lzma
import re
import stat
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain, filterfalse
from pathlib import Path
from typing import IO, Any

from agnostic._internal import describe_kind, file_kind
from agnostic.data._encoding import encoding_of, undecodable
from agnostic.data._messages import quote
from agnostic.errors import DataError

MAX_LINE = 2**26
FORMATS = "h5ad, 10x HDF5, a 10x folder, Matrix Market, SciPy .npz, CSV or TSV"

_COMPRESSED: dict[str | None, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_SAMPLE = 2**18


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The content of a file, unpacked if it is gzip, bzip2 or xz."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise DataError("It is not a regular file. Save what a pipe gives to a file first.")
    with path.open("rb") as file:
        unpack = _COMPRESSED.get(file_kind(file.peek(8)))
        if unpack is None:
            yield file
            return
        try:
            with unpack(file) as unpacked:
                yield unpacked
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise DataError(
                f"The compressed file is cut off or damaged ({error}). Download or write it again."
            ) from error


def read_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """The numbered lines of a text file, without their ends."""
    with open_bytes(path) as stream:
        # What tells encodings apart may come after any amount of ASCII.
        head = stream.read(_SAMPLE)
        blocks = chain([head], iter(lambda: stream.read(_SAMPLE), b""))
        sample = next(filterfalse(bytes.isascii, blocks), head) + stream.read(_SAMPLE)
        stream.seek(0)
        with io.TextIOWrapper(stream, encoding_of(sample, quote(path.name))) as text:
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                    if len(line) > MAX_LINE:
                        raise DataError(
                            f"Line {number} is beyond the limit of {MAX_LINE:,} characters."
                        )
                    yield number, line.removeprefix("\ufeff").rstrip("\n\x1a")
            except UnicodeError as error:
                raise undecodable(error) from None


def detect_format(path: Path) -> str:
    """One of "folder", "hdf5", "npz", "market" and "table", whatever the file's name says."""
    if path.is_dir():
        return "folder"
    with open_bytes(path) as stream:
        head, packed = stream.read(1024), not isinstance(stream, io.BufferedReader)
    if not head:
        raise DataError("The file is empty.")
    kind = file_kind(head)
    if kind in ("hdf5", "zip"):
        if packed:
            raise DataError("HDF5 and .npz files cannot be read compressed. Unpack it first.")
        return "npz" if kind == "zip" else kind
    if kind is not None:
        raise DataError(f"Expected {FORMATS}, but it is {describe_kind(kind)}.")
    text = head.decode(encoding_of(head), "replace").removeprefix("\ufeff").lstrip()
    if re.search(r"[\x00-\x08\x0e-\x19]", text):
        raise DataError(f"Expected {FORMATS}, but it is binary, or text with NUL or control bytes.")
    if re.match(r"(?i)%+MatrixMarket", text):
        return "market"
    if ".mtx" in path.suffixes[-2:] and re.search(r"(?m)\A(%|\d+[ \t]+\d+[ \t]+\d+\s*$)", text):
        # As a table, its three columns of coordinates would pass for counts.
        raise DataError("Its first line should be the %%MatrixMarket banner, which is missing.")
    return "table"
