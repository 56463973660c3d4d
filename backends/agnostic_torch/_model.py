"""A `torch.nn.Module` as a loss function and a tree of parameters."""

from __future__ import annotations

from typing import Any

import torch

from agnostic.backend import convert
from agnostic.errors import DataError
from agnostic.train._steps import Context
from agnostic.train._trainable import ModelLoss, Trainable, check_arguments, make_trainable
from agnostic_torch._keyed_draws import KeyedDraws

Tensors = dict[str, torch.Tensor]
_INSIDE = "module."


class _WithLoss(torch.nn.Module):
    """Lets the whole loss, and not only `forward`, see the values that are being trained."""

    def __init__(self, module: torch.nn.Module, loss: ModelLoss) -> None:
        super().__init__()
        self.module, self._loss = module, [loss]  # in a list, so that it is never a submodule

    def forward(self, batch: Any, ctx: Context) -> Any:
        return self._loss[0](self.module, batch, ctx)


def trainable(model: torch.nn.Module, loss: ModelLoss) -> Trainable:
    """`model` and `loss(model, batch, ctx)`, as the arguments of an `ag.train.Learner`.

    Parameters and buffers are keyed by their names; frozen parameters count as buffers. Dropout
    draws from `ctx.key`. A submodule that is in evaluation mode while `model` is not stays so.
    """
    check_arguments(model, torch.nn.Module, "a torch.nn.Module", loss)
    named, changing = dict(model.named_parameters()), dict(model.named_buffers())
    if any(map(torch.nn.parameter.is_lazy, (*named.values(), *changing.values()))):
        raise DataError("The module has lazy parameters. Call it on one batch first.")
    params = {name: p.detach() for name, p in named.items() if p.requires_grad}
    fixed = {name: p.detach() for name, p in named.items() if not p.requires_grad}
    trains = {part: part.training or not model.training for part in model.modules()}
    whole = _WithLoss(model, loss)

    def run(params: Tensors, batch: Any, ctx: Context) -> tuple[Any, Tensors]:
        # Modules write to their buffers, and the learner may still need the old values.
        own = {name: ctx.buffers[name].clone() for name in changing}
        values = {_INSIDE + name: x for name, x in {**params, **ctx.buffers, **own}.items()}
        modes = {part: part.training for part in trains}
        try:
            for part, training in trains.items():
                part.training = training and ctx.train
            with KeyedDraws(ctx.key):
                result = torch.func.functional_call(whole, values, (batch, ctx))
        finally:
            for part, training in modes.items():
                part.training = training
        return result, {name: values[_INSIDE + name] for name in ctx.buffers}

    def write(params: Tensors, buffers: Tensors) -> None:
        targets = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        with torch.no_grad():
            for name, x in convert({**params, **buffers}, "torch", donate=True).items():
                targets[name].copy_(x)

    return make_trainable(run, params, {**changing, **fixed}, write)
