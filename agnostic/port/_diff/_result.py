"""The result of a comparison, as data, as text, and as a page without scripts."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from agnostic._internal import Markup, aligned, document, printable, tag
from agnostic.port._findings import bullets
from agnostic.snapshot._internal import atomic_write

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


_FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "keras": "Keras"}
_MAPS = {
    "Forward pass": (("forward",), "Each layer's input and output, in the order of A's calls."),
    "Gradients": (("gradient", "clipping"), "A fault spreads from a layer to those above it here."),
    "Updates": (
        ("start", "rate", "state", "update"),
        "The first weights, then what each step did.",
    ),
}
_SHADES = 4
_STAGES_NOTE = (
    "Each cell is the relative error of one tensor: the first beyond its limit, or else the "
    "nearest to it. Point at a cell for its name."
)


def page(diff: Diff) -> str:
    """The whole document."""
    a, b = (_FRAMEWORKS.get(x, x) for x in diff.frameworks)
    stages = _table(diff, "Stage", {x: [m for m in diff.measures if m.stage == x] for x in STAGES})
    key = [tag("i", class_="same"), "within rounding "]
    key += [tag("i", class_=f"off{n + 1}") for n in range(_SHADES)]
    key += ["over 1, 10, 100 and 1,000 times the limit ", tag("i", class_="first")]
    legend = tag("p", *key, "first difference", class_="legend")
    maps = [_map(diff, title, *about) for title, about in _MAPS.items()]
    notes = tag("ul", *(tag("li", note) for note in diff.notes))
    return document(
        f"Port diff: {a} and {b}",
        resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"),
        tag("p", f"Port diff · A is {a}, B is {b}", class_="kicker"),
        *_headline(diff),
        tag("div", _section("Stages", _STAGES_NOTE, stages, legend), *maps, class_="maps"),
        tag("section", tag("h2", "Notes"), notes) if diff.notes else "",
    )


def _headline(diff: Diff) -> list[Markup]:
    if (first := diff.first) is None:
        return [tag("h1", "No divergence"), tag("p", diff._verdict())]
    when = f"in step {first.step}" if first.step else "from the start"
    error = f" The error is {first.error:.1e}, where rounding allows {first.limit:.1e}."
    cause = [tag("b", "Likely cause:"), " ", diff.cause] if diff.cause else ["No known cause fits."]
    title = tag("h1", f"The runs differ {when}")
    return [title, tag("p", diff._verdict(), error), tag("p", *cause, id="cause")]


def _section(title: str, note: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), tag("p", note, class_="note"), *content)


def _map(diff: Diff, title: str, stages: tuple[str, ...], about: str) -> str:
    rows: dict[str, list[Measure]] = {name: [] for name in diff.names}
    for x in diff.measures:
        if x.stage in stages and x.layer is not None:
            rows[x.layer].append(x)
    return _section(title, about, _table(diff, "Layer", rows)) if any(rows.values()) else ""


def _table(diff: Diff, heading: str, rows: dict[str, list[Measure]]) -> Markup:
    steps = sorted({x.step for row in rows.values() for x in row})
    titles = [heading, *(f"Step {step}" if step else "Start" for step in steps)]
    lines = [tag("tr", *(tag("th", title) for title in titles))]
    for name, measures in rows.items():
        other = diff.names[name] if heading == "Layer" else name
        alias = tag("small", other) if other != name else ""
        cells = [_cell(diff, [x for x in measures if x.step == step]) for step in steps]
        if measures:
            lines.append(tag("tr", tag("th", name or "(the model)", alias, scope="row"), *cells))
    return tag("div", tag("table", *lines), class_="card")


def _cell(diff: Diff, measures: list[Measure]) -> Markup:
    if not measures:
        return tag("td")
    x = diff.first if diff.first is not None and diff.first in measures else telling(measures)
    times = x.error / x.limit if math.isfinite(x.error) else 10.0**_SHADES
    shade = f"off{min(_SHADES, math.ceil(math.log10(times)))}" if x.differs else "same"
    about = f"{x.stage}: {x.tensor}, limit {x.limit:.1e}"
    shown = f"{x.error:.1e}" if x.error else "0"
    return tag("td", shown, class_=shade + " first" * (x is diff.first), title=about)
