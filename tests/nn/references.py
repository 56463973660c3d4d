"""What PyTorch gives for the arguments of each function of `ag.nn`."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn

import agnostic as ag


def with_weight(function, input, weight=None, bias=None, **options):
    """A norm's second derivative fails if it has a bias and no weight."""
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    return function(input, weight=weight, bias=bias, **options)


def batch_norm(input, running_mean, running_var, **options):
    mean, var = (x if x is None else x.clone() for x in (running_mean, running_var))
    y = with_weight(functional.batch_norm, input, running_mean=mean, running_var=var, **options)
    return y, mean, var


def avg_pool3d(input, kernel_size, stride=None, padding=0, divisor_override=None, **options):
    """Unlike the others it refuses an input shorter than the kernel, so it is made of them."""
    y, sizes = (
        input,
        [np.broadcast_to(x, 3).tolist() for x in (kernel_size, stride or kernel_size, padding)],
    )
    for own in zip(*sizes, strict=True):
        y, rows = y.movedim(-3, -1), (y.numel() // y.shape[-3], 1, 1, y.shape[-3])
        k, s, p = own
        pooled = functional.avg_pool2d(
            y.reshape(rows),
            (1, k),
            (1, s),
            (0, p),
            divisor_override=divisor_override and 1,
            **options,
        )
        y = pooled.reshape(*y.shape[:-1], pooled.shape[-1])
    return y / (divisor_override or 1)


def interpolate(input, **options):
    """Two cases are redone axis by axis, in which PyTorch's kernels contradict each other.

    Antialiasing to a width of 1 repeats the first row. And where a scale factor is rounded away, as
    1.1 is on a length of 5, the gradient is that of another function than the value.
    """
    y, mode = functional.interpolate(input, **options), options.get("mode", "nearest")
    smooth, factors = options.get("antialias"), options.pop("scale_factor", None)
    axes = list(zip(input.shape[2:], y.shape[2:], strict=True))
    rounded = factors is not None and any(new in (old, 2 * old) for old, new in axes)
    if not ((smooth and y.shape[-1] == 1) or (rounded and (smooth or "nearest" in mode))):
        return y
    options.pop("size", None)
    for at, (old, new) in enumerate(axes):
        front, identity = [1] * bool(smooth), torch.eye(old, dtype=input.dtype)
        target = {"size": [*front, new]}
        if factors is not None:
            target = {"scale_factor": [*front, np.broadcast_to(factors, len(axes))[at].item()]}
        matrix = functional.interpolate(identity.reshape(1, old, *front, old), **target, **options)
        input = input.movedim(2, -1) @ matrix.reshape(old, new)
    return input


def dropout(input, p=0.5, training=True, *, key):
    if not training or p in (0, 1):
        return functional.dropout(input, p, training)
    kept = ag.random.uniform(key.numpy(), tuple(input.shape)) >= p
    return input * torch.tensor(kept) / (1 - p)


@sdpa_kernel(SDPBackend.MATH)  # The fused kernel has no second derivative.
def scaled_dot_product_attention(q, k, v, dropout_p=0.0, key=None, **options):
    attend = partial(functional.scaled_dot_product_attention, q, k, **options)
    if not dropout_p:
        return attend(v)
    weights = attend(torch.eye(k.shape[-2], dtype=k.dtype).expand(*k.shape[:-1], -1))
    if options.get("enable_gqa"):
        v = v.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    return dropout(weights, dropout_p, key=key) @ v


def recurrent(kind, input, params, hx=None, lengths=None, training=True, key=None, **options):
    if "weight_hr_l0" in params:
        options["proj_size"] = len(params["weight_hr_l0"])
    rows, inputs = params["weight_ih_l0"].shape
    module = kind(
        inputs,
        rows // (4 if kind is torch.nn.LSTM else 3),
        num_layers=sum(f"weight_ih_l{layer}" in params for layer in range(len(params))),
        bias="bias_ih_l0" in params,
        bidirectional="weight_ih_l0_reverse" in params,
        dtype=input.dtype,
        **options,
    ).train(training)
    run = partial(torch.func.functional_call, module, params, strict=True)
    if lengths is None:
        return run((input, hx))
    first = module.batch_first
    output, state = run((rnn.pack_padded_sequence(input, lengths, first, False), hx))
    return rnn.pad_packed_sequence(output, first, total_length=input.shape[first])[0], state


OWN = {
    "avg_pool3d": avg_pool3d,
    "interpolate": interpolate,
    "one_hot": lambda tensor, **options: functional.one_hot(tensor, **options),
    "layer_norm": partial(with_weight, functional.layer_norm),
    "group_norm": partial(with_weight, torch.group_norm),
    "batch_norm": batch_norm,
    "hardsigmoid": lambda input: functional.relu6(input + 3) / 6,  # with a second derivative
    "dropout": dropout,
    "scaled_dot_product_attention": scaled_dot_product_attention,
    "lstm": partial(recurrent, torch.nn.LSTM),
    "gru": partial(recurrent, torch.nn.GRU),
}


def reference(name):
    return OWN.get(name) or getattr(functional, name)
