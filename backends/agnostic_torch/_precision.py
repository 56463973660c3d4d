"""A module's step in mixed precision, as under `torch.autocast` and `torch.amp.GradScaler`."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from agnostic.backend._internal import setting
from agnostic.train import Aux, Context
from agnostic.train._internal import (
    Forward,
    ModelLoss,
    own_precision,
    scaled_loss,
    split_loss,
    unscaled_loss,
)
from agnostic_torch._host import torch_dtype

Run = Callable[[Any, Any, Context], Forward]
_HALF: ContextVar[str | None] = ContextVar("half", default=None)


def forward_pass(loss: ModelLoss, model: Any, batch: Any, ctx: Context) -> tuple[Any, Aux]:
    """The user's loss, scaled for the backward pass. Inside `unscaling`, it is autocast."""
    half = _HALF.get()
    with torch.autocast(ctx.key.device.type, torch_dtype(half)) if half else nullcontext():
        value, aux = split_loss(loss(model, batch, ctx))
    return scaled_loss(value, ctx), aux


def unscaling(run: Run) -> Run:
    """`run`, whose loss is that of `forward_pass`, as `make_trainable` takes it."""

    def unscaled(params: Any, batch: Any, ctx: Context) -> Forward:
        with own_precision(ctx) as half, setting(_HALF, half):
            forward = run(params, batch, ctx)
        value, aux = forward.result
        return forward._replace(result=(unscaled_loss(value, ctx), aux))

    return unscaled
