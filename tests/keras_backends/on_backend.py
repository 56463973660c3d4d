"""What `test_keras_backends.py` checks with Keras on JAX or on PyTorch, against Keras itself."""

import os
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import constraints, layers, ops

import agnostic as ag
import agnostic_keras
from agnostic import optim
from agnostic_keras import KerasOptimizer
from keras_backends import keras_kit as kit
from keras_backends.keras_kit import BACKEND, LONG, TOKENS, X, Y, dense, fit, stack, values
from optim_support import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation:DeprecationWarning",  # Keras's variables lack `copy`
    "ignore:`torch.jit.script_method` is deprecated",  # from importing PyTorch's compiler
)
FILES = Path(os.environ["KERAS_FILES"])
GRADS = np.random.default_rng(0).normal(size=(30, 2, 3, 4)).astype("float32")


def some(usual, more):
    return [*usual, *more] if LONG else usual


def expected(name):
    return ag.snapshot.load(FILES / "expected.safetensors")[name]


# The drop-in


def variables():
    return [keras.Variable(x + 1, name=name) for x, name in zip(GRADS[0], "ab", strict=True)]


def stepped(optimizer, given=None, steps=range(30)):
    given = given or variables()
    for step in steps:
        optimizer.apply(list(map(ops.array, GRADS[step])), given)
    optimizer.finalize_variable_values(given)
    return values(given)


def adamw(**options):
    return KerasOptimizer(optim.AdamW(lr=0.05, weight_decay=0.1, like="keras"), **options)


def native(**options):
    return keras.optimizers.AdamW(**{"learning_rate": 0.05, "weight_decay": 0.1, **options})


@pytest.mark.parametrize(
    "options",
    some(
        [{"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 20), "use_ema": True}],
        [
            {"ema_overwrite_frequency": 4, "use_ema": True, "ema_momentum": 0.5, "clipvalue": 0.5},
            {"loss_scale_factor": 1e7},
            {"clipnorm": 0.5},
        ],
    ),
    ids=lambda options: next(iter(options)),
)
def test_options_give_keras_steps(options):
    assert_close(stepped(adamw(**options)), stepped(native(**options)), 1e-4)


@pytest.mark.parametrize(
    "mode", some([{}], [{"run_eagerly": True}, {"jit_compile": True}]), ids=str
)
def test_fit_with_accumulation_loss_scaling_and_a_callback(mode):
    results = []
    for make in (adamw, native):
        inner = make(gradient_accumulation_steps=2, global_clipnorm=0.5)
        model = kit.network(keras.optimizers.LossScaleOptimizer(inner, 4.0, 3), **mode)
        lower = keras.callbacks.LearningRateScheduler(lambda epoch, lr: 0.8 * lr)
        results.append(fit(model, 8, callbacks=[lower]))
        assert (int(inner.iterations), float(inner.learning_rate)) == (
            16,
            pytest.approx(0.05 * 0.8**8),
        )
    assert_close(*results, 1e-4)


def test_assignments_to_its_variables_and_exclusions_reach_the_rule():
    results = []
    for optimizer in (adamw(), native()):
        given = variables()
        optimizer.exclude_from_weight_decay(var_names=["b"])
        optimizer.iterations.assign(5)
        stepped(optimizer, given, range(2))
        saved = values(optimizer.variables)
        stepped(optimizer, given, range(2))
        optimizer.set_weights(saved)
        stepped(optimizer, given, range(2))
        optimizer.iterations.assign(1)
        results.append([*stepped(optimizer, given, range(2)), values([optimizer.iterations])])
    assert_close(*results, 1e-4)


def test_stateless_apply_changes_no_variable_and_state_dict_is_a_copy():
    optimizer, given = adamw(), variables()
    optimizer.build(given)
    weights, state, first = values(given), values(optimizer.variables), optimizer.state_dict()
    for grads in GRADS[:3]:
        weights, state = optimizer.stateless_apply(state, list(map(ops.array, grads)), weights)
    assert_close(values(weights), stepped(optimizer, given, range(3)))
    assert_close(values(state), values(optimizer.variables))
    assert not any(np.any(x) for x in values(ag.tree.leaves(first)))


def test_the_rules_average_is_validated_and_kept():
    seen = []
    ours = KerasOptimizer(optim.Average(optim.SGD(lr=0.1), decay=0.5))
    for optimizer in (ours, keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)):
        model = stack(dense())
        model.compile(optimizer, "mse")
        fit(model, 3, validation_data=(X, Y), callbacks=[keras.callbacks.SwapEMAWeights()])
        seen.append([values(model.weights), np.float32(model.history.history["val_loss"])])
    assert_close(*seen, 1e-3)


def test_loss_scale_scales_the_loss_of_fit():
    rule = optim.LossScale(optim.SGD(lr=0.1), init_scale=4.0, growth_interval=2)
    model, plain = stack(dense()), stack(dense())
    model.compile(KerasOptimizer(rule), "mse")
    plain.compile(keras.optimizers.SGD(0.1), "mse")
    assert_close(fit(model), fit(plain))
    assert float(model.optimizer.state_dict()["shared"]["loss_scale"]) == 16


@pytest.mark.parametrize("name", kit.RULES)
def test_a_rule_steps_in_fit_as_on_numpy(name, tmp_path):
    kit.check_rule(name, tmp_path)


def test_what_needs_more_than_one_plain_gradient_is_refused():
    with pytest.raises(ag.OptimError, match="SAM needs more than the one gradient"):
        KerasOptimizer(optim.SAM(optim.SGD()))
    with pytest.raises(ag.OptimError, match="Sophia needs more than the one gradient"):
        KerasOptimizer(optim.Sophia(estimator="hutchinson"))
    with pytest.raises(ag.OptimError, match="applies clipnorm before"):
        KerasOptimizer(optim.LossScale(optim.SGD()), clipnorm=1.0)
    with pytest.raises(ag.OptimError, match="outermost"):
        KerasOptimizer(optim.Average(optim.LossScale(optim.SGD())))
    with pytest.raises(ag.OptimError, match="auto_scale_loss=False"):
        keras.optimizers.LossScaleOptimizer(KerasOptimizer(optim.LossScale(optim.SGD())))


# Files


def test_files_of_another_backend_resume():
    model = keras.models.load_model(FILES / "model.keras")
    assert_close(fit(model), expected("second"), 1e-4)
    model.save(FILES / "back.keras")
    model.load_weights(FILES / "model.weights.h5")
    assert_close(fit(model), expected("second"), 1e-4)
    assert float(model.optimizer.learning_rate) == pytest.approx(kit.RULE.rule.lr(8))


def test_a_released_file_resumes():
    model = keras.models.load_model(Path(__file__).parents[1] / "fixtures/keras-optimizer-v1.keras")
    model.optimizer.apply([ops.array([[0.0, 1.0]])], model.trainable_variables)
    assert values(model.weights)[0].tolist() == [[-0.75, -2.0]]


def test_a_learner_resumes_the_checkpoint_of_another_backend():
    kit.learn(model := kit.network(), 2, directory=FILES / "learner")
    assert_close(values(model.weights), expected("second"), 1e-4)


# trainable


def layer_of(call, **weights):
    class Custom(keras.Layer):
        def build(self, shape):
            self.w = self.add_weight((4, 4), "zeros", name="w")
            for name, options in weights.items():
                setattr(self, name, self.add_weight((4,), "ones", name=name, **options))

        def compute_output_shape(self, shape):
            return shape

        def call(self, x, training=False):
            return call(self, x, training)

    return Custom()


def everyday():
    def call(self, x, training):
        self.add_loss(0.1 * ops.mean(x**2, axis=1))
        return ops.matmul(x, self.w)

    soft = constraints.MinMaxNorm(0.1, 0.3, rate=0.5)  # shows how often it is applied
    return stack(
        dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1"),
        layers.BatchNormalization(momentum=0.5),
        dense(trainable=False, kernel_regularizer="l2"),
        layer_of(call, unused={"constraint": soft}),
        dense(kernel_constraint=soft),
    )


def masked():
    embedding = layers.Embedding(9, 4, mask_zero=True)
    return stack(embedding, layers.GlobalAveragePooling1D(), dtype="int32")


def rematerialized():
    with keras.RematScope("full"):
        return stack(dense(4, "tanh"), dense())


def recurrent():
    lstm = layers.LSTM(4, return_sequences=True, recurrent_regularizer="l2")
    embedding = layers.Embedding(9, 3, mask_zero=True)
    return stack(embedding, lstm, layers.GlobalAveragePooling1D(), dtype="int32")


def spectral():
    return stack(layers.SpectralNormalization(dense(4, "tanh")), dense())


def peculiar():
    """What only this backend has."""
    if BACKEND == "jax":
        scale = {"overwrite_with_gradient": True}
        return stack(layer_of(lambda self, x, training: x @ self.w * (1 + self.s), s=scale))
    from torch import nn

    inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4))
    return stack(dense(), layers.TorchModuleWrapper(inner, output_shape=(None, 4)))


def by_fit(build, x=X):
    model = build()
    model.compile(keras.optimizers.AdamW(0.05, 0.5, epsilon=1e-3), "mse")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gradients do not exist")
        fit(model, 2, x, validation_data=(x[:4], Y[:4]))
    return model


ADAMW = optim.AdamW(0.05, eps=1e-3, weight_decay=0.5, like="keras")


@pytest.mark.filterwarnings("ignore:Layer 'lstm.* does not support masking")  # it does
@pytest.mark.parametrize(
    "build", some([everyday, masked], [rematerialized, peculiar, recurrent, spectral])
)
def test_the_learner_trains_as_fit_does(build):
    x = TOKENS if build in (masked, recurrent) else X
    theirs, model = by_fit(build, x), build()
    learner, history = kit.learn(model, 2, ADAMW, x=x, valid=kit.batches(x)[:1])
    assert_close(values(model.weights), values(theirs.weights), 1e-4)
    for ours, name in {"loss": "loss", "valid_loss": "val_loss"}.items():
        assert [x[ours] for x in history] == pytest.approx(theirs.history.history[name], rel=1e-4)
    if build in (everyday, masked):
        assert learner.execution != "eager", learner.execution.reason


@pytest.mark.parametrize("precision", some(["float16"], ["bfloat16"]))
def test_precision_is_the_mixed_policy(precision):
    kit.check_precision(precision)


def test_the_models_losses_are_counted_once():
    def adding(model, batch, ctx):
        return kit.mse(model, batch, ctx) + sum(model.losses)

    def reporting(model, batch, ctx):
        return kit.mse(model, batch, ctx), ag.train.Aux(metrics={"penalty": sum(model.losses)})

    model = stack(dense(kernel_regularizer="l2", activity_regularizer="l2"))
    w, b = values(model.weights)
    total = np.mean((X @ w + b - Y) ** 2) + 0.01 * (np.sum(w**2) + np.sum((X @ w + b) ** 2) / 16)
    for loss in (adding, reporting):
        made = agnostic_keras.trainable(model, loss)
        ctx = ag.train.Context(ag.random.key(0, BACKEND), False, ops.array(0), {})
        value = made.loss_fn(made.params, (ops.array(X), ops.array(Y)), ctx)[0]
        assert float(value) == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize("seed", some([None], [3]) if BACKEND == "jax" else [None, 3])
def test_dropout_draws_from_the_key(seed, tmp_path):
    def losses(epochs, **options):
        model = stack(dense(), layers.Dropout(0.5, seed=seed))
        return [x["loss"] for x in kit.learn(model, epochs, optim.SGD(0.0), **options)[1]]

    losses(1, directory=tmp_path)
    whole = losses(3)
    assert len(set(whole)) == 3
    assert losses(3, directory=tmp_path) == whole


if LONG or BACKEND == "torch":  # JAX takes seconds over it

    def test_a_draw_without_a_seed_comes_from_the_key():
        def losses():
            layer = layer_of(lambda self, x, training: x @ self.w + keras.random.normal(x.shape))
            return [x["loss"] for x in kit.learn(stack(layer), 2, optim.SGD(0.0))[1]]

        assert len(set(first := losses())) == 2
        assert losses() == first


if BACKEND == "torch":

    def test_what_pytorch_cannot_do_is_refused():
        replaced = layer_of(lambda self, x, training: x, s={"overwrite_with_gradient": True})
        with pytest.raises(ag.DataError, match="overwritten with its gradient"):
            agnostic_keras.trainable(stack(replaced), kit.mse)
        with pytest.raises(ag.PortError, match="holds a torch"):
            agnostic_keras.export_model(peculiar(), (X,))


def test_a_metric_inside_a_layer_is_updated_at_every_step():
    def call(self, x, training):
        self.rows.update_state(ops.ones(x.shape[0]))
        return ops.matmul(x, self.w)

    layer = layer_of(call)
    layer.rows = keras.metrics.Sum()
    learner, _ = kit.learn(stack(layer), 2, optim.SGD(0.1))
    assert (float(layer.rows.result()), learner.execution) == (32, "eager")


@pytest.mark.parametrize("size", some([1e-8], [1e3]))
def test_float16_gradients_are_scaled(size):
    def loss(model, batch, ctx):
        return size * ops.mean((ops.cast(model(batch[0]), "float32") - batch[1]) ** 2)

    model, (w, b) = stack(dense(dtype="mixed_float16")), values(stack(dense()).weights)
    for x, y in kit.batches():
        error = (x @ w + b - y) / 8
        w, b = w - 0.1 * x.T @ error, b - 0.1 * error.sum(0)
    kit.learn(model, 1, optim.SGD(0.1 / size), loss)
    assert_close(values(model.weights), [w, b], 3e-3)


# Porting


def test_a_run_and_a_recording_of_another_backend_agree(tmp_path):
    model = kit.network(keras.optimizers.Adam(0.01))
    kit.record(tmp_path / "own.safetensors", model)
    found = ag.port.diff(FILES / "recording.safetensors", tmp_path / "own.safetensors")
    assert found.first is None, found
    fit(model)
    agnostic_keras.import_run(FILES / "run.safetensors", model, model.optimizer)
    assert_close(fit(model), expected("native"), 1e-4)


class OwnSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 / (1 + ops.cast(step, "float32"))


NATIVES = [
    lambda: keras.optimizers.RMSprop(0.01, momentum=0.5, centered=True, epsilon=1e-2),
    lambda: keras.optimizers.SGD(OwnSchedule(), 0.9, nesterov=True, weight_decay=0.1),
    lambda: keras.optimizers.Adam(0.01, amsgrad=True, epsilon=1e-2),
    lambda: keras.optimizers.RMSprop(0.01, epsilon=1e-2),
    *[
        lambda name=name: getattr(keras.optimizers, name)(0.01, weight_decay=0.1, epsilon=1e-2)
        for name in ("AdamW", "Nadam", "Adamax", "Adagrad", "Adadelta", "Lamb")
    ],
    lambda: keras.optimizers.Lion(0.01),
    lambda: keras.optimizers.Adafactor(0.01),
]


@pytest.mark.filterwarnings("ignore:(?s).*The formula of the run's schedule is not known")
@pytest.mark.parametrize("make", some(NATIVES[:1], NATIVES[1:]))
def test_the_drop_in_continues_a_native_optimizer(make):
    """On PyTorch, Keras has other code for each of them."""

    def built():
        model = keras.Sequential([keras.Input((3,)), dense(use_bias=False), dense()])
        return kit.fixed(model)

    def steps(model, optimizer, which):
        for a, b in GRADS[which]:
            optimizer.apply(list(map(ops.array, (a, a.T @ b, b[0]))), model.trainable_variables)
        return values(model.weights)

    source, target, optimizer = built(), built(), make()
    steps(source, optimizer, slice(3))
    run = agnostic_keras.export_run(source, optimizer)
    ours = KerasOptimizer(ag.port.rule_of(run))
    agnostic_keras.import_run(run, target, ours)
    assert_close(steps(target, ours, slice(3, 9)), steps(source, optimizer, slice(3, 9)), 1e-4)


def test_the_recorder_refuses_a_call_that_bypasses_the_variables(tmp_path):
    model = stack(dense())
    recorder = agnostic_keras.Recorder(tmp_path / "a.safetensors", model)
    with pytest.raises(ag.PortError, match="stateless_call"):
        recorder.begin(lambda x: model.stateless_call(values(model.weights), [], x)[0].sum(), X)


def test_an_exported_model_runs_and_trains_on_numpy():
    norm = layers.BatchNormalization(momentum=0.5, name="norm")
    hidden = dense(5, "tanh", kernel_regularizer="l2", name="hidden")
    model = stack(hidden, norm, layers.Dropout(0.5, seed=1), dense(name="head", trainable=False))
    ported = agnostic_keras.export_model(model, (X[:4],), return_losses=True).to("numpy")
    assert list(ported.params) == ["hidden.kernel", "hidden.bias", "norm.gamma", "norm.beta"]
    assert_close(list(ported(X)), values([model(X), sum(model.losses)]))
    trained = [
        ported.apply(
            ported.params, ported.buffers, (X,), {}, train=True, key=ag.random.key(x, "numpy")
        )
        for x in (0, 1)
    ]
    assert not np.allclose(trained[0][0][0], trained[1][0][0])
    model(X, training=True)
    assert_close(trained[0][1]["norm.moving_mean"], values([norm.moving_mean])[0])
    ported.params = {name: 2 * x for name, x in ported.params.items()}
    agnostic_keras.import_weights(ported, model)
    assert_close(values([model(X)])[0], ported(X)[0])
