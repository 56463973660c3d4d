"""The page: the verdict, and the error by layer and step. It has no script and loads nothing."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable
from importlib import resources

from agnostic._text import printable
from agnostic.port._diff._result import STAGES, Diff, Measure, telling

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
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


def page(diff: Diff) -> str:
    """The whole document."""
    a, b = (_text(_FRAMEWORKS.get(x, x)) for x in diff.frameworks)
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    stages = _table(diff, "Stage", {x: [m for m in diff.measures if m.stage == x] for x in STAGES})
    notes = "".join(f"<li>{_text(note)}</li>" for note in diff.notes)
    shades = "".join(f'<i class="off{n + 1}"></i>' for n in range(_SHADES))
    maps = "".join(_map(diff, title, *about) for title, about in _MAPS.items())
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>Port diff: {a} and {b}</title><style>{style}</style></head><body><main>
<p class="kicker">Port diff · A is {a}, B is {b}</p>{_headline(diff)}
<div class="maps"><section><h2>Stages</h2><p class="note">Each cell is the relative error of one
tensor: the first beyond its limit, or else the nearest to it. Point at a cell for its name.</p>
{stages}<p class="legend"><i class="same"></i>within rounding
{shades}over 1, 10, 100 and 1,000 times the limit
<i class="first"></i>first difference</p></section>{maps}</div>
{f"<section><h2>Notes</h2><ul>{notes}</ul></section>" if notes else ""}
</main></body></html>
"""


def _headline(diff: Diff) -> str:
    if (first := diff.first) is None:
        return f"<h1>No divergence</h1><p>{_text(diff._verdict())}</p>"
    when = f"in step {first.step}" if first.step else "from the start"
    cause = f"<b>Likely cause:</b> {_text(diff.cause)}" if diff.cause else "No known cause fits."
    return (
        f"<h1>The runs differ {when}</h1><p>{_text(diff._verdict())} The error is "
        f'{first.error:.1e}, where rounding allows {first.limit:.1e}.</p><p id="cause">{cause}</p>'
    )


def _map(diff: Diff, title: str, stages: tuple[str, ...], about: str) -> str:
    rows: dict[str, list[Measure]] = {name: [] for name in diff.names}
    for x in diff.measures:
        if x.stage in stages and x.layer is not None:
            rows[x.layer].append(x)
    if not any(rows.values()):
        return ""
    table = _table(diff, "Layer", rows)
    return f'<section><h2>{title}</h2><p class="note">{about}</p>{table}</section>'


def _table(diff: Diff, heading: str, rows: dict[str, list[Measure]]) -> str:
    steps = sorted({x.step for row in rows.values() for x in row})
    head = "".join(f"<th>{f'Step {step}' if step else 'Start'}</th>" for step in steps)
    body = []
    for name, measures in rows.items():
        other = diff.names[name] if heading == "Layer" else name
        label = _text(name or "(the model)") + f"<small>{_text(other)}</small>" * (other != name)
        cells = [_cell(diff, (x for x in measures if x.step == step)) for step in steps]
        body += [f'<tr><th scope="row">{label}</th>{"".join(cells)}</tr>'] * bool(measures)
    return (
        f'<div class="card"><table><tr><th>{heading}</th>{head}</tr>{"".join(body)}</table></div>'
    )


def _cell(diff: Diff, measures: Iterable[Measure]) -> str:
    if not (given := list(measures)):
        return "<td></td>"
    x = diff.first if diff.first is not None and diff.first in given else telling(given)
    times = x.error / x.limit if math.isfinite(x.error) else 10.0**_SHADES
    shade = f"off{min(_SHADES, math.ceil(math.log10(times)))}" if x.differs else "same"
    about = _text(f"{x.stage}: {x.tensor}, limit {x.limit:.1e}")
    shown = f"{x.error:.1e}" if x.error else "0"
    return f'<td class="{shade}{" first" * (x is diff.first)}" title="{about}">{shown}</td>'


def _text(text: str) -> str:
    return html.escape(printable(text))
