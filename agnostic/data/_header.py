"""Telling a table's header from the titles above it and the counts below it."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from agnostic.data._cells import is_missing, is_number, is_text
from agnostic.data._messages import quote
from agnostic.errors import DataError

Row = tuple[int, list[str]]  # a line's number and its cells

PROBE = 64  # So many cells of a line are enough to judge it by.
# What people call a column of names, if anything.
CORNER = re.compile(
    r"(?i)|(.*[-_. ])?ids?|unnamed: 0|index|name|"
    r"(row|cell|barcode|sample|doc|document|gene|entrez|feature)s?[-_. ]?(id|name|number)?s?"
)


def find_header(rows: list[Row], header: bool | None) -> tuple[list[str] | None, list[Row], int]:
    """The names of the columns if there are any, the lines of counts, and the table's width."""
    widths = Counter(len(cells) for _, cells in reversed(rows) if has_counts(cells))
    width = widths.most_common(1)[0][0]
    top, body = _split_at_counts(rows, width)
    if top is not None and header is False:
        body.insert(0, top)
        top = None
    elif top is None and body and (header or (header is None and _is_numeric_header(body, width))):
        top = body.pop(0)
    if not body:
        raise DataError("The table has a header but no rows. The file may be cut off.")
    used = min(width, max(len(_trim(cells)) for _, cells in body))
    if top is None:
        return None, body, used
    names = _trim(top[1])
    if len(top[1]) == width - 1 and len(names) < used:
        names = ["", *names]  # R leaves out the corner, above its column of names.
    elif len(top[1]) == width - 1 and is_text(body[0][1][0]) and not CORNER.fullmatch(names[0]):
        raise DataError(
            f"Line {top[0]} is ambiguous: it is one cell shorter than the lines below, which end "
            f"in an empty cell, so {quote(names[0])} may head the names or the first counts. "
            "Give every line the same number of cells."
        )
    return names + [""] * (used - len(names)), body, max(used, len(names))


def has_counts(cells: list[str]) -> bool:
    """Whether a line has a number anywhere but in the place of its name."""
    filled = [cell for cell in cells[:PROBE] if cell]
    return any(map(is_number, filled[1:] or filled))


def is_comment(cells: list[str]) -> bool:
    """Whether a line starts with "#" and is not a row with such a name."""
    if cells[0] == "#" and any(map(is_text, cells[1:])):
        return True
    return cells[0].startswith("#") and not has_counts(cells)


def count_up(cells: Sequence[str]) -> bool:
    """Whether `cells` are four or more consecutive integers."""
    if len(cells) < 4 or not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return False
    return all(b == a + 1 for a, b in pairwise(map(int, cells)))


def _trim(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _split_at_counts(rows: list[Row], width: int) -> tuple[Row | None, list[Row]]:
    """The header, if there is one of text, and the lines of counts. Titles are left out."""
    span = max(_filled(cells) for _, cells in rows if len(cells) == width and has_counts(cells))
    comments = [row for row in rows if is_comment(row[1])]
    rows = [row for row in rows if not is_comment(row[1])]
    heads: list[Row] = []
    start = 0
    for start, (number, cells) in enumerate(rows):
        under = next((other for _, other in rows[start + 1 :] if has_counts(other)), [])
        if _is_counts(cells, under, below_header=bool(heads) and span > 3):
            if heads or _filled(cells) > span / 2 or is_number(cells[0]):
                break
        elif _filled(cells) >= span - 1:
            heads.append((number, cells))
    else:
        return (heads[-1] if heads else None), []
    # A title with a comma in it is as wide as a very narrow table.
    if len(heads) > 1 and span > 3:
        raise DataError(
            f"Lines {heads[0][0]} and {heads[1][0]} could both be the header. Keep one line of "
            "names above the counts."
        )
    if heads:
        return heads[-1], rows[start:]
    if start and (found := _filled(rows[start - 1][1])) > 1:
        raise DataError(
            f"Line {rows[start - 1][0]} has {found:,} cells, too few to be the header of the "
            f"{span:,} columns below it. Complete it, or remove it if it is a title."
        )
    return _commented_header(comments, rows[start][0], width), rows[start:]


def _commented_header(comments: list[Row], start: int, width: int) -> Row | None:
    """The comment just above the counts, if it has a name for each column, as NumPy writes it."""
    for number, (first, *rest) in comments:
        first = first.lstrip("# ")
        cells = rest if not first and len(rest) == width else [first, *rest]
        if number == start - 1 and len(cells) == width > 1:
            return number, cells
    return None


def _is_counts(cells: list[str], under: list[str], below_header: bool) -> bool:
    """Whether a line is counts, and not names of which some are numbers (the word "2020")."""
    if not has_counts(cells):
        return any(cells[1:]) and all(map(is_missing, cells[1:]))
    pairs = zip(reversed(_trim(cells)[1:]), reversed(_trim(under)), strict=False)
    if below_header or not any(is_text(cell) and is_number(other) for cell, other in pairs):
        return True
    # One bad cell does not make a header. Counts repeat, and names do not.
    numbers = [cell for cell in cells[1:] if is_number(cell)]
    return len(set(numbers)) < len(numbers) or sum(map(is_text, cells[1:])) == 1 < len(numbers)


def _is_numeric_header(body: list[Row], width: int) -> bool:
    """Whether a first line of numbers is the header. If it could be either, that is an error."""
    if len(body) < 2:
        return False
    (number, whole_line), below = body[0], body[1][1]
    cells = _trim(whole_line)
    while len(cells) > 1 and len(below) > 1 and not cells[0] and not below[0]:
        cells, below = cells[1:], below[1:]
    numbers = [cell for cell in cells if is_number(cell)]
    if len(set(numbers)) < len(numbers):
        return False
    if CORNER.fullmatch(cells[0]) or (len(whole_line) == width - 1 and is_text(below[0])):
        return True
    many = len(numbers) >= 20 and all(cell.isdecimal() for cell in numbers)
    if many or any(map(is_text, cells)) or count_up(numbers):
        raise DataError(
            f"Line {number} ({quote(' '.join(cells[:8]))}) is ambiguous: its numbers may be names "
            "or counts. Say which with header=True or header=False."
        )
    return False
