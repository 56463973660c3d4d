"""Gradients as values, by `torch.autograd.grad`. No tensor's flags or `.grad` are touched."""

from __future__ import annotations

import torch

from agnostic.backend._protocol import FlatFunction
from agnostic.errors import BackendError
from agnostic_torch._precomputed import as_root
from agnostic_torch._recording import memory_of

Tensors = list[torch.Tensor]
UNREACHED = "_agnostic_unreached"
"""The attribute that marks zeros which stand for no gradient."""


def differentiate(fn: FlatFunction, arrays: Tensors) -> tuple[Tensors, Tensors]:
    """As in `torch.func`, the results have a graph only if something outside may need it."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return _functional(fn, arrays)
    watched = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [_variable(x, watched) for x in arrays]
        outputs = fn(inputs)
        connected = watched and _reaches_beyond(outputs, inputs)
        if inputs and outputs[0].requires_grad:
            with as_root(outputs[0]):
                found = torch.autograd.grad(
                    outputs[0], inputs, create_graph=connected, allow_unused=True
                )
        else:
            found = [None] * len(inputs)
        if any(x.is_leaf and x.grad is not None for x in inputs):
            raise BackendError(
                "A backward pass inside the function reached one of its parameters. If that is a "
                "model's loss_fn, hand it the tensor in its batch, and not through a closure."
            )
        grads = _separate(found, inputs)
    return (outputs if connected else [x.detach() for x in outputs]), grads


def _functional(fn: FlatFunction, arrays: Tensors) -> tuple[Tensors, Tensors]:
    """The form that `torch.compile` and `torch.vmap` can see through."""

    def first_and_all(arrays: Tensors) -> tuple[torch.Tensor, Tensors]:
        outputs = fn(arrays)
        return outputs[0], outputs

    grads, outputs = torch.func.grad(first_and_all, has_aux=True)(arrays)
    return outputs, grads


def _variable(x: torch.Tensor, watched: bool) -> torch.Tensor:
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


def _separate(found: list[torch.Tensor | None], inputs: Tensors) -> Tensors:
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
