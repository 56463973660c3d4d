"""The derivative of each function of the standard, and the promises of the transforms."""

from typing import Any

import numpy as np

import agnostic as ag
from agnostic.extend import Array, Tree
from agnostic_conformance._areas._calls import ARRAYS, DIFFERENTIABLE, Calls, arguments
from agnostic_conformance._areas._derivatives import Inputs, derivatives
from agnostic_conformance._case import Case, CaseContext
from agnostic_conformance._compare import on_host


def _gradients(context: CaseContext, calls: Calls, inputs: Inputs) -> list[Tree]:
    xp = context.backend.xp
    (results,) = derivatives(context, lambda name, _, *x: calls[name](xp, *x), inputs, 1)
    return [results["gradient"]]


def _network(context: CaseContext, params: Tree, x: np.ndarray, y: np.ndarray) -> list[Tree]:
    """Three steps of descent, so that a compiled function is also called on new values."""
    backend, xp = context.backend, context.backend.xp

    def loss(params: Tree, x: Array, y: Array) -> Array:
        error = xp.tanh(x @ params["w"] + params["b"]) @ params["w"] - y
        return xp.mean(error * error)

    def step(params: Tree, x: Array, y: Array) -> Tree:
        value, grads = backend.value_and_grad(loss)(params, x, y)
        moved = ag.tree.map(lambda p, g: p - 0.125 * g, params, grads)
        return moved, {"loss": value, "grads": grads, "hvp": backend.hvp(loss, params, grads, x, y)}

    run, steps = context.function(step), []
    params, x, y = context.place([params, x, y])
    for _ in range(3):
        params, results = run(params, x, y)
        steps.append(results)
    return steps


def _promises(context: CaseContext, v: np.ndarray) -> list[Tree]:
    backend, xp = context.backend, context.backend.xp

    def loss(params: Tree) -> tuple[Array, Tree]:
        cubed = xp.sum(params["stopped"] * backend.stop_gradient(params["stopped"] ** 2))
        return cubed + xp.sum(params["twins"][0] * 3 + params["twins"][1]), {"aux": cubed}

    one = context.place(v)  # at four paths, which makes it four parameters
    params = {"stopped": one, "twins": (one, one), "unused": one}
    (value, aux), grads = context.function(backend.value_and_grad(loss, has_aux=True))(params)
    return [{"loss": value, **aux, "grads": grads, "argument": one}]


def _branching(context: CaseContext) -> list[Tree]:
    """Reading a value in compiled code is an error, and never a branch that is frozen."""
    xp = context.backend.xp
    run = context.function(lambda x: x if xp.sum(x) > 0 else -x)
    try:
        outcome = f"the result {on_host(run(context.place(np.ones(4))))['']}"
    except ag.BackendError:
        outcome = "BackendError"
    return [{"outcome": outcome}]


_NETWORK: dict[str, Any] = {
    "params": {"w": ARRAYS["a"] / 4, "b": ARRAYS["v"]},
    "x": ARRAYS["x"],
    "y": ARRAYS["y"],
}

CASES = [
    *[
        Case(f"gradients/{name}", _gradients, {"calls": calls, "inputs": arguments(calls)})
        for name, calls in DIFFERENTIABLE.items()
    ],
    Case("gradients/network", _network, _NETWORK, quick=True),
    Case("gradients/promises", _promises, {"v": ARRAYS["v"]}),
    Case("gradients/branching", _branching, tolerance=0, dtypes=("float32",), modes=("compiled",)),
]
