"""A loss whose backward pass has run already, as one node of the caller's graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch.autograd.function import once_differentiable

Tensor: TypeAlias = torch.Tensor
Gradients = Sequence[Tensor | None]
Again = Callable[[list[Tensor], Callable[[list[Tensor]], Gradients]], Gradients]
"""`again(inputs, then)` computes the outputs anew, with a graph, and returns `then(outputs)`."""


def attach(
    outputs: list[Tensor], inputs: list[Tensor], grads: Gradients, again: Again
) -> list[Tensor]:
    """`outputs` as functions of `inputs`, given the gradients of the first.

    `again` is called only for second derivatives, and for the gradients of other outputs.
    """
    return list(_Outputs.apply((outputs, grads, again), *inputs))


@contextmanager
def as_root(loss: Tensor) -> Iterator[None]:
    """Around a backward pass from `loss`. If that is attached, its gradients need no scaling."""
    node = loss.grad_fn
    if ours := isinstance(node, _Outputs._backward_cls) and loss.output_nr == 0:
        node.is_root = True
    try:
        yield
    finally:
        if ours:
            node.is_root = False


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: Any, *inputs: Tensor) -> Any:
        outputs, ctx.grads, ctx.again = known
        ctx.inputs, ctx.is_root = inputs, False
        ctx.set_materialize_grads(False)
        return tuple([x.detach() for x in outputs])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, *_Pullback.apply((ctx.grads, ctx.again, ctx.is_root), *ctx.inputs, *cotangents)


class _Pullback(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: Any, *given: Any) -> Any:
        (grads, ctx.again, unit), ctx.given, ctx.count = known, given, len(known[0])
        ctx.set_materialize_grads(False)
        inputs, (first, *others) = given[: ctx.count], given[ctx.count :]
        if first is not None and all(x is None for x in others):
            return tuple([g if g is None else g.detach() if unit else g * first for g in grads])
        fresh = _variables(inputs)
        with torch.enable_grad():
            return tuple(ctx.again(fresh, lambda out: _pulled(out, fresh, [first, *others])))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        fresh = _variables(ctx.given)
        inputs = fresh[: ctx.count]

        def second(outputs: list[Tensor]) -> Gradients:
            grads = _pulled(outputs, inputs, fresh[ctx.count :], create_graph=True)
            return _pulled(grads, fresh, cotangents)

        with torch.enable_grad():
            return None, *ctx.again(inputs, second)


def _variables(tensors: Gradients) -> list[Any]:
    return [None if x is None else x.detach().requires_grad_() for x in tensors]


def _pulled(
    outputs: Gradients, inputs: Gradients, cotangents: Gradients, create_graph: bool = False
) -> Gradients:
    """`torch.autograd.grad`, with `None` allowed anywhere."""
    pairs = zip(outputs, cotangents, strict=True)
    live = [(y, v) for y, v in pairs if y is not None and v is not None and y.requires_grad]
    if not live:
        return [None] * len(inputs)
    ys, vs = zip(*live, strict=True)
    wanted = [x for x in inputs if x is not None]
    found = iter(torch.autograd.grad(ys, wanted, vs, create_graph=create_graph, allow_unused=True))
    return [None if x is None else next(found) for x in inputs]
