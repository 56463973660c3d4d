"""Text for a terminal, which names from users' files must not be able to steer."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with the cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
