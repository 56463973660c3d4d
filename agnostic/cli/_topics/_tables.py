"""The CSV files, in which no name can become a spreadsheet formula."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

_FORMULA = re.compile(r"[\t\r\n']|[\s\x00-\x1f\ufeff]*[-=+@－＝＋＠]")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$|^$')


def cell(name: str) -> str:
    """A name as a CSV field. One that a spreadsheet would evaluate gets an apostrophe in front.

    So does one that starts with an apostrophe, so dropping a leading one always gives the name.

    >>> print(cell("=1+1"), cell("a,b"), cell("HLA-A"))
    '=1+1 "a,b" HLA-A
    """
    text = f"'{name}" if _FORMULA.match(name) else name
    text = text.encode(errors="backslashreplace").decode()
    return '"{}"'.format(text.replace('"', '""')) if _NEEDS_QUOTES.search(text) else text


def proportions_csv(rows: Iterable[str], proportions: np.ndarray) -> Iterator[str]:
    """The lines of ``proportions.csv``."""
    yield _header(["row"], proportions.shape[1])
    yield from _lines(map(cell, rows), proportions)


def topics_csv(modalities: Sequence[tuple[str | None, list[str], np.ndarray]]) -> Iterator[str]:
    """The lines of ``topics.csv``. A feature is a row, as spreadsheets have too few columns."""
    name, _, components = modalities[0]
    yield _header(["feature"] if name is None else ["feature", "modality"], len(components))
    for name, features, components in modalities:
        suffix = "" if name is None else f",{cell(name)}"
        yield from _lines((cell(feature) + suffix for feature in features), components.T)


def trace_csv(llik: Sequence[float], kl: Sequence[float]) -> Iterator[str]:
    """The lines of ``trace.csv``, with every digit."""
    yield "epoch,llik,kl\n"
    for epoch, pair in enumerate(zip(llik, kl, strict=True), 1):
        yield f"{epoch},{float(pair[0])!r},{float(pair[1])!r}\n"


def _header(first: list[str], topics: int) -> str:
    return ",".join(first + [f"topic_{topic}" for topic in range(topics)]) + "\n"


def _lines(starts: Iterable[str], values: np.ndarray) -> Iterator[str]:
    numbers = ",%.7g" * values.shape[1] + "\n"
    for start, row in zip(starts, values, strict=True):
        yield start + numbers % tuple(row.tolist())
