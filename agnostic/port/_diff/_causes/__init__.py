"""Explanations of a difference. Each is tried on the recorded tensors, and told only if it fits."""

from __future__ import annotations

from agnostic.port._diff._causes import _forward, _inputs, _loss, _optimizer
from agnostic.port._diff._evidence import Evidence
from agnostic.port._diff._result import Measure

_CAUSES = {
    "start": _inputs.of_start,
    "batch": _inputs.of_batch,
    "forward": _forward.of_forward,
    "loss": _loss.of_loss,
    "gradient": _loss.of_gradient,
    "clipping": _loss.of_clipping,
    "rate": _optimizer.of_rate,
    "state": _optimizer.of_update,
    "update": _optimizer.of_update,
}


def cause_of(first: Measure, seen: Evidence) -> str | None:
    """The first explanation that fits, if any does."""
    return next(_CAUSES[first.stage](first, seen), None)
