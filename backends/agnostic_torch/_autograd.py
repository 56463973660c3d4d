"""Gradients as values, by `torch.autograd.grad`. No tensor's flags or `.grad` are touched.

A module's loss runs its own backward pass, and `attach` makes that one node of the caller's graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agnostic.errors import BackendError
from agnostic.extend import FlatFunction
from agnostic_torch._internals import in_func_transform, memory_of

Tensors = list[Tensor]
UNREACHED = "_agnostic_unreached"
"""The attribute that marks zeros which stand for no gradient."""
Gradients = Sequence[Tensor | None]
Again = Callable[[Tensors, Callable[[Tensors], Gradients]], Gradients]
"""`again(inputs, then)` computes the outputs anew, with a graph, and returns `then(outputs)`."""

_depth = ContextVar("depth", default=0)
"""How many calls of `differentiate` are running."""
_deferred: ContextVar[list[bool] | None] = ContextVar("deferred", default=None)
"""Gets an entry for each node of `defer` in the innermost of them."""


def is_differentiating() -> bool:
    return _depth.get() > 0


def may_differentiate_twice() -> bool:
    """Whether a second derivative may be asked of what runs now, so that a kernel must have one."""
    return in_func_transform() or (not torch.compiler.is_compiling() and _depth.get() > 1)


@contextmanager
def _nested() -> Iterator[list[bool]]:
    deferred: list[bool] = []
    tokens = _depth.set(_depth.get() + 1), _deferred.set(deferred)
    try:
        yield deferred
    finally:
        _depth.reset(tokens[0])
        _deferred.reset(tokens[1])


def differentiate(fn: FlatFunction, arrays: Tensors) -> tuple[Tensors, Tensors]:
    """As in `torch.func`, the results have a graph only if something outside may need it."""
    if torch.compiler.is_compiling() or in_func_transform():
        return _functional(fn, arrays)
    watched = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad(), _nested() as deferred:
        inputs = [_variable(x, watched) for x in arrays]
        outputs = fn(inputs)
        connected = watched and _reaches_beyond(outputs, inputs)
        if any(x.is_leaf and x.grad is not None for x in inputs):
            raise BackendError(
                "A backward pass inside the function reached one of its parameters. If that is a "
                "model's loss_fn, hand it the tensor in its batch, and not through a closure."
            )
        found: Gradients = [None] * len(inputs)
        if inputs and outputs[0].requires_grad:
            # On a GPU, autograd's own thread would run our callbacks without their context.
            with _as_root(outputs[0]), torch.autograd.set_multithreading_enabled(False):
                if deferred and not connected and not _reaches_beyond(outputs, inputs):
                    outputs[0].backward()  # reentrant checkpoints refuse to run inside `grad`
                    found = [x.grad for x in inputs]
                else:
                    found = torch.autograd.grad(
                        outputs[0], inputs, create_graph=connected, allow_unused=True
                    )
        grads = _separate(found, inputs)
    return (outputs if connected else [x.detach() for x in outputs]), grads


def _functional(fn: FlatFunction, arrays: Tensors) -> tuple[Tensors, Tensors]:
    """The form that `torch.compile` and `torch.vmap` can see through."""

    def first_and_all(arrays: Tensors) -> tuple[Tensor, Tensors]:
        outputs = fn(arrays)
        return outputs[0], outputs

    grads, outputs = torch.func.grad(first_and_all, has_aux=True)(arrays)
    return outputs, grads


def _variable(x: Tensor, watched: bool) -> Tensor:
    """A node of its own, so that a tensor passed twice gets two gradients."""
    if watched and x.requires_grad:
        return x.view_as(x)
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()


def _reaches_beyond(outputs: Tensors, inputs: Tensors) -> bool:
    """Whether `outputs` depend on a trainable tensor other than the leaves made for this call."""
    own = {id(x) for x in inputs if x.is_leaf}
    if any(x.requires_grad and x.is_leaf and id(x) not in own for x in outputs):
        return True
    pending = [x.grad_fn for x in outputs if x.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        edges = node.next_functions
        if not edges and id(getattr(node, "variable", None)) not in own:
            return True
        for parent, _ in edges:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return False


def _separate(found: Gradients, inputs: Tensors) -> Tensors:
    """Dense gradients that can be written to: autograd hands out broadcast and shared ones."""
    grads, storages = [], set()
    for grad, x in zip(found, inputs, strict=True):
        if grad is None:
            grad = torch.zeros_like(x)
            setattr(grad, UNREACHED, True)
        else:
            grad = grad.to_dense().contiguous()
        storage = memory_of(grad)
        grads.append(grad.clone() if storage in storages else grad)
        storages.add(storage)
    return grads


def attach(outputs: Tensors, inputs: Tensors, grads: Gradients, again: Again) -> Tensors:
    """`outputs` as functions of `inputs`, given the gradients of the first.

    `again` is called only for second derivatives, and for the gradients of other outputs.
    """
    return list(_Outputs.apply((outputs, grads, again), *inputs))


def defer(outputs: Tensors, inputs: Tensors, pull: Callable[[Gradients], Gradients]) -> Tensors:
    """`outputs` as functions of `inputs`, whose gradients `pull(cotangents)` gives, once."""
    if (deferred := _deferred.get()) is not None:
        deferred.append(True)
    return list(_Deferred.apply(pull, outputs, *inputs))


def is_deferred(node: Any) -> bool:
    return hasattr(node, "agnostic_pull")


def reached_by(loss: Tensor) -> set[int]:
    """The ids of the inputs that `attach` was given a gradient of `loss` for."""
    if not hasattr(node := loss.grad_fn, "agnostic_root"):
        return set()
    return {id(x) for x, g in zip(node.inputs, node.grads, strict=True) if g is not None}


@contextmanager
def _as_root(loss: Tensor) -> Iterator[None]:
    """Around a backward pass from `loss`. If that is attached, its gradients need no scaling."""
    node = loss.grad_fn
    if ours := hasattr(node, "agnostic_root") and loss.output_nr == 0:
        node.agnostic_root = True
    try:
        yield
    finally:
        if ours:
            node.agnostic_root = False


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pull: Any, outputs: Tensors, *inputs: Tensor) -> Any:
        ctx.agnostic_pull = pull
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, None, *ctx.agnostic_pull(cotangents)


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: Any, *inputs: Tensor) -> Any:
        outputs, ctx.grads, ctx.again = known
        ctx.inputs, ctx.agnostic_root = inputs, False
        ctx.set_materialize_grads(False)
        return tuple([x.detach() for x in outputs])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, *_Pullback.apply(
            (ctx.grads, ctx.again, ctx.agnostic_root), *ctx.inputs, *cotangents
        )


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

        def second(outputs: Tensors) -> Gradients:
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
