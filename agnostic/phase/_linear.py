"""The linear predictor: a line through each element's latest gradients, and a residual."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from agnostic.backend._internal import Array, Leaf, Namespace, Slots
from agnostic.optim._internal import StepContext, with_state
from agnostic.phase._predictor import TINY, Observation, Predictor

_RESIDUAL_DECAY = 0.95


@dataclass(frozen=True)
class LinearPredictor(Predictor):
    """Fits ``g(t) = baseline + velocity * t`` by weighted least squares.

    Time counts from the latest gradient, so the estimate is the baseline. The oldest gradient of a
    fit is in no later one, and is not kept.
    """

    reads: ClassVar[tuple[str, ...]] = ("velocity", "fit_residual")
    reads_shared: ClassVar[tuple[str, ...]] = ("standing",)

    def _window(self, kind: str) -> list[str]:
        return [f"{kind}_{at}" for at in range(self.config.history_window - 1)]

    def _tensor_slots(self) -> list[str]:
        return [*self.reads, *self._window("gradient")]

    def _scalar_slots(self) -> list[str]:
        return self._window("age")

    def _fit(self, ctx: StepContext, leaf: Leaf, count: Array) -> Observation:
        xp, state, elapsed = ctx.xp, leaf.state, ctx.inputs["elapsed"]
        fitted, expected = _extended(xp, leaf, elapsed)
        rate = (1 - _RESIDUAL_DECAY) * ctx.scalar(ctx.inputs["correcting"])
        residual = state["fit_residual"] + rate * (leaf.g - fitted - state["fit_residual"])

        grads = [leaf.g, *[state[name] for name in self._window("gradient")]]
        ages = [xp.zeros_like(elapsed), *[state[name] + elapsed for name in self._window("age")]]
        log_decay = math.log(self.config.history_decay)
        weights = [xp.where(count > at, xp.exp(x * log_decay), 0.0) for at, x in enumerate(ages)]
        baseline, velocity = _line(ages, weights, grads)
        changes = {
            **dict(zip(self._window("gradient"), grads, strict=False)),
            **dict(zip(self._window("age"), ages, strict=False)),
            "velocity": velocity,
            "fit_residual": residual,
        }
        return Observation(with_state(leaf, changes, baseline), expected, expected, residual)

    def predict(
        self, xp: Namespace, leaves: list[Leaf], shared: Slots, elapsed: Array
    ) -> Iterator[Array]:
        expected = [_extended(xp, leaf, elapsed)[1] for leaf in leaves]
        norm = xp.sqrt(sum(xp.sum(x * x) for x in expected))
        scale = self._scale(xp, shared["standing"], norm)
        return (scale * x for x in expected)


def _extended(xp: Namespace, leaf: Leaf, elapsed: Array) -> tuple[Array, Array]:
    """The line `elapsed` steps after its fit, without and with what is left of the residual."""
    fitted = leaf.p + elapsed * leaf.state["velocity"]
    return fitted, fitted + xp.exp(elapsed * math.log(_RESIDUAL_DECAY)) * leaf.state["fit_residual"]


def _line(ages: list[Array], weights: list[Array], grads: list[Array]) -> tuple[Array, Array]:
    """The weighted least-squares line's value at age 0, and its slope in time.

    Centred on the mean age, so that no sum cancels. A single point gives a flat line.
    """
    whole = sum(weights)
    shares = [weight / whole for weight in weights]
    centre = _combined(shares, ages)
    levers = [share * (centre - age) for share, age in zip(shares, ages, strict=True)]
    spread = _combined(levers, [centre - age for age in ages]) + TINY
    velocity = _combined([lever / spread for lever in levers], grads)
    return _combined(shares, grads) + centre * velocity, velocity


def _combined(factors: list[Array], values: list[Array]) -> Array:
    terms = [factor * value for factor, value in zip(factors, values, strict=True)]
    return sum(terms[1:], terms[0])
