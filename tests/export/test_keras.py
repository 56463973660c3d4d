"""Keras models, exported and run elsewhere, against Keras itself."""

import functools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import agnostic as ag
from agnostic_tensorflow import as_keras, export_model, export_run, import_weights
from export.keras_cases import ACTIVATIONS, CASES, Applied, Holder
from export.keras_models import MODELS, floats, keras_gaps, keras_results, made, randomized, tokens
from export.kit import gap, reloaded

LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"
SLOW = ("conv lstm", "conv2d groups", "gru reset before", "gru without bias", "stacked cells")

# Keras says this of its own recurrent layers, which do use the mask.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


def sequential(shape, *stack):
    return randomized(keras.Sequential([keras.Input(shape), *stack]))


def training(model, x, seed=0):
    key = ag.random.key(seed)
    return model.apply(model.params, model.buffers, (x,), train=True, key=key)[0]


@functools.cache
def exported(name):
    model, inputs = made(name)
    args = (inputs(3, 9),)
    expected = {
        train: keras_results(model, args, train=train) for train in {False, name == "convnet"}
    }
    return export_model(model, (inputs(2, 6),)), args, expected


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_keras_at_other_sizes(name, be_or_mlx):
    ported, args, expected = exported(name)
    for train, theirs in expected.items():
        options = {"train": train, "compiled": be_or_mlx.name == "jax"}
        outputs, gradients = keras_gaps(reloaded(ported, be_or_mlx), theirs, args, **options)
        assert outputs < 1e-5
        assert gradients < 1e-4


@pytest.mark.parametrize("name", [name for name in CASES if LONG or name not in SLOW])
def test_a_layer_or_operation_matches_keras(name):
    make, *shapes = CASES[name]

    def inputs(batch, length):
        sizes = [[n or length + at for at, n in enumerate(shape)] for shape in shapes]
        arrays = [floats(batch, *shape, seed=seed) for seed, shape in enumerate(sizes)]
        return (arrays if len(arrays) > 1 else arrays[0],)

    model, args = Holder(make()), inputs(3, 8)
    model(*inputs(2, 5))
    axes = [0, *(1 + at for at, n in enumerate(shapes[0]) if n is None)]
    free = dict.fromkeys(["x[0]", "x[1]"] if len(shapes) > 1 else ["x"], axes)
    ported = export_model(randomized(model), inputs(2, 5), free=free)
    expected = keras_results(model, args, train=True)
    assert max(keras_gaps(reloaded(ported), expected, args, train=True)) < 1e-5


class AtKinks(keras.Model):
    """Each function of its own row of weights, which lie on every kink."""

    FUNCTIONS = (
        *map(keras.activations.get, ACTIVATIONS.split()),
        layers.ReLU(3.0, 0.25, 1.0).call,
        ops.abs,
        ops.max,
        lambda x: ops.maximum(x, 0.0) + 3 * ops.minimum(1.0, x),
        lambda x: ops.clip(x, -1.0, 3.0),
    )

    def __init__(self):
        super().__init__()
        points = np.tile([-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 6.0, 6.0], (len(self.FUNCTIONS), 1))
        self.points = self.add_weight(points.shape, keras.initializers.Constant(points), name="at")
        self.built = True

    def call(self, x):
        return [f(self.points[at]) * x for at, f in enumerate(self.FUNCTIONS)]


@functools.cache
def kinks():
    model, args = AtKinks(), (np.ones((1, 1), "float32"),)
    return export_model(model, args), args, keras_results(model, args)


def test_activations_have_the_slopes_of_keras_at_their_kinks(be_or_mlx):
    ported, args, expected = kinks()
    options = {"compiled": be_or_mlx.name == "jax"}
    assert max(keras_gaps(ported.to(be_or_mlx), expected, args, **options)) < 1e-5


if LONG:

    @pytest.mark.parametrize("name", ["MobileNetV3Small", "EfficientNetV2B0", "ResNet50"])
    def test_an_application_matches_keras(name):
        keras.utils.set_random_seed(0)
        model = getattr(keras.applications, name)(weights=None, include_top=False)
        ported, x = export_model(model, (floats(3, 64, 64, 3),)), floats(1, 49, 70, 3)
        assert gap(reloaded(ported)(x), model(x)) < 1e-5


# Modes and state


def test_dropout_draws_from_our_key_on_every_backend(be):
    ported = export_model(sequential((500,), layers.Dropout(0.25)), (floats(2, 500),))
    x = np.ones((4, 500), "float32")
    y = be.to_numpy(training(ported.to(be), be.asarray(x)))
    np.testing.assert_array_equal(y, training(ported.to("numpy"), x))
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3])
    assert abs(np.mean(y == 0) - 0.25) < 0.04
    assert np.any(y != training(ported.to("numpy"), x, seed=1))
    np.testing.assert_array_equal(ported(x), x)


def test_other_draws_have_the_distributions_of_keras():
    class Noisy(keras.Model):
        def __init__(self):
            super().__init__()
            self.noise = [layers.GaussianNoise(0.5), layers.AlphaDropout(0.3)]
            self.spatial, self.built = layers.SpatialDropout1D(0.5), True

        def call(self, x):
            shape = ops.shape(x)
            each = tf.map_fn(lambda row: row + keras.random.uniform(shape[1:]), x)
            whole = keras.random.randint(shape, 2, 9), keras.random.truncated_normal(shape)
            drawn = [*(f(x) for f in self.noise), *whole, tf.random.uniform(shape, -1, 3), each]
            return drawn, self.spatial(x), keras.random.normal((3,), seed=7)

    model, x = Noisy(), np.ones((4, 50, 100), "float32")
    keras.utils.set_random_seed(0)
    theirs, ours = (
        model(x, training=True),
        training(export_model(model, (x[:2, :3, :4],)).to("numpy"), x),
    )
    for got, expected in zip(ours[0], theirs[0], strict=True):
        moments = [[f(np.asarray(y)) for f in (np.mean, np.std)] for y in (got, expected)]
        np.testing.assert_allclose(*moments, atol=0.06)
        assert np.any(got[0] != got[1])
    assert np.all(ours[1] == ours[1][:, :1])
    assert 0.4 < np.mean(ours[1] == 0) < 0.6
    np.testing.assert_array_equal(ours[2], theirs[2])


def test_an_rnn_drops_the_same_inputs_in_every_step():
    rnn = layers.SimpleRNN(6, None, False, dropout=0.5, return_sequences=True)
    model = sequential((None, 6), rnn)
    rnn.set_weights([np.eye(6), np.zeros((6, 6))])
    y = training(export_model(model, (floats(2, 2, 6),)).to("numpy"), np.ones((5, 4, 6), "float32"))
    assert np.all(y == y[:, :1])
    assert set(y.flat) == {0.0, 2.0}


def test_augmentation_is_exported_in_both_modes():
    stack = layers.RandomFlip(), layers.RandomRotation(0.2), layers.RandomCrop(4, 4)
    model, x = sequential((6, 6, 3), *stack), floats(3, 6, 6, 3)
    ported = export_model(model, (x[:2],)).to("numpy")
    assert gap(ported(x), model(x, training=False)) < 1e-6
    assert gap(training(ported, x), training(ported, x, seed=1)) > 0.1


def test_frozen_and_shared_weights_keep_their_names_and_roles():
    x, shared = keras.Input((3,)), layers.Dense(3, name="shared")
    frozen = layers.BatchNormalization(name="frozen", trainable=False)
    model = randomized(keras.Model(x, layers.BatchNormalization()(frozen(shared(shared(x))))))
    args = (floats(5, 3),)
    ported = reloaded(export_model(model, (floats(2, 3),)))
    assert set(ported.params) == {
        "shared.kernel",
        "shared.bias",
        *(f"batch_normalization.{x}" for x in ("gamma", "beta")),
    }
    assert ported.frozen == ("frozen.gamma", "frozen.beta")
    assert "shared" in export_run(model)["layers"]
    assert max(keras_gaps(ported, keras_results(model, args, train=True), args, train=True)) < 1e-5


def test_a_stateful_rnn_carries_its_state_in_buffers():
    model = keras.Sequential([keras.Input(batch_shape=(2, None, 3)), layers.GRU(2, stateful=True)])
    x = floats(2, 2, 3)
    ported = export_model(model, (x,), free={"inputs": 1}).to("numpy")
    buffers = ported.buffers
    for _ in range(2):
        y, buffers = ported.apply(ported.params, buffers, (x,))
        assert gap(y, model(x)) < 1e-5


def test_the_source_is_left_unchanged():
    model = sequential(
        (3,), layers.BatchNormalization(), layers.GaussianNoise(1.0), layers.Dense(2)
    )
    before = [x.numpy() for x in model.variables]
    ported = export_model(model, (floats(4, 3),))
    for x, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(x, value)
    assert not any("call" in vars(layer) for layer in (model, *model.layers))
    model.layers[-1].bias.assign([5.0, 5.0])
    assert np.all(ported.params["dense.bias"].numpy() != 5.0)


def test_mixed_precision_is_kept():
    options = {"dtype": "mixed_bfloat16"}
    model = sequential((4,), layers.Dense(8, **options), layers.BatchNormalization(**options))
    ported, x = export_model(model, (floats(16, 4),)).to("numpy"), floats(3, 4)
    assert training(ported, x).dtype.name == "bfloat16"
    assert gap(ported(x), model(x)) < 1e-2


def test_a_table_of_integers_is_exported(be):
    lookup = layers.IntegerLookup(vocabulary=[9, -4, 70, 3], num_oov_indices=2, mask_token=0)
    model = keras.Sequential([keras.Input((None,), dtype="int64"), lookup])
    x = np.array([[70, 0, 3, 99], [-4, -8, 9, 5]])
    y = reloaded(export_model(model, (x[:1, :2],)), be)(x)
    np.testing.assert_array_equal(be.to_numpy(y), model(x))


def test_imported_statistics_of_a_normalization_take_effect():
    model, other = (sequential((3,), layers.Normalization()) for _ in range(2))
    model.layers[0].adapt(x := 3 * floats(9, 3) + 2)
    assert gap(import_weights(export_model(model, (x,)), other)(x), model(x)) == 0


def test_a_frozen_model_may_have_custom_gradients():
    model, x = sequential((8,), layers.Dense(4)), floats(3, 8)
    model.layers[0].quantize("int8")
    with pytest.raises(ag.PortError, match=r"model\.trainable = False"):
        export_model(model, (x[:2],))
    model.trainable = False
    assert gap(reloaded(export_model(model, (x[:2],)))(x), model(x)) < 1e-5


# Free axes


def test_axes_are_free_as_far_as_the_model_allows():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.attention = layers.Embedding(11, 4), layers.MultiHeadAttention(1, 2)

        def call(self, ids, features, scale=1.0):
            return {"y": self.attention(self.embed(ids), features) * scale}

    model, args = Pair(), (tokens(4, 4), floats(4, 4, 4))
    model(*args)
    ported = export_model(model, args, {"scale": 2.0}).to("numpy")
    assert ported.report.shapes == {
        "ids": ["ids_0", "ids_1"],
        "features": ["ids_0", "features_1", 4],
    }
    args = tokens(1, 7), floats(1, 2, 4)
    assert gap(ported(*args), model(*args, scale=2.0)) < 1e-5


def test_a_python_loop_over_a_length_fixes_it():
    model = Holder(Applied(lambda x: sum(x[:, at] * at for at in range(ops.shape(x)[1]))))
    model(tokens(2, 3).astype("float32"))
    ported = export_model(model, (floats(2, 3),)).to("numpy")
    assert gap(ported(floats(5, 3)), model(floats(5, 3))) < 1e-5
    with pytest.raises(ag.PortError, match="Axis 1 had to be fixed at 3"):
        ported(floats(2, 4))


def test_a_branch_on_a_size_becomes_a_condition():
    model = sequential(
        (None,), layers.Lambda(lambda x: ops.cond(ops.shape(x)[1] > 2, lambda: x, lambda: -x))
    )
    with pytest.raises(ag.PortError, match="only where inputs_1 > 2"):
        export_model(model, (floats(2, 4),))(floats(2, 2))


def test_a_size_that_float32_would_round_another_way_is_refused():
    def shortened(x):
        return x[:, : tf.cast(tf.cast(tf.shape(x)[1], tf.float32) * 0.7, tf.int32)]

    model = sequential((None,), layers.Lambda(shortened, (None,)))
    ported = export_model(model, (floats(2, 4),))
    assert ported(floats(1, 9)).shape == model(floats(1, 9)).shape
    with pytest.raises(ag.PortError, match="holds only where"):
        ported(floats(1, 10))


# What is left out, or refused


class Penalized(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(x**4))
        return x


def test_losses_are_returned_or_warned_of():
    dense = layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l1")
    model, x = sequential((3,), dense, Penalized()), floats(5, 3)
    with pytest.warns(UserWarning, match="return_losses=True"):
        export_model(model, (x[:2],))
    ported = export_model(model, (x[:2],), return_losses=True)
    assert gap(ported(x), (model(x), sum(model.losses))) < 1e-5


def test_constraints_and_custom_steps_are_warned_of():
    class Custom(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    model = Custom([keras.Input((3,)), layers.Dense(2, kernel_constraint="non_neg")])
    with pytest.warns(UserWarning, match="is left out") as caught:
        export_model(model, (floats(2, 3),))
    assert [str(x.message).split(" is left")[0] for x in caught] == [
        "The constraint of 'dense.kernel'",
        "Custom.train_step",
    ]


def test_an_optimizer_that_keeps_repeated_rows_apart_is_warned_of():
    model = keras.Sequential([keras.Input((None,), dtype="int32"), layers.Embedding(11, 2)])
    model.compile("sgd")
    assert not export_model(model, (tokens(2, 3),)).report.notes
    model.compile("adam")
    with pytest.warns(UserWarning, match=r"'embedding\.embeddings' is sparse"):
        export_model(model, (tokens(2, 3),))


def test_a_mask_that_fit_would_apply_to_the_loss_is_warned_of():
    model = sequential((None, 3), layers.Masking(), layers.Dense(2))
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="Mask the loss yourself"):
        export_model(model, (floats(2, 4, 3),))


def test_a_model_that_holds_a_ported_one_is_exported_at_one_size():
    x = floats(2, 3)
    model = sequential((3,), as_keras(export_model(sequential((3,), layers.Dense(2)), (x,))))
    with pytest.warns(UserWarning, match="had to fix axis 0"):
        assert gap(export_model(model, (x,))(x), model(x)) < 1e-6


class Branch(layers.Layer):
    def call(self, x):
        return x if ops.mean(x) > 0 else -x


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), lambda g: -g


def test_all_that_is_unsupported_is_one_error():
    class Odd(keras.Model):
        def __init__(self):
            super().__init__()
            self.python, self.inverse = Branch(), layers.Lambda(tf.linalg.inv)
            self.cond = layers.Lambda(lambda x: ops.cond(x[0, 0, 0] > 0, lambda: x, lambda: -x))
            self.loop = layers.Lambda(
                lambda x: tf.while_loop(lambda y: y[0, 0, 0] > 9, lambda y: [y / 2], [x])[0]
            )
            self.reversal, self.built = layers.Lambda(reversed_gradient), True

        def call(self, x):
            return self.inverse(self.python(x)), self.cond(x), self.loop(x), self.reversal(x)

    with pytest.raises(ag.PortError, match="operations=") as caught:
        export_model(Odd(), (floats(2, 3, 3),), free={"x": 0})
    assert caught.value.problems == (
        "'python': Python control flow that depends on values",
        "'inverse': MatrixInverse",
        "'cond': StatelessIf (control flow that depends on values)",
        "'loop': StatelessWhile (control flow that depends on values)",
        "'reversal': IdentityN (a custom gradient, which needs model.trainable = False)",
    )


def test_an_operation_and_a_layer_can_be_registered():
    def inverse(x, *, adjoint):
        assert not adjoint
        (a, b), (c, d) = (tf.unstack(row, axis=1) for row in tf.unstack(x, axis=1))
        return tf.reshape(tf.stack([d, -b, -c, a], 1) / (a * d - b * c)[:, None], tf.shape(x))

    model, x = Holder(layers.Pipeline([Branch(), layers.Lambda(tf.linalg.inv)])), floats(5, 2, 2)
    model(x)
    own = {"MatrixInverse": inverse, "Branch": lambda self, x: ops.where(ops.mean(x) > 0, x, -x)}
    ported = export_model(model, (x[:2],), free={"x": 0}, operations=own)
    assert max(gap(ported(y), model(y)) for y in (x + 3, x - 3)) < 1e-5
    with pytest.raises(ag.PortError, match="differs from the source"):
        export_model(model, (x[:2],), free={"x": 0}, operations=own | {"MatrixInverse": tf.sin})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: export_model(len, (x,)), "Expected a Keras model"),
        (lambda m, x: export_model(keras.Sequential([layers.Dense(2)]), (x,)), "not built"),
        (lambda m, x: export_model(m, x), "tuple of positional arguments"),
        (lambda m, x: export_model(m, (x, x)), "as one argument"),
        (lambda m, x: export_model(m, (x[:, :2],)), "does not run on the example"),
        (lambda m, x: export_model(m, (np.array(["a"]),)), "Expected numbers"),
        (lambda m, x: export_model(m, (tf.sparse.from_dense(x),)), "Expected dense"),
        (lambda m, x: export_model(m, (x,), operations={"Erf": 1}), "Expected functions"),
        (lambda m, x: import_weights(m, m), "Expected a ported model"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ag.PortError, match=message):
        call(sequential((3,), layers.Dense(2)), floats(2, 3))


def test_weights_of_another_model_change_nothing():
    ported = export_model(sequential((3,), layers.Dense(2), layers.Dense(4)), (floats(2, 3),))
    other = keras.Sequential([keras.Input((3,)), layers.Dense(2), layers.Dense(5)])
    before = other.get_weights()
    with pytest.raises(ag.PortError, match=r"dense_1\.kernel"):
        import_weights(ported, other)
    assert gap(other.get_weights(), before) == 0
