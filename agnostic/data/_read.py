"""Reading a count matrix from a file of any known format."""

import os
from pathlib import Path

from agnostic.data._counts import Counts
from agnostic.data._h5ad import count_layers, read_h5ad
from agnostic.data._hdf5 import open_hdf5
from agnostic.data._values import check_values
from agnostic.errors import DataError


def read_counts(
    path: str | os.PathLike[str],
    layer: str | None = None,
    *,
    raw: bool = False,
    fractions: bool = False,
    real: bool = False,
) -> Counts:
    """Read a matrix of rows by features."""
    try:
        with open_hdf5(Path(path)) as file:
            counts = read_h5ad(file, layer, raw)
            check_values(
                counts, fractions=fractions, real=real, alternatives=lambda: count_layers(file)
            )
    except DataError as error:
        raise DataError(f"Cannot read {os.fspath(path)!r}. {error}") from None
    counts.source = os.fspath(path)
    return counts
