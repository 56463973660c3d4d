"""One step of two recordings, aligned, with the limits that rounding sets there."""

from __future__ import annotations

import functools

from agnostic.port._diff._numbers import rms
from agnostic.port._diff._pairs import Alignment, Matched, Pair
from agnostic.port._diff._recording import RecordedStep
from agnostic.port._links import setting_differences
from agnostic.port._rates import rate_of

BACKWARD = 10
"""How many times the limit of the forward pass is allowed for gradients and what follows."""


class Evidence:
    """Step number `step`, from 1, of the recordings `a` and `b`."""

    def __init__(
        self,
        a: list[RecordedStep],
        b: list[RecordedStep],
        step: int,
        alignment: Alignment,
        tolerance: float,
    ) -> None:
        self.recordings, self.step, self.alignment = (a, b), step, alignment
        self.a, self.b = a[step - 1], b[step - 1]
        self.tensors = alignment.tensors(self.a, self.b)
        self.parameters = [x for x in self.tensors if x.pair.parameter]
        self.signals = alignment.signals(self.a, self.b)
        self.misshapen = alignment.misshapen(self.a, self.b)
        self.tolerance = tolerance
        """The limit for a layer's output if the weights are the same."""
        self.limit = tolerance
        """That limit now that rounding has moved the weights apart."""
        self.offset = 0.0
        """How far idle biases may have shifted each channel."""

    @functools.cached_property
    def scales(self) -> dict[str, float]:
        """For each layer, the size of the gradients whose rounding all of its gradients share."""
        sizes: dict[str, float] = {}
        for pair, *courses in self.parameters:
            own = [rms(x.applied) for x in courses if x.applied is not None]
            sizes[pair.layer] = max(sizes.get(pair.layer, 0.0), *own, 0.0)
        least = 1e-2 * max(sizes.values(), default=0.0)
        return {name: max(size, least) for name, size in sizes.items()}

    @functools.cached_property
    def idle(self) -> set[str]:
        """The tensors whose gradient is zero but for rounding, as a bias before a batch norm."""
        return {
            pair.name
            for pair, *courses in self.parameters
            if all(x.applied is not None for x in courses)
            and max(rms(x.applied) for x in courses)
            < min(BACKWARD * self.tolerance, 0.02) * self.scales[pair.layer]
        }

    def noise(self, pair: Pair) -> float:
        """How far rounding may move an entry of a gradient."""
        return (
            self.tolerance * self.scales[pair.layer] * (BACKWARD if pair.name in self.idle else 1)
        )

    def of_layer(self, layer: str | None) -> dict[str, Matched]:
        """The tensors of a layer by role."""
        return {x.pair.role: x for x in self.tensors if x.pair.layer == layer}

    def settings(self, layer: str) -> dict[str, str]:
        """A sentence for each setting in which the two forms of a layer differ."""
        found = setting_differences(*self.alignment.layers[layer])
        return {name: in_a_and_b(text) for name, text in found.items()}

    def rates(self, pair: Pair) -> tuple[list[float], ...]:
        """The learning rates of a tensor in every step of each recording."""
        return tuple(
            [float(rate_of(x) or 0) if (x := s.after.held[keys[0]].group) else 0.0 for s in steps]
            for steps, keys in zip(self.recordings, pair.keys, strict=True)
        )

    def is_steady(self, pair: Pair) -> bool:
        """Whether the learning rate of a tensor stays the same."""
        return all(len(set(rates)) == 1 for rates in self.rates(pair))


def in_a_and_b(text: str) -> str:
    """A sentence about a run and its target, for two recordings."""
    return text.replace(" in the run ", " in A ").replace(" in the target", " in B")
