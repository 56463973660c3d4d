"""PyTorch's own functions and modules, and for initial weights their formulas."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from scipy import stats
from torch.nn import functional
from torch.nn.utils import rnn

from conformance.oracles import Oracle, autograd
from conformance.oracles.random import draw, seeded


def batch_norm(x, mean, var, *rest):
    mean, var = mean.clone(), var.clone()
    return functional.batch_norm(x, mean, var, *rest), mean, var


def dropout(x, p, key):
    return x * torch.tensor(draw(key.tolist(), "uniform", x.shape, "float32") >= p) / (1 - p)


def attention(*arguments, **options):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*arguments, **options)


def recurrent(kind, x, params, hx=None, lengths=None):
    module = kind(x.shape[-1], params["weight_hh_l0"].shape[1], dtype=x.dtype)
    packed = rnn.pack_padded_sequence(
        x, [len(x)] * x.shape[1] if lengths is None else lengths, False, False
    )
    output, state = torch.func.functional_call(module, params, (packed, hx), strict=True)
    return rnn.pad_packed_sequence(output)[0], *(state if kind is torch.nn.LSTM else [state])


OWN = {
    "batch_norm": batch_norm,
    "dropout": dropout,
    "gru": partial(recurrent, torch.nn.GRU),
    "hardsigmoid": lambda x: functional.relu6(x + 3) / 6,  # whose own slope is a float32
    "lstm": partial(recurrent, torch.nn.LSTM),
    "scaled_dot_product_attention": attention,
}
NN = SimpleNamespace(**vars(functional) | OWN)


def by_pytorch(calls, inputs, fixed, twin):
    def apply(name, *arrays):
        rest = [torch.tensor(x.astype("int64") if x.dtype.kind == "i" else x) for x in fixed[name]]
        y = calls[name](NN, *arrays, *rest)
        return torch.cat([part.flatten() for part in y]) if isinstance(y, tuple) else y

    return autograd.derivatives({name: partial(apply, name) for name in calls}, inputs, 1)


def initial(names, seed, shape):
    uniform, normal = (draw(seeded(seed), kind, shape) for kind in ("uniform", "normal"))
    q, r = np.linalg.qr(draw(seeded(seed), "normal", shape[::-1]))
    weights = {
        "uniform": uniform,
        "normal": normal,
        "trunc_normal": stats.truncnorm.ppf(uniform, -2, 2),
        "orthogonal": (q * np.sign(r.diagonal())).T,
    }
    for kind, variance in {"xavier": 2 / sum(shape), "kaiming": 2 / shape[1]}.items():
        weights[f"{kind}_uniform"] = (3 * variance) ** 0.5 * (2 * uniform - 1)
        weights[f"{kind}_normal"] = variance**0.5 * normal
    return [{name: weights[name] for name in names}]


def oracle(name):
    if name == "init":
        return Oracle("the formulas, on Threefry-2x32 in Python integers", initial, dtype="float64")
    return Oracle(autograd.SOURCE, by_pytorch, dtype="float64")
