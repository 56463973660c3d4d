"""Which steps of a repository to keep.

A step is never pushed out by one that has more non-finite values. Counting them, instead of asking
whether there are any, lets a tree hold a constant mask of -inf or a best loss of inf.
"""

import cmath
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from agnostic.backend._primitives import is_whole
from agnostic.errors import SnapshotError
from agnostic.snapshot._header import parse_json
from agnostic.snapshot._plan import Plan
from agnostic.snapshot._scalars import scalar_from_json, scalar_to_json

_POSITION = re.compile(r"\[-?[0-9]+\]")


class Note(NamedTuple):
    """What a repository writes into the header of a step."""

    step: int
    metrics: dict[str, float]
    non_finite: tuple[int, ...]
    """How many metrics are not finite, and how many leaves of each kind: see `_count`."""
    rewinds: int = 0
    """How often the run had been wound back. A step with more is later, whatever its number."""

    @classmethod
    def of(cls, step: int, metrics: dict[str, float], plan: Plan, rewinds: int) -> Self:
        bad_metrics = sum(not math.isfinite(value) for value in metrics.values())
        return cls(step, metrics, (bad_metrics, *_count(plan)), rewinds)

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
        return all(a <= b for a, b in zip(self.non_finite, other.non_finite, strict=True))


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

    def ranked(self, notes: Iterable[Note]) -> list[Note]:
        """The steps with a finite value of the metric, the best first and then the earliest."""
        sign = 1 if self.mode == "min" else -1
        scored = [note for note in notes if math.isfinite(note.metrics.get(self.metric, math.nan))]
        return sorted(scored, key=lambda note: (sign * note.metrics[self.metric], note.step))

    def surplus(self, notes: Sequence[Note]) -> list[int]:
        """The steps that no rule keeps."""
        latest_first = sorted(notes, key=lambda note: (-note.rewinds, -note.step))
        kept = _leaders(latest_first, self.keep_last or 1)
        if self.keep_best:
            kept |= _leaders(self.ranked(notes), self.keep_best)
        if self.keep_every:
            kept |= {note.step for note in notes if note.step % self.keep_every == 0}
        return [note.step for note in notes if note.step not in kept]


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


def _leaders(ranked: Sequence[Note], count: int) -> set[int]:
    """The steps that have fewer than `count` equally sound ones ahead of them."""
    kept: list[Note] = []
    for note in ranked:
        if sum(ahead.as_sound_as(note) for ahead in kept) < count:
            kept.append(note)
    return {note.step for note in kept}


def _count(plan: Plan) -> list[int]:
    """How many single numbers are NaN and infinite, and how many larger tensors hold each.

    A list of single numbers counts once, so a growing history does not make every step unique.
    """
    nan, infinite = set[str](), set[str]()
    for path, number in plan.numbers:
        if not cmath.isfinite(number):
            (nan if cmath.isnan(number) else infinite).add(_POSITION.sub("[]", path))
    with_nan = with_infinity = 0
    for name, tensor in plan.tensors.items():
        if not tensor.dtype.startswith(("float", "bfloat", "complex")):
            continue
        has_nan = has_infinity = False
        with np.errstate(invalid="ignore"):
            for piece in plan.pieces(name):
                if not np.isfinite(piece).all():
                    has_nan |= bool(np.isnan(piece).any())
                    has_infinity |= bool(np.isinf(piece).any())
        if tensor.shape:
            with_nan, with_infinity = with_nan + has_nan, with_infinity + has_infinity
        elif has_nan or has_infinity:
            (nan if has_nan else infinite).add(_POSITION.sub("[]", name))
    return [len(nan), len(infinite), with_nan, with_infinity]
