"""Predicting gradients from their history, and measuring how far to trust the prediction.

A predictor is written as a rule whose "parameters" are its estimate of the gradient. Taking in a
gradient is then an optimizer step, which every backend can fuse and run in place.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from agnostic.backend._internal import Array, Leaf, Namespace, Slots
from agnostic.optim import Rule
from agnostic.optim._internal import (
    Outcome,
    StepContext,
    below_limit,
    scalar_beside,
    select,
    select_leaf,
    with_state,
)
from agnostic.phase._config import DeterministicPhaseConfig

TINY = 1e-30
_HUGE = 1e30
"""The largest squared norm that is taken in. It leaves float32 room for the sums made from it."""
_TRUST_DECAY = 0.9
REFUSED = -1.0
"""The shared slot ``standing`` after a gradient was refused. Otherwise it is the trust, from 0."""


class Observation(NamedTuple):
    """What one true gradient does to one tensor's history."""

    leaf: Leaf
    """The new estimate, and the new slots."""
    expected: Array
    """What would have been predicted in this gradient's place, before scaling."""
    weighted: Array
    """`expected`, times the weight that each element has in the measure of trust."""
    watched: Array
    """A tensor whose norm, over all tensors, is kept in the shared slot ``watched_norm``."""


@dataclass(frozen=True)
class Predictor(Rule):
    """Takes in true gradients, and predicts later ones."""

    config: DeterministicPhaseConfig

    reads: ClassVar[tuple[str, ...]] = ()
    """The slots that a prediction needs. With none, it holds until the next true gradient."""
    reads_shared: ClassVar[tuple[str, ...]]
    """The shared slots that it needs."""

    def _tensor_slots(self) -> list[str]:
        raise NotImplementedError

    def _scalar_slots(self) -> list[str]:
        return []

    def _fit(self, ctx: StepContext, leaf: Leaf, count: Array) -> Observation:
        """Take in the `count`-th gradient of a tensor."""
        raise NotImplementedError

    def predict(
        self, xp: Namespace, leaves: list[Leaf], shared: Slots, elapsed: Array
    ) -> Iterator[Array]:
        """The scaled gradients for `elapsed` steps after the latest, made one at a time."""
        raise NotImplementedError

    def _scale(self, xp: Namespace, trust: Array, norm: Array) -> Array:
        """The factor on expected gradients whose joint norm is `norm`."""
        scale = trust if self.config.guarded else xp.ones_like(norm)
        cap = self.config.max_grad_norm
        return scale if cap is None else scale * (cap / xp.maximum(scale * norm, cap))

    def _leaf_slots(self, path: str) -> tuple[str, ...]:
        return (*self._tensor_slots(), *self._scalar_slots(), "count")

    def _init_leaf(self, xp: Namespace, path: str, p: Array) -> Slots:
        return {
            **{name: xp.zeros_like(p) for name in self._tensor_slots()},
            **{name: scalar_beside(xp, p, 0.0, p.dtype) for name in self._scalar_slots()},
            "count": scalar_beside(xp, p, 0, xp.int32),
        }

    def _shared_slots(self) -> dict[str, int | float]:
        measures = ("trust", "squared_error", "squared_size", "gradient_norm", "watched_norm")
        refusals = {"rejected": 0, "standing": REFUSED, "steps_missed": 0.0}
        return {**dict.fromkeys(measures, 0.0), **refusals}

    def _inputs(self) -> dict[str, Any]:
        return {"elapsed": 1.0, "correcting": False, "finite": True}

    def _apply(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        xp, given = ctx.xp, [leaf for leaf in leaves if leaf.g is not None]
        elapsed = shared["steps_missed"] + ctx.scalar(ctx.inputs["elapsed"])
        ctx = ctx.with_inputs(elapsed=elapsed)
        counted = [with_state(x, {"count": below_limit(xp, x.state["count"]) + 1}) for x in given]
        fits = [self._fit(ctx, x, xp.astype(x.state["count"], x.p.dtype)) for x in counted]
        size, measures = _measured(ctx, fits, shared)
        good = (size < _HUGE) & (ctx.scalar(ctx.inputs["finite"]) > 0)
        new = select(xp, good, measures, shared)
        rejected = shared["rejected"]
        new["rejected"] = xp.where(good, rejected, below_limit(xp, rejected) + 1)
        # The one number that a decision has to read.
        new["standing"] = xp.where(good, xp.maximum(new["trust"], 0.0), REFUSED)
        new["steps_missed"] = xp.where(good, 0.0, elapsed)
        after = {fit.leaf.path: fit.leaf for fit in fits}
        return [select_leaf(xp, good, after.get(x.path, x), x) for x in leaves], new


def _measured(ctx: StepContext, fits: list[Observation], shared: Slots) -> tuple[Array, Slots]:
    """The gradient's squared norm, and the shared measures after it."""
    xp = ctx.xp

    def total(terms: Any) -> Array:
        return ctx.total([xp.sum(x) for x in terms])

    size = total(xp.square(x.leaf.g) for x in fits)
    error = total(xp.square(x.leaf.g - x.expected) for x in fits)
    watched = total(xp.square(x.watched) for x in fits)
    power = total(x.weighted * x.expected for x in fits)
    agreement = total(x.weighted * x.leaf.g for x in fits)
    # The best factor on the prediction. Clipping it at 0 and not at -1 would turn noise into trust.
    factor = xp.clip(agreement / (power + TINY), -1.0, 1.0)
    latest = {
        "trust": xp.where(xp.isfinite(factor), factor, -1.0),
        "squared_error": xp.minimum(error, _HUGE),
        "squared_size": size,
    }
    means = {
        name: shared[name] + (1 - _TRUST_DECAY) * (x - shared[name]) for name, x in latest.items()
    }
    norms = {"gradient_norm": xp.sqrt(size), "watched_norm": xp.sqrt(xp.minimum(watched, _HUGE))}
    return size, {**select(xp, power > 0, means, shared), **norms}


@dataclass(frozen=True)
class MeanPredictor(Predictor):
    """Expects the mean of the past gradients, with weights that shrink by `mean_decay`.

    Trust weighs each element by the inverse of its mean square. Unweighted, it would be decided by
    the few large elements that swing back and forth, and not by the many that drift steadily.
    """

    reads_shared: ClassVar[tuple[str, ...]] = ("scale",)

    def _shared_slots(self) -> dict[str, int | float]:
        return {**super()._shared_slots(), "scale": 0.0}

    def _tensor_slots(self) -> list[str]:
        return ["mean_square"]

    def _fit(self, ctx: StepContext, leaf: Leaf, count: Array) -> Observation:
        xp, decay, g = ctx.xp, self.config.mean_decay, leaf.g
        share = (decay - 1) / xp.expm1(count * math.log(max(decay, TINY)))
        mean = leaf.p + share * (g - leaf.p)
        square = leaf.state["mean_square"] + share * (xp.square(g) - leaf.state["mean_square"])
        weighted = leaf.p / (xp.abs(square) + TINY)
        return Observation(with_state(leaf, {"mean_square": square}, mean), leaf.p, weighted, mean)

    def _apply(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        leaves, new = super()._apply(ctx, leaves, shared)
        return leaves, {**new, "scale": self._scale(ctx.xp, new["standing"], new["watched_norm"])}

    def predict(
        self, xp: Namespace, leaves: list[Leaf], shared: Slots, elapsed: Array
    ) -> Iterator[Array]:
        return (shared["scale"] * leaf.p for leaf in leaves)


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
