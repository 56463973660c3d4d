"""What one call of the loop is to do, and when that validates, saves and ends."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from agnostic.train._metrics import Position, Record, Totals, means
from agnostic.train._renderers import Renderer
from agnostic.train._source import Source
from agnostic.train._steps import TrainStep
from agnostic.tree._internal import Tree


class Task(NamedTuple):
    """Data, and the step that trains on it. An epoch visits every level in turn."""

    step: TrainStep
    source: Source


class Stateful(Protocol):
    """Something with state that checkpoints hold. It is loaded with NumPy arrays."""

    def state_dict(self) -> Tree: ...
    def load_state_dict(self, state: Tree) -> None: ...


def nothing() -> None:
    pass


@dataclass
class Job:
    """One call of `TrainLoop.run`. It ends at `epochs` or `steps`, whichever comes first."""

    levels: Sequence[Task]
    epochs: int | None
    """The total, counting those that are finished already."""
    resume: bool = False
    renderers: Sequence[Renderer] = ()
    stop: threading.Event | None = None
    summarize: Callable[[list[Totals]], dict[str, float]] = means
    """The metrics of a record, or of its steps so far, from the totals of each level begun."""
    validate: Callable[[], dict[str, float] | None] = dict
    """More metrics for a record, or `None` if it gave up because the run is stopping."""
    monitor: Callable[[Record], float] = itemgetter("loss")
    """The number in a record that schedules such as `ReduceOnPlateau` follow."""
    extras: Mapping[str, Stateful] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Plain values that a resumed run must share, besides the seed and the sources' own."""
    metadata: Tree = None
    steps: int | None = None
    """The total number of batches. This and `valid_every` are for jobs of one level."""
    one_pass: bool = False
    """Whether `epochs` only says that the data cannot be gone through again."""
    valid_every: int | None = None
    """The steps from one record of the history to the next, if that does not go by epochs."""
    on_start: Callable[[], None] = nothing
    on_step: Callable[[], None] | None = None
    on_epoch: Callable[[], None] = nothing
    """Called after each record."""

    def is_over(self, at: Position) -> bool:
        out_of_steps = self.steps is not None and at.step >= self.steps
        return not self.has_epoch(at.epoch) or (out_of_steps and not self.needs_record(at))

    def has_epoch(self, epoch: int) -> bool:
        return self.epochs is None or epoch < self.epochs

    def epoch_has_ended(self, at: Position) -> bool:
        return at.level == len(self.levels)

    def needs_record(self, at: Position) -> bool:
        """Whether the run must be validated and entered in the history before it goes on."""
        if self.epoch_has_ended(at) and not (self.valid_every and self.has_epoch(at.epoch + 1)):
            return True
        begun = at.within_epoch or any(x.sums for x in at.totals)
        return self.records_at(at.step) and begun and not at.at_record

    def records_at(self, step: int) -> bool:
        """Whether `steps` or `valid_every` ask for a record after `step`."""
        return step == self.steps or bool(self.valid_every and step % self.valid_every == 0)

    def steps_to_record(self, step: int) -> float:
        """How many steps there are from `step` to the next for which `records_at` holds."""
        every = self.valid_every
        left = math.inf if self.steps is None else self.steps - step
        return min(left, every - step % every) if every else left
