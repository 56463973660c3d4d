"""The files of `scipy.sparse.save_npz`. Nothing in them is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from agnostic.data._buffers import BLOCK, gather
from agnostic.data._columns import as_text
from agnostic.data._limits import check_stored, checked_shape
from agnostic.data._messages import listing, quote
from agnostic.data._sparse import from_compressed, from_coordinates
from agnostic.errors import DataError


def read_npz(path: Path) -> sparse.csr_array:
    """The sparse matrix in an .npz file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_matrix(archive)
    except DataError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise DataError(
            f"The .npz file is cut off or damaged ({error}). Download or write it again."
        ) from error


def _read_matrix(archive: zipfile.ZipFile) -> sparse.csr_array:
    def vector(name: str) -> np.ndarray:
        return gather(_pieces(archive, name))

    names = archive.namelist()
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise DataError("It is a workbook or another office document. Save the sheet as CSV.")
    if "format.npy" not in names:
        raise DataError(
            f"Expected a file of scipy.sparse.save_npz, but the archive holds {listing(names)}. "
            "Unpack it, or load its array with numpy.load and pass that."
        )
    layout = as_text(next(_pieces(archive, "format"), np.array([""])).item())
    if layout not in ("csr", "csc", "coo"):
        raise DataError(
            f"Expected a CSR, CSC or COO matrix, but it is {quote(layout)}. Save matrix.tocsr()."
        )
    data = vector("data")
    shape = checked_shape(vector("shape"), data.size)
    if layout != "coo":
        return from_compressed(layout, data, vector("indices"), vector("indptr"), shape)
    if "coords.npy" in names:
        rows, columns = vector("coords").reshape(2, -1)
        return from_coordinates(data, rows, columns, shape)
    return from_coordinates(data, vector("row"), vector("col"), shape)


def _pieces(archive: zipfile.ZipFile, name: str) -> Iterator[np.ndarray]:
    """The values of one array, flattened, in blocks."""
    member = archive.getinfo(f"{name}.npy")
    with archive.open(member) as stream:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise DataError(f"Its array {name!r} is pickled, and pickles are never loaded.")
        size = math.prod(shape)
        check_stored(f"Its array {name!r}", size * dtype.itemsize, member.compress_size)
        for start in range(0, size, BLOCK):
            count = min(BLOCK, size - start)
            yield np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)
