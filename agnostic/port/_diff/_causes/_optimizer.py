"""Why the same gradients lead to another step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from agnostic.errors import OptimError
from agnostic.optim import Adam, AdamW, Rule
from agnostic.port._diff._evidence import Evidence, in_a_and_b
from agnostic.port._diff._numbers import factor, gap, wide
from agnostic.port._diff._pairs import Matched
from agnostic.port._diff._result import Measure
from agnostic.port._diff._stages import misfit, rate, storage
from agnostic.port._optimizer import settings_of
from agnostic.port._traits import differences

_HEADLINES = {"the eps term": "the place of epsilon", "weight decay": "coupled weight decay"}


def of_rate(first: Measure, seen: Evidence) -> Iterator[str]:
    pair = next(x.pair for x in seen.parameters if x.pair.name == first.tensor)
    a, b = map(np.array, seen.rates(pair))
    told = f"the rate is {a[seen.step - 1]:.6g} in A and {b[seen.step - 1]:.6g} in B"
    for label, ahead, behind in (("A", a[:-1], b[1:]), ("B", b[:-1], a[1:])):
        length = min(len(ahead), len(behind))
        if len(set(ahead[:length])) > 1 and gap(ahead[:length], behind[:length]) <= first.limit:
            yield f"a schedule off by one: {label} is one step ahead, and {told}."
    if len(set(a)) > 1 and len(a) == len(b) and (ratio := factor(a, b, first.limit)):
        yield f"B's schedule is {ratio:.4g} times A's: {told}."
    yield f"{told}."


def of_update(first: Measure, seen: Evidence) -> Iterator[str]:
    name = first.tensor.rpartition(".")[0] if first.stage == "state" else first.tensor
    pair, a, b = matched = next(x for x in seen.tensors if x.pair.name == name)
    moved = bool(a.change.any()), bool(b.change.any())
    if moved[0] != moved[1]:
        why = (
            "it is frozen, or its update is dropped" if pair.parameter else "its update is dropped"
        )
        yield f"it does not change in {'B' if moved[0] else 'A'}: {why}."
    if not pair.parameter:
        yield from _momentum(matched, seen, first.limit)
        return
    ratio = factor(a.change, b.change, first.limit + gap(b.change, b.change + storage(b)))
    if a.moving != b.moving and first.stage == "update":
        yield (
            f"{'A' if a.moving > b.moving else 'B'} trains two recurrent biases where the other "
            "has one, so their sum moves twice as fast. In PyTorch, hold each bias_hh at zero and "
            "frozen."
        )
    if a.after.rule and b.after.rule:
        yield from _rules(matched, a.after.rule, b.after.rule, seen, first.limit)
    if ratio:
        yield f"B's step is {ratio:.4g} times A's."


def _rules(
    matched: Matched, ours: Rule, theirs: Rule, seen: Evidence, limit: float
) -> Iterator[str]:
    """If each side does what its rule says, the settings without which B's step would not fit."""
    pair, a, b = matched
    noise, steady = seen.noise(pair), seen.is_steady(pair)
    for label, course, rule in (("A", a, ours), ("B", b, theirs)):
        if not misfit(course, rule, noise) <= limit:
            if gap(a.change, -b.change, slack=storage(b)) <= limit:
                yield f"{label} steps uphill: its update has the wrong sign."
            yield (
                f"{label}'s step is not what its optimizer makes of the recorded gradient, so the "
                "loop changes the gradient, the state or the weights by other means."
            )
    errors = {x: misfit(b, x, noise) for x in _mixtures(ours, theirs)}
    needed = [x for x in sorted(errors, key=lambda x: -errors[x]) if errors[x] > limit]
    real = rule_differences(ours, theirs, steady=steady)
    told = [text for x in needed for text in rule_differences(x, theirs, steady=steady)]
    if texts := [text for text in dict.fromkeys(told) if text in real] or real:
        headline = next((x for k, x in _HEADLINES.items() if f"{k} is " in " ".join(texts)), None)
        yield f"{headline or 'the settings of the optimizer'}: {'; '.join(texts)}."


def _mixtures(ours: Rule, theirs: Rule) -> Iterator[Rule]:
    """B's rule with one thing at a time taken from A's."""
    given, own = settings_of(ours), settings_of(theirs)
    for name in [x for x in own if x != "lr" and given.get(x, own[x]) != own[x]]:
        with contextlib.suppress(OptimError):  # a setting that does not go with the others
            yield theirs.replace(**{name: given[name]})
    if {type(ours), type(theirs)} == {Adam, AdamW}:
        yield type(ours)(**{**own, "lr": rate(theirs), "like": given["like"]})


def rule_differences(ours: Rule, theirs: Rule, *, steady: bool) -> list[str]:
    """A sentence for each thing but the rate in which the rule of A differs from that of B."""
    return [in_a_and_b(text) for text in differences(ours, theirs, steady=steady)]


def _momentum(matched: Matched, seen: Evidence, limit: float) -> Iterator[str]:
    """Whether both running statistics move towards one value, each by its layer's momentum."""
    pair, *courses = matched
    weights = [x.settings.get("momentum") for x in seen.alignment.layers[pair.layer]]
    if all(weights) and (text := seen.settings(pair.layer).get("momentum")):
        goals = [wide(x.before.value) + x.change / w for x, w in zip(courses, weights, strict=True)]
        if gap(*goals) <= 10 * limit or factor(goals[0], goals[1], 10 * limit):
            yield f"the norm's {text}. PyTorch's 0.1 is 0.9 in Flax and Keras."
