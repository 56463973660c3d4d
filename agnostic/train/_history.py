"""A run's history, saved at a cost that does not grow with its length.

A checkpoint holds the whole history while that is small beside the model. Past that, the earlier
records go in blocks to a file that is only ever appended to. A checkpoint then names its last block
by place and hash, and each block the one before, so neither a kill nor a rewind disturbs any.
"""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from agnostic.snapshot._internal import FolderWatch, reporting, sync, sync_folder
from agnostic.train._metrics import Record
from agnostic.train._renderers import json_line

BLOCKS_FILE, LINES_FILE = "history.blocks", "history.jsonl"
_LEAST_WHOLE, _MOST_WHOLE, _SHARE = 8 << 10, 8 << 20, 64
"""A history is kept whole up to one in `_SHARE` of the arrays' bytes, within these bounds."""
_BLOCK = 2 << 10


class HistoryStore:
    """Turns the history into the entry of a checkpoint in `folder`, and back."""

    def __init__(self, folder: Path, watch: FolderWatch) -> None:
        self._path, self._watch = folder / BLOCKS_FILE, watch
        self._follow([])

    def _follow(self, history: list[Record], block: Any = None, stored: int = 0) -> None:
        self._history, self._block, self._stored = history, block, stored
        self._recent, self._seen = "", stored
        """The records from `_stored` up to `_seen`, as JSON without the brackets."""

    def entry(self, history: list[Record], array_bytes: Callable[[], int]) -> str | dict[str, Any]:
        """JSON text if that is all of `history`. A block that it names is durable."""
        if history is not self._history or len(history) < self._seen or self._is_gone():
            self._follow(history)
        if self._seen < len(history):
            self._take(len(history) - 1)
            size = len(self._recent)
            if size > (_BLOCK if self._block else _LEAST_WHOLE) and (
                self._block or size > min(array_bytes() // _SHARE, _MOST_WHOLE)
            ):
                self._append()
            self._take(len(history))
        recent = f"[{self._recent}]"
        if self._block is None:
            return recent
        return {"earlier": self._stored, "block": self._block, "recent": recent}

    def read(self, entry: str | dict[str, Any]) -> list[Record]:
        """The history that `entry` stands for. If part of it cannot be found, a warning says so."""
        if isinstance(entry, str):
            return json.loads(entry)
        count, recent = entry["earlier"], json.loads(entry["recent"])
        if (earlier := self._from_blocks(entry["block"])) is not None:
            self._follow(earlier + recent, entry["block"], count)
            return self._history
        if (earlier := self._from_lines(count, recent[0])) is not None:
            return earlier + recent
        message = (
            f"The history will lack the records before step {recent[0]['step']}: the checkpoint "
            f"keeps them in {self._path}, which is missing, damaged or from another run. Training "
            "is not affected. To have them, copy that file along with the checkpoint, and resume "
            "again."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return recent

    def _take(self, end: int) -> None:
        if text := json.dumps(self._history[self._seen : end], check_circular=False)[1:-1]:
            self._recent = f"{self._recent}, {text}" if self._recent else text
        self._seen = end

    def _append(self) -> None:
        data = f'{{"before": {json.dumps(self._block)}, "records": [{self._recent}]}}\n'.encode()
        with reporting(f"save {self._path}"):
            with self._watch.own_change():
                self._path.touch()
            with self._path.open("ab") as file:
                start = file.seek(0, os.SEEK_END)
                file.write(data)
                file.flush()
                sync(file.fileno())
            if self._block is None:
                sync_folder(self._path.parent)
        self._follow(self._history, [start, len(data), xxh3_64_hexdigest(data)], self._seen)

    def _is_gone(self) -> bool:
        try:
            return self._block is not None and self._path.stat().st_size < sum(self._block[:2])
        except FileNotFoundError:
            return True

    def _from_blocks(self, block: Any) -> list[Record] | None:
        with reporting(f"read {self._path}"):
            data, parts = self._path.read_bytes() if self._path.is_file() else b"", []
        while block is not None:
            start, length, digest = block
            if xxh3_64_hexdigest(text := data[start : start + length]) != digest:
                return None
            found = json.loads(text)
            block = found["before"]
            parts.append(found["records"])
        return [record for part in reversed(parts) for record in part]

    def _from_lines(self, count: int, following: Record) -> list[Record] | None:
        """The first `count` records of the file for people, if `following` comes next there."""
        try:
            with self._path.with_name(LINES_FILE).open(encoding="utf-8") as file:
                lines = list(islice(file, count + 1))
            if lines[count:] != [json_line(following)]:
                return None
            records = map(json.loads, lines[:count])
            return [{k: math.nan if x is None else x for k, x in r.items()} for r in records]
        except (AttributeError, OSError, ValueError):
            return None
