"""Each method's formula in PyTorch, with error feedback, and NumPy's own averages."""

import numpy as np
import torch

from conformance.oracles import Oracle
from conformance.oracles.random import draw, fold, seeded


def kept(method, k, x):
    """What arrives of `x`. These cases exist in float32 alone, so all of this is float32 too."""
    if method == "half":
        return x.half()
    if method == "int8":
        unit = x.abs().max() / 127
        return (x / unit).round() * unit
    if method == "sign":
        return x.sign() * x.abs().double().mean().float()
    if method == "topk":
        return x * (x.abs() >= x.abs().flatten().topk(k).values[-1])
    assert x.ndim < 2 or torch.linalg.matrix_rank(x) == 1
    return x


def compressed(method, k, grads):
    residuals, steps = dict.fromkeys(grads[0], 0), []
    for each in grads:
        targets = {name: torch.tensor(g).float() + residuals[name] for name, g in each.items()}
        sent = {name: kept(method, k, x).float() for name, x in targets.items()}
        residuals = {name: targets[name] - sent[name] for name in sent}
        steps.append(
            {
                "sent": {name: x.double().numpy() for name, x in sent.items()},
                "bytes are NumPy's": True,
            }
        )
    return steps


def low_rank(grads):
    """Algorithms 1 and 2 of Vogels et al. (2019), without momentum. Vectors are sent whole."""
    params, error, steps = grads[0], 0, []
    shape = (params["w"].shape[1], 2)
    q = draw(fold(seeded(0), "powersgd", "w"), "uniform", shape, "float32") - 0.5
    for each in grads:
        m = each["w"] + error
        p = np.linalg.qr(m @ q).Q
        q = m.T @ p
        error = m - p @ q.T
        params = {"w": params["w"] - p @ q.T, "b": params["b"] - each["b"]}
        steps.append(params)
    return steps


def federated(params, updates, examples):
    stacks = {name: np.stack([x[name] for x in updates]) for name in params}
    return [
        {
            "mean": {k: p - np.average(stacks[k], 0, examples) for k, p in params.items()},
            "median": {k: p - np.median(stacks[k], 0) for k, p in params.items()},
        }
    ]


def delayed(params, grads, ages):
    steps = []
    for each, age in zip(grads, ages, strict=True):
        if age <= 4:
            params = {name: p - each[name] / (1 + age) for name, p in params.items()}
        steps.append(params)
    return steps


def oracle(name):
    if name == "powersgd-full-rank":
        return Oracle(f"the paper's algorithm in NumPy {np.__version__}", low_rank, 2e-6)
    if name in ("federated", "delayed"):
        return Oracle(f"the formula in NumPy {np.__version__}", globals()[name])
    return Oracle(f"the formula in PyTorch {torch.__version__}", compressed)
