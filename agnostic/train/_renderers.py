"""Showing a run: the protocol, plain lines, JSON lines, and when renderers are told what."""

from __future__ import annotations

import json
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import IO, NamedTuple

from agnostic.snapshot._internal import atomic_write
from agnostic.train._metrics import Position, Record, Totals


class Progress(NamedTuple):
    """Where a run is."""

    epoch: int
    """Epochs finished."""
    epochs: int
    batch: int
    """Batches finished in this epoch."""
    batches: int | None
    """Batches in an epoch, if that is known."""
    step: int
    """Batches finished in all."""
    metrics: dict[str, float]
    """The means of this epoch so far."""
    losses: Sequence[float]
    """The loss of each step since the last report."""
    history: Sequence[Record]


class Renderer:
    """Shows a run. This base class is silent: override what you need."""

    interval: float = math.inf
    """Seconds between calls of `update`. Each call makes the host wait for the device."""

    def start(self, progress: Progress) -> None:
        """Training starts, or goes on."""

    def update(self, progress: Progress) -> None:
        """Some steps have been taken."""

    def epoch(self, progress: Progress) -> None:
        """An epoch has ended. Its record is the last in `progress.history`."""

    def finish(self, progress: Progress, status: str) -> None:
        """Training has ended, with the status of its result, or with ``"failed"``."""

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        """`Learner.evaluate` has a result."""


class PlainRenderer(Renderer):
    """A line for each epoch, and every 30 seconds within it, on `stream` or standard error."""

    interval = 30.0

    def __init__(self, stream: IO[str] | None = None) -> None:
        self._stream = stream

    def _write(self, line: str) -> None:
        print(line, file=self._stream or sys.stderr, flush=True)

    def start(self, progress: Progress) -> None:
        if progress.step:
            self._write(f"going on from step {progress.step}")

    def update(self, progress: Progress) -> None:
        batch = f"{progress.batch}/{progress.batches}" if progress.batches else progress.batch
        where = f"epoch {progress.epoch + 1}/{progress.epochs}  batch {batch}"
        self._write(f"{where}  {listed(progress.metrics)}")

    def epoch(self, progress: Progress) -> None:
        self._write(f"epoch {progress.epoch}/{progress.epochs}  {listed(progress.history[-1])}")

    def finish(self, progress: Progress, status: str) -> None:
        if status != "finished":
            self._write(f"{status} at step {progress.step}")

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        self._write(f"evaluation  {listed(metrics)}")


class JsonRenderer(Renderer):
    """Keeps the file at `path` equal to the history: one JSON object a line, `null` for NaN."""

    _history: Sequence[Record] | None = None
    _epoch, _left = 0, None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def start(self, progress: Progress) -> None:
        same_run = progress.history is self._history and progress.epoch == self._epoch
        if not (same_run and self._left and self._left == self._stamp()):
            # Epochs after the checkpoint that a killed run goes on from are about to be run again.
            with atomic_write(self.path, "w") as file:
                file.writelines(map(json_line, progress.history))
        self._history, self._epoch, self._left = progress.history, progress.epoch, None

    def epoch(self, progress: Progress) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            whole = file.tell() > 0  # else it is new, or has been deleted
            file.writelines(map(json_line, progress.history[-1:] if whole else progress.history))
        self._epoch = progress.epoch

    def finish(self, progress: Progress, status: str) -> None:
        self._left = self._stamp()

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


def json_line(record: Record) -> str:
    return json.dumps({k: x if math.isfinite(x) else None for k, x in record.items()}) + "\n"


def shown(record: Mapping[str, float]) -> dict[str, str]:
    """The metrics of a record as text that is safe for a terminal."""
    return {
        name if name.isprintable() else ascii(name): str(x) if isinstance(x, int) else number(x)
        for name, x in record.items()
        if name not in ("epoch", "step") and (name != "skipped" or x)
    }


def number(x: float) -> str:
    """At least four digits, without an exponent where that is readable."""
    return f"{x:.0f}" if 1e3 <= abs(x) < 1e9 else f"{x:#.4g}"


def listed(record: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value}" for name, value in shown(record).items())


_LOSSES_KEPT = 2**16


@dataclass
class Reporter:
    """Turns the position of a run into `Progress`."""

    renderers: Sequence[Renderer]
    position: Position
    epochs: int
    lengths: list[int | None]
    """The batches in a pass of each level, once that is known."""
    summarize: Callable[[list[Totals]], dict[str, float]]
    losses: deque[float] = field(default_factory=lambda: deque(maxlen=_LOSSES_KEPT))
    """Of the steps that have not been shown yet."""

    def report(self, event: str) -> float:
        """Call that method of every renderer. Returns `next_due`."""
        progress = self.progress()
        for renderer in self.renderers:
            getattr(renderer, event)(progress)
        return self.next_due()

    def next_due(self) -> float:
        """The monotonic time at which a renderer wants its next update."""
        return monotonic() + min([r.interval for r in self.renderers], default=math.inf)

    def progress(self) -> Progress:
        """Where the run is. Each loss is handed out once."""
        at, losses, known = self.position, list(self.losses), list(filter(None, self.lengths))
        self.losses.clear()
        batch = at.batch + sum(filter(None, self.lengths[: at.level]))
        batches = sum(known) if len(known) == len(self.lengths) else None
        metrics = self.summarize(at.totals) if at.totals else {}
        return Progress(at.epoch, self.epochs, batch, batches, at.step, metrics, losses, at.history)
