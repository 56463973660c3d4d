"""Cell Ranger's output: HDF5 files, and folders of a matrix with two lists of names."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy import sparse

from agnostic.data._counts import Counts
from agnostic.data._files import read_lines
from agnostic.data._hdf5 import Node, dataset, find, is_group, read_compressed, read_texts
from agnostic.data._limits import checked_shape
from agnostic.data._market import read_header, read_market
from agnostic.data._messages import listing, quote, warn
from agnostic.data._sparse import keep_columns
from agnostic.errors import DataError

GENES = "Gene Expression"
_MATRIX = re.compile(r"(?!\._)(.*?)(matrix)?\.mtx(\.gz|\.bz2|\.xz)?")


def matrix_groups(file: Node) -> list[str]:
    """The groups of an HDF5 file that hold a 10x matrix: "matrix", or one for each genome."""
    return [name for name in file if is_group(node := find(file, name)) and "barcodes" in node]


def read_tenx_hdf5(file: Node, genome: str | None, feature_type: str | None) -> Counts:
    """Cells by features from a 10x HDF5 file of either layout."""
    names = matrix_groups(file)
    group = find(file, "matrix" if "matrix" in names else _choose(names, genome))
    # Features by cells in CSC has the same arrays as cells by features in CSR.
    matrix = read_compressed(group, "csr", dataset(group, "shape")[:3][::-1])
    rows = read_texts(group, "barcodes", matrix.shape[0], "cells")

    def describe(name: str) -> list[str]:
        return read_texts(group, name, matrix.shape[1], "features")

    keep = np.ones(matrix.shape[1], bool)
    if "features" not in group:
        types = [GENES] * matrix.shape[1]
        return _select(matrix, rows, describe("gene_names"), types, feature_type, keep)
    if genome is not None:
        genomes = describe("features/genome")
        _choose(sorted(set(genomes) - {""}), genome)
        keep = np.array([name in (genome, "") for name in genomes])
    types = describe("features/feature_type")
    return _select(matrix, rows, describe("features/name"), types, feature_type, keep)


def find_matrix(folder: Path, genome: str | None) -> Path:
    """The matrix file of a folder, or of its subfolder for one genome."""
    found = _matrices(folder)
    if not found:
        inner = [path.name for path in sorted(folder.iterdir()) if _matrices(path)]
        if not inner:
            raise DataError(
                "Expected a 10x folder, with matrix.mtx, barcodes.tsv and features.tsv or "
                f"genes.tsv, but it holds: {listing(sorted(p.name for p in folder.iterdir()))}."
            )
        found = _matrices(folder / _choose(inner, genome, "subfolders with a matrix"))
    elif genome is not None:
        raise DataError("The folder has no subfolder for each genome. Leave out genome.")
    if len({path.name.rpartition(".mtx")[0] for path in found}) > 1:
        raise DataError(
            f"The folder holds several matrices: {listing(path.name for path in found)}. "
            "Give the path of one of them."
        )
    return found[0]


def name_files(matrix: Path) -> tuple[Path | None, Path | None]:
    """The barcodes and the features that lie beside a matrix file and share its prefix."""
    match = _MATRIX.fullmatch(matrix.name)
    if match is None:
        return None, None

    def beside(*stems: str) -> Path | None:
        joints = [""] if match[2] else ["_", "."]
        names = (
            f"{match[1]}{joint}{stem}.tsv{end}"
            for stem in stems
            for joint in joints
            for end in ("", ".gz", ".bz2", ".xz")
        )
        return next((path for path in map(matrix.with_name, names) if path.exists()), None)

    return beside("barcodes"), beside("features", "genes")


def read_tenx_folder(path: Path, feature_type: str | None, features_in_rows: bool | None) -> Counts:
    """Cells by features from the matrix file at `path` and the names beside it."""
    barcodes, features = name_files(path)
    if barcodes is None or features is None:
        absent = "barcodes.tsv" if barcodes is None else "features.tsv or genes.tsv"
        raise DataError(
            f"There is no {absent} with the same prefix beside {quote(path.name)}. Put it there."
        )
    with _inside(path):
        shape = read_header(path).shape
    rows = [fields[0] for fields in _records(barcodes, max(shape))]
    records = _records(features, max(shape))
    wanted = len(rows), len(records)
    if features_in_rows is None:
        features_in_rows = shape == wanted[::-1] or shape != wanted
    height, width = shape[::-1] if features_in_rows else shape
    if (height, width) != wanted:
        raise DataError(
            f"The matrix has {height:,} cells and {width:,} features, but {quote(barcodes.name)} "
            f"names {wanted[0]:,} and {quote(features.name)} {wanted[1]:,}. Check that the files "
            "are whole, belong together and have no header line."
        )
    with _inside(path):
        matrix = read_market(path, transpose=features_in_rows)
    names = [fields[1] if len(fields) > 1 else fields[0] for fields in records]
    types = [fields[2] if len(fields) > 2 else GENES for fields in records]
    return _select(matrix, rows, names, types, feature_type, np.ones(width, bool))


def read_lone_matrix(path: Path, features_in_rows: bool | None) -> Counts:
    """A Matrix Market file without names."""
    header = read_header(path)
    checked_shape(header.shape, header.entries)
    transpose = header.from_cell_ranger if features_in_rows is None else features_in_rows
    return Counts(read_market(path, transpose=transpose))


def _matrices(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.mtx*") if _MATRIX.fullmatch(path.name))


@contextmanager
def _inside(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"In {quote(path.name)}: {error}") from None


def _records(path: Path, most: int) -> list[tuple[str, ...]]:
    records: list[tuple[str, ...]] = []
    with _inside(path):
        for _, line in read_lines(path):
            if line.strip():
                records.append(tuple(field.strip().strip('"') for field in line.split("\t")[:3]))
            if len(records) > most + 1:
                raise DataError("It has more names than the matrix has cells or features.")
    return records


def _choose(names: Sequence[str], genome: str | None, what: str = "genomes") -> str:
    if genome is None and len(names) == 1:
        return names[0]
    if genome is None or genome not in names:
        problem = "several" if genome is None else f"no genome {quote(genome)}, only these"
        raise DataError(f"It holds {problem} {what}: {listing(names)}. Choose one with genome=.")
    return genome


def _select(
    matrix: sparse.csr_array,
    rows: list[str],
    names: list[str],
    types: list[str],
    feature_type: str | None,
    keep: np.ndarray,
) -> Counts:
    """The features of one type among those to `keep`: by default the genes."""
    tally = Counter(kind for kind, kept in zip(types, keep, strict=True) if kept)
    if feature_type is None and len(tally) > 1 and GENES in tally:
        feature_type = GENES
        others = ", ".join(f"{n:,} of {quote(kind)}" for kind, n in tally.items() if kind != GENES)
        warn(
            f"Read the {tally[GENES]:,} features of type {GENES!r} and left out {others}. "
            "Choose a type with feature_type=, or every feature with feature_type='all'."
        )
    if feature_type in tally:
        keep = keep & np.array([kind == feature_type for kind in types])
    elif feature_type != "all" and (feature_type is not None or len(tally) > 1):
        raise DataError(
            f"It has no features of type {quote(feature_type or GENES)}. "
            f"Choose feature_type= from {listing(tally)} and 'all'."
        )
    if not keep.all():
        matrix, names = keep_columns(matrix, keep), [names[i] for i in np.flatnonzero(keep)]
    return Counts(matrix, rows, names)
