"""What a comparison has found."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import NamedTuple

from agnostic._internal import aligned, printable
from agnostic.port._findings import bullets

STAGES = ("start", "batch", "forward", "loss", "gradient", "clipping", "rate", "state", "update")
_MOST_ROWS = 12


class Measure(NamedTuple):
    """How far apart the recordings are in one tensor at one stage of one step."""

    step: int
    """From 1. What the runs start from is step 0."""
    stage: str
    layer: str | None
    """Its name in A, if the tensor belongs to a layer."""
    tensor: str
    error: float
    """The size of the difference over that of the tensor."""
    limit: float
    """The largest error that rounding accounts for."""

    @property
    def differs(self) -> bool:
        return not self.error <= self.limit


@dataclass(frozen=True)
class Diff:
    """The comparison of two recordings. Print it for a short table."""

    first: Measure | None
    """Where the recordings first differ by more than rounding, or None if they agree."""
    cause: str | None
    """Why, if the recorded tensors bear out an explanation."""
    notes: tuple[str, ...]
    measures: tuple[Measure, ...]
    """Every comparison, in the order of training."""
    names: dict[str, str]
    """The name in B of each layer of A."""
    frameworks: tuple[str, str]

    def __str__(self) -> str:
        rows = [("step", "stage", "tensor", "error", "limit", "")]
        for x in self._summary():
            numbers, mark = (f"{x.error:.1e}", f"{x.limit:.1e}"), "differs" * x.differs
            rows.append((str(x.step), x.stage, printable(x.tensor), *numbers, mark))
        lines = aligned(rows)
        lines += ["", self._verdict(), *[f"Likely cause: {self.cause}"] * bool(self.cause)]
        notes = f"\n\nNotes:{bullets([*map(printable, self.notes)])}" if self.notes else ""
        return "\n".join(map(printable, lines)) + notes

    def __repr__(self) -> str:
        return f"<Diff: {printable(self._verdict())}>"

    def write_page(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page with the error by layer and step."""
        from agnostic.port._diff._page import page
        from agnostic.snapshot._internal import atomic_write

        with atomic_write(path, "wb") as file:
            file.write(page(self).encode())

    def _verdict(self) -> str:
        if (x := self.first) is None:
            steps = self.measures[-1].step
            return f"The recordings agree up to rounding over {steps} step{'s' * (steps != 1)}."
        when = f"in step {x.step}, at stage {x.stage}" if x.step else "before the first step"
        other = self.names.get(x.layer) if x.layer is not None else None
        there = f" (layer {other!r} of B)" if other not in (None, x.layer) else ""
        return f"The recordings first differ {when}: {x.tensor}{there}."

    def _summary(self) -> list[Measure]:
        """A tensor for each stage of the step that differs, and for each step before it."""
        last = self.first.step if self.first else self.measures[-1].step
        groups: dict[tuple[int, str], list[Measure]] = {}
        for x in self.measures:
            if x.step <= last:
                detailed = self.first is not None and x.step == last
                groups.setdefault((x.step, x.stage * detailed), []).append(x)
        return [telling(group) for group in groups.values()][-_MOST_ROWS:]


def telling(measures: list[Measure]) -> Measure:
    """The first that differs, or else the one nearest to its limit."""
    nearest = max(measures, key=lambda x: x.error / x.limit)
    return next((x for x in measures if x.differs), nearest)
