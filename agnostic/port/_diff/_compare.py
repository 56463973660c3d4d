"""Walking two recordings in the order of training."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from agnostic.errors import PortError
from agnostic.port._diff._causes import cause_of
from agnostic.port._diff._causes._optimizer import rule_differences
from agnostic.port._diff._evidence import Evidence
from agnostic.port._diff._numbers import GROSS, rms, spacing, wide
from agnostic.port._diff._padding import differs_where_kept, only_in_padding
from agnostic.port._diff._pairs import Alignment
from agnostic.port._diff._recording import RecordedStep, read_recording
from agnostic.port._diff._result import Diff, Measure
from agnostic.port._diff._stages import measure_start, measure_step
from agnostic.port._findings import Remarks

TOLERANCE = 1e-5
_AMPLIFIED = 10
"""How much a model may amplify a difference of its weights."""
_BLUNT = 1e-2
_RESULTS = ("loss", "gradient")


def diff(
    a: Any, b: Any, *, names: dict[str, str] | None = None, tolerance: float | None = None
) -> Diff:
    """Find the first step, stage and tensor in which two recordings differ by more than rounding.

    `a` and `b` are the files that two recorders wrote, or their loaded trees. `names` maps the
    layers of `a` to those of `b`, as in `import_run`. `tolerance` is the relative error that
    rounding may leave in a layer's output: 1e-5, or more in half precision.
    """
    if tolerance is not None and not (isinstance(tolerance, float) and 0 < tolerance < 1):
        raise PortError(f"tolerance must be a number between 0 and 1, but got {tolerance!r}.")
    ours, theirs = read_recording(a, "A"), read_recording(b, "B")
    with np.errstate(all="ignore"):  # a run that blows up is worth comparing too
        return _compare(ours, theirs, Alignment(ours[0], theirs[0], names), tolerance)


def _compare(
    a: list[RecordedStep], b: list[RecordedStep], alignment: Alignment, tolerance: float | None
) -> Diff:
    tolerance = tolerance or max(TOLERANCE, 4 * _coarsest(a[0]), 4 * _coarsest(b[0]))
    notes, measures = Remarks(), list[Measure]()
    first, cause, drift, offset, idle = None, None, 0.0, 0.0, set[str]()
    for step in range(1, min(len(a), len(b)) + 1):
        seen = Evidence(a, b, step, alignment, tolerance)
        if first is None:  # after that, the distance between the weights is not from rounding
            drift, offset = _drift(seen, idle) if step > 1 else (0.0, 0.0)
            idle |= seen.idle
        seen.limit, seen.offset = tolerance + _AMPLIFIED * drift, _AMPLIFIED * offset
        found = _without_rearrangements(_without_padding(measure_step(seen), seen, notes), notes)
        found = [*measure_start(seen), *found] if step == 1 else found
        measures += found
        if first is None:
            first = next((x for x in found if x.differs), None)
            cause = cause_of(first, seen) if first else None
            _note_step(seen, notes, settled=first is not None)
    if len(a) != len(b):
        notes.add(f"A has {len(a)} steps and B {len(b)}. Those that both have were compared.")
    if alignment.proposed:
        notes.add(f"Layers were matched as names={alignment.proposed}.")
    pairs = {name: other.name for name, (_, other) in alignment.layers.items()}
    frameworks = a[0].before.model.framework, b[0].before.model.framework
    return Diff(first, cause, tuple(notes.lines()), tuple(measures), pairs, frameworks)


def _coarsest(step: RecordedStep) -> float:
    outputs = [x.output for x in step.layers.values() if x.output is not None]
    return max(map(spacing, [*outputs, *[x.value for x in step.before.held.values()]]))


def _drift(seen: Evidence, idle: set[str]) -> tuple[float, float]:
    """How far rounding has moved the weights apart.

    That is the largest relative distance in any layer, and apart from it the largest absolute one
    in the `idle` tensors, which the loss does not depend on.
    """
    sums: dict[str, np.ndarray] = {}
    offset = 0.0
    for pair, a, b in seen.parameters:
        apart = wide(a.before.value) - wide(b.before.value)
        if pair.name in idle:
            offset = max(offset, float(np.abs(apart).max(initial=0)))
        else:
            squares = np.array([rms(apart), rms(a.before.value)]) ** 2 * apart.size
            sums[pair.layer] = sums.get(pair.layer, 0) + squares
    return max((math.sqrt(x / size) for x, size in sums.values() if size), default=0.0), offset


def _without_padding(measures: list[Measure], seen: Evidence, notes: Remarks) -> list[Measure]:
    """Leave out what attention makes of padding, if that has no effect or hides a real mistake."""
    signals = {x.name: x for x in seen.signals}
    apart = {x: signals.get(x.tensor) for x in measures if x.stage == "forward" and x.differs}
    first = next(iter(apart.values()), None)
    if first is None or first.end != "input" or not (padding := only_in_padding(first, seen)):
        return measures
    real = {x: differs_where_kept(y, padding[1], x.limit) for x, y in apart.items() if y}
    if not any(real.values()) and any(x.differs for x in measures if x.stage in _RESULTS):
        return measures
    confined = [x for x, differs in real.items() if differs is False]
    notes.add("differs only at padded positions.", *[x.tensor for x in confined])
    return [x for x in measures if x not in confined]


def _without_rearrangements(measures: list[Measure], notes: Remarks) -> list[Measure]:
    """Leave out gross differences that have no effect: two ways of writing one computation."""
    early = [x for x in measures if x.stage in ("batch", "forward") and x.differs]
    gross = {x for x in early if x.error > min(GROSS * x.limit, 0.5)}
    results = [x for x in measures if x.stage in _RESULTS]
    if len(results) < 2 or len(gross) < len(early) or any(x.differs for x in results):
        outputs = {x.layer for x in measures if x.tensor.endswith("output") and not x.differs}
        gross = {x for x in gross if x.layer is not None and x.layer in outputs}
    if gross:
        names = [x.tensor for x in early if x in gross]
        notes.add("differs, but what is computed from it agrees.", *names)
    return [x for x in measures if x not in gross]


def _note_step(seen: Evidence, notes: Remarks, *, settled: bool) -> None:
    """Tell of what could not be compared, and of differences that may show later."""
    if seen.limit > max(_BLUNT, 2 * seen.tolerance):
        notes.add(
            "In the later steps, rounding has moved the weights so far apart that only large "
            "differences show in the forward pass, the loss and the gradients."
        )
    if not (settled or np.isfinite(wide(seen.a.loss))):
        notes.add("Both recordings have a loss that is not finite.")
    if seen.step > 1:
        return
    for name in seen.alignment.layers:
        for text in seen.settings(name).values():
            notes.add(f"{text}.", name)
    for pair, a, b in seen.parameters:
        if a.after.rule and b.after.rule and a.moving == b.moving:
            for text in rule_differences(a.after.rule, b.after.rule, steady=seen.is_steady(pair)):
                notes.add(f"In the optimizer, {text}.")
    for label, step in (("A", seen.a), ("B", seen.b)):
        parts = {
            "layer outputs": step.layers,
            "gradients": step.gradients,
            "optimizer": step.after.optimizer,
        }
        if missing := [name for name, x in parts.items() if not x]:
            notes.add(f"{label} was recorded without its {' and '.join(missing)}.")
