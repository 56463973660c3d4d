"""The forms in which frameworks hold each kind of layer, and the layouts that follow from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from agnostic.port._model import GATES, NORMS, OFFSET, UNKNOWN, Layout, Shape, join

ASK_ROLE = (
    "in roles=, as 'array' to move it as it is, 'skip' to leave it, or a kind such as "
    "'dense:in,out'."
)
_ALL = slice(None)
_MAIN = ("weight", "kernel", "w")
_BIAS = dict.fromkeys(("bias", "beta", "b", "offset"), "bias")
_WEIGHTED = {**dict.fromkeys(_MAIN, "kernel"), **_BIAS}
_EMBEDDING = dict.fromkeys((*_MAIN, "embedding", "embeddings"), "embedding")
_NORM = {
    **dict.fromkeys(("weight", "scale", "gamma", "g"), "scale"),
    **_BIAS,
    **dict.fromkeys(("mean", "running_mean", "moving_mean"), "mean"),
    **dict.fromkeys(("var", "variance", "running_var", "moving_variance"), "variance"),
    **dict.fromkeys(("count", "num_batches_tracked"), "count"),
}
_OFFSET_NORMS = ("rms_norm", "layer_norm")
_RECURRENT = ("input_kernel", "hidden_kernel", "input_bias", "hidden_bias", "bias")


@dataclass
class Unit:
    """A framework's layer, as its adapter finds it."""

    name: str
    form: str | None
    """A key of `FORMS`, or None for a layer that the adapter does not know."""
    tensors: dict[str, str]
    """The model's name for each tensor, by the layer's own name for it."""
    settings: dict[str, Any] = field(default_factory=dict)
    module: str | None = None
    """The framework's path for the layer, if that is not `name`."""
    input_axes: int = 1
    """How many leading axes of a dense kernel are inputs."""
    gates: str = ""
    """The order of packed gates, if it is not the canonical one."""
    channels: int | None = None
    channels_first: bool | None = None
    layer: Any = None
    """The framework's own object, if there is one."""


Found = Iterator[tuple[str, str, Layout]]
"""The layer, role and layout of each piece of a tensor."""


@dataclass(frozen=True)
class Form:
    """How to read the tensors of a layer."""

    kind: str
    roles: dict[str, str]
    """The role of each name that such a layer gives to a tensor."""
    split: Callable[[Unit, str, Shape], Found]
    """Gives nothing for a shape that cannot play the role."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that all layers of this form have."""


def _plain(unit: Unit, role: str, shape: Shape) -> Found:
    yield unit.name, role, Layout(shape, shape)


def _weighted(kind: str, kernel: Callable[[Unit, Shape], Layout | None]) -> Form:
    def split(unit: Unit, role: str, shape: Shape) -> Found:
        layout = kernel(unit, shape) if role == "kernel" else Layout((math.prod(shape),), shape)
        if layout is not None:
            yield unit.name, role, layout

    return Form(kind, _WEIGHTED, split)


def _in_out(unit: Unit, shape: Shape) -> Layout | None:
    inputs, outputs = shape[: unit.input_axes], shape[unit.input_axes :]
    return Layout((math.prod(inputs), math.prod(outputs)), shape) if outputs else None


def _out_in(unit: Unit, shape: Shape) -> Layout | None:
    return Layout(shape[::-1], shape, order=(1, 0)) if len(shape) == 2 else None


def _conv(kind: str, kernel: Callable[[Shape, int], Layout]) -> Form:
    return _weighted(
        kind, lambda unit, s: kernel(s, unit.settings.get("groups", 1)) if len(s) > 2 else None
    )


def _canonical(shape: Shape, groups: int) -> Layout:
    return Layout(shape, shape)


def _window_last(shape: Shape, groups: int) -> Layout:
    out, inputs, *window = shape
    return Layout((*window, inputs, out), shape, order=(*range(2, len(shape)), 1, 0))


def _depthwise(shape: Shape, groups: int) -> Layout:
    return Layout((*shape[:-2], 1, shape[-2] * shape[-1]), shape)


def _transposed_window_last(shape: Shape, groups: int) -> Layout:
    inputs, out, *window = shape
    factors = (groups, inputs // groups, out, *window)
    order = (*range(3, len(factors)), 1, 0, 2)
    return Layout((*window, inputs // groups, groups * out), factors, order=order)


def _swapped(shape: Shape, groups: int) -> Layout:
    *window, out, inputs = shape
    order = (*range(len(window)), len(window) + 1, len(window))
    return Layout((*window, inputs, out), shape, order=order)


def _flipped(shape: Shape, groups: int) -> Layout:
    return Layout(shape, shape, (slice(None, None, -1),) * (len(shape) - 2))


def _part(shape: Shape, number: int, parts: int, out_first: bool) -> Layout | None:
    """One of the equal parts into which the outputs of a kernel or bias are packed."""
    if len(shape) not in (1, 2) or shape[0 if out_first else -1] % parts:
        return None
    width = shape[0 if out_first else -1] // parts
    part = slice(number * width, (number + 1) * width)
    if len(shape) == 1:
        return Layout((width,), shape, (part,))
    if out_first:
        return Layout((shape[1], width), shape, (part,), (1, 0))
    return Layout((shape[0], width), shape, (_ALL, part))


def _packed_attention(out_first: bool) -> Form:
    def split(unit: Unit, role: str, shape: Shape) -> Found:
        for number, name in enumerate(("query", "key", "value")):
            if layout := _part(shape, number, 3, out_first):
                yield join(unit.name, name), role, layout

    return Form("dense", _WEIGHTED, split)


def _recurrent(kind: str, out_first: bool) -> Form:
    """A name such as ``bias`` is for all gates, ``bias_i`` for one, and ``biases`` for two rows."""

    def split(unit: Unit, role: str, shape: Shape) -> Found:
        gates = unit.gates or GATES[kind]
        if role == "biases":
            rows = [f"{side}_bias_{gate}" for side in ("input", "hidden") for gate in gates]
            flat = (math.prod(shape),)
            packed = {name: _part(flat, i, len(rows), False) for i, name in enumerate(rows)}
        elif role in _RECURRENT:
            packed = {
                f"{role}_{gate}": _part(shape, i, len(gates), out_first)
                for i, gate in enumerate(gates)
            }
        else:
            packed = {role: _part(shape, 0, 1, out_first)}
        for name, layout in packed.items():
            # A GRU's reset gate multiplies one bias of the candidate, and never a lone one.
            lone = name == "bias_n" and unit.settings.get("reset_after", True)
            if layout is not None:
                yield unit.name, "input_bias_n" if lone else name, layout

    single = [f"{role}_{gate}" for role in _RECURRENT for gate in GATES[kind]]
    return Form(kind, {name: name for name in (*_RECURRENT, "biases", *single)}, split)


FORMS: dict[str, Form] = {
    "dense:in,out": _weighted("dense", _in_out),
    "dense:out,in": _weighted("dense", _out_in),
    "qkv:in,out": _packed_attention(False),
    "qkv:out,in": _packed_attention(True),
    "conv:window,in,out": _conv("conv", _canonical),
    "conv:out,in,window": _conv("conv", _window_last),
    "conv:window,in,multiplier": _conv("conv", _depthwise),
    "conv_transpose:window,in,out": _conv("conv_transpose", _canonical),
    "conv_transpose:in,out,window": _conv("conv_transpose", _transposed_window_last),
    "conv_transpose:window,out,in": _conv("conv_transpose", _swapped),
    "conv_transpose:flipped,in,out": _conv("conv_transpose", _flipped),
    **{f"{kind}:in,out": _recurrent(kind, False) for kind in GATES},
    **{f"{kind}:out,in": _recurrent(kind, True) for kind in GATES},
    **{kind: Form(kind, _NORM, _plain) for kind in NORMS},
    **{f"{kind}:1+scale": Form(kind, _NORM, _plain, {OFFSET: 1}) for kind in _OFFSET_NORMS},
    "embedding": Form("embedding", _EMBEDDING, _plain),
    **{kind: Form(kind, {"value": "value"}, _plain) for kind in ("array", UNKNOWN)},
}


def usual_form(kind: str, framework: str) -> str:
    """The form in which a framework's own layers of `kind` hold their tensors."""
    if kind == "conv_transpose":
        orders = {"torch": "in,out,window", "keras": "window,out,in"}
        return f"{kind}:{orders.get(framework, 'flipped,in,out')}"
    if kind == "conv":
        return "conv:out,in,window" if framework == "torch" else "conv:window,in,out"
    if kind in ("dense", "qkv", *GATES):
        return f"{kind}:out,in" if framework == "torch" else f"{kind}:in,out"
    return kind


def batch_norm_settings(eps: float, old_weight: float) -> dict[str, Any]:
    """The settings of a batch norm of Flax or Keras, whose momentum weighs the old value."""
    return {"eps": eps, "momentum": round(1 - old_weight, 12), "running_variance": "biased"}
