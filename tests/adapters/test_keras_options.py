"""Each option of Keras's optimizers is obeyed by `KerasOptimizer`, or refused."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import agnostic as ag
from agnostic.optim import SGD, Adam, AdamW, Average, Composite, Groups, schedules
from agnostic_tensorflow import KerasOptimizer
from optim_support import assert_close

# Keras's own variables lack the `copy` argument that NumPy 2 passes to `__array__`.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

GRADS = np.random.default_rng(0).normal(size=(6, 2, 3, 4)).astype("float32")
X = np.random.default_rng(1).normal(size=(32, 4)).astype("float32")
Y = X.sum(1) + np.roll(X[:, 0], 1)
OPTIONS = {
    "learning_rate": {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 8)},
    "weight_decay": {"weight_decay": 0.5},
    "clipnorm": {"clipnorm": 0.5},
    "clipvalue": {"clipvalue": 0.5},
    "global_clipnorm": {"global_clipnorm": 0.5},
    "use_ema": {"use_ema": True},
    "ema_momentum": {"use_ema": True, "ema_momentum": 0.5},
    "ema_overwrite_frequency": {"use_ema": True, "ema_overwrite_frequency": 2},
    "loss_scale_factor": {"loss_scale_factor": 1e7},
    "gradient_accumulation_steps": {"gradient_accumulation_steps": 2},
    "name": {"name": "mine"},
}


def variables():
    return [keras.Variable(x + 1, name=name) for x, name in zip(GRADS[0], "ab", strict=True)]


def run(optimizer, given=None, steps=range(6)):
    given = given or variables()
    for step in steps:
        optimizer.apply([tf.constant(g) for g in GRADS[step]], given)
    optimizer.finalize_variable_values(given)
    return [x.numpy() for x in given]


def test_each_argument_of_the_base_class_gives_keras_steps():
    arguments = {
        x for cls in KerasOptimizer.__mro__[1:-1] for x in inspect.signature(cls).parameters
    }
    assert arguments - {"args", "kwargs"} == set(OPTIONS)
    for options in OPTIONS.values():
        theirs = keras.optimizers.Adam(**{"learning_rate": 0.1, **options})
        ours = KerasOptimizer(Adam(lr=0.1, like="keras"), **options)
        assert_close(run(ours), run(theirs), rtol=1e-4)
        assert int(ours.iterations) == int(theirs.iterations)


def excluding_by_name(optimizer, given):
    optimizer.exclude_from_weight_decay(var_names=["b"])


def excluding_by_variable(optimizer, given):
    optimizer.exclude_from_weight_decay(var_list=given[:1])


def constraining(optimizer, given):
    given[0].constraint = keras.constraints.NonNeg()


def overwriting(optimizer, given):
    given[0].overwrite_with_gradient = True


def scaling_the_loss(optimizer, given):
    return keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=1e7)


def counting_from_later(optimizer, given):
    optimizer.iterations.assign(50)


def counting_again(optimizer, given):
    run(optimizer, given, range(3))
    optimizer.iterations.assign(0)


def setting_weights(optimizer, given):
    run(optimizer, given, range(2))
    saved = [x.numpy() for x in optimizer.variables]
    run(optimizer, given, range(2))
    optimizer.set_weights(saved)


def setting_a_schedule(optimizer, given):
    optimizer.learning_rate = keras.optimizers.schedules.CosineDecay(0.3, 8)


@pytest.mark.parametrize(
    "change",
    [
        *(excluding_by_name, excluding_by_variable, constraining, overwriting, scaling_the_loss),
        *(counting_from_later, counting_again, setting_weights, setting_a_schedule),
    ],
)
def test_each_method_and_variable_option_gives_keras_steps(change):
    ours = KerasOptimizer(AdamW(lr=0.1, weight_decay=0.5, like="keras"))
    results = []
    for optimizer in (ours, keras.optimizers.AdamW(0.1, weight_decay=0.5)):
        given = variables()
        results.append(run(change(optimizer, given) or optimizer, given))
    assert_close(*results, rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda decay: ag.optim.Quantized(ag.optim.Lion(lr=0.1, weight_decay=decay)),
        lambda decay: Composite(
            [SGD(weight_decay=decay), Groups(AdamW(), {"b": {"weight_decay": decay}})]
        ),
    ],
)
def test_an_exclusion_reaches_through_wrappers(make):
    optimizer = KerasOptimizer(make(0.5))
    optimizer.exclude_from_weight_decay(var_names=["b"])
    decayed, bare = run(KerasOptimizer(make(0.5))), run(KerasOptimizer(make(0.0)))
    assert_close(run(optimizer), [decayed[0], bare[1]], rtol=0)


def test_keras_weight_decay_leaves_a_frozen_variable_alone():
    optimizer = KerasOptimizer(Groups(SGD(), {"b": "frozen"}), weight_decay=0.5)
    assert_close(run(optimizer)[1], GRADS[0, 1] + 1, rtol=0)


def test_what_would_be_ignored_is_refused():
    optimizer, given = KerasOptimizer(AdamW(lr=schedules.Constant(0.1))), variables()
    for name in ("beta_1", "momentum", "epsilon", "rho", "amsgrad", "learning_rate"):
        with pytest.raises(ag.OptimError, match=name):
            setattr(optimizer, name, lambda: 0.5)
    with pytest.raises(ag.OptimError, match="two gradients"):
        optimizer.apply(GRADS[0], given[:1] * 2)
    with pytest.raises(ValueError, match="not supported"):
        optimizer.stateless_apply(optimizer.variables, GRADS[0], given)
    with pytest.raises(ag.OptimError, match="one learning rate"):
        KerasOptimizer(Composite([SGD()]), weight_decay=0.1)


def test_a_plateau_cannot_pass_over_a_composite():
    model = compiled(KerasOptimizer(Composite([SGD(lr=schedules.Constant(0.1)), SGD()])))
    with pytest.raises(ag.OptimError, match="its own rates"):
        fit(model, keras.callbacks.ReduceLROnPlateau(patience=0, min_delta=1e9))


def test_a_tensorflow_checkpoint_resumes_it(tmp_path):
    runs = [(KerasOptimizer(Average(Adam(lr=0.1))), variables()) for _ in range(2)]
    run(*runs[0])
    runs[1][0].build(runs[1][1])
    first, second = [tf.train.Checkpoint(optimizer=x, given=y) for x, y in runs]
    second.restore(first.save(tmp_path / "run"))
    assert int(runs[1][0].iterations) == 6
    assert_close(run(*runs[1]), run(*runs[0]), rtol=0)


def test_sparse_rows_warn_where_keras_would_differ():
    rows = tf.IndexedSlices(GRADS[0, 0, :2], tf.constant([1, 1]), tf.constant([3, 4]))
    KerasOptimizer(Adam()).apply([rows], variables()[:1])
    with pytest.warns(RuntimeWarning, match="gradient of a is sparse"):
        KerasOptimizer(Adam(like="keras")).apply([rows], variables()[:1])


def compiled(optimizer, eager=True):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", run_eagerly=eager)
    return model


def fit(model, *callbacks, epochs=3):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, "validation_data": (X, Y)}
    history = model.fit(X, Y, epochs=epochs, callbacks=list(callbacks), **options)
    return model.get_weights(), np.float32(history.history["val_loss"])


def test_a_callback_that_leaves_a_part_at_its_rate_warns_once():
    model = compiled(KerasOptimizer(Groups(SGD(lr=0.1), {"*.bias": SGD(lr=0.01)})))
    fit(model, keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr), epochs=1)
    with pytest.warns(RuntimeWarning, match="scheduler.*bias") as said:
        fit(model, keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr / 2))
    assert [x.category for x in said].count(RuntimeWarning) == 1


@pytest.mark.parametrize("swap_on_epoch", [None, True])
def test_an_average_is_treated_like_the_ema_of_keras(swap_on_epoch, tmp_path):
    def script(optimizer):
        swaps = [] if swap_on_epoch is None else [keras.callbacks.SwapEMAWeights(swap_on_epoch)]
        model = compiled(optimizer)
        first = fit(model, *swaps, epochs=2)
        if swap_on_epoch is None:
            model.save(tmp_path / "model.keras")
            model = keras.models.load_model(tmp_path / "model.keras")
        return first, fit(model, *swaps, epochs=2)

    ours = KerasOptimizer(Average(SGD(lr=0.1, momentum=0.5, like="keras"), decay=0.8))
    theirs = keras.optimizers.SGD(0.1, 0.5, use_ema=True, ema_momentum=0.8)
    assert_close(script(ours), script(theirs), rtol=1e-4)


@pytest.mark.parametrize("stops_swapped", [False, True])
def test_a_schedule_free_fit_validates_and_ends_at_the_average(stops_swapped):
    import optax

    def loss(params, rows=slice(None)):
        return (((X[rows] @ params[0] + params[1])[:, 0] - Y[rows]) ** 2).mean()

    optimizer = KerasOptimizer(ag.optim.ScheduleFreeAdamW(lr=0.3))
    model = compiled(keras.optimizers.LossScaleOptimizer(optimizer), eager=stops_swapped)
    tx, params, losses = optax.contrib.schedule_free_adamw(0.3), model.get_weights(), []
    state = tx.init(params)
    for _ in range(3):
        for rows in np.arange(32).reshape(4, 8):
            error = (X[rows] @ params[0] + params[1] - Y[rows, None]) / 4
            updates, state = tx.update([X[rows].T @ error, error.sum(0)], state, params)
            params = optax.apply_updates(params, updates)
        average = [np.asarray(x) for x in optax.contrib.schedule_free_eval_params(state, params)]
        losses.append(loss(average))

    def stop(epoch, logs):
        model.stop_training = epoch == 2

    stopping = keras.callbacks.LambdaCallback(on_epoch_end=stop)
    result = fit(model, keras.callbacks.SwapEMAWeights(stops_swapped), stopping, epochs=9)
    assert_close(np.append(*result[0]), np.append(*average), rtol=1e-4)
    assert_close(result[1], np.float32(losses), rtol=1e-4)
    optimizer.finalize_variable_values(model.trainable_variables)
    assert_close(model.get_weights(), result[0], rtol=0)
    assert fit(model, epochs=2)[1][-1] < losses[-1]


def test_a_schedule_that_would_get_no_metric_warns():
    with pytest.warns(RuntimeWarning, match="no metric"):
        KerasOptimizer(SGD(lr=ag.optim.schedules.ReduceOnPlateau(0.1)))
