"""The forms that only JAX and TensorFlow take, and only for some shapes, against PyTorch's."""

import jax
import numpy as np
import pytest
import torch

import agnostic as ag

on_xla = pytest.mark.parametrize("backend", ["jax", "tensorflow"])


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def check(backend, name, arrays, **options):
    """The value, and the first two derivatives of a sum of cubes, in one compiled call."""
    be = ag.get_backend(backend)

    def loss(arrays):
        y = getattr(ag.nn, name)(*arrays, **options)
        return be.xp.sum(y * y * y), y

    def slope(arrays):
        (_, y), grads = be.value_and_grad(loss, has_aux=True)(arrays)
        return sum(be.xp.sum(g * g) for g in grads), [y, *grads]

    (_, first), second = be.compile(be.value_and_grad(slope, has_aux=True))(ag.convert(arrays, be))
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    y = getattr(torch.nn.functional, name)(*leaves, **options)
    grads = torch.autograd.grad((y**3).sum(), leaves, create_graph=True)
    wanted = [y, *grads, *torch.autograd.grad(sum((g * g).sum() for g in grads), leaves)]
    for found, expected in zip([*first, *second], wanted, strict=True):
        expected = expected.detach().numpy()
        scale = np.abs(expected[np.isfinite(expected)]).max()
        np.testing.assert_allclose(be.to_numpy(found), expected, rtol=0, atol=1e-5 * scale)


@on_xla
@pytest.mark.parametrize("kernel", [(3,), (2, 3), (2, 1, 2)])
def test_tiles_with_ties_a_nan_and_a_ragged_edge(backend, kernel):
    x = normal((2, 3, *[2 * k + 1 for k in kernel]))[0].round()
    x.flat[1] = np.nan
    check(backend, f"max_pool{len(kernel)}d", [x], kernel_size=kernel)


@on_xla
@pytest.mark.parametrize("channels", [2, 12], ids=["thin", "by rows"])
def test_the_products_for_a_kernels_gradient(backend, channels):
    arrays = normal((2, channels, 8, 9), (3, channels, 2, 3), 3)
    check(backend, "conv2d", arrays, stride=(2, 3), padding=(1, 2), dilation=(3, 2))


@pytest.mark.parametrize(
    ("name", "shapes", "more"),
    [
        ("conv3d", [(2, 4, 3, 5, 6), (6, 2, 2, 1, 3), 6], {}),
        (
            "conv_transpose3d",
            [(2, 4, 2, 3, 4), (4, 3, 2, 1, 3), 6],
            {"output_padding": (0, 1, 1)},
        ),
    ],
)
def test_what_jax_would_run_on_an_accelerator(name, shapes, more, monkeypatch):
    monkeypatch.setattr("agnostic_jax._nn._on_cpu", lambda: False)
    options = {"stride": (1, 2, 3), "padding": (0, 1, 1), "dilation": (1, 1, 2), "groups": 2}
    check("jax", name, normal(*shapes), **options, **more)


def test_an_lstm_has_forward_derivatives_on_jax():
    module = torch.nn.LSTM(2, 3).double()
    names, shapes = zip(*[(k, x.shape) for k, x in module.named_parameters()], strict=True)
    x, tangent, *weights = normal((4, 2, 2), (4, 2, 2), *shapes)
    params = dict(zip(names, weights, strict=True))
    module.load_state_dict(ag.convert(params, "torch"))
    pair = torch.tensor(x).double(), torch.tensor(tangent).double()
    expected = torch.autograd.functional.jvp(lambda x: module(x)[0], *pair)[1]
    params, x, tangent = ag.convert((params, x, tangent), "jax")
    found = jax.jvp(lambda x: ag.nn.lstm(x, params)[0], [x], [tangent])[1]
    np.testing.assert_allclose(found, expected, atol=1e-6)
