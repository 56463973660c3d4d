"""SciPy for values, and PyTorch's own functions on dense matrices for derivatives."""

from functools import partial

import numpy as np
import scipy
import torch
from scipy import special

from conformance.oracles import Oracle, autograd

SCIPY = {
    "lgamma": special.gammaln,
    "logsumexp": lambda x: special.logsumexp(x, axis=0),
    "softmax": lambda x: special.softmax(x, axis=-1),
    "log_softmax": lambda x: special.log_softmax(x, axis=-1),
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(0, x),
}
TORCH = {
    "logsumexp": lambda x: x.logsumexp(0),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "sigmoid": torch.sigmoid,
    "softplus": lambda x: x.exp().log1p(),
}


def edges(inputs):
    return [{name: SCIPY[name](x) for name, x in inputs.items()}]


def exponential(inputs, order):
    (results,) = autograd.derivatives(TORCH, inputs, order)
    return [results | {"value": {name: SCIPY[name](*x) for name, x in inputs.items()}}]


def lgamma(inputs, order, twin=False):
    """By hand, since PyTorch's trigamma has only nine digits."""
    (x,) = inputs["lgamma"]
    y, slope = special.gammaln(x), special.digamma(x)
    bend = np.where(
        x > 0,
        special.polygamma(1, abs(x)),
        (np.pi / np.sin(np.pi * x)) ** 2 - special.polygamma(1, 1 + abs(x)),
    )
    results = {"value": y, "gradient": [2 * (y + 0.5) * slope]}
    if order == 2:
        results["hvp"] = [2 * (slope**2 + (y + 0.5) * bend) * np.cos(x)]
    return [{what: {"lgamma": value} for what, value in results.items()}]


def erf(inputs, order, twin=False):
    (results,) = autograd.derivatives({"erf": torch.erf, "erfc": torch.erfc}, inputs, order)
    return [results | {"value": {name: getattr(special, name)(*x) for name, x in inputs.items()}}]


def digamma(inputs, order, twin=False):
    (x,) = inputs["digamma"]
    y = special.digamma(x)
    gradient = 2 * (y + 0.5) * special.polygamma(1, x)
    return [{"value": {"digamma": y}, "gradient": {"digamma": [gradient]}}]


def einsum(inputs, twin):
    return autograd.derivatives({name: partial(torch.einsum, name) for name in inputs}, inputs, 1)


def top_k(x, k):
    values, indices = (part[:, :k] for part in torch.tensor(x).sort(descending=True, stable=True))
    gradient = np.eye(x.shape[1])[indices[:, -1]]
    return [{"values": values, "indices": indices, "twin": indices, "gradient": gradient}]


def sparse(inputs, indices, size, twin):
    rows, cols = (torch.tensor(np.eye(size)[i]) for i in indices)
    functions = {
        "scatter_add": lambda values: rows.T @ values,
        "sparse_matmul": lambda values, dense: rows.T @ values.diag() @ cols @ dense,
        "sampled_matmul": lambda a, b: (rows @ a @ b.T @ cols.T).diagonal(),
    }
    return autograd.derivatives(functions, inputs, 1 if twin else 2)


def oracle(name):
    by_scipy = f"SciPy {scipy.__version__}"
    return {
        "digamma": Oracle(by_scipy, digamma),
        "einsum": Oracle(autograd.SOURCE, einsum),
        "erf": Oracle(f"{by_scipy} and {autograd.SOURCE}", erf),
        "top_k": Oracle(f"a stable sort in {autograd.SOURCE}", top_k),
        "edges": Oracle(by_scipy, edges),
        "exponential": Oracle(f"{by_scipy} and {autograd.SOURCE}", exponential),
        "lgamma": Oracle(by_scipy, lgamma),
        "sparse": Oracle(f"dense products in {autograd.SOURCE}", sparse),
    }[name.removesuffix("-twin")]
