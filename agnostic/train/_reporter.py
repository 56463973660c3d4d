"""`Reporter`: what the renderers of one run are told, and when."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from agnostic.train._metrics import Totals
from agnostic.train._position import Position
from agnostic.train._renderers import Progress, Renderer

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
