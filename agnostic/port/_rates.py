"""Learning rates to come. Schedules are compared by their values, whatever they are made of."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from agnostic.backend._internal import backend_of, device_near, is_array
from agnostic.optim import Adafactor, Muon, Rule, Schedule
from agnostic.optim._internal import innermost
from agnostic.optim.schedules import Cosine, Joined, OneCycle, ReduceOnPlateau, Warmup
from agnostic.port._matrices import matrix_axes, muons_adam
from agnostic.port._model import Spec
from agnostic.port._optimizer import Group, number, settings_of

COMPARED = 200_000
"""How many steps ahead two formulas are compared."""
SAMPLED = 10_000
"""How many steps ahead a schedule is followed if its formula is not known."""
_CHECKED = 32


@dataclasses.dataclass(frozen=True, eq=False)
class ListedRates:
    """The `lr` of a schedule that is known only by its `rates` after `start` steps."""

    rates: np.ndarray
    start: int

    def __call__(self, count: Any) -> Any:
        backend = backend_of(count := count if is_array(count) else np.asarray(count))
        xp, step = backend.xp, backend.wrap(count)
        at = xp.reshape(xp.clip(step - self.start, 0, len(self.rates) - 1), (1,))
        table = xp.asarray(self.rates.tolist(), dtype=xp.float32, device=device_near(step))
        rate = xp.take(table, at)[0]
        return rate if backend.is_wrapped(count) else backend.unwrap(rate)

    def __repr__(self) -> str:
        return f"<{len(self.rates):,} rates from step {self.start:,}>"


def rate_of(group: Group) -> Any:
    """The `lr` of a group's rule: a number, a schedule, a function, or None if it has none."""
    return getattr(innermost(group.rule), "lr", None)


def has_formula(group: Group) -> bool:
    """Whether the rule's own `lr` gives the rates of the framework."""
    if group.sample is None:
        return isinstance(rate_of(group), Schedule) or not callable(rate_of(group))
    if not isinstance(rate_of(group), Schedule):
        return False
    seen = group.sample(group.count or 0, _CHECKED)
    return _first_gap(seen, _formula(group, len(seen))) is None


def upcoming(group: Group) -> np.ndarray:
    """The rates of the next steps, as far as they are known or mean anything."""
    start = group.count or 0
    if has_formula(group):
        left = _end(rate_of(group)) - start
        return _formula(group, int(min(left + 1, COMPARED)) if left >= 0 else COMPARED)
    if group.sample is not None:
        return np.asarray(group.sample(start, SAMPLED), np.float64)
    if isinstance(listed := rate_of(group), ListedRates):
        return listed.rates[min(max(start - listed.start, 0), len(listed.rates) - 1) :]
    return np.array([number(rate_of(group)(np.int32(t))) for t in range(start, start + SAMPLED)])


def _formula(group: Group, length: int) -> np.ndarray:
    lr = rate_of(group)
    if not isinstance(lr, Schedule):
        return np.broadcast_to(0.0 if lr is None else number(lr), length)
    steps = np.arange(length, dtype=np.float64) + (group.count or 0)
    with np.errstate(all="ignore"):
        return lr._at(np, steps, {**lr._slots(), **group.shared})


def _end(lr: Any) -> float:
    """The last step of a schedule that PyTorch lets rise again or fail, where others stay."""
    if isinstance(lr, Joined):
        return lr._starts()[-1] + _end(lr.schedules[-1])
    if isinstance(lr, Warmup):
        return lr.steps + _end(lr.lr)
    if isinstance(lr, Cosine | OneCycle) and lr.like == "torch":
        return lr.steps - isinstance(lr, OneCycle)
    return math.inf


def _first_gap(a: np.ndarray, b: np.ndarray) -> int | None:
    """Where two sequences first differ by more than a float32 evaluation can."""
    length = min(len(a), len(b))
    a, b = a[:length], b[:length]
    with np.errstate(all="ignore"):
        floor = 3e-7 * np.maximum.accumulate(np.abs(a)) if length else 0.0
        apart = np.abs(a - b) > 2e-5 * np.abs(a) + floor
    return int(np.argmax(apart)) if apart.any() else None


def rate_difference(start: int, ours: np.ndarray, theirs: np.ndarray) -> str | None:
    """How the rates of a target depart from those of the run, if they do."""
    at = _first_gap(ours, theirs)
    if at is None:
        return None
    when = f"after {start + at:,} steps" if at else "of the next step"
    return (
        f"the learning rate {when} is {ours[at]:.6g} in the run and {theirs[at]:.6g} in the target"
    )


def is_steady(rates: np.ndarray) -> bool:
    """Whether the rate stays as it is."""
    return bool(np.all(rates == rates[:1]))


def scaled(lr: Any, factor: float) -> Any:
    """A number or schedule that is `factor` times `lr`."""
    if not isinstance(lr, Schedule):
        return (lambda count: lr(count) * factor) if callable(lr) else lr * factor
    settings = settings_of(lr)
    changes: dict[str, Any] = {
        x: scaled(settings[x], factor) for x in ("lr", "final_lr", "min_lr") if x in settings
    }
    if isinstance(lr, Joined):
        changes["schedules"] = tuple(scaled(part, factor) for part in lr.schedules)
    return dataclasses.replace(lr, **changes)


def sped_up(rule: Rule, factor: float) -> Rule:
    """`rule` with steps `factor` times as long, and the same decay, which must be decoupled."""
    core = innermost(rule)
    if factor == 1:
        return rule
    decay = core.weight_decay / factor if factor else 0.0
    return rule.replace(lr=scaled(core.lr, factor), weight_decay=decay)


def at_rate(group: Group, factor: float) -> Group:
    """`group` with its rule `sped_up`."""
    given = group.sample
    sample = given and (lambda start, length: given(start, length) * factor)
    return dataclasses.replace(group, rule=sped_up(group.rule, factor), sample=sample)


def by_shape(groups: dict[str, Group], tensors: dict[str, Spec]) -> dict[str, Group]:
    """The groups of `tensors`. What a Muon leaves to Adam gets a group with that Adam."""
    adams = {}
    for group in set(groups.values()):
        if type(core := innermost(group.rule)) is Muon:
            adam = dataclasses.replace(group, rule=muons_adam(group.rule))
            adams[group] = at_rate(adam, core.adam_lr_ratio)
            if core.like != "keras":  # which decays at the rate before the ratio
                adams[group].rule = adams[group].rule.replace(weight_decay=core.adam_weight_decay)
    return {
        name: group if matrix_axes(group.rule, tensors[name].shape) else adams.get(group, group)
        for name, group in groups.items()
        if name in tensors
    }


def capped(rule: Rule, rates: np.ndarray, start: int) -> np.ndarray:
    """`rates` as the steps after `start` have them: Adafactor may hold them below 1 / √step."""
    core = innermost(rule)
    if type(core) is not Adafactor or core.like == "optax":
        return rates
    return np.minimum(rates, np.arange(start + 1, start + 1 + len(rates)) ** -0.5)


def placed(target: Group, source: Group) -> Group:
    """`target` at the position of `source`, with the shared state that both have."""
    shared = {name: x for name, x in source.shared.items() if name in target.rule._shared_slots()}
    ours, theirs = rate_of(source), rate_of(target)
    if isinstance(ours, ReduceOnPlateau) and isinstance(theirs, ReduceOnPlateau):
        # PyTorch forgets the first rate, so only the product means anything.
        shared["plateau_scale"] = np.asarray(
            shared.get("plateau_scale", 1.0) * (ours.lr / theirs.lr)
        )
    return dataclasses.replace(target, count=source.count, shared=shared)
