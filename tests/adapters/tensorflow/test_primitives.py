"""The sparse products in each of their forms, against dense products on PyTorch."""

import functools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import torch

import agnostic as ag
from agnostic_tensorflow import _primitives

be = ag.get_backend("tensorflow")
xp = be.xp

HEIGHT, FEATURES = 7, 11


def problem(entries, width):
    rng = np.random.default_rng(width)
    rows, cols = (rng.integers(0, n, entries).astype("int32") for n in (HEIGHT, FEATURES))
    shapes = (entries,), (HEIGHT, width), (FEATURES, width)
    return rows, cols, [0.3 * rng.normal(size=shape) for shape in shapes]


def loss(params, rows, cols):
    values, a, b = params
    product = ag.special.sparse_matmul(rows, cols, values, b, HEIGHT)
    return xp.sum(xp.sin(product)) + xp.sum(xp.sin(ag.special.sampled_matmul(rows, cols, a, b)))


def derivatives(params, rows, cols):
    value, grads = be.value_and_grad(loss)(params, rows, cols)
    return [value, *grads, *be.hvp(loss, params, params, rows, cols)]


def expected(params, rows, cols):
    values, a, b = params = [torch.tensor(x, requires_grad=True) for x in params]
    at = torch.tensor(rows), torch.tensor(cols)
    matrix = torch.zeros(HEIGHT, FEATURES).double().index_put(at, values, accumulate=True)
    value = (matrix @ b).sin().sum() + (a @ b.T)[at].sin().sum()
    grads = torch.autograd.grad(value, params, create_graph=True)
    curved = torch.autograd.grad(grads, params, [x.detach() for x in params])
    return [x.detach().numpy() for x in (value, *grads, *curved)]


@pytest.mark.parametrize(
    ("mode", "entries", "width"),
    [
        *[(mode, 50, 3) for mode in ("eager", "graph", "unknown sizes", "xla")],
        *[(mode, 0, 3) for mode in ("eager", "xla")],
        *[(mode, 103, 20) for mode in ("graph", "xla")],  # in chunks
        ("xla", 100, 20),  # no entry is left over after the chunks
        *[("xla", 9, width) for width in (32, 37, 300)],  # whole groups of columns, and a rest
    ],
)
def test_values_and_two_derivatives(mode, entries, width, monkeypatch):
    monkeypatch.setattr(_primitives, "CHUNK_TERMS", 200)
    rows, cols, params = problem(entries, width)
    index = tf.TensorSpec([None], tf.int32)
    specs = [[tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in params], index, index]
    fn = {
        "eager": derivatives,
        "graph": tf.function(derivatives, autograph=False),
        "unknown sizes": tf.function(derivatives, specs, autograph=False),
        "xla": be.compile(derivatives),
    }[mode]
    got = fn(*ag.convert((params, rows, cols), be))
    for ours, theirs in zip(got, expected(params, rows, cols), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-9, 1e-11)


@pytest.mark.parametrize("bad", [-1, 2])
@pytest.mark.parametrize(
    "call",
    [
        lambda i, j: ag.special.scatter_add(tf.ones(2), i, 2),
        lambda i, j: ag.special.sparse_matmul(i, j, tf.ones(2), tf.ones((2, 3)), 2),
        lambda i, j: ag.special.sampled_matmul(j, i, tf.ones((2, 3)), tf.ones((2, 3))),
    ],
)
def test_an_index_out_of_range_is_an_error_or_nan_when_compiled(call, bad):
    indices = tf.constant([0, bad]), tf.constant([0, 1])
    with pytest.raises(ag.DataError, match=rf"\[1\] is {bad}"):
        call(*indices)
    assert np.isnan(be.compile(call)(*indices)).all()


def as_on_a_gpu(fn):
    """Eagerly, but without the host's kernel."""
    return mock.patch.object(_primitives, "is_on_host", lambda x: False)(fn)


def in_a_graph(fn):
    """Without XLA, and for any number of counters."""
    specs = [tf.TensorSpec(shape, tf.int32) for shape in ([2], [2, None])]
    graph = tf.function(lambda *tensors: fn(*map(be.wrap, tensors)).tensor, specs, autograph=False)
    return lambda *arrays: graph(*map(be.unwrap, arrays))


@pytest.mark.parametrize("way", [functools.partial, as_on_a_gpu, in_a_graph, be.compile])
def test_threefry_gives_jaxs_bits(way):
    from jax.extend.random import threefry_2x32

    words = np.random.default_rng(0).integers(0, 2**32, (2, 9), dtype="uint32")
    key, counters = words[:, 0].copy(), words[:, 1:].copy()
    block = way(be.primitives["threefry"])
    got = block(xp.asarray(key.view("int32")), xp.asarray(counters.view("int32")))
    np.testing.assert_array_equal(got.numpy().view("uint32"), threefry_2x32(key, counters))
