"""Any matrix in memory as canonical CSR. Other libraries' types are known by their attributes."""

from typing import Any

import numpy as np
from scipy import sparse

from agnostic.backend import get_backend
from agnostic.backend._internal import describe_array, is_array
from agnostic.data._limits import checked_shape
from agnostic.data._messages import listing
from agnostic.data._sparse import (
    BLOCK,
    blocks,
    from_compressed,
    from_coordinates,
    from_dense,
    from_scipy,
    gather,
)
from agnostic.errors import DataError


def as_csr(data: Any) -> sparse.csr_array:
    """`data` as a canonical CSR matrix, which shares its arrays if it was one already."""
    if hasattr(data, "to_memory"):  # the matrix of an AnnData that is backed by a file
        data = data.to_memory()
    if sparse.issparse(data):
        return from_scipy(data)
    if is_frame(data):
        return _from_frame(data)
    if "sparse" in str(getattr(data, "layout", "")):
        return _from_sparse_tensor(data)
    if is_array(getattr(data, "indices", None)):
        raise DataError(f"Convert the sparse {type(data).__name__} to a SciPy matrix first.")
    if isinstance(data, (list, tuple)) or getattr(data, "dtype", None) is np.dtype(object):
        data = _from_python(data)
    if not (is_array(data) or isinstance(data, np.ndarray)):
        raise DataError(
            "Expected a matrix (an array, a SciPy matrix, a DataFrame, an AnnData or Counts), but "
            f"got {describe_array(data)}. To read a file, use ag.data.read_counts(path)."
        )
    checked_shape(data.shape)
    return from_dense(map(_on_host, blocks(data)))


def is_frame(data: Any) -> bool:
    """Whether `data` is a pandas DataFrame."""
    return hasattr(data, "columns") and hasattr(data, "iloc")


def _on_host(block: Any) -> np.ndarray:
    if np.ma.is_masked(block):
        return block.astype(np.float64).filled(np.nan)
    if isinstance(block, np.ndarray):
        return np.asarray(block)
    return get_backend(block).to_numpy(block)


def _from_python(data: Any) -> np.ndarray:
    try:
        return np.asarray(data, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"Expected rows of numbers, all of one length ({str(error)[:120]}). "
            "Count the words of texts first, as scikit-learn's CountVectorizer does."
        ) from None


def _from_sparse_tensor(tensor: Any) -> sparse.csr_array:
    shape = checked_shape(tensor.shape)
    entries = tensor.detach().to_sparse_coo().coalesce()
    rows, columns = _on_host(entries.indices())
    return from_coordinates(gather([_on_host(entries.values())]), rows, columns, shape)


def _from_frame(frame: Any) -> sparse.csr_array:
    shape = checked_shape(frame.shape)
    dtypes = list(frame.dtypes)
    if other := [
        name for name, d in zip(frame.columns, dtypes, strict=True) if d.kind not in "biuf"
    ]:
        raise DataError(
            f"Expected a DataFrame of numbers, but these columns hold something else: "
            f"{listing(other)}. Drop them, or make one the index with set_index."
        )
    if all(_is_sparse(dtype) for dtype in dtypes):
        columns = [column.array for _, column in frame.items()]
        return from_compressed(
            "csc",
            gather(column.sp_values for column in columns),
            gather(column.sp_index.indices for column in columns),
            np.cumsum([0] + [column.npoints for column in columns]),
            shape,
        )
    # pandas keeps a frame by columns, so slices of columns are the cheap ones.
    step = max(1, BLOCK // shape[0])
    pieces = (frame.iloc[:, start : start + step] for start in range(0, shape[1], step))
    return from_dense(piece.to_numpy(np.float64, na_value=np.nan).T for piece in pieces).T.tocsr()


def _is_sparse(dtype: Any) -> bool:
    fill = getattr(dtype, "fill_value", None)
    return isinstance(fill, (int, float, np.number)) and fill == 0
