"""Awkward derivatives beyond the conformance suite's, against PyTorch's own functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import agnostic as ag
from agnostic_jax._namespace import operators

EQUAL = [[[1, 0], [0, 1]], [[0, 2], [2, 0]], [[2, 1], [1, 3]]]
"""Symmetric matrices, the first two with equal singular values."""

# By name: the portable function, PyTorch's, the argument, and the highest order to compare.
CASES = {
    "remainder": (lambda xp, x: x[0] % x[1], lambda x: x[0] % x[1], [[1, -1], [0.1, 0.1]], 1),
    "nextafter": (
        lambda xp, x: xp.nextafter(x[0], x[1]),
        lambda x: torch.nextafter(x[0], x[1].detach()),
        [[1, 2], [1, 0]],
        1,
    ),
    "negative base": (lambda xp, x: x[0] ** x[1], lambda x: x[0] ** x[1], [[-1, 2], [2, 2]], 1),
    "std of a rounded mean": (
        lambda xp, x: xp.std(x, axis=1),
        lambda x: x.std(1, correction=0),
        [[0.7] * 7, [0.1] * 7],
        1,
    ),
    "det": (lambda xp, x: xp.linalg.det(x), torch.linalg.det, EQUAL, 2),
    "slogdet": (lambda xp, x: xp.linalg.slogdet(x)[1], lambda x: x.slogdet()[1], EQUAL, 2),
    "slogdet, badly scaled": (
        lambda xp, x: xp.linalg.slogdet(x)[1],
        lambda x: x.slogdet()[1],
        [[1, 0], [0, 1e-8]],
        1,
    ),
    "list": (
        lambda xp, x: xp.asarray([[x[0], 2.0], [x[1], x[0]]]) ** 2,
        lambda x: torch.stack([x[0], torch.tensor(2.0), x[1], x[0]]).reshape(2, 2) ** 2,
        [1, 3],
        1,
    ),
}
BY_SVD = {
    "pinv": (lambda xp, x: xp.linalg.pinv(x), torch.linalg.pinv, [[1, 0, 0], [0, 1, 0]], 2),
    "eigvalsh": (lambda xp, x: xp.linalg.eigvalsh(x), torch.linalg.eigvalsh, EQUAL[2], 1),
    "spectral norm": (
        lambda xp, x: xp.linalg.matrix_norm(x, ord=2),
        lambda x: torch.linalg.matrix_norm(x, ord=2),
        [[0, 0], [0, 0]],
        1,
    ),
}


def ramp(shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


def compare(be, portable, native, values, order):
    x = torch.tensor(values, dtype=torch.float32)
    weights, direction = ramp(tuple(native(x).shape)), ramp(tuple(x.shape))

    def reference(x):
        return (native(x) * torch.tensor(weights)).sum()

    def loss(x):
        return be.xp.sum(portable(ag.array_namespace(x), x) * be.wrap(be.asarray(weights)))

    def derivatives(x, direction):
        first = be.value_and_grad(loss)(x)[1]
        return [first, be.hvp(loss, x, direction)] if order == 2 else [first]

    wanted = [torch.autograd.functional.vjp(reference, x)[1]]
    if order == 2:
        wanted.append(torch.autograd.functional.vhp(reference, x, torch.tensor(direction))[1])
    # Eager JAX would compile each operation by itself.
    run = be.compile(derivatives) if be.name == "jax" else derivatives
    found = run(be.asarray(x), be.asarray(direction))
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_allclose(be.to_numpy(got), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_pytorch_s(be, name):
    compare(be, *CASES[name])


@pytest.mark.parametrize("name", BY_SVD)
def test_factorizations_are_pytorch_s(be, name):
    compare(be, *BY_SVD[name])


@pytest.mark.parametrize("endpoint", [True, False])
def test_linspace_keeps_gradients_on_pytorch(endpoint):
    be = ag.get_backend("torch")
    value, grad = be.value_and_grad(lambda x: be.xp.linspace(x[0], x[1], 5, endpoint=endpoint)[1])(
        be.asarray([1.0, 21.0])
    )
    share = 0.25 if endpoint else 0.2
    np.testing.assert_allclose([value, *grad], [1 + 20 * share, 1 - share, share], rtol=1e-6)


def test_jax_s_own_code_keeps_jax_s_derivatives():
    be, zero = ag.get_backend("jax"), jnp.zeros(())
    jitted = jax.jit(lambda x: abs(x))

    def native(x):
        with operators(portable=False):
            return abs(x)

    assert be.value_and_grad(abs)(zero)[1] == jax.grad(be.xp.abs)(zero) == 0
    assert [be.value_and_grad(fn)(zero)[1] for fn in (jnp.abs, jitted, native)] == [1, 1, 1]
    assert [jax.grad(fn)(zero) for fn in (abs, jitted)] == [1, 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64"])
def test_jax_s_namespace_gives_jax_s_values_and_dtypes(dtype):
    xp, x = ag.get_backend("jax").xp, jnp.asarray([[0, -2, 3], [1, 1, 4]], dtype)

    def calls(xp, x):
        found = [xp.abs(x), xp.pow(x, x[1]), xp.std(x, 1), xp.sort(x, descending=True)]
        found += [xp.linalg.vector_norm(x, axis=0, ord=1), xp.linalg.matrix_norm(x, keepdims=True)]
        if dtype != "complex64":
            found += [xp.clip(x, 0, 2.5), xp.clip(x, max=1), xp.maximum(1, x), xp.remainder(x, 3)]
            found += [xp.maximum.reduce(x), xp.hypot(x, np.arange(3, dtype="int8"))]
        return found

    ours, native = (jax.jit(calls, static_argnums=0)(each, x) for each in (xp, jnp))
    for got, want in zip(ours, native, strict=True):
        assert got.aval == want.aval
        np.testing.assert_allclose(np.complex64(got), np.complex64(want), rtol=1e-6)
