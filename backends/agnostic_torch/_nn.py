"""The primitives of `ag.nn` on PyTorch's own kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from agnostic.backend._internal import TRACED_BY, index_error
from agnostic_torch._autograd import may_differentiate_twice
from agnostic_torch._internals import in_func_transform

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


def _for_dims(name: str, x: Tensor) -> Callable[..., Tensor]:
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _symmetric(
    x: Tensor, padding: Padding, value: float, always: bool = False
) -> tuple[Tensor, list[int]]:
    """`x`, and the padding that is left for a kernel which adds as much before as after."""
    if any(before != after or (always and before) for before, after in padding):
        flat = [n for pair in reversed(padding) for n in pair]
        return functional.pad(x, flat, value=value), [0] * len(padding)
    return x, [before for before, _ in padding]


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Sizes, padding: Padding, *rest: Any
) -> Tensor:
    x, both = _symmetric(x, padding, 0)
    return _for_dims("conv", x)(x, weight, bias, stride, both, *rest)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    both, extra = [before for before, _ in padding], [before - after for before, after in padding]
    return _for_dims("conv_transpose", x)(x, weight, bias, stride, both, extra, groups, dilation)


def _max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Padding, dilation: Sizes) -> Tensor:
    # A dilated window can miss the input altogether, for which the kernel has no valid index.
    x, both = _symmetric(x, padding, -math.inf, always=max(dilation) > 1)
    return _for_dims("max_pool", x)(x, kernel, stride, both, dilation)


def _avg_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Padding) -> Tensor:
    x, both = _symmetric(x, padding, 0, always=x.ndim == 5)  # there the kernel must fit unpadded
    return _for_dims("avg_pool", x)(x, kernel, stride, both)


def _interpolate(
    x: Tensor, size: Sizes, scales: Any, mode: str, corners: bool, antialias: bool
) -> Any:
    """Only where PyTorch's kernels agree with each other, whatever the layout and the dtype."""
    if mode.startswith("nearest"):
        whole = all(new % old == 0 for new, old in zip(size, x.shape[2:], strict=True))
        return (
            functional.interpolate(x, size, mode="nearest-exact")
            if whole and not scales
            else NotImplemented
        )
    if scales or antialias or x.element_size() < 4:
        return NotImplemented
    name = ("", "bi", "tri")[x.ndim - 3] + mode
    return functional.interpolate(x, size, mode=name, align_corners=corners)


def _affine(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The derivatives of PyTorch's norms fail on a bias that has no weight."""
    return torch.ones_like(bias) if weight is None and bias is not None else weight, bias


def _half_on_cpu(x: Tensor) -> bool:
    """Whether a kernel would keep its statistics or its state in half precision."""
    return x.element_size() < 4 and x.is_cpu


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    if _half_on_cpu(x):
        return NotImplemented
    return functional.layer_norm(x, x.shape[-1:], *_affine(weight, bias), eps)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    if in_func_transform() or not eps:
        return NotImplemented
    mean, var, count = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1]), x.numel() // x.shape[1]
    y = functional.batch_norm(x, mean, var, *_affine(weight, bias), True, 1.0, eps)
    return y, mean, var * ((count - 1) / count)


def _group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Any:
    if x.element_size() < 4:  # on CUDA too, the kernel would round its statistics to that
        return NotImplemented
    return torch.group_norm(x.contiguous(), groups, *_affine(weight, bias), eps)


def _hardswish(x: Tensor) -> Any:
    if x.dtype == torch.float64 and not x.is_cpu:  # where the kernel's 1/6 is a float32
        return NotImplemented
    return functional.hardswish(x)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, is_causal: bool, scale: float) -> Any:
    if scale <= 0:  # the fused kernel scales the -inf of a causal mask too
        return NotImplemented
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def _in_one_buffer(weights: Any) -> list[Tensor]:
    """As cuDNN reads them. PyTorch's own copy warns at each call, and fails on a strided weight."""
    full = [weights[0].new_zeros(len(weights[0])) if w is None else w for w in weights]
    parts = torch.cat([w.reshape(-1) for w in full]).split([w.numel() for w in full])
    return [part.view(w.shape) for part, w in zip(parts, full, strict=True)]


def _recurrent(run: Callable[..., Any], x: Tensor, states: list[Tensor], weights: Any) -> Any:
    if _half_on_cpu(x) or torch.compiler.is_compiling():  # which has no use for these kernels
        return NotImplemented
    weights = _in_one_buffer(weights) if x.is_cuda else [w for w in weights if w is not None]
    stacked = [h[None].contiguous() for h in states]
    state = stacked if run is torch.lstm else stacked[0]
    # One layer, no dropout, one direction, time first. cuDNN keeps what gradients need if training.
    ys, *ends = run(
        x, state, weights, len(weights) == 4, 1, 0.0, torch.is_grad_enabled(), False, False
    )
    return ys, *[end[0] for end in ends]


def _first_order(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, which has no second derivative and no rule for `vmap`, where neither is needed."""
    return lambda *args: NotImplemented if may_differentiate_twice() else kernel(*args)


def _raise_outside(indices: Tensor, name: str, limit: int) -> Tensor:
    values = indices.numpy()
    if values.min() < 0 or values.max() >= limit:
        position = int(((values < 0) | (values >= limit)).argmax())
        raise index_error(name, position, int(values[position]), limit)
    return indices.clone()


# As an operator, the check is part of a recording and of what torch.compile makes.
_library = torch.library.Library("agnostic", "FRAGMENT")
_library.define("check_range(Tensor indices, str name, SymInt limit) -> Tensor")
_library.impl("check_range", _raise_outside, "CPU")
_library.impl("check_range", lambda indices, name, limit: torch.empty_like(indices), "Meta")


def _check_range(indices: Tensor, name: str, limit: int) -> Any:
    if not indices.is_cpu and (torch.compiler.is_compiling() or TRACED_BY.get() is not None):
        # Raising would mean a wait for the device, even where the function ends up running eagerly.
        return indices.clamp(0, max(limit - 1, 0)), ((indices >= 0) & (indices < limit)).all()
    if not indices.is_cpu or in_func_transform():
        return NotImplemented
    return torch.ops.agnostic.check_range.default(indices, name, limit)


NN_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "attention": _first_order(_attention),
    "avg_pool": _avg_pool,
    "batch_norm": _batch_norm,
    "binary_cross_entropy": partial(functional.binary_cross_entropy_with_logits, reduction="none"),
    "check_range": _check_range,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "cross_entropy": lambda x, target: functional.cross_entropy(x, target.long(), reduction="none"),
    "elu": torch.ops.aten.elu.default,
    "embedding": lambda weight, indices: functional.embedding(indices, weight),
    "gelu": lambda x, approximate: functional.gelu(x, approximate=approximate),
    "group_norm": _group_norm,
    "gru": _first_order(lambda x, h, *weights: _recurrent(torch.gru, x, [h], weights)),
    "hardswish": _hardswish,
    "hardtanh": functional.hardtanh,
    "interpolate": _interpolate,
    "layer_norm": _layer_norm,
    "leaky_relu": functional.leaky_relu,
    "linear": functional.linear,
    "log_softmax": torch.log_softmax,
    "logsigmoid": functional.logsigmoid,
    "lstm": _first_order(lambda x, h, c, *w: _recurrent(torch.lstm, x, [h, c], w)),
    "max_pool": _max_pool,
    "mish": functional.mish,
    "relu": torch.relu,
    "rms_norm": lambda x, *rest: functional.rms_norm(x, x.shape[-1:], *rest),
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "softmax": torch.softmax,
    "softplus": functional.softplus,
}
