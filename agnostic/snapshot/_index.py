"""What a repository remembers of its folder, so that a save need not look at every step.

It lives in memory only. The folder is read again whenever someone else has changed its names.
Timestamps can be coarse, and miss a file that is edited in place. So it is also read at intervals
that grow with the number of steps, and the steps that decide a removal are checked before it.
"""

import os
import re
import threading
from bisect import bisect_left, insort
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from agnostic.errors import SnapshotError
from agnostic.snapshot._atomic import FolderWatch, remove_leftovers
from agnostic.snapshot._faults import reporting
from agnostic.snapshot._manifest import FROZEN_FOLDER, SUFFIX
from agnostic.snapshot._read import header_at
from agnostic.snapshot._retention import Note, Policy, Retention

NOTE_KEY = "agnostic.step"
_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,18})\.safetensors")
_SHARDS = re.compile(f"{_NAME.pattern}{re.escape(SUFFIX)}|{re.escape(FROZEN_FOLDER)}")
_CHECKS = 12
"""How many files `refresh` looks at, on average. A folder with no more is read every time."""


def file_name(step: int) -> str:
    return f"step-{step:08d}.safetensors"


def list_steps(folder: Path) -> list[int]:
    """The steps that have a file, in rising order."""
    return sorted(_steps_among(_names(folder)))


def _names(folder: Path) -> list[str]:
    with reporting(f"list {folder}"):
        try:
            return os.listdir(folder)
        except FileNotFoundError:
            return []


def _steps_among(names: list[str]) -> set[int]:
    return {int(found[1]) for found in map(_NAME.fullmatch, names) if found}


def read_note(path: Path, step: int) -> Note | None:
    """The note of a file, if a repository wrote it as `step`."""
    note = Note.parse(header_at(path).metadata.get(NOTE_KEY, ""))
    return note if note and note.step == step else None


class StepIndex:
    """The notes of the steps that a repository wrote in `folder`, and whose headers are intact."""

    def __init__(self, folder: Path, policy: Policy) -> None:
        self._folder, self._policy = folder, policy
        self.watch = FolderWatch(folder)
        self.arrivals = 0
        """Rises whenever a step appears, or is replaced by a different one."""
        self.scored: set[int] = set()
        """The steps that have the policy's metric."""
        self._notes: dict[int, Note] = {}
        self._stamps: dict[int, tuple[int, ...]] = {}
        self._ages: list[tuple[int, int]] = []
        self._retention = Retention(policy)
        self._unfinished: list[str] = []
        self._unswept: set[str] = set()
        self._has_shards = False
        self._credit = 0
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return StepIndex, (self._folder, self._policy)

    def scan(self) -> dict[int, Note]:
        """Look at every file, and return the notes."""
        with self._lock:
            self.watch.reset()
            self._credit = len(self._stamps)  # so that a scan which fails is made again
            names = _names(self._folder)
            for step in sorted({*_steps_among(names), *self._stamps}):
                self._check(step)
            self._unfinished, self._credit = [x for x in names if x.endswith(".tmp")], 0
            self._unswept = set(filter(_SHARDS.fullmatch, names))
            self._has_shards = bool(self._unswept)
            return dict(self._notes)

    def refresh(self) -> None:
        """`scan`, if there is a reason to."""
        with self._lock:
            self._credit += _CHECKS
            if self._credit >= len(self._stamps) or self.watch.changed():
                self.scan()

    def remove_leftovers(self) -> None:
        """Remove what killed writers had left when the folder was last read."""
        if self._unfinished:
            with self.watch.own_change():
                remove_leftovers(self._folder, self._unfinished)

    def unswept(self, steps: list[int]) -> set[str]:
        """The shard folders to sweep once these `steps` were saved or removed."""
        with self._lock:
            names, self._unswept = self._unswept, set()
            if self._has_shards:
                names |= {FROZEN_FOLDER, *(file_name(step) + SUFFIX for step in steps)}
            return names

    def rewinds(self, step: int, known: Container[int]) -> int:
        """How often the run will have gone back from a `known` step, once `step` is saved."""
        with self._lock:
            ages = self._ages
            current = ages[-1][0] if ages else 0
            ahead = range(bisect_left(ages, (current, step + 1)), len(ages))
            return current + any(ages[at][1] in known for at in ahead)

    def surplus(self, saved: int) -> list[int]:
        """Take in the step that was just `saved`, and give the earlier ones that no rule keeps."""
        with self._lock:
            self._check(saved)
            if self._policy.keeps_all:
                return []
            self.refresh()
            found = self._retention.surplus(saved)
            if found and any(map(self._check, [*found, *self._retention.foremost(_CHECKS)])):
                self.scan()
                found = self._retention.surplus(saved)
            # The saved step may rank low, if another writer wound the run back in the meantime.
            return [step for step in found if step != saved]

    def remove(self, step: int) -> None:
        """Delete the file of `step`."""
        with self._lock, self.watch.own_change():
            (self._folder / file_name(step)).unlink(missing_ok=True)
            self._forget(step)

    def _check(self, step: int) -> bool:
        """Bring one step up to date. Returns whether its file had changed."""
        stamp, note, name = None, None, file_name(step)
        with suppress(SnapshotError, OSError):
            status = os.stat(f"{self._folder}{os.sep}{name}")
            now = status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
            if now == self._stamps.get(step):
                return False
            note, stamp = read_note(self._folder / name, step), now
        before = self._forget(step)
        if stamp is not None:
            self._stamps[step] = stamp
        if note is not None:
            self._notes[step] = note
            self.arrivals += before is None or before.text() != note.text()
            insort(self._ages, (note.rewinds, step))
            self._retention.add(note)
            if self._policy.metric in note.metrics:
                self.scored.add(step)
        return True

    def _forget(self, step: int) -> Note | None:
        self._stamps.pop(step, None)
        self.scored.discard(step)
        if (note := self._notes.pop(step, None)) is not None:
            del self._ages[bisect_left(self._ages, (note.rewinds, step))]
            self._retention.remove(note)
        return note
