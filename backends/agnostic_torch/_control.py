"""`vmap`, `checkpoint` and custom gradients. `scan` and `cond` are Python's own."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from agnostic.extend import FlatBackward, FlatFunction, branch_error
from agnostic_torch import _checkpoint
from agnostic_torch._autograd import is_differentiating
from agnostic_torch._internals import CAN_RECORD, in_func_transform, no_autocast
from agnostic_torch._recording import current_recording

Tensors = list[Tensor]


def vmap(fn: FlatFunction, arrays: Tensors) -> Tensors:
    if torch.compiler.is_compiling():
        return torch.func.vmap(fn, randomness="different")(arrays)
    try:
        with warnings.catch_warnings():
            # For an operation without a batching rule PyTorch loops, which is all that we could do.
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.func.vmap(fn, randomness="different")(arrays)
    except RuntimeError as error:  # a loop can do what this cannot, and raises a real fault again
        raise branch_error() from error


def checkpoint(fn: FlatFunction, arrays: Tensors) -> Tensors:
    hidden = torch.compiler.is_compiling() or in_func_transform()  # neither allows autograd's hooks
    if hidden or not (CAN_RECORD and no_autocast and torch.is_grad_enabled()):
        return fn(arrays)
    if (recording := current_recording()) is not None:
        if not is_differentiating():
            return fn(arrays)
        recording.abandon("a recording would keep what checkpoint frees")
    return _checkpoint.checkpoint(fn, arrays)


def attach_vjp(
    outputs: Tensors, inputs: Tensors, residuals: Tensors, backward: FlatBackward
) -> Tensors:
    rule = _Backward(backward, len(outputs), len(outputs) + len(inputs))
    return list(_Attached.apply(rule, *outputs, *inputs, *residuals))


class _Backward:
    """A class, so that `torch.func` takes it for one value."""

    def __init__(self, pull: FlatBackward, outputs: int, start: int) -> None:
        self.pull, self.outputs, self.start = pull, outputs, start


class _Attached(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: _Backward, *tensors: Tensor) -> Any:
        return tuple([x.clone() for x in tensors[: rule.outputs]])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rule = inputs[0]
        ctx.save_for_backward(*inputs[1 + ctx.rule.start :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        residuals = list(ctx.saved_tensors)
        grads = ctx.rule.pull(residuals, list(cotangents))
        return None, *[None] * len(cotangents), *grads, *[None] * len(residuals)
