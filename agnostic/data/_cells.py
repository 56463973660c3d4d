"""The cells of a text table: splitting a line, and reading numbers as people write them."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress

SEPARATORS = ("\t", ";", ",", "|", " ")

_SIGNS = str.maketrans("−－．，", "--.,")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
_MISSING = re.compile(r"|-|\.|\?|<?n/?a>?|nan|null|none|#[a-z/0]+[!?]?", re.IGNORECASE)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,'’\s])\d{3}(\1\d{3})*(?!\1)([.,]\d*)?")


def split(line: str, separator: str) -> list[str]:
    """The cells of a line, without quotes and padding. A space stands for any run of blanks."""
    if '"' in line:
        line = line.strip() if separator == " " else line
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            return [cell.strip() for cell in cells]
    return line.split() if separator == " " else [cell.strip() for cell in line.split(separator)]


def is_number(cell: str) -> bool:
    """Whether `cell` looks like a number, in any country's spelling."""
    return cell.isdecimal() or _NUMBER.fullmatch(cell.translate(_SIGNS)) is not None


def is_missing(cell: str) -> bool:
    """Whether `cell` is empty or says that there is no value."""
    return _MISSING.fullmatch(cell) is not None


def is_text(cell: str) -> bool:
    """Whether `cell` is a name or a label."""
    return not is_number(cell) and not is_missing(cell)


class Numbers:
    """Reads the numbers of one table, and learns from them which mark is its decimal one."""

    def __init__(self, separator: str, fractions: bool) -> None:
        self.separator, self.fractions = separator, fractions
        self.decimal: str | None = None

    def learn(self, cells: Iterable[str]) -> None:
        """Settle the decimal mark from the first cell that can be read in only one way."""
        for cell in cells if self.decimal is None else ():
            marks = [] if cell.isdecimal() else re.findall("[.,]", cell)
            if marks and is_number(cell) and not _EITHER.fullmatch(cell):
                grouping = marks.count(marks[-1]) > 1
                self.decimal = {".": ",", ",": "."}[marks[-1]] if grouping else marks[-1]
                return

    @property
    def point_is_decimal(self) -> bool:
        """Whether 1.234 may be taken at face value."""
        if self.decimal is None:
            return self.separator == "," or (self.fractions and self.separator != ";")
        return self.decimal == "."

    def read(self, cell: str) -> float:
        """The value of a cell. The `ValueError` for any other completes "The cell ..."."""
        if cell.isdecimal():
            return float(cell)
        if is_missing(cell):
            raise ValueError("has no value. Write 0 where nothing was counted")
        if is_number(cell := cell.translate(_SIGNS)):
            with suppress(ValueError):
                if self._is_clear(cell):
                    return float(self._standard(cell))
            if _EITHER.fullmatch(cell):
                raise ValueError(
                    "is ambiguous: its mark may group thousands or start a fraction. Save the "
                    "table without thousands separators (fractions also need fractions=True)"
                )
        raise ValueError("is not a number. Correct it, or remove its row or column")

    def _is_clear(self, cell: str) -> bool:
        if self.decimal is not None or not _EITHER.fullmatch(cell):
            return True
        if "." in cell:
            return self.point_is_decimal
        return self.separator == "," and not self.fractions

    def _standard(self, cell: str) -> str:
        decimal = self.decimal or "."
        if (grouped := _GROUPED.fullmatch(cell)) and grouped[1] != decimal:
            cell = cell.replace(grouped[1], "")
        if {".": ",", ",": "."}[decimal] in cell:
            raise ValueError("both decimal marks in one table")
        return cell.replace(",", ".")
