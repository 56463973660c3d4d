"""Running the chosen cases on backends: one in this process, or several in a process each."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from typing import Any

import agnostic as ag
from agnostic.backend._registry import BUILT_IN, known_backends
from agnostic.cli._main import run_reporting_errors
from agnostic_conformance._report import BackendReport
from agnostic_conformance._runner import Result, Run

Chooser = Callable[[], list[Run]]
"""Gives the runs. Cases cannot be pickled, so each process chooses them for itself."""


def run_backends(
    names: Sequence[str],
    device: str | None,
    choose: Chooser,
    *,
    required: bool,
    advance: Callable[[Result], None],
) -> list[BackendReport]:
    """A report for each name. If they are `required`, one that cannot run is an error.

    Most of the time goes to compilers that use one core, so several backends run side by side.
    """
    apart = [name for name in names if _is_installed(name)]
    apart = apart if len(apart) > 1 else []
    with _collecting_rarely():
        reports = {name: _prepared(name, device) for name in names if name not in apart}
        for report in reports.values():
            _check(report, required)
        for report in reports.values():
            for result in _results(report, choose):
                report.results.append(result)
                advance(result)
    reports |= _side_by_side(apart, device, choose, required, advance)
    return [reports[name] for name in names]


def _is_installed(name: str) -> bool:
    """Whether there is anything to load, found without loading it."""
    return find_spec(name) is not None if name in BUILT_IN else name in known_backends()


def _prepared(name: str, device: str | None) -> BackendReport:
    try:
        backend = ag.get_backend(name)
        return BackendReport(name, backend.version, backend.resolve_device(device))
    except ag.BackendError as error:
        return BackendReport(name, not_run=str(error))


def _check(report: BackendReport, required: bool) -> None:
    if required and report.not_run is not None:
        raise ag.BackendError(report.not_run)


def _results(report: BackendReport, choose: Chooser) -> Iterator[Result]:
    if report.not_run is None:
        for run in choose():
            yield run.on(ag.get_backend(report.name), report.device)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """At its usual rate, the collector spends a tenth of the time on the frameworks' objects."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _side_by_side(
    names: Sequence[str],
    device: str | None,
    choose: Chooser,
    required: bool,
    advance: Callable[[Result], None],
) -> dict[str, BackendReport]:
    context, runs = multiprocessing.get_context("spawn"), choose()
    reports: dict[str, BackendReport] = {}
    workers: dict[Any, Any] = {}
    with ExitStack() as stack:
        for name in names:
            ours, theirs = context.Pipe(duplex=False)
            worker = context.Process(target=_work, args=(name, device, choose, theirs), name=name)
            with theirs:
                worker.start()
            workers[stack.enter_context(ours)] = worker
            stack.callback(worker.join)
            stack.callback(worker.kill)
        while workers:
            pipe: Any = wait(list(workers))[0]
            name = workers[pipe].name
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                reports[name] = _ended(workers.pop(pipe), reports.get(name), runs)
            else:
                report = reports.setdefault(name, message)
                if isinstance(message, Result):
                    report.results.append(replace(message, run=runs[len(report.results)]))
                    advance(report.results[-1])
            _check(reports[name], required)
    return reports


def _work(name: str, device: str | None, choose: Chooser, pipe: Connection) -> None:
    """Send the backend's report, still empty, and then each result without its run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    # Left to themselves, JAX and TensorFlow each reserve nearly all of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

    def send_all() -> int:
        pipe.send(report := _prepared(name, device))
        for result in _results(report, choose):
            pipe.send(replace(result, run=None))  # type: ignore[arg-type]
        return 0

    with _collecting_rarely():
        raise SystemExit(run_reporting_errors("agnostic-conformance", send_all))


def _ended(worker: Any, report: BackendReport | None, runs: list[Run]) -> BackendReport:
    """The report of a worker that has ended. If it crashed, the run that it was in has failed."""
    worker.join()
    ending = f"process ended with status {worker.exitcode}"
    if report is None:
        reason = f"The {worker.name} backend's {ending} while loading it. Reinstall its framework."
        return BackendReport(worker.name, not_run=reason)
    if report.not_run is None and (left := runs[len(report.results) :]):
        where = report.name, str(report.device)
        report.results.append(Result(left[0], *where, "failed", f"The {ending}."))
        report.results += [Result(x, *where, "skipped", f"its {ending}") for x in left[1:]]
    return report
