"""Checking that the values of a matrix are counts."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from agnostic.data._buffers import blocks
from agnostic.data._counts import Counts, locate
from agnostic.errors import DataError

LARGEST = 2**53


def check_values(
    counts: Counts,
    *,
    fractions: bool,
    real: bool,
    alternatives: Callable[[], Iterable[str]] = tuple,
) -> None:
    """Refuse the first value that is no count, and say where it is.

    `fractions` admits any finite value from zero up, and `real` any finite value. `alternatives`
    gives the ways to ask for other matrices of the same data that do hold counts.
    """
    offset = 0
    for values in blocks(counts.matrix.data):
        valid = admitted(values, fractions, real)
        if not valid.all():
            entry = offset + int(valid.argmin())
            raise _refusal(counts, entry, fractions, real, list(alternatives()))
        offset += values.size


def holds_counts(values: Any) -> bool:
    """Whether the first block of a dense matrix, or of a sparse one's values, is counts."""
    block = np.asarray(next(blocks(values), ()))
    return (
        block.dtype.kind in "iuf" and block.size > 0 and admitted(block, False, False).all().item()
    )


def admitted(values: np.ndarray, fractions: bool, real: bool) -> np.ndarray:
    if values.dtype.kind != "f":
        return (values >= (-LARGEST if real else 0)) & (values <= LARGEST)
    with np.errstate(over="ignore"):
        valid = np.isfinite(values) & (np.abs(values) <= LARGEST)
    if not real:
        valid &= values >= 0
    if not (real or fractions):
        valid &= values == np.floor(values)
    return valid


def _refusal(
    counts: Counts, entry: int, fractions: bool, real: bool, alternatives: list[str]
) -> DataError:
    matrix = counts.matrix
    value = matrix.data[entry]
    row = locate("row", counts.rows, int(np.searchsorted(matrix.indptr, entry, "right")) - 1)
    feature = locate("feature", counts.features, int(matrix.indices[entry]))
    expected = "finite numbers" if real else "numbers from 0 up" if fractions else "counts"
    if not np.isfinite(value):
        remedy = "Fill in or remove missing and infinite values."
    elif abs(float(value)) > LARGEST:
        remedy = "The limit on a value is 2**53."
    elif value < 0:
        remedy = "Counts are never negative: give them as they were before any scaling."
    else:
        remedy = "Give the counts as they were before normalising, or allow fractions=True."
    if alternatives:
        remedy = f"There are counts in {' and in '.join(alternatives[:4])}. {remedy}"
    shown = "NaN" if np.isnan(value) else str(value)
    return DataError(f"Expected {expected}, but {row}, {feature} is {shown}. {remedy}")
