"""The patterns of `names` and `roles`: a dotted name in which `*` stands for any text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from agnostic._internal import match_stars
from agnostic.errors import PortError

MOST_STARS = 4


def checked(argument: str, given: Any) -> dict[str, str]:
    """`given`, which must be None or a dict from patterns to text. A slash stands for a dot."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(x, str) for pair in given.items() for x in pair
    ):
        raise PortError(f"{argument} must be a dict from names to text, but got {given!r}.")
    if any(key.count("*") > MOST_STARS for key in given):
        raise PortError(f"A pattern in {argument} may hold at most {MOST_STARS} stars.")
    return {key.replace("/", "."): x.replace("/", ".") for key, x in given.items()}


def most_specific_first(patterns: Iterable[str]) -> list[str]:
    """`patterns`, from the one that spells out most."""
    return sorted(patterns, key=lambda x: (-len(x.replace("*", "")), x.count("*")))


def matches(pattern: str, name: str, *, subtree: bool = True) -> tuple[list[str], str] | None:
    """What each star stands for, and the rest of `name` if `pattern` is only a prefix of it."""
    if not pattern:
        return ([], name) if subtree or not name else None
    if subtree and (stars := match_stars(pattern + ".*", name)) is not None:
        return stars[:-1], stars[-1]
    return None if (stars := match_stars(pattern, name)) is None else (stars, "")


def filled(pattern: str, stars: list[str]) -> str:
    """`pattern` with its stars replaced in turn. Those left over stay."""
    source = iter(stars)
    return re.sub(r"\*", lambda _: next(source, "*"), pattern)
