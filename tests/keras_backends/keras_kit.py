"""Models and data that are the same on every backend of Keras."""

import os
from functools import partial

import keras
import numpy as np
from keras import layers

import agnostic as ag
import agnostic_keras
from agnostic import optim
from optim_support import assert_close

BACKEND = keras.backend.backend()
LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"
X, Y = np.random.default_rng(0).normal(size=(2, 16, 4)).astype("float32")
TOKENS = (
    np.random.default_rng(1).integers(1, 9, (16, 4), "int32")
    * np.tri(4, dtype="int32")[np.arange(16) % 4]
)
RULE = optim.Clip(optim.AdamW(lr=optim.schedules.Cosine(0.05, 30)), global_norm=0.5)


def stack(*parts, dtype="float32", batch_size=None):
    return fixed(keras.Sequential([keras.Input((4,), batch_size, dtype), *parts]))


def fixed(model):
    """With weights from NumPy, since each backend has initializers of its own."""
    draw = np.random.default_rng(2).uniform
    for x in model.weights:
        if x.path.rpartition("/")[2] not in ("moving_variance", "gamma"):
            x.assign(draw(-0.7, 0.7, x.shape).astype(x.dtype))
    return model


def dense(units=4, activation=None, **options):
    return layers.Dense(units, activation, kernel_initializer="zeros", **options)


def network(optimizer=None, **options):
    norm = layers.BatchNormalization(momentum=0.5, name="norm")
    model = stack(dense(5, "tanh", name="hidden"), norm, dense(name="head"))
    if optimizer is not None:
        model.compile(optimizer, "mse", **options)
    return model


def values(variables):
    return [keras.ops.convert_to_numpy(x) for x in variables]


def fit(model, epochs=1, x=X, **options):
    model.fit(x, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)
    return values(model.weights)


def mse(model, batch, ctx):
    return keras.ops.mean((model(batch[0], training=ctx.train) - batch[1]) ** 2)


def batches(x=X):
    return [(x[at : at + 4], Y[at : at + 4]) for at in range(0, 16, 4)]


def learn(model, epochs=1, rule=RULE, loss=mse, x=X, valid=None, **options):
    """Train `model` by a learner, and return that and the history."""
    made = agnostic_keras.trainable(model, loss)
    learner = ag.train.Learner(made.loss_fn, made.params, rule, made.buffers, **options)
    resume = "directory" in options
    result = learner.fit(batches(x), epochs, valid=valid, resume=resume, renderer="silent")
    made.assign(result.model, result.buffers)
    return learner, result.history


def check_precision(precision):
    """A float32 model under `precision=`, against `fit` of one that was built with the policy."""
    scale, model = 2.0**19, network()
    eager = BACKEND == "tensorflow"  # where XLA and `fit`'s graph would skip different roundings
    optimizer, rule = keras.optimizers.SGD(0.125), optim.SGD(lr=0.125)
    if precision == "float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, scale)
        rule = optim.LossScale(rule, init_scale=scale)
    keras.config.set_dtype_policy(f"mixed_{precision}")
    try:
        theirs = network(optimizer, run_eagerly=eager)
    finally:
        keras.config.set_dtype_policy("float32")

    def loss(model, batch, ctx):
        assert model.layers[0].compute_dtype == precision
        return mse(model, batch, ctx)

    _, history = learn(model, 6, rule, loss, precision=precision, compile=not eager)
    assert_close(values(model.weights), fit(theirs, 6), 1e-6)
    assert (history[0]["skipped"] > 1) == (precision == "float16")
    assert model.layers[0].compute_dtype == "float32"


def record(path, model, steps=2):
    """Record some steps that Keras itself takes."""

    def loss_fn(x, y):
        return keras.ops.mean((model(x, training=True) - y) ** 2)

    recorder = agnostic_keras.Recorder(path, model, model.optimizer, steps=steps)
    for x, y in batches()[:steps]:
        recorder.begin(loss_fn, keras.ops.array(x), keras.ops.array(y))
        model.train_on_batch(x, y)
        recorder.end()


# Each is made from its weight decay, which Keras's `exclude_from_weight_decay` takes from the bias.
RULES = {
    "mixed": lambda decay: optim.Groups(
        optim.SOAP(0.01, weight_decay=decay[0], precondition_frequency=2, eps=1e-3),
        {
            optim.Groups.select(ndim=1): optim.BFloat16State(
                optim.AdamW(0.01, (optim.schedules.Linear(0.9, 8, 0.5), 0.9), weight_decay=decay[1])
            )
        },
    )
}
if LONG:
    OTHERS = {
        "Cautious": lambda **decay: optim.Cautious(optim.AdamW(0.01, **decay)),
        "Quantized": lambda **decay: optim.Quantized(optim.Lion(0.01, **decay)),
        "BFloat16State": lambda **decay: optim.BFloat16State(optim.AdamW(0.01, **decay)),
        "SOAP": partial(optim.SOAP, 0.01, precondition_frequency=2, eps=1e-3),
        "GaLore": partial(optim.GaLore, 0.01, rank=2, update_proj_gap=20),
        "APOLLO": partial(optim.APOLLO, 0.01, rank=2, update_proj_gap=3),
        "Sophia": partial(
            optim.Sophia, 0.01, estimator="empirical_fisher", batch_size=4, update_period=2
        ),
        "AdamMini": partial(optim.AdamMini, 0.01, axis=-1),
        "NorMuon": partial(optim.NorMuon, 0.01, adam_weight_decay=0.0),
        "Muon": partial(optim.Muon.for_transformer, 0.01, roles={"*kernel": "matrix"}),
        **{
            name: partial(getattr(optim, name), 0.01)
            for name in ("Shampoo", "PSGDKron", "MARS", "MADGRAD", "SM3")
        },
    }
    RULES |= {
        name: lambda decay, make=make: optim.Groups(
            make(weight_decay=decay[0]), {"*.bias": make(weight_decay=decay[1])}
        )
        for name, make in OTHERS.items()
    }
    RULES |= {
        "Prodigy": lambda decay: optim.Prodigy(d0=1e-2),
        "SAM": lambda decay: optim.SAM(optim.SGD(0.1), alternate=True),
    }


def check_rule(name, folder):
    """Eight steps of `fit`, saved and loaded half-way, are those of the rule on NumPy."""
    make, model = RULES[name], stack(dense(name="only"))
    params = {"only": dict(zip(("kernel", "bias"), values(model.weights), strict=True))}
    optimizer = agnostic_keras.KerasOptimizer(make((0.5, 0.5)))
    if make((0.5, 0.5)) != make((0.5, 0.0)):
        optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse", jit_compile=BACKEND != "torch")
    fit(model)
    model.save_weights(folder / "half.weights.h5")
    fit(model)
    model.load_weights(folder / "half.weights.h5")
    rule, params = make((0.5, 0.0)), {model.name: params}
    state = rule.init(params)
    for x, y in batches() * 2:
        own = params[model.name]["only"]
        error = (x @ own["kernel"] + own["bias"] - y) / 8
        grads = {model.name: {"only": {"kernel": x.T @ error, "bias": error.sum(0)}}}
        params, state = rule.update(params, grads, state)
    own = params[model.name]["only"]
    assert_close(fit(model), [own["kernel"], own["bias"]], 2e-4)
    assert agnostic_keras.KerasOptimizer.from_config(optimizer.get_config()).rule == optimizer.rule
