"""How a call of `fit` goes on from one that ended within a pass over its data."""

from __future__ import annotations

from typing import Any, NamedTuple

from agnostic.train._iterables import IterableSource
from agnostic.train._metrics import Position


class LastFit(NamedTuple):
    """What a call was given."""

    data: Any = None
    source: Any = None
    steps: int | None = None

    def then(self, data: Any, source: Any, steps: int | None) -> LastFit:
        """The next call. For the same data it takes the source whose pass is still open."""
        if data is self.data and isinstance(source, IterableSource) and self.source.stays_open:
            source = self.source
        elif steps is not None and isinstance(source, IterableSource):
            source.stay_open()
        return LastFit(data, source, steps)

    def leaves_pass(self, data: Any, at: Position) -> bool:
        """Whether this call came to its `steps` within a pass, and `data` is not its data."""
        if at.step != self.steps or not at.within_epoch or data is self.data:
            return False
        try:
            return len(data) != self.source.length
        except TypeError:
            return True
