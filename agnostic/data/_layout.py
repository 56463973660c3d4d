"""Working out a table's separator and the role of each column from its first lines."""

import re
from dataclasses import dataclass
from functools import cached_property

from agnostic.data._cells import SEPARATORS, is_number, is_text, split
from agnostic.data._header import CORNER, PROBE, count_up, find_header, has_counts
from agnostic.data._messages import quote
from agnostic.errors import DataError

Line = tuple[int, str]


@dataclass(frozen=True)
class TableLayout:
    """Where things are in a table."""

    separator: str
    start: int  # the number of the first line of counts
    header: list[str] | None  # as wide as the lines of counts
    width: int
    names: int | None  # the column of row names
    labels: list[int]  # the other columns of text
    counts: list[int]

    @cached_property
    def empty(self) -> list[int]:
        """The columns that hold nothing."""
        return sorted(set(range(self.width)) - {self.names, *self.labels, *self.counts})


def find_layout(sample: list[Line], header: bool | None, row_names: bool | None) -> TableLayout:
    """The layout of the table that starts with the lines of `sample`."""
    separator = _find_separator(sample)
    rows = [(number, cells) for number, line in sample if any(cells := split(line, separator))]
    if not any(has_counts(cells) for _, cells in rows):
        raise _no_table(sample)
    top, body, width = find_header(rows, header)
    table = [cells + [""] * (width - len(cells)) for _, cells in body]
    columns = list(zip(*table, strict=False))[:width]
    # In a single line, an empty cell is a missing value and not an empty column.
    used = [i for i in range(width) if any(columns[i]) or (top and top[i] and len(body) == 1)]
    names = None
    if row_names is None:
        row_names = _holds_names(columns[used[0]], top[used[0]] if top else None)
    if row_names:
        names = used.pop(0)
    labels = [i for i in used if top and _holds_labels(columns[i])]
    counts = sorted(set(used) - set(labels))
    if not counts:
        raise _no_table(sample)
    if top and (unnamed := [i for i in counts if not top[i]]):
        raise DataError(
            f"Column {unnamed[0] + 1} holds numbers but has no name in the header, so the other "
            "names may be out of place. Name it or remove it."
        )
    for i in labels:
        if names is None and top and CORNER.fullmatch(top[i]):
            names = i
    labels = [i for i in labels if i != names]
    return TableLayout(separator, body[0][0], top, width, names, labels, counts)


def _find_separator(sample: list[Line]) -> str:
    for _, line in sample[:1]:
        if hint := re.fullmatch(r'"?sep=(.)"?\W*', line):  # Excel's first line
            return hint[1]

    def score(separator: str) -> float:
        lines = (split(line[: 32 * PROBE], separator)[1:PROBE] for _, line in sample)
        total = sum(sum(map(is_number, cells)) / len(cells) for cells in lines if cells)
        # Names and padding hold spaces, and numbers commas, so those must win clearly.
        return total * {" ": 0.3, ",": 0.6}.get(separator, 1)

    best = max(SEPARATORS, key=score)
    return best if score(best) else ","


def _holds_names(column: tuple[str, ...], corner: str | None) -> bool:
    """Whether the first column names the rows. If it could be counts, that is an error."""
    if corner == "" or sum(map(is_text, column)) > sum(map(is_number, column)):
        return True
    if len(set(column)) < len(column):
        return False
    if corner is not None and CORNER.fullmatch(corner):
        return True
    like_codes = len(column[0]) > 5 and all(
        c.isdecimal() and len(c) == len(column[0]) for c in column
    )
    if len(column) > 4 and (like_codes or count_up(column)):
        raise DataError(
            f"The first column ({quote(' '.join(column[:8]))}) is ambiguous: it may number the "
            "rows or hold counts. Say which with row_names=True or row_names=False."
        )
    return False


def _holds_labels(column: tuple[str, ...]) -> bool:
    if is_number(column[0]):
        return False
    words = [cell for cell in column if is_text(cell) and re.search(r"[^\W\d]", cell)]
    return len(words) > sum(map(is_number, column)) and len(column) > 1


def _no_table(sample: list[Line]) -> DataError:
    if not sample:
        return DataError("The file has only blank lines.")
    return DataError(
        "Expected a table of counts, separated by commas, tabs, semicolons, bars or spaces, but "
        f"found no numbers below a header. Line {sample[-1][0]} is {quote(sample[-1][1])}."
    )
