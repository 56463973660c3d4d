"""Building HTML in which every plain string is text, so that no name can become markup."""

import html
import re

_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters, those that reorder the text after them, and what UTF-8 cannot hold."""
_LONGEST_NAME = 80


class Markup(str):
    """A string that is HTML already."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """An element. Attributes are spelled with ``_`` for ``-``, as in `aria_label` or `class_`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in ("input", "link", "meta"):
        return Markup(f"<{name}{pairs}>")
    if name in ("circle", "line", "path") and not children:
        return Markup(f"<{name}{pairs}/>")
    inside = "".join(x if isinstance(x, Markup) else _escape(x) for x in children)
    return Markup(f"<{name}{pairs}>{inside}</{name}>")


def short(name: str) -> str:
    """A name from the data, cut to a length that the layout can hold."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def percent(share: float) -> str:
    """A share with two or three significant digits."""
    if 0 < share < 0.0001:
        return "<0.01%"
    return f"{share:.{0 if share >= 0.0995 or share == 0 else 1 if share >= 0.00995 else 2}%}"


def swatch(topic: int) -> Markup:
    """A dot in a topic's colour."""
    return tag("i", class_=f"swatch t{topic}")


def _escape(text: str) -> str:
    return html.escape(_UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text))
