"""The transforms inside each other and under gradients, against plain Python on NumPy.

With AGNOSTIC_TEST_NESTING=1 every pair runs in every way on every backend, which takes minutes.
"""

import importlib.util
import os
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag

EVERYTHING = bool(os.environ.get("AGNOSTIC_TEST_NESTING"))


class Plain:
    """What the transforms mean."""

    def __init__(self, be):
        self.xp, self.value_and_grad, self.hvp = be.xp, be.value_and_grad, be.hvp
        self.checkpoint = self.compile = lambda fn: fn

    def scan(self, fn, carry, xs):
        ys = []
        for x in self.xp.unstack(xs):
            carry, y = fn(carry, x)
            ys.append(y)
        return carry, self.xp.stack(ys)

    def cond(self, pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)

    def vmap(self, fn):
        return lambda xs: self.xp.stack([fn(x) for x in self.xp.unstack(xs)])

    def custom_vjp(self, forward, backward):
        return lambda *args: forward(*args)[0]


# Each makes a new function of two vectors from `f`, and closes over the second.


def scan(be, f, x, w):
    last, ys = be.scan(lambda c, row: (f(c * row, w), c * w), x, be.xp.stack([w, x]))
    return last + be.xp.sum(ys, axis=0) / 8


def cond(be, f, x, w):
    def branch(sign):
        return lambda x: f(sign * x, w) * be.xp.sqrt(sign * be.xp.sum(x) * be.xp.exp(w))

    return be.cond(be.xp.sum(x) > 0, branch(1), branch(-1), x)


def vmap(be, f, x, w):
    return be.xp.sum(be.vmap(lambda row: f(row, w))(be.xp.stack([x, -x * w])), axis=0)


def checkpoint(be, f, x, w):
    return be.checkpoint(lambda x: f(x, w) * x)(x)


def custom_vjp(be, f, x, w):
    sin = be.custom_vjp(lambda x: (be.xp.sin(x), be.xp.cos(x)), lambda cos, g: (cos * g,))
    tanh = be.custom_vjp(lambda x: 2 * (be.xp.tanh(x),), lambda y, g: ((1 - y * y) * g,))
    return tanh(f(sin(x), w))


def grad(be, f, x, w):
    return be.value_and_grad(lambda x: be.xp.sum(f(x, w) ** 2))(x)[1]


WAYS = {
    "gradient": lambda be, loss: be.value_and_grad(loss),
    "compiled": lambda be, loss: be.compile(be.value_and_grad(loss)),
    "of compiled": lambda be, loss: be.value_and_grad(be.compile(loss)),
    "hvp": lambda be, loss: lambda p: be.hvp(loss, p, p),
    "compiled hvp": lambda be, loss: be.compile(lambda p: be.hvp(loss, p, p)),
}
TRANSFORMS = (scan, cond, vmap, checkpoint, custom_vjp)
PAIRS = list(product(product(TRANSFORMS, (*TRANSFORMS, grad)), WAYS))
CHOSEN = [
    ((scan, checkpoint), "gradient"),
    ((vmap, grad, custom_vjp), "compiled"),
    ((cond, scan), "of compiled"),
    ((checkpoint, cond), "hvp"),
    ((scan, custom_vjp), "compiled hvp"),
]


def results(be, transforms, nest, way):
    def apply(nest, x, w):
        if not nest:
            return be.xp.tanh(x * w + 0.3)
        return nest[0](transforms, lambda x, w: apply(nest[1:], x, w), x, w)

    fn = WAYS[way](transforms, lambda p: be.xp.sum(apply(nest, *p) ** 2))
    x, w = be.asarray([0.5, -0.2, 0.9]), be.asarray([0.7, 1.1, -0.4])
    return np.hstack([be.to_numpy(y) for p in ([x, w], [-x, w]) for y in ag.tree.leaves(fn(p))])


def check(be, cases):
    numpy = ag.get_backend("numpy")
    for nest, way in cases:
        expected, found = results(numpy, Plain(numpy), nest, way), results(be, be, nest, way)
        label = f"{way}: {[fn.__name__ for fn in nest]}"
        np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max(), err_msg=label)


def test_transforms_nest(be_or_mlx):
    quick = be_or_mlx.name in ("numpy", "torch", "mlx")
    check(be_or_mlx, CHOSEN + (PAIRS if EVERYTHING else PAIRS[::7] if quick else []))


@pytest.fixture(scope="module")
def boxed():
    """The adapter of the manual, which has none of the hooks."""
    path = Path(__file__).parents[2] / "docs/examples/agnostic-boxed/agnostic_boxed.py"
    spec = importlib.util.spec_from_file_location("boxed_for_control", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.BoxedBackend()


def test_the_defaults_nest(boxed):
    check(boxed, PAIRS if EVERYTHING else [*CHOSEN[:4], ((custom_vjp,), "compiled hvp")])


def test_the_default_custom_vjp_gives_nan_to_a_gradient_that_cannot_see_it(boxed):
    doubled = boxed.custom_vjp(lambda x: (x, None), lambda _, g: 2 * g)
    values, grads = boxed.differentiate(lambda xs: [doubled(xs[0])], [boxed.asarray(1.0)])
    assert boxed.to_numpy(values[0]) == 1
    assert np.isnan(boxed.to_numpy(grads[0]))
