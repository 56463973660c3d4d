"""A step's learning rate and gradient norm, which travel in the log ahead of its metrics."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend._internal import Array, Slots
from agnostic.distributed import connect
from agnostic.optim import Accumulate
from agnostic.optim._internal import DEFAULT, StepContext, named_rates, rate_at, scoped
from agnostic.train._metrics import MAX_RATES, WEIGHT, Names
from agnostic.tree._internal import Tree

_NORM, _RATE = "\0grad_norm", "\0lr/"
AnySetup = Any
"""A `Setup`, whose module calls this one."""


class StepReport(NamedTuple):
    """One step, as callbacks and loggers see it."""

    metrics: dict[str, float]
    rates: dict[str, float]
    grad_norm: float | None

    def flat(self) -> dict[str, float]:
        rates = {"lr" if name == DEFAULT else f"lr/{name}": x for name, x in self.rates.items()}
        norm = {} if self.grad_norm is None else {"grad_norm": self.grad_norm}
        return {**rates, **norm, **self.metrics}


def report_of(names: Names, values: list[float]) -> StepReport:
    """From a step's row in the log."""
    found = dict(zip(names, values, strict=True))
    found.pop(WEIGHT, None)
    rates = {x.removeprefix(_RATE): found.pop(x) for x in names if x.startswith(_RATE)}
    norm = found.pop(_NORM, None)
    return StepReport(found, rates, norm)


def statistics(
    setup: AnySetup, grads: list[Array | None], opt_state: Tree, inputs: dict[str, Any]
) -> dict[str, Array]:
    """Those of the step that is about to update `opt_state`.

    The norm is that of the unscaled gradient before clipping. With gradient accumulation that is
    the mean over the group so far.
    """
    backend, xp = setup.backend, setup.backend.xp
    shared: Slots = {name: backend.wrap(x) for name, x in opt_state["shared"].items()}
    dtype = getattr(xp, setup.log_dtype)
    ctx = StepContext(xp, sum, shared[min(shared)], dtype, {})
    rates = {
        _RATE + name: xp.astype(rate_at(ctx, lr, scoped(prefix, shared)), dtype, copy=True)
        for name, prefix, lr in named_rates(setup.rule)[:MAX_RATES]
    }
    sums: list[Array | None] = [None] * len(grads)
    factor = 1 / ctx.scalar(shared.get("loss_scale", 1.0))
    divisor = ctx.scalar(1.0)
    if _accumulates(setup):
        slot, weight = Accumulate.slots[0], ctx.scalar(inputs["weight"])
        sums = [slots[slot] for _, slots in sorted(opt_state["leaves"].items())]
        factor, divisor = factor * weight, ctx.scalar(shared["weight_sum"]) + weight
    whole, parts = [ctx.scalar(0.0)], []
    for pair in zip(grads, sums, strict=True):
        if _is_spread(backend, pair[0] if pair[1] is None else pair[1]):
            shards = [None if x is None else backend._shards(x)[0] for x in pair]
            once = all(x is None or x.replica == 0 for x in shards)
            own = [x.data if x is not None and once else None for x in shards]
            parts.append(_norm(ctx, backend, factor, *own))
        else:
            whole.append(_norm(ctx, backend, factor, *pair))
    squares = xp.sum(xp.stack(whole) ** 2)
    if parts:
        squares = squares + connect().all_reduce(xp.sum(xp.stack(parts) ** 2))
    return {_NORM: xp.sqrt(squares) / xp.where(divisor > 0, divisor, 1.0), **rates}


def _is_spread(backend: Any, x: Array | None) -> bool:
    """Whether we must add up the ranks' parts of `x`, which a compiler does by itself."""
    return x is not None and not backend.compiles_to_kernels and backend._sharding(x) is not None


def _norm(ctx: StepContext, backend: Any, factor: Array, g: Array, summed: Array) -> Array:
    """That of `summed + factor * g`, of which either array may be missing."""
    xp = ctx.xp
    g, summed = (
        None if x is None else xp.astype(backend.wrap(x), ctx.dtype, copy=False)
        for x in (g, summed)
    )
    if summed is None:
        return ctx.scalar(0.0) if g is None else xp.linalg.vector_norm(g) * factor
    return xp.linalg.vector_norm(summed if g is None else summed + factor * g)


def _accumulates(setup: AnySetup) -> bool:
    """Whether `Accumulate` comes right inside the guard, where the learner puts it."""
    return isinstance(setup.rule.rule, Accumulate)


class StepStatistics:
    """`statistics`, for an engine that runs the update by itself."""

    def __init__(self, setup: AnySetup) -> None:
        self._setup = setup
        self._names: list[str] = []
        fuses = setup.backend.compiles_to_kernels
        self._run = setup.compiled_on_trees(statistics) if fuses else partial(statistics, setup)

    def __call__(self, grads: list[Array | None], engine: Any, inputs: dict[str, Any]) -> Slots:
        setup = self._setup
        if _accumulates(setup):
            weight = inputs["weight"]
            if not setup.backend.owns(weight):  # or each number would be compiled
                weight = setup.place.put(np.asarray(weight, setup.log_dtype), "a step")
            return self._run(grads, engine.state().opt_state, {"weight": weight})
        self._names = self._names or list(engine.state().opt_state["shared"])
        return self._run(grads, {"shared": {x: engine._shared_slot(x) for x in self._names}}, {})
