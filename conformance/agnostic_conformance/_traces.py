"""The stored traces: one JSON file for each area, with one line for each path of a case."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from agnostic_conformance._case import Broken, Case
from agnostic_conformance._compare import FLOAT32_CAP, FLOAT64_TOLERANCE, Step

FOLDER = Path(__file__).with_name("traces")


@dataclass(frozen=True)
class Trace:
    """What a case must give."""

    steps: list[Step]
    tolerance: float
    """For float32."""
    source: str
    """What computed the values, and which oracle checked them."""

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance <= FLOAT32_CAP:
            raise Broken(f"A tolerance must be from 0 to {FLOAT32_CAP}, not {self.tolerance}.")

    def tolerance_for(self, dtype: str) -> float:
        return self.tolerance if dtype == "float32" else min(self.tolerance, FLOAT64_TOLERANCE)


def trace_of(case: Case) -> Trace:
    trace = read(FOLDER / f"{case.area}.json").get(case.name)
    if trace is None:
        raise Broken("No trace is stored for this case. Reinstall agnostic-train.")
    return trace


@cache
def read(file: Path) -> dict[str, Trace]:
    """The traces in `file` by case."""
    traces = {}
    for name, stored in (json.loads(file.read_bytes()) if file.exists() else {}).items():
        rows = zip(*stored["values"].values(), strict=True)
        steps: list[Step] = [dict(zip(stored["values"], row, strict=True)) for row in rows]
        traces[name] = Trace(steps, stored["tolerance"], stored["source"])
    return traces


def write(file: Path, traces: Mapping[str, Trace]) -> None:
    """Replace `file`. Every step of a trace must have the same paths."""
    blocks = []
    for name, trace in traces.items():
        lines = [f"  {json.dumps(path)}: {_column(trace, path)}" for path in trace.steps[0]]
        head = f'"tolerance": {trace.tolerance!r}, "source": {json.dumps(trace.source)}'
        blocks.append(f'{json.dumps(name)}: {{{head}, "values": {{\n' + ",\n".join(lines) + "\n}}")
    file.write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="ascii")
    read.cache_clear()


def _column(trace: Trace, path: str) -> str:
    """The values at `path`, one for each step. Unless they are exact, 12 digits are enough."""
    text = json.dumps([np.asarray(step[path]).tolist() for step in trace.steps])
    values = json.loads(
        text, parse_float=lambda x: float(f"{float(x):.12g}" if trace.tolerance else x)
    )
    return json.dumps(values, separators=(",", ":"))
