"""Why attention, or the product in a gated MLP, makes another result of the same projections.

Each side's settings are found by reproducing its result. One is named only if neither side's
result can be reproduced with the value that it has on the other side.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from agnostic.port._diff._attention import Attention, Frequencies, Observed
from agnostic.port._diff._causes._activations import ACTIVATIONS, SAMPLE, kind_of
from agnostic.port._diff._evidence import Evidence
from agnostic.port._diff._numbers import gap, wide
from agnostic.port._diff._padding import paddings
from agnostic.port._diff._pairs import Signal
from agnostic.port._model import NORMS

_CLEARLY = 10
"""How many times nearer a reproduction must be to its side than the sides are to each other."""


def _limit(signal: Signal, seen: Evidence) -> float:
    return min(seen.tolerance, gap(signal.a, signal.b) / _CLEARLY)


def _reconciled(ours: Any, theirs: Any, fits: list[Callable[[Any], bool]], names: Any) -> Any:
    """Two named tuples, made alike in each of `names` where a side fits the other's value."""
    for name in [x for x in names if getattr(ours, x) != getattr(theirs, x)]:
        if fits[1](changed := theirs._replace(**{name: getattr(ours, name)})):
            theirs = changed
        elif fits[0](changed := ours._replace(**{name: getattr(theirs, name)})):
            ours = changed
    return ours, theirs


class Gating(NamedTuple):
    """Which of two projections is the gate, and its activation."""

    gate: int
    activation: str


def of_gating(signal: Signal, earlier: list[Signal], seen: Evidence) -> Iterator[str]:
    """`signal` is the input of the down projection."""
    factors = _factors(signal, earlier)
    if not (found := _gatings(signal, factors, _limit(signal, seen))):
        return
    ours, theirs = found
    gate, up = factors[ours.gate].layer, factors[1 - ours.gate].layer
    if ours.gate != theirs.gate:
        yield (
            f"the gate and up projections are swapped: A applies {ours.activation} to {gate}, and "
            f"B applies {theirs.activation} to {up}."
        )
    elif ours.activation != theirs.activation:
        yield (
            f"{kind_of(ours.activation, theirs.activation)} of the gate {gate}: A applies "
            f"{ours.activation} and B {theirs.activation}."
        )


def of_swapped_weights(layers: set[str], seen: Evidence) -> Iterator[str]:
    """Each of the two `layers` has in B the weights that the other has in A."""
    outputs = [i for i, x in enumerate(seen.signals) if x.layer in layers and x.end == "output"]
    if len(outputs) < 2 or outputs[1] + 1 == len(seen.signals):
        return
    signal = seen.signals[outputs[1] + 1]
    factors = _factors(signal, [seen.signals[i] for i in outputs])
    if found := _gatings(signal, factors, seen.tolerance):
        gate, up = factors[found[0].gate].layer, factors[1 - found[0].gate].layer
        if found[0].gate == found[1].gate:
            yield (
                f"the gate and up projections are swapped: B's gate has the weights of A's {up}, "
                f"and its up projection those of A's {gate}."
            )
        else:
            yield f"{gate} and {up} are each paired with the other's counterpart. Pass names=."


def _factors(signal: Signal, earlier: list[Signal]) -> list[Signal]:
    """The last two outputs, or the halves of the last. Each `layer` is then ready to be shown."""
    outputs = [x._replace(layer=repr(x.layer)) for x in earlier if x.end == "output"][-2:]
    if outputs and (last := outputs[-1]).a.shape[-1] == 2 * signal.a.shape[-1]:
        halves = zip(("first", "second"), *[np.split(x, 2, -1) for x in last[2:]], strict=True)
        outputs = [Signal(f"the {which} half of {last.layer}", "", a, b) for which, a, b in halves]
    return [x for x in outputs if x.a.shape == signal.a.shape]


def _gatings(signal: Signal, factors: list[Signal], limit: float) -> tuple[Gating, Gating] | None:
    if len(factors) < 2:
        return None
    width, every = signal.a.shape[-1], 1 + signal.a.size // SAMPLE

    @functools.cache
    def error(side: str, gating: Gating) -> float:
        *both, product = (getattr(x, side).reshape(-1, width)[::every] for x in (*factors, signal))
        gate, up = wide(both[gating.gate]), both[1 - gating.gate]
        return gap(ACTIVATIONS[gating.activation](gate) * up, product)

    options = [Gating(gate, name) for name in ACTIVATIONS for gate in (0, 1)]
    ours, theirs = (min(options, key=functools.partial(error, side)) for side in "ab")
    fits: list[Any] = [lambda x, side=side: error(side, x) <= limit for side in "ab"]
    if not (fits[0](ours) and fits[1](theirs)):
        return None
    return _reconciled(ours, theirs, fits, Gating._fields)


def of_attention(signal: Signal, earlier: list[Signal], seen: Evidence) -> Iterator[str]:
    """`signal` is the input of the output projection."""
    dense = seen.alignment.layers[signal.layer][0].kind == "dense"
    if not dense or signal.a.ndim < 3 or not (sources := _sources(signal, earlier, seen)):
        return
    result, limit = _by_position(signal, signal), _limit(signal, seen)
    masks = paddings(seen, result.a)
    a = Observed([x.a for x in sources], result.a, masks, limit)
    b = Observed([x.b for x in sources], result.b, masks, limit)
    ours = a.settings()
    theirs = b.settings(ours)
    ours = ours or (theirs and a.settings(theirs))
    if ours and theirs:
        names = [x for x in Attention._fields if x not in ("sources", "head_size", "padding")]
        ours, theirs = _reconciled(ours, theirs, [a.fits, b.fits], names)
        x, y = (_described(x, sources, result.a.shape[-1]) for x in (ours, theirs))
        found = [
            f"{what}: A {x[what]}, and B {y[what]}."
            for what in x
            if x[what] != y.get(what, x[what])
        ]
        if found:
            yield " Also ".join(found)


def _sources(signal: Signal, earlier: list[Signal], seen: Evidence) -> list[Signal]:
    """The last three projections, each after its norm if it has one, or the parts of the last."""
    outputs: list[Signal] = []
    for x in earlier:
        if x.end == "output":
            outputs.append(_by_position(x, signal))
        elif seen.alignment.layers[x.layer][0].kind in NORMS:
            given = _by_position(x, signal).a
            outputs = [y for y in outputs[-3:] if not np.array_equal(y.a, given)]
    width = _by_position(signal, signal).a.shape[-1]
    if outputs and (rest := (last := outputs[-1]).a.shape[-1] - width) > 0:
        parts = zip(*[np.split(x, [width, width + rest // 2], -1) for x in last[2:]], strict=True)
        outputs = [Signal(f"{last.layer}[{i}]", "", a, b) for i, (a, b) in enumerate(parts)]
    sources = [x for x in outputs[-3:] if x.a.shape[:-1] == signal.a.shape[:2]]
    return sources if len(sources) == 3 else []


def _by_position(x: Signal, like: Signal) -> Signal:
    """With the axes batch, time and features, if it has heads before or after those of `like`."""
    a, b, lead = x.a, x.b, like.a.shape[:2]
    if a.ndim == 4 and a.shape[:2] != lead:
        a, b = a.swapaxes(1, 2), b.swapaxes(1, 2)
    return x._replace(a=a.reshape(*lead, -1), b=b.reshape(*lead, -1)) if a.shape[:2] == lead else x


_ORDERS = {
    False: "repeats each key and value head in place (repeat: 0, 0, 1, 1)",
    True: "cycles through the key and value heads (tile: 0, 1, 0, 1)",
}
_LAYOUTS = {
    "halves": "pairs the two halves of a head",
    "interleaved": "pairs neighbouring features (interleaved)",
    None: "has no rotary embeddings",
}


def _described(x: Attention, sources: list[Signal], width: int) -> dict[str, str]:
    """What a side does, by the name of each setting that it has."""
    q, k, v = (repr(sources[i].layer) for i in x.sources)
    found = {
        "the roles of the projections": f"takes {q} as queries, {k} as keys and {v} as values",
        "the number of heads": f"has {width // x.head_size}",
        "the order of grouped heads": _ORDERS[x.tiled],
        "the causal mask": "hides later positions" if x.causal else "has none",
        "the padding mask": f"hides the keys {x.padding.where}" if x.padding else "has none",
        "the scale of attention's scores": f"uses {x.scale:.4g}"
        if x.scale
        else "uses 1/√head size",
        "the layout of rotary embeddings": _LAYOUTS[x.layout],
    }
    if x.layout:
        found["the base of rotary embeddings"] = _frequencies(x.frequencies)
        found["the width of rotary embeddings"] = f"rotates {x.share:.0%} of a head"
    return found


def _frequencies(x: Frequencies) -> str:
    if len(x.stretch) == 1:
        return f"has {x.base:.10g}"
    return f"has rescaled frequencies, the first two in the ratio of base {x.base:.10g}"
