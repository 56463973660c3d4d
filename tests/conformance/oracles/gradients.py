"""PyTorch's autograd, called directly, and by hand what the transforms promise."""

from functools import partial

import array_api_compat.torch as xp
import numpy as np
import torch

from conformance.oracles import Oracle, autograd


def gradients(calls, inputs):
    functions = {name: partial(call, xp) for name, call in calls.items()}
    return [autograd.derivatives(functions, inputs, 1)[0]["gradient"]]


def network(params, x, y):
    def loss(w, b):
        return ((torch.tanh(torch.tensor(x) @ w + b) @ w - torch.tensor(y)) ** 2).mean()

    point, steps = tuple(torch.tensor(params[name]) for name in "wb"), []
    for _ in range(3):
        value, grads = torch.autograd.functional.vjp(loss, point)
        hvp = torch.autograd.functional.vhp(loss, point, grads)[1]
        trees = [dict(zip("wb", pair, strict=True)) for pair in (grads, hvp)]
        steps.append({"loss": value, "grads": trees[0], "hvp": trees[1]})
        point = tuple(p - 0.125 * g for p, g in zip(point, grads, strict=True))
    return steps


def promises(v):
    grads = {"stopped": v**2, "twins": (np.full(4, 3.0), np.ones(4)), "unused": np.zeros(4)}
    return [{"loss": sum(v**3 + 4 * v), "aux": sum(v**3), "grads": grads, "argument": v}]


def oracle(name):
    if name == "promises":
        return Oracle("derivatives worked out by hand", promises)
    if name == "branching":
        return Oracle("the documented contract", lambda: [{"outcome": "BackendError"}])
    return Oracle(f"the autograd of {autograd.SOURCE}", network if name == "network" else gradients)
