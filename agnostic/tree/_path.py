"""Paths such as ``layers[0].w``: writing them from keys and parsing them back."""

import re
from collections.abc import Iterable

from agnostic.errors import DataError

Key = str | int

_RESERVED = frozenset('.[]"\\ ')
_STEP = re.compile(r'\[(0|-?[1-9][0-9]*)\]|\["((?:[^"\\]|\\["\\]|\\U[0-9a-f]{8})*)"\]|\.?([^.\[]+)')
_ESCAPE = re.compile(r'\\(["\\])|\\U([0-9a-f]{8})')


def extend(path: str, key: Key) -> str:
    """The path of the child `key` of the node at `path`."""
    if not isinstance(key, str):
        return f"{path}[{key}]"
    if key and key.isprintable() and _RESERVED.isdisjoint(key):
        return f"{path}.{key}" if path else key
    text = key.replace("\\", "\\\\").replace('"', '\\"')
    if not text.isprintable():
        text = "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
    return f'{path}["{text}"]'


def format_path(keys: Iterable[Key]) -> str:
    """Write keys as a path. Different keys always give different paths.

    >>> format_path(["layers", 0, "w"]), format_path(["a.b"])
    ('layers[0].w', '["a.b"]')
    """
    path = ""
    for key in keys:
        path = extend(path, key)
    return path


def parse_path(path: str) -> tuple[Key, ...]:
    """The keys that `format_path` turns into `path`.

    >>> parse_path('layers[0]["a.b"]')
    ('layers', 0, 'a.b')
    """
    try:
        keys = tuple(_key(*match.groups()) for match in _STEP.finditer(path))
    except (ValueError, OverflowError):  # no such code point, or more digits than Python parses
        keys = ()
    if format_path(keys) != path:
        raise DataError(
            f"{path!r} is not a path. Write names with dots and positions in brackets, as in "
            'layers[0].w, and quote a name that holds a dot, bracket or space, as in ["a.b"].'
        )
    return keys


def _key(index: str | None, quoted: str | None, plain: str) -> Key:
    if index is not None:
        return int(index)
    if quoted is not None:
        return _ESCAPE.sub(lambda m: m[1] or chr(int(m[2], 16)), quoted)
    return plain


def describe(path: str) -> str:
    """A path as it reads in an error message."""
    return f"'{path}'" if path else "the root"


def describe_all(paths: Iterable[str], limit: int = 8) -> str:
    """Several paths for an error message, cut off after `limit`."""
    names = [describe(path) for path in paths]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def describe_mismatch(expected: Iterable[str], actual: Iterable[str]) -> str:
    """Which paths are missing from `actual` and which are unexpected; empty if they agree."""
    wanted, got = dict.fromkeys(expected), dict.fromkeys(actual)
    differences = {
        "missing": [path for path in wanted if path not in got],
        "unexpected": [path for path in got if path not in wanted],
    }
    return "; ".join(f"{how} {describe_all(paths)}" for how, paths in differences.items() if paths)
