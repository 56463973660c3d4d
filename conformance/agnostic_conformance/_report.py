"""The results of a session as text, JSON and one self-contained HTML page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from agnostic import __version__
from agnostic._internal import Markup, aligned, document, preformatted, printable, tag
from agnostic_conformance._runner import Result

FORMAT = 1
"""The version of the JSON report."""

_MOST_SHOWN = 20
"""The failures of one backend that the terminal shows."""

Table = list[list[str]]
"""A header, then the rows."""


@dataclass
class BackendReport:
    """All that one backend did, or why it did nothing."""

    name: str
    version: str | None = None
    device: str | None = None
    not_run: str | None = None
    results: list[Result] = field(default_factory=list)

    def count(self, status: str) -> int:
        return sum(result.status == status for result in self.results)

    @property
    def status(self) -> str:
        if self.not_run is not None:
            return "not run"
        if self.count("failed"):
            return "failed"
        if not self.count("skipped"):
            return "passed"
        return "passed with skips" if self.count("passed") else "skipped"


def area_table(reports: Sequence[BackendReport]) -> Table:
    """Runs passed of all runs, by area and backend."""
    areas = dict.fromkeys(result.run.case.area for x in reports for result in x.results)
    rows = [[area, *(_cell(report, area) for report in reports)] for area in areas]
    return [["area", *(report.name for report in reports)], *rows]


def _cell(report: BackendReport, area: str) -> str:
    counts = Counter(x.status for x in report.results if x.run.case.area == area)
    if not counts:
        return "not run"
    notes = [f", {counts[status]} {status}" for status in ("failed", "skipped") if counts[status]]
    return f"{counts['passed']}/{counts.total()}" + "".join(notes)


def backend_table(reports: Sequence[BackendReport]) -> Table:
    table = [["backend", "version", "device", "result", "passed", "failed", "skipped", "seconds"]]
    for report in reports:
        figures = [str(report.count(status)) for status in ("passed", "failed", "skipped")]
        figures.append(f"{sum(result.seconds for result in report.results):.1f}")
        about = [report.name, report.version or "-", report.device or "-", report.status]
        table.append(about + (figures if report.results else ["-"] * len(figures)))
    return table


def failures(reports: Sequence[BackendReport]) -> list[Result]:
    return [result for x in reports for result in x.results if result.status == "failed"]


def omissions(reports: Sequence[BackendReport]) -> list[str]:
    """A line for each backend that did not run, and for each reason for skipping."""
    lines = []
    for report in reports:
        if report.not_run is not None:
            lines.append(f"{report.name} was not run: {report.not_run}")
        reasons = Counter(x.message for x in report.results if x.status == "skipped")
        lines += [f"{report.name} skipped {count}: {reason}" for reason, count in reasons.items()]
    return lines


def as_text(reports: Sequence[BackendReport], *, tracebacks: bool) -> str:
    parts = []
    for report in reports:
        failed = failures([report])
        for result in failed[:_MOST_SHOWN]:
            parts.append(f"FAILED {result}\n{result.traceback if tracebacks else ''}".rstrip())
        if hidden := failed[_MOST_SHOWN:]:
            parts.append(f"{len(hidden)} more failed on {report.name}. --json and --html list all.")
    parts += ["\n".join(aligned(table(reports))) for table in (area_table, backend_table)]
    text = "\n\n".join([*parts, "\n".join(omissions(reports))]).rstrip()
    # Messages come from other people's backends, and must not steer the terminal.
    return "\n".join(map(printable, text.split("\n")))


def as_json(reports: Sequence[BackendReport]) -> dict[str, Any]:
    backends = [
        {
            "name": report.name,
            "version": report.version,
            "device": report.device,
            "status": report.status,
            "reason": report.not_run,
            "runs": [_run_as_json(result) for result in report.results],
        }
        for report in reports
    ]
    return {"format": FORMAT, "agnostic": __version__, "backends": backends}


def _run_as_json(result: Result) -> dict[str, Any]:
    return {
        "case": result.run.case.name,
        "dtype": result.run.dtype,
        "mode": result.run.mode,
        "status": result.status,
        "message": result.message or None,
        "difference": result.difference and asdict(result.difference),
        "traceback": result.traceback or None,
        "replay": result.replay,
        "seconds": round(result.seconds, 4),
    }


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
    rows = [tag("tr", tag("th", name), *map(_html_cell, cells)) for name, *cells in table[1:]]
    return tag("table", tag("tr", *(tag("th", name) for name in table[0])), *rows)


def _html_cell(text: str) -> Markup:
    return tag("td", text, class_=next((x for x in ("failed", "skip", "not") if x in text), None))
