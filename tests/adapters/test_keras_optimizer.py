"""`KerasOptimizer` beside Keras's own optimizers, in `model.fit`."""

import keras
import numpy as np
import pytest

import agnostic as ag
from agnostic.optim import AdamW, Clip, Groups, schedules
from agnostic_tensorflow import KerasOptimizer
from optim_support import assert_close

X = np.random.default_rng(0).integers(0, 6, size=(32, 3))
Y = X.sum(axis=1) % 3

# Keras's own variables lack the `copy` argument that NumPy 2 passes to `__array__`.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def compiled(optimizer, sparse=False, **options):
    keras.utils.set_random_seed(0)
    first = keras.layers.Embedding(6, 4) if sparse else keras.layers.Dense(4, "tanh")
    layers = [first, keras.layers.Flatten(), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True), **options)
    return model


def fit(model, epochs=3, **options):
    history = model.fit(X, Y, batch_size=8, epochs=epochs, shuffle=False, verbose=0, **options)
    return model.get_weights(), np.float32(history.history["loss"])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_follows_keras_under_a_callback_that_sets_the_rate(jit_compile):
    def halve():
        return [keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr / 2)]

    ours = KerasOptimizer(AdamW(lr=0.04, like="keras"))
    result = fit(compiled(ours, jit_compile=jit_compile), callbacks=halve())
    assert_close(result, fit(compiled(keras.optimizers.AdamW(0.04)), callbacks=halve()), rtol=1e-4)
    assert result[1][-1] < result[1][0]
    assert float(ours.learning_rate) == pytest.approx(0.005)


def test_a_schedule_and_a_global_norm_follow_keras():
    rule = AdamW(lr=schedules.Cosine(0.02, 24), like="keras")
    ours = KerasOptimizer(Clip(rule, global_norm=0.1, like="keras"))
    rate = keras.optimizers.schedules.CosineDecay(0.02, 24)
    theirs = keras.optimizers.AdamW(rate, global_clipnorm=0.1)
    assert_close(fit(compiled(ours)), fit(compiled(theirs, jit_compile=True)), rtol=1e-4)
    assert float(ours.learning_rate) == pytest.approx(0.01)


def test_an_embeddings_sparse_gradients_are_summed():
    # Keras's own Adam squares the rows of a repeated index one by one, so SGD is the reference.
    ours = KerasOptimizer(ag.optim.SGD(lr=0.5, momentum=0.9, like="keras"))
    assert_close(fit(compiled(ours, True)), fit(compiled(keras.optimizers.SGD(0.5, 0.9), True)))


@pytest.mark.parametrize("lr", [0.01, schedules.Linear(0.02, 20)])
def test_a_saved_model_goes_on_with_the_same_bits(lr, tmp_path):
    model = compiled(KerasOptimizer(Groups(AdamW(lr=lr), {"*.bias": "frozen"}), clipvalue=0.05))
    fit(model, 1)
    if lr == 0.01:
        model.optimizer.learning_rate = 0.02
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.rule == model.optimizer.rule
    assert_close(fit(loaded, 1), fit(model, 1), rtol=0)
    assert not loaded.get_weights()[-1].any()


def test_it_applies_gradients_to_some_variables_eagerly():
    a, b = keras.Variable([1.0], name="w"), keras.Variable([1.0], name="w")
    optimizer = KerasOptimizer(ag.optim.SGD(lr=0.5, weight_decay=1.0))
    optimizer.build([a, b])
    optimizer.apply_gradients([(keras.ops.ones(1), b)])
    assert (a.numpy(), b.numpy()) == (1, 0)
    assert [int(x["step"]) for x in optimizer.state_dict()["leaves"].values()] == [0, 1]


def test_what_cannot_work_is_refused():
    with pytest.raises(ag.OptimError, match="without a line search"):
        KerasOptimizer(ag.optim.LBFGS())
    with pytest.raises(ag.OptimError, match="not negative"):
        KerasOptimizer(AdamW(), learning_rate=-1.0)
    with pytest.raises(ag.OptimError, match="its own rates"):
        KerasOptimizer(AdamW(lr=schedules.Constant(0.1)), learning_rate=0.1)
