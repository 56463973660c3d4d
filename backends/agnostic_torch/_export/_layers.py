"""PyTorch's layers, activations and losses, as calls of `ag.nn`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from agnostic.port._internal import Node
from agnostic_torch._export._table import LOWERINGS, AtenCall, along, lowers

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_REDUCTIONS = ("none", "mean", "sum")


def _same(name: str, c: AtenCall, x: Node, *args: Any, **options: Any) -> Node:
    """A function that takes its arguments as ATen's does."""
    given = [c.cast(y) if isinstance(y, Node) else y for y in (x, *args)]
    return c.g.call(f"nn.{name}", *given, **options)


def _pool(name: str, c: AtenCall, x: Node, kernel: Any, stride: Any = (), *args: Any) -> Any:
    y = c.g.call(f"nn.{name}", x, kernel, stride or None, *args)
    if len(c.results) == 1:
        return y
    both = c.g.call(f"nn.{name}", x, kernel, stride or None, *args, return_indices=True)
    return y, c.g.items(both, 2)[1]


def _adaptive_max(name: str, c: AtenCall, x: Node, size: Any) -> Any:
    return c.g.call(name, x, size), c.g.items(c.g.call(name, x, size, True), 2)[1]


def _resize(mode: str, c: AtenCall, x: Node, size: Any, *args: Any) -> Node:
    corners, rest = (None, args) if mode.startswith("nearest") else (args[0], args[1:])
    scales: Any = rest[0] if rest and isinstance(rest[0], list | tuple) else rest
    if size is not None and any(scale is not None for scale in scales):
        raise NotImplementedError
    smooth = {"antialias": True} if mode.endswith("_aa") else {}
    scales = scales if size is None else None
    return c.nn.interpolate(x, size, scales, mode.removesuffix("_aa"), corners, **smooth)


for _name in (
    *("linear", "relu", "relu6", "leaky_relu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("hardtanh", "hardsigmoid", "hardswish", "glu", "prelu"),
):
    LOWERINGS[_name] = functools.partial(_same, _name)
for _n, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in (f"conv{_n}d", f"conv_transpose{_n}d", f"adaptive_avg_pool{_n}d"):
        LOWERINGS[_name] = functools.partial(_same, _name)
    for _name in (f"max_pool{_n}d", f"avg_pool{_n}d"):
        lowers(f"{_name} {_name}_with_indices")(functools.partial(_pool, _name))
    LOWERINGS[f"_adaptive_avg_pool{_n}d"] = LOWERINGS[f"adaptive_avg_pool{_n}d"]
    _name = f"adaptive_max_pool{_n}d"
    LOWERINGS[_name] = functools.partial(_adaptive_max, f"nn.{_name}")
    LOWERINGS[f"upsample_nearest{_n}d"] = functools.partial(_resize, "nearest")
    LOWERINGS[f"_upsample_nearest_exact{_n}d"] = functools.partial(_resize, "nearest-exact")
    LOWERINGS[f"upsample_{_linear}{_n}d"] = functools.partial(_resize, _linear)
LOWERINGS.update(
    upsample_bicubic2d=functools.partial(_resize, "bicubic"),
    _upsample_bicubic2d_aa=functools.partial(_resize, "bicubic_aa"),
    _upsample_bilinear2d_aa=functools.partial(_resize, "bilinear_aa"),
    log_sigmoid=functools.partial(_same, "logsigmoid"),
    pad=functools.partial(_same, "pad"),
    constant_pad_nd=lambda c, x, pad, value=0: c.nn.pad(x, pad, "constant", value),
    layer_norm=lambda c, x, shape, weight=None, bias=None, eps=1e-5, cudnn_enable=True: (
        c.nn.layer_norm(c.cast(x), shape, weight, bias, eps)
    ),
    group_norm=lambda c, x, groups, weight=None, bias=None, eps=1e-5, cudnn_enabled=True: (
        c.nn.group_norm(c.cast(x), groups, weight, bias, eps)
    ),
    rms_norm=lambda c, x, shape, weight=None, eps=None: c.nn.rms_norm(x, shape, weight, eps),
    one_hot=lambda c, x, num_classes=-1: c.nn.one_hot(x, c.shape[-1]),
)
for _name in ("softmax", "log_softmax"):
    lowers(f"{_name} _{_name}")(
        lambda c, x, dim, dtype=None, name=_name: c.g.call(f"nn.{name}", c.cast(x), dim)
    )


@lowers("elu")
def _elu(c: AtenCall, x: Node, alpha: float = 1.0) -> Node:
    return c.nn.elu(x, alpha)


@lowers("convolution")
def _convolution(c: AtenCall, x: Node, weight: Node, bias: Any, *options: Any) -> Node:
    stride, padding, dilation, transposed, more, groups = options
    rest = (more, groups, dilation) if transposed else (dilation, groups)
    name = f"conv{'_transpose' * transposed}{weight.ndim - 2}d"
    return _same(name, c, x, weight, bias, stride, padding, *rest)


@lowers("embedding")
def _embedding(
    c: AtenCall,
    weight: Node,
    ids: Node,
    padding: int = -1,
    by_count: bool = False,
    sparse: bool = False,
) -> Node:
    if by_count:
        raise NotImplementedError
    c.within(ids, weight.shape[0])
    return c.nn.embedding(ids, weight, *([] if padding == -1 else [padding]))


@lowers("dropout")
def _dropout(c: AtenCall, x: Node, p: float, train: bool) -> Node:
    return c.nn.dropout(x, p, key=c.g.key()) if train and p else x


@lowers("batch_norm native_batch_norm _native_batch_norm_legit")
def _batch_norm(
    c: AtenCall,
    x: Node,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Any:
    results = c.nn.batch_norm(x, mean, var, weight, bias, training, momentum, eps)
    y, new_mean, new_var = c.g.items(results, 3)
    if training and mean is not None:
        c.write(mean, new_mean)
        c.write(var, new_var)
    return y if len(c.results) == 1 else [y]


@lowers("instance_norm")
def _instance_norm(
    c: AtenCall, x: Node, weight: Any, bias: Any, mean: Any, var: Any, *options: Any
) -> Node:
    from_input, momentum, eps = options[:3]
    if not from_input:
        return _batch_norm(c, x, weight, bias, mean, var, False, momentum, eps)
    if mean is not None:
        axes = tuple(range(2, x.ndim))
        for old, new in (
            (mean, c.xp.mean(x, axis=axes)),
            (var, c.xp.var(x, axis=axes, correction=1)),
        ):
            c.write(
                old, old * (1 - momentum) + c.cast(c.xp.mean(new, axis=0), old.dtype) * momentum
            )
    return c.nn.group_norm(x, x.shape[1], weight, bias, eps)


@lowers("scaled_dot_product_attention")
def _attention(
    c: AtenCall,
    q: Node,
    k: Node,
    v: Node,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: Any = False,
    **options: Any,
) -> Node:
    options |= {"dropout_p": dropout_p, "key": c.g.key()} if dropout_p else {}
    options |= {} if is_causal is False else {"is_causal": is_causal}
    if attn_mask is not None:
        options["attn_mask"] = attn_mask if attn_mask.dtype == "bool" else c.cast(attn_mask)
    return c.nn.scaled_dot_product_attention(*map(c.cast, (q, k, v)), **options)


# Losses


def _loss(
    name: str, option: str, c: AtenCall, x: Node, y: Node, reduction: int = 1, *given: Any
) -> Node:
    options = dict(zip([option], given, strict=False))
    y = c.spread(c.cast(y), x.shape)
    return c.g.call(f"nn.{name}", c.cast(x), y, reduction=_REDUCTIONS[reduction], **options)


def _by_class(
    name: str,
    c: AtenCall,
    x: Node,
    y: Node,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    *smoothing: float,
) -> Node:
    options = {"reduction": _REDUCTIONS[reduction], "ignore_index": ignore_index}
    options.update(zip(["label_smoothing"], smoothing, strict=False))
    return c.g.call(f"nn.{name}", c.cast(x), y, weight, **options)


for _name, _option in {"mse": "", "l1": "", "huber": "delta", "smooth_l1": "beta"}.items():
    LOWERINGS[f"{_name}_loss"] = functools.partial(_loss, f"{_name}_loss", _option)
LOWERINGS.update(
    cross_entropy_loss=functools.partial(_by_class, "cross_entropy"),
    nll_loss_nd=functools.partial(_by_class, "nll_loss"),
    binary_cross_entropy_with_logits=lambda c, x, y, weight=None, pos_weight=None, reduction=1: (
        c.nn.binary_cross_entropy_with_logits(
            x, c.cast(y), weight, reduction=_REDUCTIONS[reduction], pos_weight=pos_weight
        )
    ),
)


# Recurrent layers


@torch.library.custom_op("agnostic::recurrent", mutates_args=())
def recurrent(
    kind: str,
    x: Tensor,
    hx: list[Tensor],
    weights: list[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """One of `RECURRENT`, as an operation that is traced without being unrolled."""
    options = biased, layers, dropout, train, bidirectional, batch_first
    return list(getattr(torch, kind)(x, hx if kind == "lstm" else hx[0], weights, *options))


@recurrent.register_fake
def _recurrent_shapes(kind: str, x: Tensor, hx: list[Tensor], *options: Any) -> list[Tensor]:
    width = hx[0].shape[2] * (1 + options[-2])
    return [x.new_empty(*x.shape[:2], width), *[h.new_empty(h.shape) for h in hx]]


@lowers("agnostic::recurrent")
def _recurrent(
    c: AtenCall, kind: str, x: Node, hx: list[Node], weights: list[Node], *options: Any
) -> list[Node]:
    biased, layers, dropout, train, bidirectional, batch_first = options
    suffixes = ["_l0", "_l0_reverse"][: 1 + bidirectional]
    names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * biased, "weight_hr"]
    names = names[: len(weights) // (layers * len(suffixes))]
    given, states, length = iter(weights), [], x.shape[int(batch_first)]
    x = c.xp.permute_dims(x, (1, 0, 2)) if batch_first else x
    for layer in range(layers):
        params = {name + suffix: next(given) for suffix in suffixes for name in names}
        own = slice(layer * len(suffixes), (layer + 1) * len(suffixes))
        first = [along(h, 0, own) if layers > 1 else h for h in hx]
        x = _dropout(c, x, dropout, train and layer > 0)
        if kind.startswith("rnn"):
            runs = [
                _plain_rnn(c, kind, x, first[0][at], params, suffix, length)
                for at, suffix in enumerate(suffixes)
            ]
            x = c.xp.concat([y for y, _ in runs], axis=2)
            states.append([c.xp.stack([h for _, h in runs])])
        else:
            x, last = c.g.items(
                c.g.call(f"nn.{kind}", x, params, first if kind == "lstm" else first[0]), 2
            )
            states.append(list(c.g.items(last, 2)) if kind == "lstm" else [last])
    last_states = [
        c.xp.concat(each) if layers > 1 else each[0] for each in zip(*states, strict=True)
    ]
    return [c.xp.permute_dims(x, (1, 0, 2)) if batch_first else x, *last_states]


def _plain_rnn(
    c: AtenCall, kind: str, x: Node, h: Node, params: Any, suffix: str, length: Any
) -> Any:
    def linear(x: Node, part: str) -> Node:
        return c.nn.linear(x, params[f"weight_{part}{suffix}"], params.get(f"bias_{part}{suffix}"))

    def step(carry: list[Node], xs: list[Node]) -> tuple[list[Node], list[Node]]:
        h = c.g.call(f"nn.{kind.removeprefix('rnn_')}", xs[0] + linear(carry[0], "hh"))
        return [h], [h]

    (h,), (ys,) = c.g.scan(step, [h], [linear(x, "ih")], length, suffix.endswith("reverse"))
    return ys, h
