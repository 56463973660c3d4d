"""`scan`, `cond`, `vmap`, `checkpoint` and `custom_vjp`, in value and gradient.

Each function closes over a parameter, which must get its gradient too.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from agnostic.backend import Backend
from agnostic.extend import Array, Tree
from agnostic_conformance._case import Case, CaseContext, normal


def _scan(backend: Backend, w: Array, x: Array) -> Array:
    def step(carry: Tree, row: Array) -> Tree:
        h = backend.xp.tanh(carry["h"] * w + row)
        return {"h": h, "count": carry["count"] + 1}, h * backend.xp.astype(carry["count"], h.dtype)

    last, ys = backend.scan(step, {"h": w, "count": 1}, x, reverse=True)
    return ys + last["h"]


def _cond(backend: Backend, w: Array, x: Array) -> Array:
    """The branch that is not taken gives NaN, also in its slope."""
    xp = backend.xp
    total = xp.sum(x)
    return backend.cond(
        total > 0, lambda x: x * xp.sqrt(total * w * w), lambda x: x + xp.log(-total * w * w), x
    )


def _vmap(backend: Backend, w: Array, x: Array) -> Array:
    """Per-example gradients, so the gradient of this is a second derivative."""

    def gradient(w: Array, row: Array) -> Array:
        return backend.value_and_grad(lambda w: backend.xp.sin(backend.xp.sum(w * row)))(w)[1]

    return backend.vmap(gradient, in_axes=(None, 1), out_axes=1)(w, x.T).T


def _checkpoint(backend: Backend, w: Array, x: Array) -> Array:
    """By the time of the gradient, `scale` has changed."""
    for scale in (0.5, 2.0):
        x = backend.checkpoint(lambda x: backend.xp.sin(scale * x * w))(x)  # noqa: B023
    return x


def _custom_vjp(backend: Backend, w: Array, x: Array) -> Array:
    """Rounding, with a clipped gradient: no ordinary function has that."""
    xp = backend.xp
    rounded = backend.custom_vjp(
        lambda x, scale: (xp.round(x) * scale, scale),
        lambda scale, g: (xp.clip(g * scale, -0.5, 0.5), None),
    )
    return rounded(x * w, w) + w


def _derivatives(
    fn: Callable[..., Array], context: CaseContext, w: np.ndarray, x: np.ndarray
) -> list[Tree]:
    """At two points, so that compiled code also runs on values that it was not traced with."""
    backend = context.backend

    def loss(params: Tree) -> tuple[Array, Array]:
        y = fn(backend, **params)
        return backend.xp.sum(y * y), y

    run = context.function(backend.value_and_grad(loss, has_aux=True))
    results = [run(context.place({"w": w, "x": sign * x})) for sign in (1, -1)]
    return [{"value": y, "grads": grads} for (_, y), grads in results]


CASES = [
    Case(
        f"transforms/{fn.__name__[1:]}",
        partial(_derivatives, fn),
        {"w": normal(1, 4), "x": normal(2, 3, 4)},
        quick=fn is _scan,
    )
    for fn in (_scan, _cond, _vmap, _checkpoint, _custom_vjp)
]
