"""The DATA arguments: their names as modalities, their counts, and the labels of their rows."""

import csv
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from agnostic._internal import digest_values
from agnostic.cli._topics._settings import READING_ALL, READING_EACH, Settings
from agnostic.data import Counts, read_counts
from agnostic.data._internal import listing, quote, read_lines, using_encoding
from agnostic.errors import DataError

Data = dict[str, Counts]
"""The counts of each modality. One matrix alone has a name too, which the model never sees."""

_SUFFIXES = re.compile(r"(?i)(\.(gz|bz2|xz|h5ad|h5|hdf5|mtx|npz|csv|tsv|txt))+$")


def named_paths(arguments: Sequence[str], expected: Sequence[str] = ()) -> dict[str, str]:
    """The path of each modality. Files without NAME= take the `expected` names that are left."""
    pairs = [_split(argument) for argument in arguments]
    if expected and len(pairs) != len(expected):
        wanted = f"one for each of {listing(expected)}" if len(expected) > 1 else "one"
        raise DataError(f"Got {len(pairs)} DATA arguments, but the model takes {wanted}.")
    if len(expected) == 1:
        return {expected[0]: pairs[0][1]}
    names = [name or stem(path) for name, path in pairs]
    if expected:
        left = iter(name for name in expected if name not in names)
        for position, (name, _) in enumerate(pairs):
            if name is None and names[position] not in expected:
                names[position] = next(left)
        if unknown := [name for name in names if name not in expected]:
            raise DataError(f"The model has no modality {quote(unknown[0])}: {listing(expected)}.")
    if len(set(names)) < len(names):
        raise DataError(
            f"Two modalities have one name, among {listing(names)}. Name each DATA as NAME=FILE."
        )
    paths = {name: path for name, (_, path) in zip(names, pairs, strict=True)}
    return {name: paths[name] for name in expected or paths}


def stem(path: str) -> str:
    """The name of a file without the suffixes of its format, or that of a folder."""
    return _SUFFIXES.sub("", Path(os.path.abspath(path)).name) or "data"


def read_data(paths: Mapping[str, str], settings: Settings) -> Data:
    """Read every modality. Each gets the columns of all of them, and those of ``--obs``."""
    data, shared = {}, {key: settings[key] for key in READING_ALL if settings.get(key) is not None}
    for name, path in paths.items():
        own: Settings = {key: (settings.get(key) or {}).get(name) for key in READING_EACH}
        real = settings["likelihood"][name] == "gaussian"
        data[name] = read_counts(path, **(shared | own), real=real)
    first, *others = data.values()
    for counts in others:
        if counts.shape[0] == first.shape[0]:  # or else the model refuses them
            first.obs |= {name: x for name, x in counts.obs.items() if name not in first.obs}
    if settings.get("obs"):
        with using_encoding(settings.get("encoding")):
            first.obs |= _read_obs(settings["obs"], first.rows)
    return data


def for_model(data: Data, named: bool) -> Data | Counts:
    """The data as a model takes them."""
    return data if named else first_of(data)


def first_of(data: Data) -> Counts:
    """The modality whose row names and columns stand for all."""
    return next(iter(data.values()))


def fingerprint(counts: Counts) -> str:
    """A hash of the values and the features' names, the same from any file format."""
    arrays = counts.matrix.indptr, counts.matrix.indices, counts.matrix.data
    names = xxhash.xxh3_128(ascii(counts.features).encode())
    return digest_values(((x, "<f8") for x in arrays), names)


def _split(argument: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"([\w.+-]+)=(.+)", argument)
    return (match[1], match[2]) if match and not os.path.exists(argument) else (None, argument)


def _read_obs(path: str, rows: Sequence[str]) -> dict[str, np.ndarray]:
    """The columns of a table that has a header and row names, in the order of `rows`."""
    try:
        header, *body = _cells(Path(path).expanduser())
        # R leaves out the heading of the row names.
        columns = header if all(len(cells) == len(header) + 1 for cells in body) else header[1:]
        by_name: dict[str, list[str]] = {}
        for name, *cells in body:
            if len(cells) != len(columns):
                raise DataError(
                    f"Row {quote(name)} has {len(cells)} values for {len(columns)} columns."
                )
            if by_name.setdefault(name, cells) != cells:
                raise DataError(f"Row {quote(name)} is there twice, with different values.")
        if missing := [name for name in rows if name not in by_name]:
            raise DataError(
                f"It lacks {len(missing):,} of the {len(rows):,} rows of the data, such as "
                f"{listing(missing, 3)}. Its first column, which must name them, has "
                f"{listing(by_name, 3)}."
            )
    except (DataError, csv.Error) as error:
        raise DataError(f"Cannot use --obs {path!r}. {error}") from None
    table = np.array([by_name[name] for name in rows], object).reshape(len(rows), len(columns))
    table[table == "NA"] = None
    return dict(zip(columns, table.T, strict=True))


def _cells(path: Path) -> list[list[str]]:
    lines = [line for _, line in read_lines(path)]
    start = "".join([line for line in lines if line.strip()][:2])
    records = csv.reader(lines, delimiter=max("\t,;", key=start.count))
    rows = [[cell.strip() for cell in cells] for cells in records if "".join(cells).strip()]
    if len(rows) < 2 or len(rows[1]) < 2:
        raise DataError("Expected a header, and then a name and its labels on each line.")
    return rows
