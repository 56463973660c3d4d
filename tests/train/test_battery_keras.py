"""Styles of Keras model, each trained by `fit` and by the learner, with validation between."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Aux, Learner
from agnostic.train._trainable import probing
from learner_run import At
from support import BACKENDS

if "tensorflow" in BACKENDS:
    import keras
    import tensorflow as tf
    from keras import constraints, layers, ops, regularizers

    from agnostic_tensorflow import trainable
else:
    __test__ = False

RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.normal(size=(20, 4)).astype("float32") for _ in range(2))
TOKENS = (RANDOM.integers(1, 9, (20, 4)) * (np.arange(4) <= np.arange(20)[:, None] % 4)).astype(
    "i4"
)
EPOCHS, ADAMW = 2, {"weight_decay": 0.5}
STYLES = {}


@dataclass
class Style:
    build: object
    x: np.ndarray = field(default_factory=lambda: X)
    engines: tuple = ("whole",)
    still: tuple = ()
    """Parts of the paths of the weights that must not move. All others must."""
    eager: str | None = None
    """Part of the reason why the step cannot be compiled."""
    tolerance: float = 2e-5
    sparse: bool = False
    """Keras's Adam squares the repeated rows of a sparse gradient one by one, so SGD is used."""


def style(**options):
    def register(build):
        STYLES[build.__name__] = Style(build, **options)
        return build

    return register


def stack(*parts, dtype="float32", batch_size=None):
    return keras.Sequential([keras.Input((4,), batch_size, dtype), *parts])


def layer_of(call, decorate=lambda f: f, **weights):
    """A layer with a matrix `w`, further `weights`, and `call(self, x, training)`."""

    class Custom(keras.Layer):
        def build(self, shape):
            self.w = self.add_weight((4, 4), name="w")
            for name, options in weights.items():
                setattr(self, name, self.add_weight(name=name, **options))

        def compute_output_shape(self, shape):
            return shape

        @decorate
        def call(self, x, training=False):
            return call(self, x, training)

    return Custom()


COUNT = {"shape": (), "initializer": "zeros", "trainable": False}


@style(engines=("whole", "staged"))
def constrained():
    soft = constraints.MinMaxNorm(0.1, 0.3, rate=0.5)  # shows how often it is applied
    return stack(
        layers.Dense(4, "tanh", kernel_constraint="unit_norm", bias_constraint="non_neg"),
        layers.Dense(4, kernel_constraint=soft),
    )


@style(engines=("eager",))
def constraint_that_reads_another_weight():
    model = stack(layers.Dense(4, "tanh"), layers.Dense(4))
    first, second = model.layers
    second.kernel.constraint = lambda w: (w + ops.transpose(first.kernel)) / 2
    return model


@style(still=("frozen",))
def regularized():
    return stack(
        layers.Dense(4, kernel_regularizer="l1", activity_regularizer=regularizers.L2(0.1)),
        layers.Dense(
            4, kernel_regularizer="l2", activity_regularizer="l1", name="frozen", trainable=False
        ),
        layers.ActivityRegularization(l2=0.05),
        layers.Dense(4, bias_regularizer=regularizers.L1L2(0.1, 0.1)),
    )


@style(engines=("eager",))
def added_losses():
    def call(self, x, training):
        self.add_loss(0.1 * ops.mean(x**2, axis=1))
        return x @ self.w

    return stack(layers.Dense(4), layer_of(call))


@style(still=("frozen", "head/bias"), engines=("staged",))
def frozen_parts():
    model = stack(
        layers.Dense(4),
        layers.BatchNormalization(name="frozen"),
        layers.Activation("tanh"),
        layers.BatchNormalization(momentum=0.5),
        layers.Dense(4, name="head"),
    )
    model.get_layer("frozen").trainable = model.get_layer("head").bias.trainable = False
    return model


@style(still=("spare",), engines=("whole", "eager"))
def unused_weight():
    spare = {"shape": (4,), "initializer": "ones", "constraint": constraints.MaxNorm(0.1)}
    return stack(layer_of(lambda self, x, training: x @ self.w, spare=spare))


@style(engines=("staged", "eager"))
def spectral_normalization():
    return stack(layers.SpectralNormalization(layers.Dense(4, "tanh")), layers.Dense(4))


@style()
def overwritten_with_gradient():
    scale = {"shape": (4,), "initializer": "ones", "overwrite_with_gradient": True}
    return stack(layer_of(lambda self, x, training: x @ self.w * (1 + self.s), s=scale))


@style(eager="compiling it failed")  # as it does in fit, unless that runs eagerly
def rematerialized():
    with keras.RematScope("full"):
        parts = [layers.Dense(4, "tanh"), layers.Dense(4)]
    return stack(*parts)


@style(engines=("whole", "eager"))
def recomputed():
    def call(self, x, training):
        return tf.recompute_grad(lambda x: tf.tanh(x @ self.w) @ self.w)(x)

    return stack(layers.Dense(4), layer_of(call))


@style()
def custom_gradient_of_variables():
    def call(self, x, training):
        @tf.custom_gradient
        def product(x):
            def backward(g, variables=None):
                return g, [tf.sign(tf.transpose(x) @ g) for _ in variables or ()]

            return x @ self.w, backward

        return product(x)

    return stack(layers.Dense(4), layer_of(call))


@style(engines=("whole", "eager"))
def call_is_a_tf_function():
    model = stack(layer_of(lambda self, x, training: tf.tanh(x @ self.w), tf.function))
    model(X[:4], training=True)
    return model


@style(engines=("whole", "eager"))
def state_written_in_a_branch_and_a_loop():
    def call(self, x, training):
        def count(i):
            self.n.assign_add(0.25)
            return [i + 1]

        if training:
            tf.cond(x[0, 0] > 0, lambda: count(0), lambda: [0])
            tf.while_loop(lambda i: i < 2, count, [0], maximum_iterations=2)
        return x @ self.w + self.n

    return stack(layer_of(call, n=COUNT))


@style(engines=("eager",))
def state_written_through_its_tf_variable():
    def call(self, x, training):
        if training:
            self.n.value.assign_add(0.1)
        return x @ self.w + self.n

    return stack(layer_of(call, n=COUNT))


@style(x=TOKENS, sparse=True)
def masked_embedding_and_lstm():
    embedding = layers.Embedding(9, 3, mask_zero=True, embeddings_constraint="max_norm")
    lstm = layers.LSTM(4, recurrent_regularizer="l2", return_sequences=True)
    return stack(embedding, lstm, layers.GlobalAveragePooling1D(), dtype="int32")


@style(x=TOKENS, sparse=True, engines=("eager",))
def masked_attention():
    tokens = keras.Input((4,), dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2, use_bias=False)(x, x))
    return keras.Model(tokens, layers.GlobalAveragePooling1D()(x))


@style(x=TOKENS, sparse=True, engines=("whole", "eager"))
def sparse_gradient():
    def call(self, x, training):
        return tf.reduce_mean(tf.nn.embedding_lookup(self.w.value, x % 3), axis=1)

    return stack(layer_of(call), dtype="int32")


@style(engines=("eager",))
def shared_layer():
    x, dense = keras.Input((4,)), layers.Dense(4, "tanh", activity_regularizer="l2")
    norm = layers.BatchNormalization(momentum=0.5)
    return keras.Model(x, norm(dense(norm(dense(x)))))


@style(still=("base/kernel",))
def lora():
    model = stack(layers.Dense(4, "tanh", name="base"), layers.Dense(4))
    model.layers[0].enable_lora(2)
    return model


@style(tolerance=3e-3)
def mixed_bfloat16():
    return stack(layers.Dense(4, "tanh", dtype="mixed_bfloat16"), layers.Dense(4))


@style(eager="compiling it failed")
def operation_that_xla_lacks():
    def call(self, x, training):
        return tf.ensure_shape(tf.numpy_function(np.cbrt, [x], x.dtype), x.shape) @ self.w

    return stack(layer_of(call))


@style(eager="compiling it failed", engines=("staged",))
def python_branch_on_a_tensor():
    return stack(layer_of(lambda self, x, training: x @ self.w * (2 if x[0, 0] > 0 else 1)))


@style(eager="run_eagerly")
def python_state():
    calls = []

    def call(self, x, training):
        calls.extend([1] * training)
        return x @ self.w * (1 + 0.1 * len(calls))

    model = stack(layer_of(call))
    model.compile(run_eagerly=True)
    return model


@style()
def stateful_rnn():
    return stack(layers.Reshape((2, 2)), layers.SimpleRNN(4, stateful=True), batch_size=4)


@style()
def plain_tf_variable():
    plain = tf.Variable(0.0, name="plain")

    def call(self, x, training):
        if training:
            plain.assign_add(0.1)
        return x @ self.w + plain

    return stack(layer_of(call))


def mse(model, batch, ctx):
    return ops.mean((model(batch[0], training=ctx.train) - batch[1]) ** 2)


def batches(x, y=Y):
    parts = [(x[at : at + 4], y[at : at + 4]) for at in range(0, 20, 4)]
    return parts[:3], parts[3:]


def built(build):
    keras.utils.set_random_seed(0)
    return build()


def by_fit(model, x=X, *, valid=True, optimizer=None, loss="mse", **options):
    optimizer = optimizer or keras.optimizers.AdamW(0.05, epsilon=1e-3, **ADAMW)
    model.compile(optimizer, loss, run_eagerly=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of unused weights, and from NumPy
        if valid:
            options["validation_data"] = x[12:], Y[12:]
        return model.fit(x[:12], Y[:12], 4, EPOCHS, 0, shuffle=False, **options).history


def by_learner(model, x=X, engine="whole", loss=mse, *, valid=True, rule=None):
    adapted, before = trainable(model, loss), model.get_weights()
    rule = rule or ag.optim.AdamW(0.05, eps=1e-3, like="keras", **ADAMW)
    buffers = adapted.buffers
    loss_fn = adapted.loss_fn
    if engine == "staged":  # a model this large has its update as a call of its own

        def loss_fn(params, batch, ctx):
            loss, aux = adapted.loss_fn(params, batch, ctx._replace(buffers=ctx.buffers[0]))
            return loss, aux._replace(buffers=[aux.buffers or {}, ctx.buffers[1]])

        buffers = [buffers, tf.zeros(2**20)]
    learner = Learner(loss_fn, adapted.params, rule, buffers, compile=engine != "eager")
    train, held_out = batches(x)
    result = learner.fit(train, EPOCHS, valid=held_out if valid else None, renderer="silent")
    assert all(map(np.array_equal, model.get_weights(), before)), "the model was not left alone"
    adapted.assign(result.model, result.buffers[0] if engine == "staged" else result.buffers)
    return learner, result.history


def assert_same_weights(model, native, tolerance=2e-5):
    for x, y in zip(model.weights, native.weights, strict=True):
        np.testing.assert_allclose(x.numpy(), y.numpy(), atol=tolerance, err_msg=x.path)


def assert_same_losses(history, expected, tolerance=2e-5):
    for ours, theirs in {"loss": "loss", "valid_loss": "val_loss"}.items():
        got = [record[ours] for record in history if ours in record]
        np.testing.assert_allclose(got, expected.get(theirs, []), rtol=tolerance, err_msg=ours)


@pytest.mark.filterwarnings("ignore:Layer 'lstm.* does not support masking")  # it does
@pytest.mark.parametrize("name", STYLES)
def test_style(name):
    kind = STYLES[name]
    native = built(kind.build)
    start = native.get_weights()
    optimizer = keras.optimizers.SGD(0.1, 0.9, weight_decay=0.1) if kind.sparse else None
    rule = ag.optim.SGD(0.1, 0.9, weight_decay=0.1, like="keras") if kind.sparse else None
    expected = by_fit(native, kind.x, optimizer=optimizer)
    for x, before in zip(native.weights, start, strict=True):
        moved = np.abs(x.numpy() - before).max() > max(1e-3, 5 * kind.tolerance)
        assert moved != any(part in x.path for part in kind.still), x.path
    for engine in kind.engines:
        model = built(kind.build)
        learner, history = by_learner(model, kind.x, engine, rule=rule)
        assert_same_weights(model, native, kind.tolerance)
        assert_same_losses(history, expected, kind.tolerance)
        if kind.eager:
            assert kind.eager in learner.execution.reason
        elif engine != "eager":
            assert learner.execution == {"whole": "compiled", "staged": "fused"}[engine]


def test_a_variable_that_is_no_weight_is_missing_from_checkpoints(tmp_path):
    model = trainable(plain_tf_variable(), mse)
    learner = Learner(model.loss_fn, model.params, ag.optim.SGD(), directory=tmp_path)
    with pytest.warns(match="changes 'plain:0' as it trains"):
        learner.fit([(X, Y)], renderer="silent")


def test_numbers_that_keras_counts_across_the_process_are_refused_until_it_is_cleared(tmp_path):
    def fit(epochs, **options):
        both_ways = layers.Bidirectional(layers.SimpleRNN(2))
        both_ways.build((None, 1, X.shape[1]))
        model = trainable(both_ways, lambda m, x, ctx: ops.mean(m(x[:, None]) ** 2))
        params = ag.tree.map(lambda x: x * 0 + 0.1, model.params)
        learner = Learner(model.loss_fn, params, ag.optim.Adam(), compile=False, **options)
        return learner.fit([X], epochs, resume=bool(options), renderer="silent").history

    keras.backend.clear_session()
    fit(1, directory=tmp_path)
    with pytest.raises(ag.DataError, match="forward_simple_rnn_1"):
        fit(3, directory=tmp_path)
    keras.backend.clear_session()
    assert fit(3, directory=tmp_path) == fit(3)


def test_a_probe_leaves_no_trace():
    model = built(metric_inside)
    adapted, be = trainable(model, mse), ag.get_backend("tensorflow")
    ctx = ag.train.Context(ag.random.key(0, be), True, be.asarray(0), {})
    with probing():
        adapted.loss_fn(adapted.params, (X, Y), ctx)
    assert float(model.layers[0].size.count) == 0


@pytest.mark.parametrize("size", [1e-8, 1e3], ids=["underflow", "overflow"])
def test_float16_gradients_are_scaled(size):
    def loss(model, batch, ctx):
        return size * ops.mean((ops.cast(model(batch[0]), "float32") - batch[1]) ** 2)

    model, exact = (
        built(lambda t=t: stack(layers.Dense(4, dtype=t))) for t in ("mixed_float16", None)
    )
    by_fit(exact, valid=False, optimizer=keras.optimizers.SGD(0.1))
    learner, _ = by_learner(model, loss=loss, valid=False, rule=ag.optim.SGD(0.1 / size))
    assert_same_weights(model, exact, 2e-3)
    assert learner.execution == "compiled"


def metric_inside():
    def call(self, x, training):
        self.size.update_state(ops.abs(x @ self.w))
        return x @ self.w

    layer = layer_of(call)
    layer.size = keras.metrics.Mean(name="size")
    return stack(layer)


def test_a_metric_inside_a_layer_is_updated():
    model, native = built(metric_inside), built(metric_inside)
    expected = by_fit(native, valid=False)["size"]
    by_learner(model, valid=False)
    assert float(model.layers[0].size.result()) == pytest.approx(np.mean(expected), rel=1e-5)


def test_a_loss_that_adds_the_models_losses_counts_them_once():
    def adding(model, batch, ctx):
        return mse(model, batch, ctx) + sum(model.losses)

    def by_layer(model, batch, ctx):
        return mse(model, batch, ctx) + sum(sum(layer.losses) for layer in model.layers)

    def reporting(model, batch, ctx):
        return mse(model, batch, ctx), Aux(metrics={"penalty": sum(model.losses)})

    def compiled(model, batch, ctx):
        return model.compute_loss(*batch, model(batch[0]))

    native = built(regularized)
    by_fit(native, valid=False)
    for loss in (adding, by_layer, reporting, compiled):
        model = built(regularized)
        model.compile(loss="mse")
        by_learner(model, X, "eager", loss, valid=False)
        assert_same_weights(model, native)


def test_a_callbacks_write_to_a_weight_is_warned_of():
    model = built(shared_layer)
    adapted = trainable(model, mse)
    learner = ag.train.Learner(adapted.loss_fn, adapted.params, ag.optim.SGD(), adapted.buffers)
    assign = At(1, lambda run: adapted.assign(run.params, run.buffers))
    learner.fit(batches(X)[0], callbacks=[assign], renderer="silent")
    write = At(4, lambda run: model.weights[0].assign(model.weights[0] * 2))
    with pytest.warns(UserWarning, match=r"own '\S+kernel' changed"):
        learner.fit(batches(X)[0], 2, callbacks=[write], renderer="silent")


def test_overridden_steps_and_losses():
    class Absolute(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(ops.abs(y - y_pred))

    class Stepping(keras.Sequential):
        def train_step(self, data):
            return {}

    def build(kind=Absolute):
        return kind([keras.Input((4,)), layers.Dense(4, kernel_regularizer="l2")])

    model, native = built(build), built(build)
    by_fit(native)
    by_learner(model, X, "eager", lambda m, batch, ctx: m.compute_loss(*batch, m(batch[0])))
    assert_same_weights(model, native)
    with pytest.warns(match=r"Absolute\.compute_loss is not called"):
        by_learner(model, X, "eager")
    with pytest.warns(match=r"Stepping\.train_step is not called"):
        trainable(build(Stepping), mse)


def losses_at_rate_zero(call, compile=True):
    layer = layer_of(call)
    layer.generator = keras.random.SeedGenerator()
    layer.build((None, 4))
    layer.w.assign(np.eye(4))
    model = trainable(layer, mse)
    learner = Learner(model.loss_fn, model.params, ag.optim.SGD(0.0), compile=compile)
    return [x["loss"] for x in learner.fit([(X, Y)], 3, renderer="silent").history]


def test_draws_without_a_seed_come_from_the_key():
    def call(self, x, training):
        return x @ self.w + keras.random.normal(x.shape)

    losses = losses_at_rate_zero(call)
    assert len(set(losses)) == 3
    assert losses_at_rate_zero(call) == losses


def test_draws_in_a_loop_differ():
    def call(self, x, training):
        def subtract(i, noise):
            return i + 1, keras.random.normal(x.shape, seed=self.generator) - noise

        return Y + 0 * x @ self.w + tf.while_loop(lambda i, _: i < 2, subtract, (0, 0 * x))[1]

    assert losses_at_rate_zero(call) == pytest.approx([2, 2, 2], abs=0.9)


@pytest.mark.parametrize("compile", [True, False])
def test_draws_of_tf_random_vary_and_warn(compile):
    with pytest.warns(match="tf.random .* a resumed run will differ"):
        losses = losses_at_rate_zero(lambda self, x, _: tf.nn.dropout(x @ self.w, 0.5), compile)
    assert len(set(losses)) == 3


def test_dropout_draws_as_in_the_first_release():
    def call(self, x, training):
        return keras.random.dropout(x @ self.w, 0.5, seed=self.generator)

    assert losses_at_rate_zero(call) == pytest.approx([2.351952, 3.339905, 3.275319], rel=1e-5)


def test_the_loss_function_is_differentiable_outside_a_learner():
    be = ag.get_backend("tensorflow")
    model = built(lambda: stack(layers.Dense(4, "tanh", use_bias=False)))
    adapted = trainable(model, lambda m, b, c: (mse(m, b, c), Aux(metrics={"m": mse(m, b, c)})))
    ctx = ag.train.Context(ag.random.key(0, be), True, be.asarray(0), {})
    params, x, y = (
        {"dense.kernel": adapted.params["dense.kernel"] * 2},
        be.asarray(X),
        be.asarray(Y),
    )

    def ours(params, x=x):
        return 3 * adapted.loss_fn(params, (x, y), ctx)[0]

    def plain(params, x=x):
        return 3 * be.xp.mean((be.xp.tanh(be.wrap(x) @ params["dense.kernel"]) - y) ** 2)

    for derivative in (
        lambda f: be.value_and_grad(f)(params),
        lambda f: be.value_and_grad(be.compile(f))(params),
        lambda f: be.value_and_grad(lambda x: f(params, x))(x),
        lambda f: be.hvp(f, params, params),
        lambda f: be.compile(lambda p: be.hvp(f, p, p))(params),
    ):
        got, expected = (ag.tree.leaves(ag.convert(derivative(f), "numpy")) for f in (ours, plain))
        for a, b in zip(got, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5)
    with pytest.raises(LookupError, match="higher derivatives"):
        be.hvp(be.compile(ours), params, params)
    with pytest.raises(ag.BackendError, match="its metrics have none"):
        be.value_and_grad(lambda p: adapted.loss_fn(p, (x, y), ctx)[1].metrics["m"])(params)


def test_a_failing_loss_leaves_the_model_alone():
    def loss(model, batch, ctx):
        if int(ctx.step) == 2:
            raise KeyboardInterrupt
        return mse(model, batch, ctx)

    model = built(frozen_parts)
    with pytest.raises(KeyboardInterrupt):
        by_learner(model, X, "eager", loss)
    assert_same_weights(model, built(frozen_parts), 0)


def test_a_weight_that_is_made_later_is_refused():
    model = built(lambda: stack(layers.Dense(4)))
    adapted = trainable(model, mse)
    model.layers[0].enable_lora(2)
    with pytest.raises(ag.DataError, match=r"gained the weight .*lora"):
        Learner(adapted.loss_fn, adapted.params, ag.optim.SGD()).fit([(X, Y)], renderer="silent")
