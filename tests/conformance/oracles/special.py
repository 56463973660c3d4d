"""SciPy for values, and PyTorch's own functions on dense matrices for derivatives."""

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
        "edges": Oracle(by_scipy, edges),
        "exponential": Oracle(f"{by_scipy} and {autograd.SOURCE}", exponential),
        "lgamma": Oracle(by_scipy, lgamma),
        "sparse": Oracle(f"dense products in {autograd.SOURCE}", sparse),
    }[name.removesuffix("-twin")]
