"""What the transforms make of each framework's own machinery."""

import weakref

import numpy as np
import pytest

import agnostic as ag


def summed(be, scale):
    return lambda xs: be.scan(lambda c, x: (be.xp.sin(c) + scale * x, c), 0.0, xs)[0]


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_a_scan_is_traced_once_whatever_its_length(name):
    be, calls = ag.get_backend(name), []

    def step(carry, x):
        calls.append(x)
        return carry + 2 * x, None

    loss = be.compile(be.value_and_grad(lambda xs: be.scan(step, 0.0, xs)[0]))
    value, slopes = loss(be.asarray(np.ones(10_000, np.float32)))
    assert (be.to_numpy(value), set(be.to_numpy(slopes)), len(calls)) == (20_000, {2}, 1)


def test_eager_jax_compiles_equal_steps_once_and_tells_others_apart(caplog):
    import jax

    be = ag.get_backend("jax")
    xs, found = be.asarray([1.0]), []
    for scale in (2.0, 2.0, 3.0):
        caplog.clear()
        with jax.log_compiles():
            value = be.value_and_grad(summed(be, scale))(xs)[0]
        found.append((float(value), "Compiling" in caplog.text))
    assert found == [(2, True), (2, False), (3, True)]


@pytest.mark.parametrize("compiled", [False, True])
def test_pytorch_frees_what_a_checkpoint_computes(compiled):
    be, inner = ag.get_backend("torch"), []

    def block(x):
        y = x.exp()
        inner.append(weakref.ref(y.untyped_storage()))
        return y.sin()

    def loss(x):
        y = be.checkpoint(block)(x)
        assert inner[-1]() is None
        return y.sum()

    fn = be.value_and_grad(loss)
    slope = (be.compile(fn) if compiled else fn)(be.asarray([0.0]))[1]
    np.testing.assert_allclose(slope, [np.cos(1)], rtol=1e-6)


def test_a_pytorch_checkpoint_keeps_draws_statistics_casts_and_writes():
    import torch

    def gradients(wrap):
        torch.manual_seed(0)
        norm, cell = torch.nn.BatchNorm1d(4), torch.nn.GRUCell(4, 4)
        layers = torch.nn.Linear(4, 4), norm, torch.nn.ReLU(inplace=True), torch.nn.Dropout(), cell
        model = torch.nn.Sequential(*layers)
        with torch.autocast("cpu", torch.bfloat16):
            y = wrap(model)(torch.randn(8, 4))
        y.sum().backward()
        return [p.grad for p in model.parameters()], norm.running_mean, torch.rand(1)

    with torch.random.fork_rng():
        found, expected = gradients(ag.get_backend("torch").checkpoint), gradients(lambda fn: fn)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_pytorch_checkpoint_replays_the_workspace_of_an_lstm():
    import torch

    torch.manual_seed(0)
    lstm, x = torch.nn.LSTM(2, 3), torch.ones(4, 1, 2)
    found, expected = (
        torch.autograd.grad(fn(x)[0].sum(), list(lstm.parameters()))
        for fn in (ag.get_backend("torch").checkpoint(lstm), lstm)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_pytorch_checkpoint_refuses_an_argument_that_was_overwritten():
    import torch

    w, x = torch.ones(2, requires_grad=True), torch.ones(2)
    y = ag.get_backend("torch").checkpoint(lambda x: (x + w).sin())(x)
    x += 1
    with pytest.raises(ag.BackendError, match="changed in place"):
        y.sum().backward()


def test_tensorflow_runs_a_body_with_variables_or_its_own_draws_only_once():
    import tensorflow as tf

    be, w = ag.get_backend("tensorflow"), tf.Variable([1.0, 1.0])

    def noisy(x):
        return be.wrap(tf.random.uniform([2]) * w * x)

    @tf.function(autograph=False)
    def slopes():
        with tf.GradientTape() as tape:
            y = be.scan(lambda c, x: (c, be.checkpoint(noisy)(x)), None, tf.ones((3, 2)))[1]
        return tf.reduce_sum(y, 0), tape.gradient(y, w)

    np.testing.assert_allclose(*slopes(), rtol=1e-6)


def test_mlx_can_still_draw_after_a_compiled_function_fell_back():
    import mlx.core as mx

    be = ag.get_backend("mlx")
    fn = be.compile(lambda x: be.cond(x > 0, lambda: x, lambda: -x))
    assert [fn(mx.array(x)).item() for x in (2.0, -3.0)] == [2, 3]
    assert 0 <= mx.random.uniform().item() < 1
