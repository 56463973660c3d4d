"""All that the host knows of a run: where it is, its partial sums and its history."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from agnostic.train._metrics import Names, Totals

Record = dict[str, Any]


@dataclass
class Position:
    """Checkpoints hold every field, under these names."""

    step: int = 0
    """Batches trained on."""
    epoch: int = 0
    """Epochs finished."""
    level: int = 0
    """Levels finished in this epoch."""
    batch: int = 0
    """Batches used in this pass."""
    rows: int = 0
    """The rows in those batches."""
    skipped: int = 0
    """Steps of this epoch that were not finite."""
    skipped_in_a_row: int = 0
    totals: list[Totals] = field(default_factory=list)
    """This epoch's, for each level that has begun."""
    history: list[Record] = field(default_factory=list)

    @property
    def within_epoch(self) -> bool:
        return self.level > 0 or self.batch > 0

    def count(
        self, steps: Iterable[tuple[bool, Names, list[float], int]], losses: deque[float]
    ) -> int:
        """Add steps of the current pass to the sums. Returns the longest run of skipped ones."""
        totals, longest = self.totals[-1], 0
        for finite, names, values, rows in steps:
            if not finite:
                self.skipped += 1
                self.skipped_in_a_row += 1
                longest = max(longest, self.skipped_in_a_row)
                totals.add(names, [0.0] * len(names), 0)
            else:
                self.skipped_in_a_row = 0
                totals.add(names, values, rows)
                if "loss" in names:
                    losses.append(values[names.index("loss")])
        return longest

    def close_epoch(self, metrics: dict[str, float]) -> Record:
        """Enter the epoch in the history, and move to the start of the next."""
        self.epoch += 1
        record = {"epoch": self.epoch, "step": self.step, **metrics, "skipped": self.skipped}
        self.history.append(record)
        self.level, self.skipped, self.totals = 0, 0, []
        return record
