"""The results as one self-contained HTML page."""

from collections.abc import Sequence

from agnostic import __version__
from agnostic._internal import Markup, document, preformatted, tag
from agnostic_conformance._report import (
    BackendReport,
    Table,
    area_table,
    backend_table,
    failures,
    omissions,
)

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .9rem; border-bottom: 1px solid #8885; text-align: left; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8882; padding: .7rem; }
.failed { background: #e5484d44; font-weight: 600; }
.skip { background: #f5a62344; }
.not { color: #888; }
"""


def as_html(reports: Sequence[BackendReport]) -> str:
    parts = [
        tag("h1", f"Conformance to agnostic {__version__}"),
        _table(backend_table(reports)),
        *(tag("p", line) for line in omissions(reports)),
        tag("h2", "Runs passed, by area"),
        _table(area_table(reports)),
    ]
    if failed := failures(reports):
        parts.append(tag("h2", "Failures"))
    for result in failed:
        parts.append(preformatted(str(result)))
        if text := result.traceback:
            parts.append(tag("details", tag("summary", "Traceback"), preformatted(text)))
    return document("agnostic conformance", _STYLE, *parts)


def _table(table: Table) -> Markup:
    rows = [tag("tr", tag("th", name), *map(_cell, cells)) for name, *cells in table[1:]]
    return tag("table", tag("tr", *(tag("th", name) for name in table[0])), *rows)


def _cell(text: str) -> Markup:
    return tag("td", text, class_=next((x for x in ("failed", "skip", "not") if x in text), None))
