"""The results as one self-contained HTML page."""

from collections.abc import Sequence
from html import escape

from agnostic import __version__
from agnostic_conformance._report import (
    BackendReport,
    Table,
    area_table,
    backend_table,
    failures,
    omissions,
)

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>agnostic conformance</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .9rem; border-bottom: 1px solid #8885; text-align: left; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8882; padding: .7rem; }
.failed { background: #e5484d44; font-weight: 600; }
.skip { background: #f5a62344; }
.not { color: #888; }
</style>
"""


def as_html(reports: Sequence[BackendReport]) -> str:
    parts = [
        f"<h1>Conformance to agnostic {escape(__version__)}</h1>",
        _table(backend_table(reports)),
        *(f"<p>{escape(line)}</p>" for line in omissions(reports)),
        "<h2>Runs passed, by area</h2>",
        _table(area_table(reports)),
    ]
    if failed := failures(reports):
        parts.append("<h2>Failures</h2>")
    for result in failed:
        parts.append(f"<pre>{escape(str(result))}</pre>")
        if result.traceback:
            details = f"<summary>Traceback</summary><pre>{escape(result.traceback)}</pre>"
            parts.append(f"<details>{details}</details>")
    return _HEAD + "\n".join(parts) + "\n</html>\n"


def _table(table: Table) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in table[0])
    rows = [f"<th>{escape(name)}</th>" + "".join(map(_cell, cells)) for name, *cells in table[1:]]
    return "<table>\n" + "".join(f"<tr>{row}</tr>\n" for row in [head, *rows]) + "</table>"


def _cell(text: str) -> str:
    mood = next((f' class="{word}"' for word in ("failed", "skip", "not") if word in text), "")
    return f"<td{mood}>{escape(text)}</td>"
