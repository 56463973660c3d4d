"""`export_model` and `import_weights` for PyTorch."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from agnostic.backend import get_backend
from agnostic.backend._internal import describe_array
from agnostic.errors import PortError
from agnostic.extend import Tree
from agnostic.port import PortedModel
from agnostic.port._internal import (
    Builder,
    Free,
    Inputs,
    ModelSource,
    Weights,
    by_name,
    check_weights,
    export,
    plain,
    positional_names,
)
from agnostic.tree import leaves
from agnostic.tree import map as tree_map
from agnostic.tree._internal import describe_all
from agnostic_torch._export._hugging_face import extras_of
from agnostic_torch._export._reference import ModuleFunction
from agnostic_torch._export._tracing import trace
from agnostic_torch._fsdp import fsdp_modules
from agnostic_torch._host import is_dtensor
from agnostic_torch._internals import version_of

COPIED = 2**27
"""The parameters of a model of more bytes share their memory with the module's."""
REGISTER = (
    "To register an operation, compute it with others of PyTorch: "
    "export_model(..., operations={'aten::name': function}). "
    "Write a branch on values with torch.where, and a selection as a mask."
)
_COUNTERS = (
    "Each call changes {}, which is no buffer. The ported model keeps the present value, so it "
    "will differ if the forward pass reads that."
)


def export_model(
    module: nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    free: Mapping[str, Any] | None = None,
    operations: Mapping[Any, Callable[..., Any]] | None = None,
    copy: bool | None = None,
) -> PortedModel:
    """`module` as a model that runs and trains on any backend, given the arguments of one call.

    `free` names the axes of each input that may change; by default, all that the module allows.
    `operations` gives, for the name of an unsupported operation, a PyTorch function that computes
    it. Weights are copied, unless they take over 128 MiB and `copy` is not set: the model must
    then be saved or moved before the module trains on. The module is left as it was.
    """
    if not isinstance(module, nn.Module):
        raise PortError(f"Expected a torch.nn.Module, but got {describe_array(module)}.")
    module = getattr(module, "_orig_mod", module)  # what torch.compile has wrapped
    if fsdp_modules(module) or any(map(is_dtensor, module.parameters())):
        raise PortError(
            "A sharded module cannot be traced. Export a copy that is not sharded, after "
            "import_run(export_run(module), copy) on every rank has given it the weights."
        )
    count = len(args) if isinstance(args, tuple | list) else 0
    names = positional_names(module.forward, count)
    inputs = tree_map(_detached, by_name(names, args, kwargs))
    tensors, ties = _tensors(module)
    parameters = dict(module.named_parameters())
    frozen = tuple([name for name, x in parameters.items() if not x.requires_grad])
    params = {name: x.detach() for name, x in parameters.items() if name not in frozen}
    buffers = {name: x.detach() for name, x in tensors.items() if name not in params}
    if not any(isinstance(x, Tensor) for x in leaves(plain(inputs))):
        raise PortError("Expected the arguments of one call as an example, but got no tensor.")
    function, counters = ModuleFunction(module, names[:count], frozen), dict[str, None]()

    def traced(g: Builder, inputs: Inputs, train: bool, free: Free) -> tuple[Tree, Weights]:
        with function.mode(train):
            found = trace(g, module, function.arguments, inputs, free, ties, operations or {})
        if not g.problems.lines() and (own := function.counters(params, buffers, inputs, train)):
            counters[_COUNTERS.format(describe_all(own))] = None
        g.notes += [*function.notes(), *counters]
        return found

    shares = sum(x.nbytes for x in parameters.values()) > COPIED if copy is None else not copy
    given = names, inputs, params, buffers
    source = ModelSource(get_backend("torch"), *given, traced, function.run, REGISTER, frozen, ties)
    source.extras, source.checked_on, source.assumes_plural = extras_of(module), "torch", True
    with torch.inference_mode(False), torch.enable_grad():
        model = export(source, free, copy=not shares)
    for text in counters:
        warnings.warn(text, stacklevel=2)
    if shares:
        shared = {name: params[name] if name in params else buffers[name] for name in parameters}
        model._unchanged = _watch(shared)
    return model


def import_weights(model: PortedModel, module: nn.Module) -> nn.Module:
    """Copy the weights of `model` into the module that it came from, or one like it.

    Returns `module`. After an error, that is unchanged.
    """
    if not isinstance(model, PortedModel) or not isinstance(module, nn.Module):
        raise PortError(
            "Expected a ported model and a torch.nn.Module, but got "
            f"{describe_array(model)} and {describe_array(module)}."
        )
    (tensors, ties), weights, backend = _tensors(module), model._weights(), get_backend("torch")
    if cut := [
        k for k, owner in ties.items() if model.ties.get(k, k) != model.ties.get(owner, owner)
    ]:
        raise PortError(
            f"The module ties {describe_all(cut)} to other weights; the model does not."
        )
    tensors_by_any_name = tensors | {name: tensors[owner] for name, owner in ties.items()}
    # JAX narrows a counter to 32 bits.
    check_weights("weights", weights, tensors_by_any_name, lambda x: x.replace("int64", "int32"))
    with torch.no_grad():
        for name, x in tensors.items():
            new = backend.asarray(weights[name], copy=False)
            if new.data_ptr() != x.data_ptr():
                x.copy_(new)
    return module


def _detached(x: Any) -> Any:
    return x.detach().clone() if isinstance(x, Tensor) else x


def _tensors(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each parameter and buffer under its first name, and what its other names stand for."""
    tensors, ties, owners = {}, {}, dict[int, str]()
    for name, x in itertools.chain(
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    ):
        if nn.parameter.is_lazy(x) or x.is_meta or x.layout is not torch.strided:
            raise PortError(
                f"Expected dense weights with values, but {name!r} is lazy, meta or sparse."
            )
        if (owner := owners.setdefault(id(x), name)) == name:
            tensors[name] = x
        else:
            ties[name] = owner
    return tensors, ties


def _watch(shared: Weights) -> Callable[[Weights], None]:
    """A check that none of `shared` that is still among a model's weights has been written to."""
    versions = {name: (weakref.ref(x), version_of(x)) for name, x in shared.items()}

    def check(held: Weights) -> None:
        for name, (x, version) in versions.items():
            if held[name] is x() and version_of(held[name]) != version:
                raise PortError(
                    f"{name!r} has changed since the export, and a large model shares its memory "
                    "with the module. Export it again, with copy=True to keep the two apart."
                )

    return check
