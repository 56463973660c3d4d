"""Collecting all that is wrong with a port, to say it at once."""

from __future__ import annotations

import sys
import warnings
from dataclasses import dataclass, field

from agnostic._internal import printable
from agnostic.errors import PortError
from agnostic.tree._internal import describe_all

MOST_SHOWN = 40
_INSIDE = ("agnostic.", "agnostic_")


class Remarks:
    """Sentences, each said once with all the places that it is about."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}

    def add(self, text: str, *places: str) -> None:
        self._places.setdefault(text, {}).update(dict.fromkeys(places))

    def extend(self, other: Remarks) -> None:
        for text, places in other._places.items():
            self.add(text, *places)

    def without(self, settled: set[str]) -> Remarks:
        """Those that are about any other place."""
        left = Remarks()
        for text, places in self._places.items():
            if others := [x for x in places if x not in settled]:
                left.add(text, *others)
        return left

    def lines(self) -> list[str]:
        return [
            printable(f"{describe_all(places, 6)}: {text}" if places else text)
            for text, places in self._places.items()
        ]


@dataclass
class Findings:
    """What a comparison of a run with its target has turned up."""

    problems: Remarks = field(default_factory=Remarks)
    """Reasons why the run cannot be moved."""
    inexact: Remarks = field(default_factory=Remarks)
    """Reasons why training would go on differently, which the caller may accept."""
    notes: Remarks = field(default_factory=Remarks)
    """Differences to report."""

    def report(self) -> None:
        """Warn, in the name of the user's own line, of the notes and of what was accepted."""
        if lines := [*self.inexact.lines(), *self.notes.lines()]:
            frame, level = sys._getframe(), 1
            while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INSIDE):
                frame, level = frame.f_back, level + 1
            warnings.warn(f"The port may behave differently:{bullets(lines)}", stacklevel=level)


def bullets(lines: list[str]) -> str:
    """`lines` as a list, cut off if it is long."""
    more = [f"and {len(lines) - MOST_SHOWN} more"] if len(lines) > MOST_SHOWN else []
    return "".join(f"\n- {line}" for line in [*lines[:MOST_SHOWN], *more])


def refusal(heading: str, problems: list[str], ending: str = "") -> PortError:
    """The error that lists `problems`."""
    error = PortError(heading + bullets(problems) + (f"\n{ending}" if ending else ""))
    error.problems = tuple(problems)
    return error
