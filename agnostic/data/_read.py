"""Reading a count matrix from a file of any known format."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from agnostic.backend._internal import describe_array
from agnostic.data import _tenx
from agnostic.data._counts import Counts, check_values
from agnostic.data._encoding import using_encoding
from agnostic.data._files import detect_format
from agnostic.data._h5ad import count_layers, is_h5ad, read_h5ad
from agnostic.data._hdf5 import open_hdf5
from agnostic.data._messages import listing
from agnostic.data._npz import read_npz
from agnostic.data._table import read_table
from agnostic.errors import DataError


def read_counts(
    path: str | os.PathLike[str],
    layer: str | None = None,
    *,
    raw: bool = False,
    genome: str | None = None,
    feature_type: str | None = None,
    features_in_rows: bool | None = None,
    header: bool | None = None,
    row_names: bool | None = None,
    fractions: bool = False,
    real: bool = False,
    encoding: str | None = None,
) -> Counts:
    """Read a matrix of rows (cells, documents) by features (genes, words), and check its values.

    The format is told from the content: h5ad, 10x HDF5, a 10x folder, Matrix Market, SciPy .npz,
    or a table such as CSV. Text may be compressed with gzip, bzip2 or xz.

    Args:
        path: A file, or a 10x folder.
        layer: The layer of an h5ad file to read in place of X.
        raw: Read the raw matrix of an h5ad file, with its own features.
        genome: The genome to read from 10x data that has several.
        feature_type: The type of 10x feature to read, such as "Antibody Capture", or "all". By
            default the genes, with a warning that names the types left out.
        features_in_rows: Whether a table, Matrix Market or .npz file has a feature in each row.
            By default only Cell Ranger's files are taken to.
        header: Whether a table's first line names its columns. By default this is detected.
        row_names: Whether a table's first column names its rows. By default this is detected.
        fractions: Admit any finite value from zero up.
        real: Admit any finite value.
        encoding: That of the file's text, such as "cp1251". By default it is detected, with a
            warning if that is a guess.

    Raises:
        DataError: The file cannot be read, is ambiguous, or holds a value that is no count.
    """
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        got = "an empty one" if isinstance(path, str) else describe_array(path)
        raise DataError(f"Expected the path of a file or a 10x folder, but got {got}.")
    source = os.fspath(path)
    options = _Options(layer, raw, genome, feature_type, features_in_rows, header, row_names)
    try:
        reading = _read(Path(os.path.expanduser(source)), options, fractions or real)
        with using_encoding(encoding), reading as (counts, others):
            check_values(counts, fractions=fractions, real=real, alternatives=others)
    except DataError as error:
        raise DataError(f"Cannot read {source!r}. {error}") from error.__cause__
    except OSError as error:
        inner = f": {error.filename!r}" if error.filename not in (None, source) else ""
        raise DataError(f"Cannot read {source!r}. {error.strerror or error}{inner}.") from error
    counts.source = source
    return counts


@dataclass(frozen=True)
class _Options:
    layer: str | None
    raw: bool
    genome: str | None
    feature_type: str | None
    features_in_rows: bool | None
    header: bool | None
    row_names: bool | None

    def allow(self, kind: str, *names: str) -> None:
        """Refuse the options that a format would silently ignore."""
        for name, value in asdict(self).items():
            if value and name not in names:
                raise DataError(f"It is {kind}, to which {name}={value!r} does not apply.")


@contextmanager
def _read(
    path: Path, options: _Options, fractions: bool
) -> Iterator[tuple[Counts, Callable[[], Iterable[str]]]]:
    """The matrix, and a search for the file's other matrices of counts while it is still open."""
    kind = detect_format(path)
    if kind != "hdf5":
        yield _read_flat(path, kind, options, fractions), tuple
        return
    with open_hdf5(path) as file:
        if is_h5ad(file):
            options.allow("an h5ad file", "layer", "raw")
            yield read_h5ad(file, options.layer, options.raw), lambda: count_layers(file)
        elif _tenx.matrix_groups(file):
            options.allow("a 10x HDF5 file", "genome", "feature_type")
            yield _tenx.read_tenx_hdf5(file, options.genome, options.feature_type), tuple
        else:
            raise DataError(
                f"It is an HDF5 file, but neither h5ad nor a 10x matrix: it holds {listing(file)}. "
                "Load it with the library that wrote it, and pass the matrix."
            )


def _read_flat(path: Path, kind: str, options: _Options, fractions: bool) -> Counts:
    transpose = options.features_in_rows
    if kind == "folder":
        options.allow("a 10x folder", "genome", "feature_type", "features_in_rows")
        matrix_file = _tenx.find_matrix(path, options.genome)
        return _tenx.read_tenx_folder(matrix_file, options.feature_type, transpose)
    if kind == "market" and any(_tenx.name_files(path)):
        options.allow("a 10x matrix", "feature_type", "features_in_rows")
        return _tenx.read_tenx_folder(path, options.feature_type, transpose)
    if kind == "market":
        options.allow("a Matrix Market file without names", "features_in_rows")
        return _tenx.read_lone_matrix(path, transpose)
    if kind == "npz":
        options.allow("an .npz file", "features_in_rows")
        matrix = read_npz(path)
        return Counts(matrix.T.tocsr() if transpose else matrix)
    options.allow("a table", "features_in_rows", "header", "row_names")
    return read_table(
        path,
        header=options.header,
        row_names=options.row_names,
        features_in_rows=transpose,
        fractions=fractions,
    )
