"""The ``agnostic-conformance`` command."""

import argparse
import errno
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

import agnostic as ag
from agnostic.backend._internal import known_backends
from agnostic.cli._internal import run_reporting_errors
from agnostic.snapshot._internal import atomic_write
from agnostic_conformance._case import DTYPES, MODES
from agnostic_conformance._report import as_html, as_json, as_text
from agnostic_conformance._runner import CaseRun, Result, select
from agnostic_conformance._sessions import run_backends


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="agnostic-conformance",
        description="Hold backends to the stored traces. With no argument, run all installed.",
        epilog="Exits with 0 if each backend passed, 1 if one did not, and 2 on bad input.",
    )
    add = parser.add_argument
    add("--version", action="version", version=f"%(prog)s {ag.__version__}")
    add("--backend", action="append", metavar="NAME", help="a backend that must run; repeatable")
    add("--device", metavar="D", help="such as cpu or gpu:0 (default: each backend's first)")
    add("--quick", action="store_true", help="a few cases of each area, in float32")
    add("--case", action="append", default=[], help="an area, or cases by name with *; repeatable")
    add("--dtype", choices=DTYPES, help="only this dtype")
    add("--mode", choices=MODES, help="only this mode")
    add("--list", action="store_true", help="list the cases and run nothing")
    add("--json", type=Path, metavar="FILE", help="write every run's result")
    add("--html", type=Path, metavar="FILE", help="write the report as one page")
    args = parser.parse_args(argv)
    return run_reporting_errors(parser.prog, lambda: _run(args))


def _run(args: argparse.Namespace) -> int:
    choose = partial(select, args.case, quick=args.quick, dtype=args.dtype, mode=args.mode)
    runs = choose()
    if args.list:
        _list(runs)
        return 0
    for file in filter(None, (args.json, args.html)):
        _check_writable(file)
    names = list(dict.fromkeys(args.backend or known_backends()))
    with _progress(len(runs)) as advance:
        required = bool(args.backend)
        reports = run_backends(names, args.device, choose, required=required, advance=advance)
    ready = [report for report in reports if report.not_run is None]
    if not ready:
        raise ag.BackendError("No backend can run. " + " ".join(str(x.not_run) for x in reports))
    if args.json:
        _write(args.json, json.dumps(as_json(reports), indent=1) + "\n")
    if args.html:
        _write(args.html, as_html(reports))
    print(as_text(reports, tracebacks=len(runs) == 1))
    return 0 if all(x.count("passed") and not x.count("failed") for x in ready) else 1


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Result], None]]:
    """On a terminal, a bar for each backend, from its first result on."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        bar_of = cache(lambda name: bars.add_task(escape(name), total=total))
        yield lambda result: bars.advance(bar_of(result.backend))


def _list(runs: list[CaseRun]) -> None:
    by_case: dict[str, list[CaseRun]] = {}
    for run in runs:
        by_case.setdefault(run.case.name, []).append(run)
    for name, own in by_case.items():
        dtypes, modes = dict.fromkeys(x.dtype for x in own), dict.fromkeys(x.mode for x in own)
        print(f"{name:{max(map(len, by_case))}}  {' '.join(dtypes):15}  {' '.join(modes)}")


def _check_writable(file: Path) -> None:
    """Refuse now what would otherwise be refused after minutes of work."""
    for wrong, code in (
        (file.is_dir(), errno.EISDIR),
        (not file.parent.is_dir(), errno.ENOENT),
        (not os.access(file.parent, os.W_OK), errno.EACCES),
    ):
        if wrong:
            raise OSError(f"Cannot write the report to {str(file)!r}: {os.strerror(code)}.")


def _write(file: Path, text: str) -> None:
    with atomic_write(file, "wb") as stream:
        stream.write(text.encode("utf-8", "backslashreplace"))
