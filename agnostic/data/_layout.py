"""Working out a table's separator, header and columns of names from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from agnostic.data._cells import SEPARATORS, is_missing, is_number, is_text, split
from agnostic.data._messages import quote
from agnostic.errors import DataError

Line = tuple[int, str]
Row = tuple[int, list[str]]

_PROBE = 64  # The cells of a line that are enough to judge it by.
_CORNER = re.compile(
    r"(?i)|(.*[-_. ])?ids?|unnamed: 0|index|(row|cell|barcode|sample|doc|document|gene|feature)"
    r"s?[-_. ]?(id|name|number)?s?|name"
)


@dataclass(frozen=True)
class Layout:
    """Where things are in a table."""

    separator: str
    start: int  # the number of the first line of counts
    header: list[str] | None  # as wide as the lines of counts
    width: int
    names: int | None  # the column of row names
    labels: list[int]  # the other columns of text
    counts: list[int]


def find_layout(sample: list[Line], header: bool | None, row_names: bool | None) -> Layout:
    """The layout of the table that starts with the lines of `sample`."""
    separator = _find_separator(sample)
    rows = [(number, split(line, separator)) for number, line in sample]
    rows = [(number, cells) for number, cells in rows if any(cells)]
    width = _find_width(rows)
    top, body = _find_top(rows, width)
    if top is None and (header or (header is None and _is_numeric_header(body, width))):
        top, body = body[0], body[1:]
    elif top is not None and header is False:
        top, body = None, [top, *body]
    if not body:
        raise DataError("The table has a header but no rows. The file may be cut off.")

    names = None if top is None else _trim(top[1])
    width = max(len(names or ()), min(width, max(len(_trim(cells)) for _, cells in body)))
    # R leaves the corner out, which only makes sense above a column of names.
    if top is not None and len(top[1]) == width - 1:
        names = ["", *top[1]]
    elif names is not None:
        names += [""] * (width - len(names))
    table = [cells + [""] * (width - len(cells)) for _, cells in body]
    columns = list(zip(*table, strict=False))[:width]
    used = [i for i in range(width) if (names and names[i]) or any(columns[i])]
    first = used[0]
    if row_names is None:
        row_names = _holds_names(columns[first], names[first] if names else None)
    rest = used[1:] if row_names else used
    labels = [i for i in rest if names and _holds_labels(columns[i])]
    counts = sorted(set(rest) - set(labels))
    if not counts:
        raise _no_table(sample)
    return Layout(separator, body[0][0], names, width, first if row_names else None, labels, counts)


def is_comment(cells: list[str]) -> bool:
    """Whether a line starts with "#" and has no counts."""
    return cells[0].startswith("#") and not _has_counts(cells)


def _find_separator(sample: list[Line]) -> str:
    for _, line in sample[:1]:
        if hint := re.fullmatch(r'"?sep=(.)"?\W*', line):  # Excel's first line
            return hint[1]

    def score(separator: str) -> float:
        lines = (split(line[: 32 * _PROBE], separator)[1:_PROBE] for _, line in sample)
        total = sum(sum(map(is_number, cells)) / len(cells) for cells in lines if cells)
        # Names and padding hold spaces, and numbers commas, so those must win clearly.
        return total * {" ": 0.3, ",": 0.6}.get(separator, 1)

    best = max(SEPARATORS, key=score)
    return best if score(best) else ","


def _trim(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _has_counts(cells: list[str]) -> bool:
    filled = [cell for cell in cells[:_PROBE] if cell]
    return any(map(is_number, filled[1:] or filled))


def _find_width(rows: list[Row]) -> int:
    """The commonest width among the lines with numbers, and the last of them in a tie."""
    widths = Counter(len(cells) for _, cells in reversed(rows) if _has_counts(cells))
    if not widths:
        raise _no_table([(number, ",".join(cells)) for number, cells in rows])
    return widths.most_common(1)[0][0]


def _find_top(rows: list[Row], width: int) -> tuple[Row | None, list[Row]]:
    """The header, if there is one of text, and the lines of counts. Titles are left out."""
    span = max(sum(map(bool, c)) for _, c in rows if len(c) == width and _has_counts(c))
    heads: list[Row] = []
    titles: list[Row] = []
    start = len(rows)
    for position, row in enumerate(rows):
        filled = [cell for cell in row[1] if cell]
        is_counts = _is_counts(row[1], [cells for _, cells in rows[position + 1 :]])
        if is_counts and (heads or len(filled) > span / 2 or is_number(filled[0])):
            start = position
            break
        (heads if len(filled) >= span - 1 and not is_counts else titles).append(row)
    body = [row for row in rows[start:] if not is_comment(row[1])]
    heads = [row for row in heads if not row[1][0].startswith("#")] or heads[-1:]
    if len(heads) > 1 and span <= 3:  # A title with a comma is as wide as such a table.
        heads = heads[-1:]
    if len(heads) > 1:
        raise DataError(
            f"Lines {heads[0][0]} and {heads[1][0]} could both be the header. Keep one line of "
            "names above the counts."
        )
    if heads:
        number, cells = heads[0]
        cells = [cells[0].lstrip("#").lstrip(), *cells[1:]]
        if width == span and len(cells) == width + 1 and not cells[0]:  # "# a b", split at blanks
            cells = cells[1:]
        return (number, cells), body
    for number, cells in titles[-1:]:
        filled = [cell for cell in cells if cell]
        if len(filled) > 1 and not is_comment(cells):
            raise DataError(
                f"Line {number} has {len(filled):,} cells, too few to be the header of the "
                f"{span:,} columns below it. Complete it, or remove it if it is a title."
            )
    return None, body


def _is_counts(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a line is counts, not names of which some may be numbers (the word "2020")."""
    if not _has_counts(cells) and (len(cells) < 2 or not all(map(is_missing, cells[1:]))):
        return False
    under = next((other for other in below if _has_counts(other)), None)
    if under is None:
        return any(cells[1:]) or _has_counts(cells)
    pairs = zip(reversed(_trim(cells)[1:]), reversed(_trim(under)), strict=False)
    if any(is_text(cell) and is_number(other) for cell, other in pairs):
        # One bad cell does not make a header, since counts repeat and names do not.
        numbers = [cell for cell in cells[1:] if is_number(cell)]
        return len(set(numbers)) < len(numbers) or 0 < sum(map(is_text, cells[1:])) == 1 < len(
            numbers
        )
    return any(cells[1:]) or _has_counts(cells)


def _is_numeric_header(body: list[Row], width: int) -> bool:
    """Whether a first line of numbers is the header. If it could be either, that is an error."""
    if len(body) < 2:
        return False
    (number, cells), below = body[0], body[1][1]
    cells = _trim(cells)
    while len(cells) > 1 and not cells[0] and not below[0]:
        cells, below = cells[1:], below[1:]
    numbers = [cell for cell in cells if is_number(cell)]
    if len(set(numbers)) < len(numbers):
        return False
    if _CORNER.fullmatch(cells[0]) or (len(body[0][1]) == width - 1 and is_text(below[0])):
        return True
    whole = all(cell.isdecimal() for cell in numbers)
    if any(map(is_text, cells)) or (whole and len(numbers) >= 20) or _count_up(numbers):
        raise DataError(
            f"Line {number} ({quote(' '.join(cells[:8]))}) is ambiguous: its numbers may be names "
            "or counts. Say which with header=True or header=False."
        )
    return False


def _holds_names(column: tuple[str, ...], corner: str | None) -> bool:
    """Whether the first column names the rows. If it could be counts, that is an error."""
    if corner == "" or sum(map(is_text, column)) > sum(map(is_number, column)):
        return True
    if len(set(column)) < len(column):
        return False
    if corner is not None and _CORNER.fullmatch(corner):
        return True
    if _count_up(list(column)) and len(column) > 4:
        raise DataError(
            f"The first column ({quote(' '.join(column[:8]))}) is ambiguous: it may number the "
            "rows or hold counts. Say which with row_names=True or row_names=False."
        )
    return False


def _holds_labels(column: tuple[str, ...]) -> bool:
    if column[0].isdecimal():
        return False
    words = [cell for cell in column if is_text(cell) and re.search(r"[^\W\d]", cell)]
    return len(words) > sum(map(is_number, column)) and len(column) > 1


def _count_up(cells: list[str]) -> bool:
    if len(cells) < 4 or not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return False
    return all(b == a + 1 for a, b in pairwise(map(int, cells)))


def _no_table(sample: list[Line]) -> DataError:
    if not sample:
        return DataError("The file has only blank lines.")
    return DataError(
        "Expected a table of counts, separated by commas, tabs, semicolons, bars or spaces, but "
        f"found no column of numbers. Line {sample[-1][0]} is {quote(sample[-1][1])}."
    )
