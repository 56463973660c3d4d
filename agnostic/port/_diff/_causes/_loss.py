"""Why the same outputs give another loss, or the same loss other gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from agnostic.port._diff._evidence import BACKWARD, Evidence
from agnostic.port._diff._numbers import factor, gap, rms, wide
from agnostic.port._diff._result import Measure


def of_loss(first: Measure, seen: Evidence) -> Iterator[str]:
    a, b = _joined(seen, "gradient")
    limit, ratio = BACKWARD * first.limit, float(wide(seen.b.loss) / wide(seen.a.loss))
    if a.size and gap(a, b) <= limit:
        yield "the gradients agree, so the losses differ by a constant or only as reported."
    if a.size and gap(ratio * a, b) <= limit:
        larger, smaller = "BA" if abs(ratio) > 1 else "AB"
        times = ratio if abs(ratio) > 1 else 1 / ratio
        told = f"the loss and gradients of {larger} are {times:.4g} times those of {smaller}"
        if any(math.isclose(times, n, rel_tol=limit) for n in _counts(seen)):
            yield f"a summed loss against a mean: {told}."
        if math.isclose(times, 2, rel_tol=limit):
            yield f"a factor of one half, as optax.l2_loss has: {told}."
        yield f"a factor on the loss: {told}."
    yield from _penalty(seen, limit)


def _counts(seen: Evidence) -> set[int]:
    """The numbers of terms that a loss may be averaged over: products of the output's axes."""
    last = [x.a for x in seen.signals[-1:]]
    shapes = [x.shape for x in (seen.a.output, seen.b.output, *last) if x is not None]
    spans = [s[i:j] for s in shapes for j in range(len(s) + 1) for i in range(j)]
    return {math.prod(span) for span in spans}


def _penalty(seen: Evidence, limit: float) -> Iterator[str]:
    """Whether each gradient that differs does so by a multiple of its weights."""
    ratios = []
    for pair, a, b in seen.parameters:
        known = a.gradient is not None and b.gradient is not None
        if known and gap(a.gradient, b.gradient, floor=seen.scales[pair.layer]) > limit:
            p, extra = wide(a.before.value), wide(b.gradient) - wide(a.gradient)
            ratios.append(ratio := float(np.vdot(p, extra) / np.vdot(p, p)))
            if p.size < 2 or not gap(wide(a.gradient) + ratio * p, b.gradient) <= limit:
                return
    if ratios:
        who = "B" if ratios[0] > 0 else "A"
        yield f"an L2 penalty: {who}'s gradients have {abs(ratios[0]):.3g} times the weights added."


def of_gradient(first: Measure, seen: Evidence) -> Iterator[str]:
    pair, ours, theirs = next(x for x in seen.parameters if x.pair.name == first.tensor)
    for label, course in (("A", ours), ("B", theirs)):
        if course.gradient is None or not rms(course.gradient):
            yield f"no gradient reaches it in {label}: it is frozen, or the gradient is stopped."
    a, b = _joined(seen, "gradient")
    if seen.step > 1:
        earlier = Evidence(*seen.recordings, seen.step - 1, seen.alignment, seen.tolerance)
        stale = _joined(earlier, "received")
        for label, x, y, old in (("A", a, b, stale[0]), ("B", b, a, stale[1])):
            if old.shape == x.shape and gap(x, y + old) <= first.limit:
                yield f"{label} adds up its gradients from step to step: zero_grad is missing."
    if ratio := factor(a, b, first.limit):
        yield f"all of B's gradients are {ratio:.4g} times A's: another loss is differentiated."
    yield from _penalty(seen, first.limit)
    if text := seen.settings(pair.layer).get("padding_index"):
        differing = np.abs(wide(ours.gradient) - wide(theirs.gradient)).max(-1)
        if np.count_nonzero(differing > first.limit * seen.scales[pair.layer]) == 1:
            yield f"the padding row gets no gradient on one side: {text}."


def of_clipping(first: Measure, seen: Evidence) -> Iterator[str]:
    (a, b), (x, y) = _joined(seen, "gradient"), _joined(seen, "applied")
    ours, theirs = _treatment(a, x, first.limit), _treatment(b, y, first.limit)
    yield f"gradient clipping: before the update, A {ours} and B {theirs}."


def _treatment(given: np.ndarray, applied: np.ndarray, limit: float) -> str:
    if gap(given, applied) <= limit:
        return "leaves its gradients as they are"
    if factor(given, applied, limit):
        return f"scales its gradients to a norm of {np.linalg.norm(applied):.4g}"
    largest = np.abs(applied).max()
    if gap(np.clip(given, -largest, largest), applied) <= limit:
        return f"limits each entry to {largest:.4g}"
    return "changes each gradient in its own way"


def _joined(seen: Evidence, name: str) -> tuple[np.ndarray, np.ndarray]:
    """One vector for each recording, of the gradients that both have."""
    both = [(x.a, x.b) for x in seen.parameters]
    both = [(a, b) for a, b in both if a.gradient is not None and b.gradient is not None]
    flat = [[wide(getattr(x[side], name)).ravel() for x in both] for side in (0, 1)]
    return np.concatenate([np.zeros(0), *flat[0]]), np.concatenate([np.zeros(0), *flat[1]])
