"""Reading optax's transformations and schedules, which keep their settings only in closures."""

from __future__ import annotations

import contextlib
import itertools
import operator
from typing import Any

from agnostic.errors import OptimError
from agnostic.optim import Schedule, schedules
from agnostic.port._internal import number


def opened(function: Any) -> tuple[str, dict[str, Any]]:
    """The name of the function of optax, or of ours, that made `function`, and its variables."""
    maker = getattr(function, "__qualname__", type(function).__name__).partition(".")[0]
    if str(getattr(function, "__module__", "")).partition(".")[0] not in ("optax", "agnostic_jax"):
        return f"{maker} (not one of optax)", {}
    variables = {}
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    for name, cell in zip(names, getattr(function, "__closure__", None) or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that was never assigned
            variables[name] = cell.cell_contents
    return maker, variables


def formula(schedule: Any) -> Any:
    """Our schedule for one of optax, or None. The caller checks it against the real rates."""
    if isinstance(schedule, Schedule):
        return schedule
    try:
        return _formula(*opened(schedule))
    except (OptimError, KeyError):  # settings that our schedules do not take
        return None


def _formula(maker: str, s: dict[str, Any]) -> Any:
    if maker == "join_schedules":
        parts = tuple(formula(part) for part in s["schedules"])
        return schedules.Joined(parts, tuple(map(int, s["boundaries"])), like="optax")
    lr = number(s["value" if maker == "constant_schedule" else "init_value"])
    if len(s) == 1:  # what optax makes of a schedule without length, too
        return schedules.Constant(lr)
    if maker == "cosine_decay_schedule" and s["exponent"] == 1:
        return schedules.Cosine(lr, int(s["decay_steps"]), s["alpha"] * lr, like="optax")
    if maker == "piecewise_constant_schedule":
        drops, scales = zip(*sorted((s["boundaries_and_scales"] or {0: 1}).items()), strict=True)
        rates = tuple(itertools.accumulate(scales, operator.mul, initial=lr))
        return schedules.Joined(rates, tuple(map(int, drops)), like="optax")
    steps, begin, final = int(s["transition_steps"]), int(s["transition_begin"]), s["end_value"]
    decay: Schedule
    if maker == "polynomial_schedule":
        decay = schedules.Polynomial(lr, steps, final, power=s["power"], like="optax")
    elif maker == "exponential_decay" and not s["staircase"]:
        decay = schedules.Exponential(lr, s["decay_rate"], steps, final or 0.0, like="optax")
    elif maker == "exponential_decay" and final is None:
        decay = schedules.Step(lr, steps, s["decay_rate"], like="optax")
    else:
        return None
    return schedules.Joined((lr, decay), (begin,), like="optax") if begin else decay
