"""Printing text that may come from the user's data, and so must not steer the terminal."""

import sys
from collections.abc import Sequence


def plain(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(line: str = "", *, error: bool = False) -> None:
    """Print one line, with what the stream cannot encode spelled out too."""
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(
        plain(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
    )


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of cells in columns."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def counted(count: int, noun: str) -> str:
    """A number and its noun, as in "1 row" and "1,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
