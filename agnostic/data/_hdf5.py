"""Guarded access to HDF5 files: nothing outside the file is read, and sizes are checked first."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from agnostic.data._columns import as_texts
from agnostic.data._counts import check_length
from agnostic.data._limits import MAX_ENTRIES, check_stored, checked_shape
from agnostic.data._messages import quote
from agnostic.data._sparse import blocks, from_compressed, gather
from agnostic.errors import DataError

Node = Any


@contextmanager
def open_hdf5(path: Path) -> Iterator[Node]:
    """The root group of a file."""
    try:
        import h5py
    except ImportError:
        raise DataError(
            "It is an HDF5 file, which needs h5py. Install it with: pip install h5py"
        ) from None
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (DataError, BlockingIOError):
        raise
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"The HDF5 file is cut off, damaged or of an unknown layout ({error}). "
            "Download or write it again."
        ) from error


def is_group(node: Node) -> bool:
    """Whether `node` is a group, not a dataset or `None`."""
    return hasattr(node, "keys")


def find(group: Node, name: str) -> Node:
    """The member of `group` at the relative path `name`, or `None`."""
    import h5py

    node = group
    for part in name.split("/"):
        link = node.get(part, getlink=True) if is_group(node) and part else None
        if link is None:
            return None
        # A soft link may lead through an external one, and no writer of these formats uses either.
        if not isinstance(link, h5py.HardLink):
            raise _outside(name)
        node = node[part]
    if isinstance(node, h5py.Dataset):
        if node.is_virtual or node.external:
            raise _outside(name)
        declared = max(map(math.prod, (node.shape or (), node.chunks or ()))) * node.dtype.itemsize
        check_stored(quote(node.name), declared, node.id.get_storage_size())
    return node


def dataset(group: Node, name: str) -> Node:
    """The vector `name` of `group`, not yet read."""
    node = find(group, name)
    if len(getattr(node, "shape", None) or ()) != 1:
        raise DataError(
            f"Expected a vector {quote(name)} in {quote(group.name)}, but there is none. "
            "The file is incomplete: write it again."
        )
    if node.shape[0] > MAX_ENTRIES:
        raise DataError(f"{quote(node.name)} is beyond the limit of {MAX_ENTRIES:,} entries.")
    return node


def attribute(node: Node, name: str) -> str:
    """A text attribute, or the empty string."""
    return as_texts([node.attrs.get(name)])[0]


def read_texts(group: Node, name: str, size: int, side: str) -> list[str]:
    """The vector `name`, which has one string for each of `size` rows or features."""
    node = dataset(group, name)
    check_length(node.shape[0], size, side, f"values in {quote(node.name)}")
    return as_texts(node[()].tolist())


def read_compressed(group: Node, layout: str, shape: Any) -> sparse.csr_array:
    """The matrix of a group that holds data, indices and indptr."""
    shape = checked_shape(np.ravel(shape))
    data, indices, indptr = (dataset(group, name) for name in ("data", "indices", "indptr"))
    return from_compressed(
        layout, gather(blocks(data)), gather(blocks(indices)), gather(blocks(indptr)), shape
    )


def _outside(name: str) -> DataError:
    return DataError(
        f"{quote(name)} is a link or is stored in another file, and those are not followed. "
        "Write the data into one file."
    )
