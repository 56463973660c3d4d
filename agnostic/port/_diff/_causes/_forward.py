"""Why a layer gets another input, or makes another output of the same one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from agnostic.port._diff._causes._activations import activation_of, kind_of
from agnostic.port._diff._causes._blocks import of_attention, of_gating
from agnostic.port._diff._evidence import Evidence
from agnostic.port._diff._numbers import GROSS, factor, gap, wide
from agnostic.port._diff._padding import only_in_padding
from agnostic.port._diff._pairs import Signal
from agnostic.port._diff._result import Measure
from agnostic.port._diff._stages import model_outputs
from agnostic.port._model import NORMS, Layer

_USUAL_EPS = (1e-3, 1e-5, 1e-6, 1e-8, 1e-12)
_NOT_SHAPING = ("eps", "momentum", "running_variance", "padding_index")


def of_forward(first: Measure, seen: Evidence) -> Iterator[str]:
    names = [x.name for x in seen.signals]
    if first.layer is None:
        if both := model_outputs(seen):
            yield from _between(Signal("", "output", *both), seen.signals, first.limit)
        return
    if first.tensor not in names:
        ours, theirs = (list(x) for x in seen.misshapen[first.layer])
        yield f"stride, dilation or padding: the output is {ours} in A and {theirs} in B."
        return
    position = names.index(first.tensor)
    signal, earlier = seen.signals[position], seen.signals[:position]
    if signal.end == "input":
        yield from of_gating(signal, earlier, seen)
        yield from of_attention(signal, earlier, seen)
        yield from _between(signal, earlier, first.limit)
        if padding := only_in_padding(signal, seen):
            yield (
                f"padding: only the positions {padding[0]} differ. Attention's result there is "
                "arbitrary, so leave them out of the loss."
            )
    elif earlier and earlier[-1].layer == signal.layer:
        yield from _within(earlier[-1], signal, seen, first.limit)
    settings = seen.settings(signal.layer)
    shaping = [text for name, text in settings.items() if name not in _NOT_SHAPING]
    if shaping and (signal.end == "output" or "heads" in settings):
        yield f"the layer's settings: {'; '.join(shaping)}."


def _between(signal: Signal, earlier: list[Signal], limit: float) -> Iterator[str]:
    """What lies between layers has no weights and no name, and shows only by its effect."""
    a, b = wide(signal.a), wide(signal.b)
    for source in [x for x in reversed(earlier) if x.end == "output" and x.a.size == a.size][:3]:
        ours, theirs = activation_of(source.a, a, limit), activation_of(source.b, b, limit)
        if ours and theirs and ours != theirs:
            what = kind_of(ours, theirs)
            yield f"{what}: after {source.layer!r}, A applies {ours} and B {theirs}."
    both = (a != 0) & (b != 0)
    dropped = np.any((a == 0) & (b != 0)), np.any((b == 0) & (a != 0))
    if np.count_nonzero(both) > 1 and any(dropped):
        ratio = factor(a[both], b[both], limit)
        if all(dropped) and (ratio or gap(a[both], b[both]) <= limit):
            yield "dropout is on in both, with different masks. Set its rate to 0 to compare."
        elif ratio and ratio > 0 and (ratio > 1) == dropped[1]:
            on, off = "BA" if dropped[1] else "AB"
            share = 1 - min(ratio, 1 / ratio)
            yield f"training mode: dropout of rate {share:.2g} is on in {on} and off in {off}."
    if ratio := factor(a, b, limit):
        yield f"a scale on the way here: B's values are {ratio:.4g} times A's."
    # Sorting brings any two large samples of one distribution near each other.
    if gap(*[np.sort(x.reshape(len(x), -1)) for x in (a, b)]) <= min(limit, gap(a, b) / GROSS):
        yield "a reshape or flatten on the way here: each row has the same values in another order."


def _within(x: Signal, y: Signal, seen: Evidence, limit: float) -> Iterator[str]:
    layers, tensors = seen.alignment.layers[y.layer], seen.of_layer(y.layer).items()
    sides = [
        (layers[0], wide(x.a), wide(y.a), {k: wide(t.a.before.value) for k, t in tensors}),
        (layers[1], wide(x.b), wide(y.b), {k: wide(t.b.before.value) for k, t in tensors}),
    ]
    if layers[0].kind in NORMS and x.a.shape == y.a.shape:
        ours, theirs = (_norm(*side, limit) for side in sides)
        if ours and theirs and ours[0] != theirs[0]:
            what = "training mode" if layers[0].kind == "batch_norm" else "the kind of norm"
            yield f"{what}: A normalizes by {ours[0]}, and B by {theirs[0]}."
        elif ours and theirs and ours[1] != theirs[1]:
            yield f"the norm's epsilon: it is {ours[1]:g} in A and {theirs[1]:g} in B."
    for label, (layer, given, made, own) in zip("AB", sides, strict=True):
        square = layer.kind == "dense" and layer.size == (given.shape[-1],) * 2
        if square and given.shape == made.shape and "kernel" in own:
            backwards = given @ own["kernel"].T + own.get("bias", 0.0)
            if gap(backwards, made) <= limit:
                yield f"the kernel is transposed: {label} multiplies by it the other way round."


def _norm(
    layer: Layer, x: np.ndarray, y: np.ndarray, own: dict[str, np.ndarray], limit: float
) -> tuple[str, float] | None:
    """The statistics and the epsilon that best reproduce a norm's output, if any do."""
    scale, bias = own.get("scale", np.ones(x.shape[-1:])), own.get("bias", np.zeros(()))
    if scale.shape != x.shape[x.ndim - scale.ndim :]:
        return None
    stated = layer.settings.get("eps")
    errors = {
        (name, eps): gap(centred / np.sqrt(variance + eps) * scale + bias, y)
        for name, centred, variance in _statistics(layer, x, own, scale.ndim)
        for eps in ([float(stated)] if stated else _USUAL_EPS)
    }
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= limit else None


def _statistics(
    layer: Layer, x: np.ndarray, own: dict[str, np.ndarray], rank: int
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    last, others = tuple(range(-rank, 0)), tuple(range(x.ndim - 1))
    for name, axes in (("the batch's statistics", others), ("each row's statistics", last)):
        yield name, x - x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    yield "each row's root mean square", x, (x * x).mean(last, keepdims=True)
    if "mean" in own and "variance" in own:
        yield "its running statistics", x - own["mean"], own["variance"]
    if (groups := layer.settings.get("groups", 0)) > 0 and x.shape[-1] % groups == 0:
        split = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
        centred = split - split.mean((1, 3), keepdims=True)
        variance = np.broadcast_to(split.var((1, 3), keepdims=True), split.shape)
        name = f"the statistics of {groups} groups"
        yield name, centred.reshape(x.shape), variance.reshape(x.shape)
