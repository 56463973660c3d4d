"""Collecting a sparse matrix block by block, so that it is in memory only once."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from agnostic.errors import DataError

BLOCK = 2**18
INT32_MAX = 2**31 - 1


def blocks(array: Any) -> Iterator[np.ndarray]:
    """An array or an HDF5 dataset, in slices of about `BLOCK` values along its first axis."""
    step = max(1, BLOCK // max(1, int(np.prod(array.shape[1:]))))
    if chunks := getattr(array, "chunks", None):
        # Whole chunks, so that none is decompressed twice, unless they are very tall.
        step = min(-(-step // chunks[0]) * chunks[0], 32 * step)
    for start in range(0, array.shape[0], step):
        yield array[start : start + step]


def check_numeric(dtype: np.dtype[Any]) -> None:
    """Refuse text, complex numbers, dates and objects."""
    if not np.can_cast(dtype, np.longdouble):
        raise DataError(f"Expected a matrix of real numbers, but its dtype is {dtype}.")


def compact(values: np.ndarray) -> np.ndarray:
    """`values` in the first of int32, int64, float32 and float64 that holds them exactly."""
    check_numeric(values.dtype)
    if np.can_cast(values.dtype, np.int32):
        return values.astype(np.int32, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        for dtype in (np.int32, np.int64, np.float32):
            cast = values.astype(dtype, copy=False)
            if np.array_equal(cast, values):
                return cast
        return values.astype(np.float64, copy=False)


class Buffer:
    """A vector that grows in place, and widens its dtype only when a value needs it."""

    def __init__(self) -> None:
        self.array: np.ndarray = np.empty(0, np.int32)

    def append(self, values: np.ndarray) -> None:
        values = compact(values)
        if values.dtype != self.array.dtype:
            self.array = self.array.astype(self._dtype_with(values), copy=False)
        start = self.array.size
        self.array.resize(start + values.size, refcheck=False)
        self.array[start:] = values

    def _dtype_with(self, values: np.ndarray) -> np.dtype[Any]:
        whole, other = sorted([self.array, values], key=lambda x: x.dtype.kind == "f")
        mixed = whole.dtype.kind == "i" and other.dtype == np.float32
        if mixed and max(-int(whole.min(initial=0)), whole.max(initial=0)) <= 2**24:
            return other.dtype
        return np.result_type(whole, other)


def gather(pieces: Iterable[np.ndarray]) -> np.ndarray:
    """One compact vector from its pieces."""
    buffer = Buffer()
    for piece in pieces:
        buffer.append(piece)
    return buffer.array


def from_dense(pieces: Iterable[np.ndarray]) -> sparse.csr_array:
    """The CSR matrix of dense blocks of rows."""
    values, columns, lengths = Buffer(), Buffer(), Buffer()
    lengths.append(np.zeros(1, np.int32))
    width = 0
    for piece in pieces:
        check_numeric(piece.dtype)
        height, width = piece.shape
        flat = piece.ravel()
        found = np.flatnonzero(flat != 0)
        values.append(flat[found])
        columns.append(found % width)
        lengths.append(np.diff(np.searchsorted(found, np.arange(height + 1) * width)))
    indptr = compact(np.cumsum(lengths.array, dtype=np.int64))
    return sparse.csr_array((values.array, columns.array, indptr), (indptr.size - 1, width))
