"""Which steps of a repository to keep.

A step is never pushed out by one that has more non-finite values. Counting them, instead of asking
whether there are any, lets a tree hold a constant mask of -inf or a best loss of inf.
"""

import cmath
import json
import math
import re
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from agnostic.backend._internal import is_whole
from agnostic.errors import SnapshotError
from agnostic.snapshot._header import parse_json
from agnostic.snapshot._manifest import split_block_name
from agnostic.snapshot._scalars import scalar_from_json, scalar_to_json
from agnostic.snapshot._write import FileContents, FilePlan

_POSITION = re.compile(r"\[-?[0-9]+\]")

_Counts = tuple[int, ...]
_Rank = tuple[float, int]


class NonFinite(NamedTuple):
    """A leaf that holds NaN or infinity."""

    path: str
    single: bool
    """Whether it is one number, and not a larger tensor."""
    nan: bool
    infinite: bool


class Note(NamedTuple):
    """What a repository writes into the header of a step."""

    step: int
    metrics: dict[str, float]
    non_finite: tuple[int, ...]
    """How many metrics are not finite, and how many leaves of each kind: see `_count`."""
    rewinds: int = 0
    """How often the run had been wound back. A step with more is later, whatever its number."""

    @classmethod
    def of(
        cls, step: int, metrics: dict[str, float], leaves: Sequence[NonFinite], rewinds: int
    ) -> Self:
        bad_metrics = sum(not math.isfinite(value) for value in metrics.values())
        return cls(step, metrics, (bad_metrics, *_count(leaves)), rewinds)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """The note that `text` holds, or `None` if it is not one."""
        try:
            match parse_json(text, "note"):
                case {
                    "step": int(step),
                    "metrics": dict(stored),
                    "non_finite": list(counts),
                    **rest,
                }:
                    rewinds: Any = rest.get("rewinds", 0)
                    metrics = {name: scalar_from_json(x) for name, x in stored.items()}
                    floats = {name: x for name, x in metrics.items() if isinstance(x, float)}
                    whole = list(map(type, [*counts, rewinds])) == [int] * 6
                    if whole and len(floats) == len(metrics):
                        return cls(step, floats, tuple(counts), rewinds)
        except SnapshotError:
            pass
        return None

    def text(self) -> str:
        metrics = {name: scalar_to_json(value) for name, value in self.metrics.items()}
        fields = self._asdict() | {"metrics": metrics}
        if not self.rewinds:
            del fields["rewinds"]
        return json.dumps(fields, separators=(",", ":"))

    def as_sound_as(self, other: Self) -> bool:
        return _no_more(self.non_finite, other.non_finite)


def _no_more(counts: _Counts, others: _Counts) -> bool:
    return all(a <= b for a, b in zip(counts, others, strict=True))


@dataclass(frozen=True)
class Policy:
    keep_last: int | None
    keep_every: int | None
    keep_best: int | None
    metric: str
    mode: str

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            value = getattr(self, name)
            if value is not None and not (is_whole(value) and value >= 1):
                raise SnapshotError(f"{name} must be a positive integer or None, not {value!r}.")
        if not isinstance(self.metric, str):
            raise SnapshotError(f"metric must be the name of a metric, not {self.metric!r}.")
        if self.mode not in ("min", "max"):
            raise SnapshotError(f"mode must be 'min' or 'max', not {self.mode!r}.")

    @property
    def keeps_all(self) -> bool:
        return not (self.keep_last or self.keep_every or self.keep_best)

    def score(self, note: Note) -> _Rank | None:
        """Lower for a better step and then for an earlier one; `None` without a finite metric."""
        value = note.metrics.get(self.metric, math.nan)
        return (
            (value if self.mode == "min" else -value, note.step) if math.isfinite(value) else None
        )


def _recency(note: Note) -> _Rank:
    return -note.rewinds, -note.step


class _Ranking:
    """Steps in order of `rank`. One leads if fewer than `count` equally sound ones are ahead."""

    def __init__(self, rank: Callable[[Note], _Rank | None], count: int) -> None:
        self._rank, self._count = rank, count
        self._groups: dict[_Counts, list[_Rank]] = {}

    def add(self, note: Note) -> list[int]:
        """Returns the steps that `note` may have pushed out: at most one of each soundness."""
        if (rank := self._rank(note)) is None:
            return []
        insort(self._groups.setdefault(note.non_finite, []), rank)
        found = [self._first_behind(x) for x in self._groups if _no_more(note.non_finite, x)]
        return [step for step in found if step is not None]

    def remove(self, note: Note) -> None:
        if (rank := self._rank(note)) is not None:
            group = self._groups[note.non_finite]
            del group[bisect_left(group, rank)]
            if not group:
                del self._groups[note.non_finite]

    def leads(self, note: Note) -> bool:
        rank = self._rank(note)
        return rank is not None and self._ahead(note.non_finite)(rank) < self._count

    def foremost(self, most: int) -> list[int]:
        """The first few leaders of each soundness."""
        most = min(most, self._count)
        return [abs(step) for group in self._groups.values() for _, step in group[:most]]

    def _ahead(self, counts: _Counts) -> Callable[[_Rank], int]:
        rivals = [group for own, group in self._groups.items() if _no_more(own, counts)]
        return lambda rank: sum(bisect_left(group, rank) for group in rivals)

    def _first_behind(self, counts: _Counts) -> int | None:
        group = self._groups[counts]
        at = bisect_left(group, self._count, key=self._ahead(counts))
        return abs(group[at][1]) if at < len(group) else None


class Retention:
    """Applies a policy to steps as they come and go, without going through those that stay."""

    def __init__(self, policy: Policy) -> None:
        self._every = policy.keep_every
        self._rankings = [] if policy.keeps_all else [_Ranking(_recency, policy.keep_last or 1)]
        if policy.keep_best:
            self._rankings.append(_Ranking(policy.score, policy.keep_best))
        self._notes: dict[int, Note] = {}
        self._steps: list[int] = []
        self._limit: float = math.inf
        """Only the steps up to this one are ranked."""
        self._unkept: set[int] = set()
        """Every ranked step that no rule keeps, and perhaps some that are kept again."""

    def add(self, note: Note) -> None:
        self._notes[note.step] = note
        insort(self._steps, note.step)
        if note.step <= self._limit:
            self._rank(note)

    def remove(self, note: Note) -> None:
        del self._notes[note.step], self._steps[bisect_left(self._steps, note.step)]
        if note.step <= self._limit:
            self._unrank(note)

    def surplus(self, saved: int) -> list[int]:
        """The steps up to `saved` that no rule keeps.

        Later steps belong to another writer or to a run that was wound back, and do not count.
        """
        before, now = bisect_right(self._steps, self._limit), bisect_right(self._steps, saved)
        self._limit = saved
        for step in self._steps[now:before]:
            self._unrank(self._notes[step])
        for step in self._steps[before:now]:
            self._rank(self._notes[step])
        self._unkept = {step for step in self._unkept if not self._keeps(step)}
        return sorted(self._unkept)

    def foremost(self, most: int) -> list[int]:
        """The first few steps of each rule, which matter most to a removal."""
        return [step for ranking in self._rankings for step in ranking.foremost(most)]

    def _rank(self, note: Note) -> None:
        if self._rankings:
            pushed = [step for ranking in self._rankings for step in ranking.add(note)]
            self._unkept.update(step for step in [note.step, *pushed] if not self._keeps(step))

    def _unrank(self, note: Note) -> None:
        self._unkept.discard(note.step)
        for ranking in self._rankings:
            ranking.remove(note)

    def _keeps(self, step: int) -> bool:
        if self._every and step % self._every == 0:
            return True
        return any(ranking.leads(self._notes[step]) for ranking in self._rankings)


def diverged(notes: Mapping[int, Note]) -> set[int]:
    """The steps that have more non-finite values of some kind than an earlier one.

    A run that was wound back may hold a best loss of inf again. So against the higher steps that
    it left, only its tensors count.
    """
    by_number = sorted(notes.values(), key=lambda note: note.step)
    by_age = sorted(by_number, key=lambda note: note.rewinds)
    tensors = [note._replace(non_finite=note.non_finite[-2:]) for note in by_age]
    return _less_sound(by_number) | _less_sound(tensors)


def _less_sound(notes: Sequence[Note]) -> set[int]:
    """The steps that are not as sound as all that stand before them."""
    found, seen = set(), dict[tuple[int, ...], Note]()
    for note in notes:
        if not all(note.as_sound_as(earlier) for earlier in seen.values()):
            found.add(note.step)
        seen[note.non_finite] = note
    return found


def non_finite_leaves(plan: FilePlan) -> Iterator[NonFinite]:
    """The leaves of a tree that hold NaN or infinity, be it only in this process's blocks."""
    for path, number in plan.numbers:
        if not cmath.isfinite(number):
            yield NonFinite(path, True, cmath.isnan(number), cmath.isinf(number))
    yield from _non_finite_tensors(plan)
    if plan.apart:
        yield from merged(non_finite_blocks(plan.blocks(plan.apart)))


def non_finite_blocks(contents: FileContents) -> list[NonFinite]:
    """An entry, under its leaf's path, for each block of a shard file that needs one."""
    return [x._replace(path=split_block_name(x.path)[0]) for x in _non_finite_tensors(contents)]


def merged(found: Iterable[NonFinite]) -> list[NonFinite]:
    """One entry for each leaf, from those of its blocks."""
    leaves: dict[str, NonFinite] = {}
    for x in found:
        seen = leaves.get(x.path, x)
        leaves[x.path] = x._replace(nan=x.nan or seen.nan, infinite=x.infinite or seen.infinite)
    return list(leaves.values())


def _non_finite_tensors(contents: FileContents) -> Iterator[NonFinite]:
    for name, tensor in contents.tensors.items():
        if not tensor.dtype.startswith(("float", "bfloat", "complex")):
            continue
        has_nan = has_infinity = False
        with np.errstate(invalid="ignore"):
            for piece in contents.pieces(name):
                if not np.isfinite(piece).all():
                    has_nan |= bool(np.isnan(piece).any())
                    has_infinity |= bool(np.isinf(piece).any())
        if has_nan or has_infinity:
            yield NonFinite(name, not tensor.shape, has_nan, has_infinity)


def _count(leaves: Sequence[NonFinite]) -> list[int]:
    """How many single numbers are NaN and infinite, and how many larger tensors hold each.

    A list of single numbers counts once, so a growing history does not make every step unique.
    """
    singles = {(_POSITION.sub("[]", x.path), x.nan) for x in leaves if x.single}
    nan, tensors = sum(is_nan for _, is_nan in singles), [x for x in leaves if not x.single]
    return [nan, len(singles) - nan, sum(x.nan for x in tensors), sum(x.infinite for x in tensors)]
