"""NumPy's kernels for `ag.nn`, at the sizes, strides and values where they could go wrong."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special

import agnostic as ag
from agnostic import nn

be = ag.get_backend("numpy")
EPS = np.finfo("float32").eps


def floats(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def flat(results):
    return ag.tree.flatten(results)[0]


def recurrent(name, gates, steps, batch, inputs, width):
    def layer(x, h, *weights):
        names = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
        params = {key: w / width**0.5 for key, w in zip(names, weights, strict=False)}
        return getattr(nn, name)(x, params, (h, 2 * h) if name == "lstm" else h)

    rows = gates * width
    return (
        layer,
        (steps, batch, inputs),
        (1, batch, width),
        (rows, inputs),
        (rows, width),
        rows,
        rows,
    )


def call(name, *shapes, **options):
    return lambda *arrays: getattr(nn, name)(*arrays, **options), *shapes


def attention(*shapes, **options):
    return call("scaled_dot_product_attention", *shapes, enable_gqa=True, **options)


def batch_norm(x, weight, bias):
    first = np.ones(x.shape[1], x.dtype)
    return nn.batch_norm(x, first, first, weight, bias, training=True)


# Each is a function and the shapes of its arrays. The sizes leave remainders in every block, and
# are large enough for a second thread.
LARGE = {
    "linear": call("linear", (3, 367, 300), (77, 300), 77),
    "linear of few rows": call("linear", (2, 300), (77, 300), 77),
    "conv": call("conv2d", (3, 35, 21, 23), (37, 35, 3, 3), 37, padding=1),
    "grouped conv": call(
        "conv2d",
        (2, 6, 40, 41),
        (70, 3, 3, 4),
        70,
        stride=(3, 2),
        padding=(4, 0),
        dilation=(1, 2),
        groups=2,
    ),
    "depthwise conv": call(
        "conv2d", (4, 37, 33, 35), (37, 1, 5, 3), 37, stride=(1, 2), padding=2, groups=37
    ),
    "conv with gaps": call(
        "conv3d", (2, 5, 7, 8, 9), (18, 5, 1, 2, 2), stride=(2, 3, 4), dilation=(1, 1, 6)
    ),
    "transposed conv": call(
        "conv_transpose2d",
        (3, 34, 19, 20),
        (34, 18, 4, 3),
        36,
        stride=(2, 4),
        padding=(1, 3),
        output_padding=(1, 3),
        groups=2,
    ),
    "max_pool": call("max_pool2d", (5, 37, 41, 43), kernel_size=3, stride=2, padding=1),
    "avg_pool": call("avg_pool2d", (5, 37, 41, 43), kernel_size=3, stride=2, padding=1),
    "layer_norm": (lambda x, *rest: nn.layer_norm(x, (301,), *rest), (7, 131, 301), 301, 301),
    "rms_norm": (lambda x, w: nn.rms_norm(x, (301,), w, 1e-6), (7, 131, 301), 301),
    "group_norm": (lambda x, *rest: nn.group_norm(x, 3, *rest), (5, 39, 41, 43), 39, 39),
    "batch_norm": (batch_norm, (5, 39, 41, 43), 39, 39),
    **{name: call(name, (3, 37, 2411)) for name in ("relu", "gelu", "silu", "sigmoid")},
    "tanh gelu": call("gelu", (3, 37, 2411), approximate="tanh"),
    "softmax": call("softmax", (3, 37, 2411), dim=1),
    "log_softmax": call("log_softmax", (3, 37, 2411), dim=2),
    "cross_entropy": (
        lambda x: nn.cross_entropy(x, np.arange(9) * 5000, reduction="none"),
        (9, 50257),
    ),
    "binary_cross_entropy": call(
        "binary_cross_entropy_with_logits", (111, 2411), (111, 2411), reduction="none"
    ),
    "causal attention": attention(
        (5, 4, 300, 19), (5, 2, 270, 19), (5, 2, 270, 35), is_causal=True
    ),
    "masked attention": attention((5, 4, 140, 19), (5, 2, 270, 19), (5, 2, 270, 35), (4, 140, 270)),
    "attention with a mask of keys": attention(*[(5, 4, 270, 8)] * 3, (5, 1, 1, 270)),
    "lstm": recurrent("lstm", 4, 5, 19, 7, 261),
    "gru": recurrent("gru", 3, 5, 19, 7, 261),
}

SMALL = {
    "linear": call("linear", (9, 5), (4, 5), 4),
    "conv": call("conv1d", (2, 4, 7), (6, 2, 3), 6, stride=2, padding=1, groups=2),
    "max_pool": call("max_pool1d", (2, 3, 7), kernel_size=2),
    "batch_norm": (batch_norm, (5, 3, 4), 3, 3),
    "group_norm": (lambda x, *rest: nn.group_norm(x, 2, *rest), (3, 4, 5), 4, 4),
    "gelu": call("gelu", (3, 5)),
    "softmax": call("softmax", (3, 5), dim=0),
    "cross_entropy": (lambda x: nn.cross_entropy(x, np.arange(3)), (3, 5)),
    "attention": attention((2, 2, 3, 4), (2, 1, 5, 4), (2, 1, 5, 3), (3, 5)),
    "lstm": recurrent("lstm", 4, 3, 2, 4, 5),
}


def probed(fn):
    """A loss in which every result of `fn` counts, and those results."""

    def loss(arrays):
        results = flat(fn(*arrays))
        probes = floats(*(y.shape for y in results), seed=1)
        return sum(be.xp.sum(y * p) for y, p in zip(results, probes, strict=True)), results

    return be.value_and_grad(loss, has_aux=True)


def results_and_gradients(step, arrays):
    (_, results), gradients = step(arrays)
    return [*results, *gradients]


def wide(arrays):
    """In float64 the kernels decline, so the portable form is the reference."""
    return [x.astype("float64") for x in arrays]


def assert_close(found, expected, tolerance=5e-6):
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == "float32"
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max())


def scattered(x):
    """A read-only array of the same values: unaligned, reversed and in Fortran's order."""
    room = np.zeros(8 * x.size + 1, "uint8")[1:].view("float32")[::-2].reshape(x.shape[::-1]).T
    room[...] = x
    room.flags.writeable = False
    return room


@pytest.mark.parametrize("name", LARGE)
def test_large_arrays(name, monkeypatch):
    fn, *shapes = LARGE[name]
    arrays, step = floats(*shapes), probed(fn)
    monkeypatch.setenv("AGNOSTIC_NUM_THREADS", "3")
    found = results_and_gradients(step, arrays)
    assert_close(found, results_and_gradients(step, wide(arrays)))
    assert_close(results_and_gradients(step, [scattered(x) for x in arrays]), found)
    monkeypatch.setenv("AGNOSTIC_NUM_THREADS", "1")
    np.testing.assert_equal(results_and_gradients(be.compile(step), arrays), found)
    np.testing.assert_equal(arrays, floats(*shapes))


@pytest.mark.parametrize("name", SMALL)
def test_second_derivatives(name):
    fn, *shapes = SMALL[name]
    gradient = be.value_and_grad(
        lambda arrays: sum(be.xp.sum(be.xp.sin(y)) for y in flat(fn(*arrays)))
    )
    step, arrays = probed(lambda *arrays: tuple(gradient(list(arrays))[1])), floats(*shapes)
    expected = results_and_gradients(step, wide(arrays))
    assert_close(results_and_gradients(step, arrays), expected, 2e-5)
    assert_close(results_and_gradients(be.compile(step), arrays), expected, 2e-5)
