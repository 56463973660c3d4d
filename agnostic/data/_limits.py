"""Limits on what a file may declare, checked before anything of that size is allocated."""

from collections.abc import Iterable

from agnostic.errors import DataError

MAX_SIDE = 50_000_000
MAX_ENTRIES = 2**32
MAX_EMPTY_SIDE = 2**20
MAX_EXPANSION = 2_000  # Deflate cannot compress more than 1,032 times.
SMALL_BYTES = 2**24


def checked_shape(shape: Iterable[int], entries: int | None = None) -> tuple[int, int]:
    """`shape` as two Python integers, if it is within the limits.

    Formats without names pass their number of `entries`, since nothing else in such a file
    vouches for a long side.
    """
    sides = [int(side) for side in shape]
    if len(sides) != 2 or min(sides) < 0:
        raise DataError(
            f"Expected a matrix of rows by features, but the shape is {tuple(sides)}. "
            "Give one row as a matrix of shape (1, features)."
        )
    described = f"The shape is {sides[0]:,} by {sides[1]:,}"
    if min(sides) == 0:
        raise DataError(f"{described}, so the matrix is empty. It needs a row and a feature.")
    if max(sides) > MAX_SIDE:
        raise DataError(f"{described}, beyond the limit of {MAX_SIDE:,} rows or features.")
    if entries is not None and not 0 <= entries <= MAX_ENTRIES:
        raise DataError(f"It declares {entries:,} entries, outside the limit of {MAX_ENTRIES:,}.")
    if entries is not None and max(sides) > max(entries, MAX_EMPTY_SIDE):
        raise DataError(
            f"{described}, with only {entries:,} entries. A side may exceed the limit of "
            f"{MAX_EMPTY_SIDE:,} only with as many entries. Leave out the empty rows and features."
        )
    return sides[0], sides[1]


def check_stored(name: str, declared: int, stored: int) -> None:
    """Refuse an array of `declared` bytes that the `stored` bytes cannot plausibly hold."""
    if declared > max(SMALL_BYTES, stored * MAX_EXPANSION):
        raise DataError(
            f"{name} declares {declared:,} bytes but stores {stored:,}, beyond the limit of "
            f"{MAX_EXPANSION:,} to one. The file is damaged or was never finished."
        )
