"""How the batches of a source are divided among ranks.

Before each batch is used, the ranks vote. As long as they all hold the same batch, each takes its
part. From the first that differs, each rank's batch is its part.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from itertools import repeat
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from agnostic._internal import summaries_match
from agnostic.backend._internal import Array
from agnostic.distributed import Communicator
from agnostic.train._batches import ArraySource
from agnostic.train._bookmarks import Bookmark
from agnostic.train._epochs import parts_of
from agnostic.train._iterables import IterableSource
from agnostic.train._rank_data import (
    DigestingPlace,
    as_number,
    bits_of,
    lent,
    samplers_in,
    unpadded,
    values_of,
)
from agnostic.train._source import Batch, DataPass, Fingerprint, Share, Source
from agnostic.tree._internal import Tree

_Value = TypeVar("_Value")
_OWN = -1
"""The digest of a rank which knows that its batches are its own."""


class Ballot(NamedTuple, Generic[_Value]):
    """What one rank says in a vote, or a list of what each has said.

    All votes have this form, so a rank that fails is heard in whichever the others have come to.
    """

    stop: _Value
    """Why the rank has to end, or 0."""
    rows: _Value
    """Those of its next batch, or 0."""
    more: _Value
    """Whether another follows that."""
    digest: _Value
    flag: _Value
    """Whether it needs a filler. Between two rounds of evaluation, whether its model wrote."""


BLANK = Ballot(0, 0, 0, 0, 0)
Vote = Callable[[Ballot[int]], Ballot[list[int]] | None]
"""Gives `None` on all ranks if they are stopping."""


def cast(world: Communicator, ballot: Ballot[int]) -> Ballot[list[int]]:
    """Every rank's `ballot`, in one call."""
    table = np.zeros((len(ballot), world.world_size), np.int64)
    table[:, world.rank] = ballot
    world._sum(table.reshape(-1))
    return Ballot(*table.tolist())


class OwnShare(Share):
    """A rank's own batch, as a part of all ranks' together. It has no `rows` if it is a filler."""

    __slots__ = ()


class Division(Source):
    """One rank's source. `batches` talks to no other rank, and what it gives is for `agreed`.

    If the model's passes are `collective`, a rank that has run out is given a filler to run them
    on. Otherwise it is given a batch without arrays.
    """

    joint = False
    """Whether the ranks run each batch in one computation, whose results they all have."""
    training = True

    def __init__(self, source: Source, world: Communicator, *, collective: bool = False) -> None:
        self._source = source.shared(world.rank, world.world_size)
        self.world, self.collective, self.length = world, collective, self._source.length
        self.vote: Vote = partial(cast, world)
        self.own = False
        """Whether the ranks' batches have differed, in this pass or an earlier one."""
        self.turned = False
        """Whether the latest are the first that do."""
        self.counts: list[int] = []
        """The rows of each rank's latest batch."""
        self._settings = self._source.settings()
        self._fingerprint: Fingerprint = {}
        self._facts: list[Any] = []
        """What tells this rank's loader from another's, whatever their batches."""
        self._digest, self._data_bits = 0, list[Any]()
        self._spare: tuple[Batch, int] | None = None

    def settings(self) -> dict[str, Any]:
        return self._settings

    def common_settings(self) -> dict[str, Any]:
        """Those that ranks must share, even if each has its own data."""
        if isinstance(self._source, IterableSource):
            return {"kind": "a loader"}
        if isinstance(self._source, ArraySource):
            return {"kind": "Batches", **self._settings, "rows": None}
        return {**self._settings, "batches": self.length}

    def fingerprint(self) -> Fingerprint:
        return self._fingerprint

    def introduce(self) -> None:
        """Have the length, settings and fingerprint be those of all ranks' data together."""
        self._fingerprint = self._source.fingerprint()
        found = self.world.all_gather([self.length, self._settings, self._fingerprint])
        lengths, settings, prints = map(list, zip(*found, strict=True))
        self.length = None if None in lengths else max(lengths)
        pairs = [(x, prints[0][k]) for own in prints for k, x in own.items() if k in prints[0]]
        alike = all(summaries_match(*pair) for pair in pairs)
        if not alike or any(x != settings[0] for x in settings):
            self._settings = {"ranks": settings}
            self._fingerprint = {
                f"{path} on rank {rank}": x
                for rank, own in enumerate(prints)
                for path, x in own.items()
            }

    def prepare(self, key: Array) -> None:
        self._source.prepare(key)

    def is_split(self) -> bool:
        return self._source.is_split()

    def close(self) -> None:
        self._source.close()

    # One rank's batches

    def begin(self, visit: DataPass) -> None:
        """Start a pass. This cannot fail, so `agreed` may follow without any batch."""
        mark, self._place = visit.bookmark, visit.place
        if mark is None or mark.epoch != visit.epoch:
            state = None if mark is None else mark.state
            mark = Bookmark(visit.epoch, visit.start, visit.rows, state=state)
        self._mark, self.own = mark, mark.rows != visit.rows
        self._digesting = DigestingPlace(visit.place)

    def batches(self, visit: DataPass) -> Generator[Batch]:
        source, place = self._source, self._digesting
        with ExitStack() as undo:
            if isinstance(source, IterableSource):
                undo.callback(setattr, source, "on_loader", source.on_loader)
                source.on_loader = partial(self._look_at, undo)
            place.wanted = isinstance(source, (IterableSource, ArraySource))
            for batch in source.batches(visit._replace(place=place)):  # type: ignore[arg-type]
                if batch.share is None and not self.own:
                    self._digest = as_number([self._facts, self._bits(batch)])
                yield from repeat(batch._replace(times=1), batch.times)

    def _look_at(self, undo: ExitStack, loader: Any) -> None:
        samplers = samplers_in(loader)
        self._facts = [self._source.length, *[x.rank for x in samplers]]
        if not self.training:
            for sampler in samplers:
                undo.enter_context(unpadded(sampler))
            for part in parts_of(loader) if not isinstance(loader, (list, tuple)) else ():
                if getattr(part, "__dict__", {}).get("even_batches") is True:  # accelerate's
                    undo.callback(setattr, part, "even_batches", True)
                    part.even_batches = False

    def _bits(self, batch: Batch) -> Any:
        if not batch.layout.repeats:
            return self._digesting.bits(batch)
        # These are the whole data, and then an order that is the same on all ranks.
        self._data_bits = self._data_bits or bits_of(batch.arrays[:-1])
        return self._data_bits, self._source.settings()

    # All ranks' batches

    def in_step(self, visit: DataPass) -> Generator[Batch]:
        """The `agreed` batches of a pass."""
        self.begin(visit)
        with closing(self.batches(visit)) as batches:
            while (batch := self.agreed(next(batches, None))) is not None:
                yield batch

    def agreed(self, batch: Batch | None) -> Batch | None:
        """This rank's next `batch` among the others'. `None` if all have run out, or stop."""
        rows, more = (0, False) if batch is None else (batch.rows, not batch.last)
        needy = self.collective and batch is None and self._spare is None
        votes = self.vote(Ballot(0, rows, more, _OWN if self.own else self._digest, needy))
        if votes is None or not any(votes.rows):
            return None
        self.counts = votes.rows
        self.own = _OWN in votes.digest or len(set(votes.rows)) > 1 or len(set(votes.more)) > 1
        index = self._mark.batches
        if batch is not None and not self.own and len(set(votes.digest)) > 1:
            digest = as_number([self._facts, values_of(self._tree(batch, index))])
            if (second := self.vote(BLANK._replace(digest=digest))) is None:
                return None
            self.own = len(set(second.digest)) > 1
        self.turned = self.own and _OWN not in votes.digest
        if batch is None:
            self._mark = self._mark._replace(last=True)
        else:
            counted = Bookmark(self._mark.epoch, index + 1, self._mark.rows + rows, batch.last)
            self._mark = batch.bookmark or counted
            self._spare = (batch, index) if self.collective else None
        if batch is None or self.own:
            batch = self._as_share(batch, votes)
        return self.placed(batch)

    def placed(self, batch: Batch) -> Batch:
        """The last that is done to a batch, on all ranks together."""
        return batch

    def _as_share(self, batch: Batch | None, votes: Ballot[list[int]]) -> Batch:
        self._digesting.wanted, rank, total = False, self.world.rank, sum(votes.rows)
        if any(votes.flag):
            lender = next(at for at, rows in enumerate(votes.rows) if rows)
            spare = self._tree(*self._spare) if rank == lender and self._spare else None
            spare = lent(self.world, spare, lender)
            self._spare = self._spare or (self._place.batch(spare, votes.rows[lender]), 0)
        if batch is None and self._spare is not None:
            batch = self._place.batch(self._tree(*self._spare), self._spare[0].rows)
        elif batch is None:
            batch = self._place.batch(None, 0)
        share = OwnShare(sum(votes.rows[:rank]), batch.rows, votes.rows[rank], total)
        last, stated = not any(votes.more), not isinstance(self._source, IterableSource)
        return batch._replace(
            rows=total, last=last, share=share, stated=stated, bookmark=self._mark
        )

    def _tree(self, batch: Batch, index: int) -> Tree:
        at = self._place.put(np.array(index, np.int32), "a batch") if batch.layout.repeats else None
        return batch.layout.batch(self._place.backend, batch.arrays, at)
