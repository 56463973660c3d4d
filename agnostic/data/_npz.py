"""The files of `scipy.sparse.save_npz`. Nothing in them is ever unpickled."""

import math
import zipfile
import zlib
from pathlib import Path

from numpy.lib import format as npy
from scipy import sparse

from agnostic.data._limits import check_stored, checked_shape
from agnostic.data._messages import listing, quote
from agnostic.data._sparse import compact, from_compressed, from_coordinates
from agnostic.errors import DataError

_INDICES = ("indices", "indptr", "row", "col", "coords", "offsets")
_LOADED = (*_INDICES, "data", "format", "shape", "_is_array")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, TypeError, ValueError)


def read_npz(path: Path) -> sparse.csr_array:
    """The sparse matrix in an .npz file."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = _declared_entries(archive)
        with path.open("rb") as file:
            matrix = sparse.load_npz(file)
    except DataError:
        raise
    except _DAMAGE as error:
        raise DataError(
            f"The .npz file is cut off or damaged ({error}). Download or write it again."
        ) from error
    if (layout := matrix.format) not in ("csr", "csc", "coo"):
        raise DataError(
            f"Expected a CSR, CSC or COO matrix, but it is {quote(layout)}. Save matrix.tocsr()."
        )
    if matrix.data.size != entries:  # SciPy drops the rest
        raise DataError(f"It is damaged: indptr covers {matrix.nnz:,} of its {entries:,} values.")
    shape, data = checked_shape(matrix.shape, entries), compact(matrix.data)
    if layout == "coo":
        return from_coordinates(data, matrix.row, matrix.col, shape)
    return from_compressed(layout, data, matrix.indices, matrix.indptr, shape)


def _declared_entries(archive: zipfile.ZipFile) -> int:
    """The number of values, once the header of each array has shown that it is safe to load."""
    names, sizes = archive.namelist(), {}
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise DataError("It is a workbook or another office document. Save the sheet as CSV.")
    if "format.npy" not in names:
        raise DataError(
            f"Expected a file of scipy.sparse.save_npz, but the archive holds {listing(names)}. "
            "Unpack it, or load its array with numpy.load and pass that."
        )
    for member in archive.infolist():
        if (name := member.filename.removesuffix(".npy")) not in _LOADED:
            continue
        with archive.open(member) as stream:
            first = npy.read_magic(stream) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
                stream
            )
        if dtype.hasobject:
            raise DataError(f"Its array {name!r} is pickled, and pickles are never loaded.")
        if name in _INDICES and dtype.kind not in "iu":  # SciPy would round them
            raise DataError(f"It is damaged: its array {name!r} is {dtype}, and not integers.")
        sizes[name] = math.prod(shape)
        check_stored(f"Its array {name!r}", sizes[name] * dtype.itemsize, member.compress_size)
    return sizes["data"]
