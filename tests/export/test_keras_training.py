"""Training across the border, against Keras's own `fit`, and `as_keras` in Keras's loops."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers

import agnostic as ag
import agnostic_torch
from agnostic_tensorflow import as_keras, export_model, import_weights
from export.keras_models import floats, randomized
from export.kit import gap, reloaded

X, Y = floats(22, 5, 2), floats(22, 3, seed=1)
BATCH, EPOCHS = 8, 10  # so each epoch ends in a smaller batch


def source():
    stack = [
        layers.Conv1D(4, 2, padding="same", use_bias=False, kernel_regularizer="l2"),
        layers.BatchNormalization(momentum=0.9),
        layers.Activation("gelu"),
        layers.GlobalAveragePooling1D(),
        layers.Dense(3),
    ]
    return randomized(keras.Sequential([keras.Input((None, 2)), *stack]))


def fitted(model, **options):
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", **options)
    history = model.fit(X, Y, BATCH, EPOCHS, verbose=0, shuffle=False).history
    return np.array(history["loss"])


@functools.cache
def reference():
    """The port of a new model, and that model after Keras has trained it, with its losses."""
    model = source()
    return reloaded(export_model(model, (X[:3, :4],), return_losses=True)), model, fitted(model)


def test_training_elsewhere_follows_fit_and_returns_to_keras(be):
    ported, expected, _ = reference()
    model, rule = ported.to(be), ag.optim.SGD(lr=0.05, momentum=0.9)

    def loss(params, buffers, x, y):
        (outputs, penalty), buffers = model.apply(params, buffers, (x,), train=True)
        return be.xp.mean((outputs - y) ** 2) + penalty, buffers

    gradient, state = be.value_and_grad(loss, has_aux=True), rule.init(model.params)
    gradient = be.compile(gradient) if be.name == "jax" else gradient
    for start in [*range(0, len(X), BATCH)] * EPOCHS:
        batch = [be.asarray(x[start : start + BATCH]) for x in (X, Y)]
        (_, model.buffers), grads = gradient(model.params, model.buffers, *batch)
        model.params, state = rule.update(model.params, grads, state)
    returned = import_weights(model, source())
    assert gap(returned.get_weights(), expected.get_weights()) < 1e-4


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}], ids=["plain", "xla"])
def test_the_wrapper_follows_fit(options):
    ported, expected, losses = reference()
    wrapper = as_keras(ported)
    assert gap(fitted(wrapper, **options), losses) < 1e-5
    assert wrapper.jit_compile == bool(options)
    assert (
        gap(import_weights(wrapper.ported(), source()).get_weights(), expected.get_weights()) < 1e-4
    )
    assert gap(wrapper.predict(X, 11, verbose=0), expected(X)) < 1e-5
    scores = [model.evaluate(X, Y, 11, verbose=0) for model in (wrapper, expected)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)


def test_the_wrapper_trains_inside_a_model_that_traces_unknown_sizes():
    ported, _, losses = reference()
    x = keras.Input((None, 2))
    model = keras.Model(x, as_keras(ported)(x))
    assert model.output.shape == (None, 3)
    assert gap(fitted(model), losses) < 1e-5


def test_the_wrapper_saves_and_loads(tmp_path):
    ported = reference()[0]
    wrapper = as_keras(ported)
    wrapper.set_weights([x + 0.25 for x in wrapper.get_weights()])
    wrapper.compile("adam", "mse")
    wrapper.optimizer.build(wrapper.trainable_variables)
    wrapper.save_weights(tmp_path / "a.weights.h5")
    wrapper.save(tmp_path / "a.keras")
    fresh, loaded = as_keras(ported), keras.saving.load_model(tmp_path / "a.keras")
    assert gap(fresh(X), wrapper(X)) > 0.1
    fresh.load_weights(tmp_path / "a.weights.h5")
    assert gap([fresh(X), loaded(X)], [wrapper(X)] * 2) == 0
    assert isinstance(loaded.optimizer, keras.optimizers.Adam)


class TwoInputs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = torch.nn.Embedding(7, 16), torch.nn.BatchNorm1d(16)
        self.embed.weight.requires_grad_(False)

    def forward(self, ids, scale):
        y = self.norm(self.embed(ids).mean(1) * scale)
        return {"y": y, "dropped": torch.nn.functional.dropout(y, 0.5, self.training)}


@functools.cache
def from_torch():
    torch.manual_seed(0)
    module, args = TwoInputs(), (torch.arange(12).reshape(4, 3) % 7, torch.rand(4, 1))
    return agnostic_torch.export_model(module, args), module


def test_a_torch_model_takes_its_arguments_in_each_way():
    (ported, module), ids, scale = from_torch(), np.arange(10).reshape(5, 2) % 7, floats(5, 1)
    wrapper = as_keras(ported)
    with torch.no_grad():
        expected = module.eval()(torch.tensor(ids), torch.tensor(scale))
    for got in (
        wrapper(ids, scale),
        wrapper(ids=ids, scale=scale.astype("float64")),
        wrapper.predict((ids, scale), 3, verbose=0),
        wrapper.predict({"scale": scale, "ids": ids}, 5, verbose=0),
    ):
        assert gap(got, expected) < 1e-5
    assert [x.name for x in wrapper.trainable_weights] == ["norm.weight", "norm.bias"]


@pytest.mark.parametrize("rows", [5, None])
def test_a_tape_loop_updates_statistics_and_draws_anew(rows):
    wrapper, ids, scale = as_keras(from_torch()[0]), np.arange(10).reshape(5, 2) % 7, floats(5, 1)

    @tf.function(input_signature=[tf.TensorSpec((rows, 2), tf.int64), tf.TensorSpec((rows, 1))])
    def step(ids, scale):
        with tf.GradientTape() as tape:
            dropped = wrapper(ids, scale, training=True)["dropped"]
        return dropped != 0, tape.gradient(dropped, wrapper.trainable_variables)[1]

    (kept, slope), (again, _) = step(ids, scale), step(ids, scale)
    assert np.any(kept != again)
    np.testing.assert_allclose(slope, 2 * np.sum(kept, 0))
    assert int(wrapper.ported().buffers["norm.num_batches_tracked"]) == 2
    wrapper.trainable = False
    wrapper(ids, scale, training=True)
    assert int(wrapper.ported().buffers["norm.num_batches_tracked"]) == 2


def test_integers_pass_through_a_graph_of_unknown_sizes():
    (ported, module), ids, scale = from_torch(), np.arange(10).reshape(5, 2) % 7, floats(5, 1)
    specs = [tf.TensorSpec((None, None), tf.int64), tf.TensorSpec((None, 1))]
    wrapper = as_keras(ported)
    found = tf.function(lambda *args: wrapper(*args), input_signature=specs)(ids, scale)
    assert gap(found, module.eval()(torch.tensor(ids), torch.tensor(scale))) < 1e-5


def test_only_a_ported_model_is_wrapped():
    with pytest.raises(ag.PortError, match="Expected a ported model"):
        as_keras(source())
