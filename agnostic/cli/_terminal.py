"""Printing text that may come from the user's data, and so must not steer the terminal."""

import sys
from collections.abc import Sequence

from agnostic._internal import aligned, printable


def say(line: str = "", *, error: bool = False) -> None:
    """Print one line, with what the stream cannot encode spelled out too."""
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(
        printable(line).encode(encoding, "backslashreplace").decode(encoding),
        file=stream,
        flush=True,
    )


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of cells in columns."""
    for line in aligned([[printable(cell) for cell in row] for row in rows]):
        say(line)


def counted(count: int, noun: str) -> str:
    """A number and its noun, as in "1 row" and "1,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
