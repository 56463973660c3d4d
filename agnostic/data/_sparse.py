"""Canonical CSR matrices from untrusted parts. SciPy's kernels check no index, so this does."""

from typing import Any

import numpy as np
from scipy import sparse

from agnostic.data._buffers import BLOCK, INT32_MAX, blocks, check_numeric, compact, gather
from agnostic.data._limits import checked_shape
from agnostic.errors import DataError

Shape = tuple[int, int]


def from_compressed(
    layout: str, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: Shape
) -> sparse.csr_array:
    """The canonical matrix of "csr" or "csc" parts, which it takes over and may change."""
    _check_compressed(data, indices, indptr, shape if layout == "csr" else shape[::-1])
    kind = sparse.csr_array if layout == "csr" else sparse.csc_array
    return tidy(kind((data, compact(indices), compact(indptr)), shape).tocsr())


def from_coordinates(
    data: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: Shape
) -> sparse.csr_array:
    """The canonical matrix of entries in any order. Repeated entries add up."""
    _check_indices(rows, data, shape[0])
    _check_indices(columns, data, shape[1])
    return tidy(
        sparse.coo_array((_summable(data), (compact(rows), compact(columns))), shape).tocsr()
    )


def from_scipy(matrix: Any) -> sparse.csr_array:
    """The canonical form of any SciPy matrix: its own arrays if it has that form, else a copy."""
    shape = checked_shape(matrix.shape)
    check_numeric(matrix.dtype)
    if matrix.format == "csr":
        _check_compressed(matrix.data, matrix.indices, matrix.indptr, shape)
        # A new object, since SciPy caches its verdict on the order and the user's may be stale.
        view = sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), shape)
        if view.dtype != bool and view.has_canonical_format and view.data.all():
            return view
    if matrix.format in ("csr", "csc"):
        data = gather(blocks(matrix.data))
        indices = matrix.indices.copy() if matrix.format == "csr" else matrix.indices
        return from_compressed(matrix.format, data, indices, matrix.indptr.copy(), shape)
    if matrix.format == "bsr":
        grid = (shape[0] // matrix.blocksize[0], shape[1] // matrix.blocksize[1])
        _check_compressed(matrix.data[:, 0, 0], matrix.indices, matrix.indptr, grid)
    entries = matrix.tocoo()
    return from_coordinates(gather(blocks(entries.data)), entries.row, entries.col, shape)


def tidy(matrix: sparse.csr_array) -> sparse.csr_array:
    """Sort each row, add up repeats and drop stored zeros, in place."""
    if not matrix.has_canonical_format:
        matrix.sort_indices()
        matrix = sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), matrix.shape)
    if not matrix.has_canonical_format:
        matrix.data = _summable(matrix.data)
        matrix.sum_duplicates()
    if not matrix.data.all():
        matrix.eliminate_zeros()
    if matrix.dtype == np.int64:
        matrix.data = compact(matrix.data)
    return matrix


def keep_columns(matrix: sparse.csr_array, keep: np.ndarray) -> sparse.csr_array:
    """The columns where `keep` is true. This overwrites the arrays of `matrix`."""
    place = np.where(keep, np.cumsum(keep) - 1, -1).astype(matrix.indices.dtype)
    for start in range(0, matrix.nnz, BLOCK):
        columns = matrix.indices[start : start + BLOCK]
        columns[:] = place[columns]
        matrix.data[start : start + BLOCK][columns < 0] = 0
    matrix.eliminate_zeros()
    shape = (matrix.shape[0], int(keep.sum()))
    return sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), shape)


def _summable(data: np.ndarray) -> np.ndarray:
    """`data` in a dtype in which adding up repeated entries cannot overflow."""
    if data.dtype.kind == "i":
        bound = sum(np.abs(block, dtype=np.float64).sum() for block in blocks(data))
        if bound > INT32_MAX:
            return data.astype(np.int64 if bound < 2**62 else np.float64, copy=False)
    return data


def _check_compressed(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: Shape
) -> None:
    _check_indices(indices, data, shape[1])
    if indptr.shape != (shape[0] + 1,) or indptr.dtype.kind not in "iu":
        raise _damaged(f"indptr should be {shape[0] + 1:,} integers, not {_describe(indptr)}")
    if indptr[0] != 0 or indptr[-1] != data.size or np.any(indptr[1:] < indptr[:-1]):
        raise _damaged(f"indptr should rise from 0 to {data.size:,}, the number of entries")


def _check_indices(indices: np.ndarray, data: np.ndarray, size: int) -> None:
    if data.ndim != 1 or indices.shape != data.shape or indices.dtype.kind not in "iu":
        raise _damaged(f"the values are {_describe(data)}, but the indices {_describe(indices)}")
    for index in (indices.min(initial=0), indices.max(initial=0)):
        if not 0 <= index < size:
            raise _damaged(f"an index is {index:,}, outside 0 to {size - 1:,}")


def _describe(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _damaged(problem: str) -> DataError:
    return DataError(f"The sparse matrix is damaged: {problem}. Make it again from its source.")
