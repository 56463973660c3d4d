"""Building HTML in which every plain string is text, so that no name can become markup."""

import html
import re

_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters, those that reorder the text after them, and what UTF-8 cannot hold."""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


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


def preformatted(text: str) -> Markup:
    """A block of text that keeps its lines."""
    return tag("pre", Markup("\n".join(map(_escape, text.split("\n")))))


def document(title: str, style: str, *content: str, head: str = "") -> str:
    """A whole page, which may run no script and load nothing. `style` is our own CSS."""
    top = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        head,
        tag("title", title),
        tag("style", Markup(style)),
    )
    return f"<!doctype html>\n{tag('html', top, tag('body', tag('main', *content)), lang='en')}\n"


def _escape(text: str) -> str:
    return html.escape(_UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text))
