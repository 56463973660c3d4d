"""`export_model` and `import_weights` for PyTorch."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from agnostic.backend import get_backend
from agnostic.backend._internal import describe_array
from agnostic.errors import PortError
from agnostic.extend import Tree
from agnostic.port import PortedModel
from agnostic.port._internal import (
    DRAWN,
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
from agnostic_torch._export._tracing import results_of, trace
from agnostic_torch._internals import TorchDispatchMode, version_of

COPIED = 2**27
"""The parameters of a model of more bytes share their memory with the module's."""
REGISTER = (
    "To register an operation, compute it with others of PyTorch: "
    "export_model(..., operations={'aten::name': function}). "
    "Write a branch on values with torch.where, and a selection as a mask."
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
    count = len(args) if isinstance(args, tuple | list) else 0
    names = positional_names(module.forward, count)
    inputs = tree_map(_detached, by_name(names, args, kwargs))
    tensors, ties = _tensors(module)
    parameters = dict(module.named_parameters())
    frozen = tuple([name for name, x in parameters.items() if not x.requires_grad])
    params = {name: x.detach() for name, x in parameters.items() if name not in frozen}
    buffers = {name: x.detach() for name, x in tensors.items() if name not in params}
    call, modes = _Call(module, names[:count], inputs), _Modes(module)

    def run(params: Weights, buffers: Weights, inputs: Inputs, train: bool) -> tuple[Tree, Weights]:
        state = {k: x if k in frozen else x.clone() for k, x in buffers.items()} | params
        given = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs)
        # Under a function mode, PyTorch's transformer layers take the path that is traced.
        with modes.set(train), BaseTorchFunctionMode(), _SteadyDraws():
            outputs = torch.func.functional_call(module, state, *call(given))
        return results_of(outputs, []), {name: state[name] for name in buffers}

    def traced(g: Builder, inputs: Inputs, train: bool, free: Free) -> tuple[Tree, Weights]:
        g.notes += modes.notes()
        with modes.set(train):
            return trace(g, module, call, inputs, free, ties, operations or {})

    shares = sum(x.nbytes for x in parameters.values()) > COPIED if copy is None else not copy
    source = ModelSource(
        get_backend("torch"), names, inputs, params, buffers, traced, run, REGISTER, frozen, ties
    )
    source.extras, source.checked_on, source.assumes_plural = extras_of(module), "torch", True
    with torch.inference_mode(False), torch.enable_grad():
        model = export(source, free, copy=not shares)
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


class _Call:
    """Turns named inputs into the arguments of the module."""

    def __init__(self, module: nn.Module, positional: list[str], example: Inputs) -> None:
        self._positional = positional
        # Hugging Face's models would return a cache of keys and values, which is no array.
        takes = inspect.signature(module.forward).parameters
        self._defaults = {"use_cache": False} if "use_cache" in takes else {}
        if not any(isinstance(x, Tensor) for x in leaves(plain(example))):
            raise PortError("Expected the arguments of one call as an example, but got no tensor.")

    def __call__(self, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = self._defaults | inputs
        return tuple([named.pop(name) for name in self._positional]), named


class _Modes:
    """Sets the module's mode. Layers that a training module keeps in evaluation stay there."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._flags = {name: (x, x.training) for name, x in module.named_modules()}

    def notes(self) -> list[str]:
        """What to report."""
        held = {name for name, (_, training) in self._flags.items() if not training}
        outermost = [x for x in self._flags if x in held and x.rpartition(".")[0] not in held]
        if not self._module.training or not outermost:
            return []
        return [f"In training, {describe_all(outermost)} stay in evaluation mode, as they are now."]

    @contextmanager
    def set(self, train: bool) -> Iterator[None]:
        """The block runs in this mode."""
        try:
            if not (train and self._module.training):
                self._module.train(train)
            yield
        finally:
            self._module.train(self._flags[""][1])
            for layer, training in self._flags.values():
                layer.training = training


class _SteadyDraws(TorchDispatchMode):
    """Gives every draw the value that the self-check takes, and leaves the generator alone."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.__name__.partition(".")[0], dict(kwargs or {})
        draws = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if not draws or "attention" in name or "rnn" in name:
            return op(*args, **kwargs)
        if name == "native_dropout":
            x, p, train = args
            return x / (1 - p) if train else x.clone(), torch.ones_like(x, dtype=torch.bool)
        with torch.random.fork_rng([]):
            drawn = op(*args, **kwargs)
        if name.startswith("bernoulli"):
            return drawn.fill_(1)
        if name == "randint":
            return drawn.fill_(args[0] if len(args) > 2 else 0)
        if name in ("uniform_", "normal_"):
            first, second = list(args[1:]) + [0.0, 1.0][len(args) - 1 :]
            return drawn.fill_(first + DRAWN * (second - first * (name == "uniform_")))
        return (
            drawn.fill_(DRAWN) if name.startswith("rand") and drawn.is_floating_point() else drawn
        )
