"""Taking a recorded step again, with a rule of our choice, in float64."""

from __future__ import annotations

import numpy as np

from agnostic.optim import Rule
from agnostic.port._diff._numbers import gap, spacing, wide
from agnostic.port._diff._pairs import Course, Moment
from agnostic.port._traits import converted, shares_state

CHANGE = ""
"""Among the slots of a result, the name for the change of the tensor itself."""
Result = dict[str, np.ndarray]


def state_as(moment: Moment, rule: Rule) -> Result:
    """The state of a tensor as `rule` would hold it. A slot not yet made has its first value."""
    own = moment.rule
    if own is None or not shares_state(own, rule):
        return {}
    state = moment.state or own.init({"p": wide(moment.value)})["leaves"]["p"]
    state = {name: wide(x) for name, x in state.items() if name in own._leaf_slots("")}
    state = converted(state, own, rule, moment.steps, (rate(own), rate(rule)))
    return {name: x for name, x in state.items() if name != "step"}


def rate(rule: Rule | None) -> float:
    """The learning rate, which in a recording is a number."""
    return float(getattr(rule, "lr", 0.0))


def observed(course: Course, rule: Rule | None) -> Result:
    """The recorded result of a step, in the terms of `rule`."""
    return {**(state_as(course.after, rule) if rule else {}), CHANGE: course.change}


def predicted(course: Course, rule: Rule, nudge: float = 0.0) -> Result:
    """What `rule` makes of the recorded tensor, state and gradient, the last plus `nudge`."""
    p = wide(course.before.value)
    state, held = rule.init({"p": p}), course.before.rule
    slots = state["leaves"]["p"]
    # A buffer that holds the rate holds that of the step before.
    earlier = rule.replace(lr=rate(held)) if rate(held) and rate(rule) else rule
    slots.update({k: x for k, x in state_as(course.before, earlier).items() if k in slots})
    slots["step"] = np.asarray(course.before.steps, np.int32)
    g = None if course.applied is None else wide(wide(course.applied) + nudge)
    params, state = rule.update({"p": p}, {"p": g}, state)
    return {**state["leaves"]["p"], CHANGE: params["p"] - p}


def slack(course: Course, rule: Rule, noise: float) -> Result:
    """How far rounding can move each entry of a result, if it moves the gradient by `noise`.

    Adam turns a gradient that is nothing but rounding into a full step of either sign.
    """
    middle, low, high = (predicted(course, rule, x) for x in (0.0, -noise, noise))
    found = {k: 2 * (np.abs(low[k] - x) + np.abs(high[k] - x)) for k, x in middle.items()}
    return {**found, CHANGE: found[CHANGE] + storage(course)}


def storage(course: Course) -> np.ndarray:
    """How far storing the tensor in its dtype can move its change."""
    return 2 * spacing(course.after.value) * np.abs(wide(course.after.value))


def misfit(course: Course, rule: Rule, noise: float) -> float:
    """How far the recorded step is from the one that `rule` takes."""
    seen, expected = observed(course, rule), predicted(course, rule)
    free = slack(course, rule, noise)
    return max(gap(x, expected[k], slack=free[k]) for k, x in seen.items() if k in expected)
