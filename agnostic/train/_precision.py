"""Mixed precision: a step whose products run in half precision, on arrays that stay as they are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from agnostic.backend import get_backend
from agnostic.backend._internal import HALF, setting
from agnostic.errors import DataError
from agnostic.optim import LossScale, Rule
from agnostic.train._steps import (
    Context,
    InferenceStep,
    LossFunction,
    StepOptimizer,
    TrainOutput,
    TrainStep,
    checked_output,
    customizes_update,
)
from agnostic.tree._internal import Tree

_PRECISION: ContextVar[str | None] = ContextVar("precision", default=None)


def scales_loss(rule: Rule) -> bool:
    return any(isinstance(part, LossScale) for part in rule._walk())


def in_precision(
    precision: str | None,
    rule: Any,
    step: TrainStep | LossFunction,
    inference: InferenceStep | None,
    hessian_loss: LossFunction | None,
) -> tuple[Any, Any, Any, Any]:
    """`rule` and the learner's code, under `precision`."""
    if precision is None or precision == "float32":
        return rule, step, inference, hessian_loss
    if not isinstance(precision, str) or precision not in HALF:
        raise DataError(
            f"precision must be 'bfloat16', 'float16', 'float32' or None, but got {precision!r}."
        )
    if isinstance(step, TrainStep):
        if precision == "float16":
            raise DataError(
                "precision='float16' needs the learner to scale the loss, but a TrainStep takes "
                "its own gradients. Give the learner a loss function, or use precision='bfloat16'."
            )
        kind = _HalfStepAndUpdate if customizes_update(step) else _HalfStep
        step = kind(step, precision)
    else:
        step = _InHalf(step, precision)
    unscaled = isinstance(rule, Rule) and not scales_loss(rule)
    return (
        LossScale(rule) if precision == "float16" and unscaled else rule,
        step,
        inference and _HalfInference(inference, precision),
        hessian_loss and _InHalf(hessian_loss, precision),
    )


@dataclass(frozen=True, eq=False)
class _InHalf:
    _fn: LossFunction
    _half: str

    def __call__(self, params: Tree, batch: Tree, ctx: Context) -> Any:
        with setting(_PRECISION, self._half), get_backend(ctx.key)._autocast(self._half):
            return self._fn(params, batch, ctx)


@dataclass(frozen=True, eq=False)
class _HalfInference(InferenceStep):
    inner: Any
    precision: str

    def step(self, params: Tree, batch: Tree, ctx: Context) -> Any:
        return _InHalf(self.inner.step, self.precision)(params, batch, ctx)


class _HalfStep(_HalfInference, TrainStep):
    def step(self, params: Tree, batch: Tree, ctx: Context) -> TrainOutput:
        return checked_output(self.inner, super().step(params, batch, ctx))


class _HalfStepAndUpdate(_HalfStep):
    def optimize(self, optimizer: StepOptimizer, lr: Any, grads: Tree) -> None:
        self.inner.optimize(optimizer, lr, grads)

    def optimize_multi(self, optimizer: StepOptimizer, lr: Any, grads: Any) -> None:
        self.inner.optimize_multi(optimizer, lr, grads)


@contextmanager
def own_precision(ctx: Context) -> Iterator[str | None]:
    """Around a model whose framework has mixed precision of its own. Gives the dtype to use."""
    if (half := _PRECISION.get()) is None:
        yield None
    else:
        with get_backend(ctx.key)._autocast(None):
            yield half
