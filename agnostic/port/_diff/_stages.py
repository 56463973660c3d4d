"""Comparing two runs stage by stage, up to a recorded step that is taken again in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from agnostic.optim import Rule
from agnostic.port._diff._evidence import BACKWARD, Evidence
from agnostic.port._diff._numbers import arranged, gap, rms, spacing, wide
from agnostic.port._diff._pairs import Course, Matched, Moment, Pair, Signal
from agnostic.port._diff._result import Measure
from agnostic.port._traits import converted, counts_steps, shares_state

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


MODEL_OUTPUT = "the model's output"
_OPTIMIZER = 1e-4
"""The least limit for an optimizer: optax and Keras form 1 − β₂ in float32, whatever the dtype."""


def measure_start(seen: Evidence) -> Iterator[Measure]:
    """The weights and the optimizer's state before the first step."""
    for pair, a, b in seen.tensors:
        error = gap(a.before.value, b.before.value)
        yield Measure(0, "start", pair.layer, pair.name, error, seen.tolerance)
    for pair, a, b in seen.parameters:
        if (rule := a.before.rule) and (theirs := state_as(b.before, rule)):
            slots = {k: (x, theirs[k]) for k, x in state_as(a.before, rule).items() if k in theirs}
            errors = {name: gap(*both) for name, both in slots.items()}
            if counts_steps(rule):
                errors["step"] = gap(a.before.steps, b.before.steps)
            for name, error in errors.items():
                yield Measure(0, "start", pair.layer, f"{pair.name}.{name}", error, _limit(seen))


def measure_step(seen: Evidence) -> list[Measure]:
    """All stages of one step."""
    loss = gap(seen.a.loss, seen.b.loss)
    found = [*_batch(seen), *_forward(seen)]
    if loss > seen.limit and (both := model_outputs(seen)):  # a softmax may be on either side
        found.append(Measure(seen.step, "forward", None, MODEL_OUTPUT, gap(*both), seen.limit))
    limit = BACKWARD * seen.limit + _kinks(seen)
    gradients = list(_gradients(seen, limit))
    # A loss near zero is a difference of larger numbers, and then the gradients say more.
    cancels = gradients and not any(x.differs for x in gradients)
    loss = gap(seen.a.loss, seen.b.loss, floor=1.0) if cancels else loss
    found += [Measure(seen.step, "loss", None, "loss", loss, seen.limit), *gradients]
    updates = [x for matched in seen.parameters for x in _update(seen, matched, limit)]
    updates.sort(key=lambda x: x.stage == "update")
    return [*found, *_clipping(seen, limit), *_rates(seen), *updates, *_buffers(seen)]


def model_outputs(seen: Evidence) -> tuple[np.ndarray, np.ndarray] | None:
    """What the two models returned, if that can be compared."""
    a, b = seen.a.output, seen.b.output
    return None if a is None or b is None or (b := arranged(b, a)) is None else (a, b)


def batch_pairs(seen: Evidence) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each array of A's batch with the nearest of B's, since loops pass them in any order."""
    options = [
        (gap(x, fitted), i, j, fitted)
        for i, x in enumerate(seen.a.batch)
        for j, y in enumerate(seen.b.batch)
        if (fitted := arranged(y, x)) is not None
    ]
    chosen: dict[int, np.ndarray] = {}
    taken = set()
    for _, i, j, fitted in sorted(options, key=lambda x: x[:3]):
        if i not in chosen and j not in taken:
            chosen[i] = fitted
            taken.add(j)
    return {f"batch[{i}]": (seen.a.batch[i], chosen[i]) for i in sorted(chosen)}


def _limit(seen: Evidence) -> float:
    return max(BACKWARD * seen.tolerance, _OPTIMIZER)


def _batch(seen: Evidence) -> Iterator[Measure]:
    for name, both in batch_pairs(seen).items():
        yield Measure(seen.step, "batch", None, name, gap(*both), seen.tolerance)


def _forward(seen: Evidence) -> Iterator[Measure]:
    for x in seen.signals:
        error = gap(x.a, _unshifted(seen, x))
        yield Measure(seen.step, "forward", x.layer, x.name, error, seen.limit)
        if x.layer in seen.misshapen:
            name = x._replace(end="output").name
            yield Measure(seen.step, "forward", x.layer, name, math.inf, seen.limit)


def _unshifted(seen: Evidence, x: Signal) -> np.ndarray:
    """B's signal without the shift of each channel that idle biases account for."""
    if not seen.offset:
        return x.b
    layer = seen.alignment.layers[x.layer][0]
    split = "heads" in layer.settings and x.a.ndim > 3
    apart = (wide(x.b) - x.a).mean(tuple(range(x.a.ndim - 1 - split)))
    return x.b - np.clip(np.nan_to_num(apart), -seen.offset, seen.offset)


def _kinks(seen: Evidence) -> float:
    """How far gradients may differ because rounding put some entries on either side of a ReLU."""
    share = 0.0
    for x in seen.signals:
        b = _unshifted(seen, x)
        if gap(x.a, b) <= seen.limit:
            positive = x.a > 0  # neither an idle bias nor taking its shift away makes a kink
            share += np.count_nonzero((positive != (x.b > 0)) & (positive != (b > 0))) / b.size
    return 5 * math.sqrt(share)


def _gradients(seen: Evidence, limit: float) -> Iterator[Measure]:
    if not (seen.a.gradients and seen.b.gradients):
        return
    for layer in reversed(seen.alignment.layers):
        for pair, a, b in seen.of_layer(layer).values():
            if pair.parameter and (a.moving or b.moving):
                # A loop may scale its loss and undo that, or average over processes, in between.
                error = min(
                    _gradient_gap(seen, pair, a, x, b, y)
                    for x in (a.gradient, a.received)
                    for y in (b.gradient, b.received)
                )
                yield Measure(seen.step, "gradient", layer, pair.name, error, limit)


def _gradient_gap(
    seen: Evidence, pair: Pair, a: Course, x: np.ndarray | None, b: Course, y: np.ndarray | None
) -> float:
    """The floor is from applied gradients, and so must grow by what clipping took away."""
    unclipped = [
        rms(g) / rms(c.applied) for c, g in ((a, x), (b, y)) if g is not None and rms(c.applied)
    ]
    zeros = np.zeros(a.before.value.shape)
    floor = seen.scales[pair.layer] * min(unclipped, default=1.0)
    return gap(zeros if x is None else x, zeros if y is None else y, floor=floor)


def _clipping(seen: Evidence, limit: float) -> Iterator[Measure]:
    if seen.a.after.optimizer and seen.b.after.optimizer:
        for pair, a, b in seen.parameters:
            known = a.moving and b.moving and a.gradient is not None and b.gradient is not None
            if known and any(gap(x.applied, x.gradient) for x in (a, b)):
                error = gap(a.applied, b.applied, floor=seen.scales[pair.layer])
                yield Measure(seen.step, "clipping", pair.layer, pair.name, error, limit)


def _rates(seen: Evidence) -> Iterator[Measure]:
    for pair, a, b in seen.parameters:
        if a.after.rule and b.after.rule and a.moving == b.moving:
            floor = 1e-2 * max(seen.rates(pair)[0])
            error = gap(rate(a.after.rule), rate(b.after.rule), floor=floor)
            yield Measure(seen.step, "rate", pair.layer, pair.name, error, _OPTIMIZER)


def _update(seen: Evidence, matched: Matched, limit: float) -> Iterator[Measure]:
    """The new state and the change, less what one rule makes of the sides' different inputs."""
    pair, a, b = matched
    rule = a.after.rule if b.after.rule and a.applied is not None else None
    ours, theirs = observed(a, rule), observed(b, rule)
    if rule is None:
        free = {CHANGE: np.where(_is_noisy(seen, matched, limit), np.inf, storage(a))}
    else:
        free, limit = slack(a, rule, seen.noise(pair)), _limit(seen)
        if len(theirs) == len(ours) and b.applied is not None:
            x, y = predicted(a, rule), predicted(b, rule)
            theirs = {k: z - np.nan_to_num(y[k] - x[k]) for k, z in theirs.items() if k in x}
    free[CHANGE] = free[CHANGE] + storage(b)
    for slot in [x for x in ours if x in theirs and x in free]:
        error = gap(ours[slot], theirs[slot], slack=np.nan_to_num(free[slot]))
        stage, name = ("state", f"{pair.name}.{slot}") if slot else ("update", pair.name)
        yield Measure(seen.step, stage, pair.layer, name, error, limit)


def _is_noisy(seen: Evidence, matched: Matched, limit: float) -> np.ndarray:
    """The entries whose step an unknown optimizer may take from rounding alone."""
    pair, a, b = matched
    if a.applied is None or b.applied is None or not (a.moving and b.moving):
        return np.asarray(False)
    return np.abs(wide(a.applied)) * limit < seen.noise(pair) / BACKWARD


def _buffers(seen: Evidence) -> Iterator[Measure]:
    for matched in seen.tensors:
        pair = matched.pair
        if not pair.parameter:
            a, b = _gains(seen, matched)
            free = storage(matched.a) + storage(matched.b)
            free = free + (seen.offset if pair.role == "mean" else 0.0)
            spread = seen.of_layer(pair.layer).get("variance") if pair.role == "mean" else None
            floor = 1e-2 * math.sqrt(rms(spread.a.after.value)) if spread else 0.0
            error = gap(a, b, slack=free, floor=floor)
            yield Measure(seen.step, "update", pair.layer, pair.name, error, BACKWARD * seen.limit)


def _gains(seen: Evidence, matched: Matched) -> list[np.ndarray]:
    """What the step added to a running statistic, as if every variance were the biased one."""
    pair, *courses = matched
    layers = seen.alignment.layers[pair.layer]
    known = [x.settings["momentum"] for x in layers if x.settings.get("momentum")]
    calls = [
        x for s, y in zip((seen.a, seen.b), layers, strict=True) if (x := s.layers.get(y.name))
    ]
    if not (known and calls and any(x.change.any() for x in courses)):
        return [x.change for x in courses]
    kept = (1 - known[0]) ** calls[0].calls
    gains = [wide(x.after.value) - kept * wide(x.before.value) for x in courses]
    if pair.role == "variance" and calls[0].input is not None:
        bias = 1 - gains[0].size / calls[0].input.size
        unbiased = [x.settings.get("running_variance") == "unbiased" for x in layers]
        gains = [x * bias if corrected else x for x, corrected in zip(gains, unbiased, strict=True)]
    return gains
