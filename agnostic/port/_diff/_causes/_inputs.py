"""Why two runs start from different weights, or get different batches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from agnostic.port._diff._causes._blocks import of_swapped_weights
from agnostic.port._diff._evidence import Evidence
from agnostic.port._diff._numbers import arranged, factor, gap, rms, wide
from agnostic.port._diff._result import Measure
from agnostic.port._diff._stages import batch_pairs


def of_start(first: Measure, seen: Evidence) -> Iterator[str]:
    tensors = {x.pair.name: x for x in seen.of_layer(first.layer).values()}
    if first.tensor not in tensors:
        name, _, slot = first.tensor.rpartition(".")
        steps = tensors[name].a.before.steps, tensors[name].b.before.steps
        if steps[0] != steps[1]:
            yield (
                f"the optimizer's state was not moved: it has taken {steps[0]} steps in A and "
                f"{steps[1]} in B. import_run moves it with the weights."
            )
        elif not steps[0]:
            yield f"the optimizers start their slot {slot!r} from different values."
        return
    pair, ours, theirs = tensors[first.tensor]
    a, b = wide(ours.before.value), wide(theirs.before.value)
    for text, x in _miscopies(a):
        if x.shape == b.shape and gap(x, b) <= first.limit:
            yield text
    for other in seen.tensors:
        x = other.a.before.value
        if other.pair is not pair and x.shape == b.shape and b.std() and gap(x, b) <= first.limit:
            if gap(other.b.before.value, a) <= first.limit:
                yield from of_swapped_weights({pair.layer, other.pair.layer}, seen)
            same = other.pair.layer == pair.layer and "_" in pair.role
            why = "the gates are in another order" if same else "two tensors are mixed up"
            yield f"{why}: B holds here what A holds in {other.pair.name}."
    if a.ndim == 2 and _same_rows(a, b, first.limit):
        yield (
            "the kernel's rows are in another order. After a flatten, PyTorch has all positions "
            "of a channel together, and Flax and Keras all channels of a position."
        )
    if gap(np.sort(a, None), np.sort(b, None)) <= first.limit:
        yield "B holds the same values in another order."
    if ratio := factor(a, b, first.limit):
        yield f"B's values are {ratio:.4g} times A's."
    drawn = [x for x in seen.parameters if x.a.before.value.ndim > 1]
    if drawn and all(gap(x.a.before.value, x.b.before.value) > 0.7 for x in drawn):
        yield "the runs start from unrelated weights. Copy them with export_run and import_run."
    if not pair.parameter and 0 in (a.std(), b.std()):
        yield f"this buffer was not copied: in {'B' if a.std() else 'A'} it is still constant."


def _miscopies(x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if x.ndim < 2:
        return
    yield "the kernel is transposed: its inputs and outputs are swapped.", x.swapaxes(-1, -2)
    window = tuple(range(x.ndim - 2))
    out_first = x.transpose(x.ndim - 1, x.ndim - 2, *window)
    yield "the kernel was reshaped where it should be transposed.", out_first.reshape(x.shape)
    if window:
        yield "the kernel's window is flipped.", np.flip(x, window)
    if len(window) == 2:
        yield "the kernel's window is transposed: height and width are swapped.", x.swapaxes(0, 1)


def _same_rows(a: np.ndarray, b: np.ndarray, limit: float) -> bool:
    a, b = (x.reshape(len(x), -1) for x in (a, b))
    return gap(a[np.lexsort(a.T)], b[np.lexsort(b.T)]) <= limit


def of_batch(first: Measure, seen: Evidence) -> Iterator[str]:
    a, b = map(wide, batch_pairs(seen)[first.tensor])
    for (who, x), other, steps in zip((("B", b), ("A", a)), "AB", seen.recordings, strict=True):
        for number, step in enumerate(steps, 1):
            for y in step.batch:
                if (z := arranged(y, x)) is not None and gap(x, z) <= first.limit:
                    yield f"different batches: {who} gets here what {other} gets in step {number}."
    if _same_rows(a, b, first.limit):
        yield "the batches hold the same rows in another order."
    if ratio := factor(a, b, first.limit):
        yield f"the data are scaled differently: B's are {ratio:.4g} times A's."
    axes = tuple(range(a.ndim - 1))
    standard = [(x - x.mean(axes)) / (x.std(axes) + 1e-12 * rms(x)) for x in (a, b)]
    if a.size > 4 * a.shape[-1] and gap(*standard) <= 10 * first.limit:
        yield "the data are normalized differently: they agree up to a shift and a scale."
    yield "the loops get different batches. Load, shuffle and augment once, and feed both."
