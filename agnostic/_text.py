"""Names: matching them with `*` patterns, and showing them safely in a terminal."""

from collections.abc import Sequence


def match_stars(pattern: str, text: str) -> list[str] | None:
    """The shortest text that each `*` of `pattern` can stand for, or `None` if it does not match.

    No other character is special. It uses no regular expression, so `torch.compile` can trace it.

    >>> match_stars("layer*.*", "layer1.conv.bias"), match_stars("w[0]", "w0")
    (['1', 'conv.bias'], None)
    """
    if "*" not in pattern:
        return [] if pattern == text else None
    first, *middle, last = pattern.split("*")
    position, stars = len(first), []
    for piece in middle:
        found = text.find(piece, position)
        if found < 0:
            return None
        stars.append(text[position:found])
        position = found + len(piece)
    if not (text.startswith(first) and text[position:].endswith(last)):
        return None
    return [*stars, text[position : len(text) - len(last)]]


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with the cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
