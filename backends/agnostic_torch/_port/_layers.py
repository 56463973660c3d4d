"""Describing a `torch.nn.Module`: its layers, and which of them take a flattened feature map."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from agnostic.backend._internal import describe_array
from agnostic.errors import PortError
from agnostic.extend import dtype_name
from agnostic.port._internal import (
    ConvWindow,
    Model,
    Remarks,
    Spec,
    Unit,
    Upstream,
    conv_settings,
    describe,
    follow,
    join,
    ported_model,
    transposed_settings,
)
from agnostic_torch._fsdp import fsdp_modules, reshard
from agnostic_torch._internals import BatchNorm, ConvNd
from agnostic_torch._port._norms import probed
from agnostic_torch._ported import PortedModule

_RECURRENT = {
    "weight_ih": "input_kernel",
    "weight_hh": "hidden_kernel",
    "bias_ih": "input_bias",
    "bias_hh": "hidden_bias",
}
_KEEPS_ORDER = re.compile(
    r"(.*(elu|silu|mish|swish|tanh|sigmoid|softplus|dropout|pool|norm|pad).*"
    r"|identity|i?add|i?mul|sub|truediv|contiguous|clone|float|double|to)_?"
)


def describe_model(
    model: Any, roles: Any, problems: Remarks, *, lenient: bool = False
) -> tuple[Model, dict[str, torch.Tensor]]:
    """The description of `model`, and its tensors by the names used there."""
    if not isinstance(model, nn.Module):
        raise PortError(f"Expected a torch.nn.Module, but got {describe_array(model)}.")
    model = unwrapped(model)
    reshard(fsdp_modules(model))
    if isinstance(model, PortedModule):
        params, buffers = model._weights()
        weights = params | buffers
        return ported_model({name: _spec(x) for name, x in weights.items()}), weights
    tensors: dict[str, torch.Tensor] = {}
    names: dict[int, str] = {}
    units: dict[str, Unit] = {}
    for path, module in model.named_modules():
        own = {}
        held = [*module._parameters.items(), *module._buffers.items()]
        for local, x in held:
            if x is not None and local not in module._non_persistent_buffers_set:
                if nn.parameter.is_lazy(x) or x.is_meta:
                    raise PortError(f"{join(path, local)!r} has no values yet. Run the model once.")
                own[local] = names.setdefault(id(x), join(path, local))
                tensors[own[local]] = x
        parent, _, last = path.rpartition(".")
        if last == "out_proj" and isinstance(model.get_submodule(parent), nn.MultiheadAttention):
            settings = {"heads": model.get_submodule(parent).num_heads}
            found = [Unit(join(parent, "out"), "dense:out,in", own, settings, module=path)]
        else:
            found = list(_units(path, module, own)) if own else []
        units.update({f"{path}/{i}" if i else path: unit for i, unit in enumerate(found)})
    _find_flattened(model, units)
    specs = {name: _spec(x) for name, x in tensors.items()}
    described = describe("torch", units.values(), specs, roles, problems, lenient=lenient)
    described.unsaved = tuple(name for name, _ in model.named_buffers() if name not in tensors)
    return described, tensors


def _spec(x: torch.Tensor) -> Spec:
    parameter = isinstance(x, nn.Parameter)
    return Spec(tuple(x.shape), dtype_name(x.dtype), parameter, parameter and not x.requires_grad)


def unwrapped(model: nn.Module) -> nn.Module:
    """`model` without the wrappers that compile or replicate it."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def _units(path: str, module: Any, own: dict[str, str]) -> Iterator[Unit]:
    if isinstance(module, nn.MultiheadAttention):
        yield from _attention(path, module, own)
    elif isinstance(module, nn.LSTM | nn.GRU | nn.LSTMCell | nn.GRUCell):
        yield from _recurrent(path, module, own)
    else:
        form, settings = probed(module) or _form(module)
        yield Unit(path, form, own, settings, layer=module)


def _form(module: Any) -> tuple[str | None, dict[str, Any]]:
    if isinstance(module, nn.Linear):
        return "dense:out,in", {}
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # GPT-2's dense layer
        return "dense:in,out", {}
    if isinstance(module, ConvNd):
        window, groups = (
            ConvWindow(module.kernel_size, module.stride, module.dilation),
            module.groups,
        )
        if module.transposed:
            seen = transposed_settings(window, groups, module.padding, module.output_padding)
            return "conv_transpose:in,out,window", seen
        seen = conv_settings(window, groups, module.padding, module.padding_mode)
        return "conv:out,in,window", seen
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding", {"padding_index": module.padding_idx}
    if isinstance(module, BatchNorm):
        seen = {"eps": module.eps, "momentum": module.momentum, "running_variance": "unbiased"}
        return "batch_norm", seen
    if isinstance(module, nn.GroupNorm):
        return "group_norm", {"eps": module.eps, "groups": module.num_groups}
    if isinstance(module, nn.LayerNorm):
        return "layer_norm", {"eps": module.eps}
    if isinstance(module, nn.RMSNorm):
        eps = torch.finfo(module.weight.dtype).eps if module.eps is None else module.eps
        return "rms_norm", {"eps": eps}
    return None, {}


def _attention(path: str, module: Any, own: dict[str, str]) -> Iterator[Unit]:
    settings, own = {"heads": module.num_heads}, dict(own)
    packed = {x: own.pop(f"in_proj_{x}") for x in ("weight", "bias") if f"in_proj_{x}" in own}
    for name in ("query", "key", "value"):
        if weight := own.pop(f"{name[0]}_proj_weight", None):
            yield Unit(join(path, name), "dense:out,in", {"weight": weight}, settings, module=path)
    yield Unit(path, "qkv:out,in", {**packed, **own}, settings)


def _recurrent(path: str, module: Any, own: dict[str, str]) -> Iterator[Unit]:
    """One unit for each layer and direction, named ``l0``, ``l0_reverse``, ... if several."""
    kind = "lstm" if isinstance(module, nn.LSTM | nn.LSTMCell) else "gru"
    cells: dict[str, dict[str, str]] = {}
    for local, tensor in own.items():
        stem = "_".join(local.split("_")[:2])
        cells.setdefault(local[len(stem) + 1 :], {})[_RECURRENT.get(stem, local)] = tensor
    for suffix, tensors in cells.items():
        name = join(path, suffix) if len(cells) > 1 else path
        settings = {"reset_after": True} if kind == "gru" else {}
        yield Unit(name, f"{kind}:out,in", tensors, settings, module=path)


def _find_flattened(model: nn.Module, units: dict[str, Unit]) -> None:
    """Mark `units`, which are keyed by module, as far as `torch.fx` can follow `forward`."""
    if not any(str(unit.form).startswith("conv") for unit in units.values()):
        return
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True  # so that `forward` cannot write to a real buffer
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = tracer.trace(copy.copy(model))
    except Exception:  # code that branches on values can fail in any way; the import then asks
        return
    for node in graph.nodes:
        if node.op == "call_module" and node.target in units:
            follow(units[node.target], _stages(model, node))


def _stages(model: nn.Module, node: Any) -> Iterator[Upstream]:
    while node.args and isinstance(node := node.args[0], fx.Node):
        module = model.get_submodule(node.target) if node.op == "call_module" else None
        called = node.target if module is None else type(module)
        name = getattr(called, "__name__", str(called)).lower()
        if isinstance(module, ConvNd):
            yield Upstream("conv", module.out_channels, True)
        elif isinstance(module, nn.Linear):
            yield Upstream("dense")
        elif name in ("flatten", "view", "reshape"):
            yield Upstream("flatten" if _gives_rows(name, module, node) else "other")
        elif name in ("permute", "transpose", "movedim", "swapaxes"):
            axes = node.args[1] if len(node.args) == 2 else node.args[1:]
            known = name == "permute" and isinstance(axes, tuple | list)
            yield Upstream("permute", axes=tuple(axes) if known else ())
        elif "adaptive" in name and _is_global(module, node):
            yield Upstream("pool")
        elif node.op == "placeholder" or not _KEEPS_ORDER.fullmatch(name):
            yield Upstream("other")


def _gives_rows(name: str, module: Any, node: fx.Node) -> bool:
    """Whether a change of shape leaves one row for each example."""
    given = node.args[1:]
    if name != "flatten":
        return len(given[0] if given and isinstance(given[0], tuple | list) else given) == 2
    axes = {
        "end_dim": -1,
        **dict(zip(("start_dim", "end_dim"), given, strict=False)),
        **node.kwargs,
    }
    ends = (
        (module.start_dim, module.end_dim) if module else (axes.get("start_dim"), axes["end_dim"])
    )
    return ends == (1, -1)


def _is_global(module: Any, node: fx.Node) -> bool:
    size = node.args[-1] if module is None else module.output_size
    return set(size if isinstance(size, tuple | list) else [size]) == {1}
