"""A Keras model as a loss function and a tree of parameters."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import tensorflow as tf

from agnostic import random, tree
from agnostic.backend import convert, get_backend
from agnostic.errors import DataError
from agnostic.random._window import apart
from agnostic.train._steps import Context, split_loss
from agnostic.train._trainable import ModelLoss, Trainable, check_arguments, make_trainable


def trainable(model: Any, loss: ModelLoss) -> Trainable:
    """`model` and `loss(model, batch, ctx)`, as the arguments of an `ag.train.Learner`.

    `loss` is given plain tensors, and calls `model(x, training=ctx.train)`. The model's own losses,
    such as its regularizers', are added. Dropout draws from `ctx.key`.
    """
    import keras

    check_arguments(model, keras.Layer, "a Keras model", loss)
    if keras.backend.backend() != "tensorflow":
        raise DataError(
            f"Keras runs on {keras.backend.backend()} here. Set KERAS_BACKEND=tensorflow."
        )
    if not model.built:
        raise DataError("The model is not built. Give it a keras.Input, or call it on one batch.")
    backend, weights = get_backend("tensorflow"), _named(model)
    trained, known = set(map(id, model.trainable_weights)), set(map(id, weights.values()))
    seeds = [x for x in model.variables if id(x) not in known and x.name == "seed_generator_state"]

    def run(params: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        plain, batch, plain_ctx = tree.map(backend.unwrap, (params, batch, ctx))
        values = {**plain, **plain_ctx.buffers}
        mapping = [(x, values[name]) for name, x in weights.items()]
        for number, x in enumerate(seeds):
            key = random.fold(apart(plain_ctx.key), "model", number)
            mapping.append((x, tf.cast(key, x.dtype)))
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            value, aux = split_loss(loss(model, batch, plain_ctx))
            for penalty in model.losses:
                value += tf.cast(tf.reduce_sum(penalty), value.dtype)
        now = {name: scope.get_current_value(weights[name]) for name in ctx.buffers}
        same = {name: ctx.buffers[name] for name, x in now.items() if x is values[name]}
        return (value, aux), {**now, **same}

    def write(params: Any, buffers: Any) -> None:
        for name, x in convert({**params, **buffers}, backend, donate=True).items():
            weights[name].assign(x)

    values = {name: tf.convert_to_tensor(x.value) for name, x in weights.items()}
    params = {name: x for name, x in values.items() if id(weights[name]) in trained}
    return make_trainable(run, params, {k: x for k, x in values.items() if k not in params}, write)


def _named(model: Any) -> dict[str, Any]:
    """The weights by dotted path, the same whichever models the process has built before.

    Keras numbers the names that it gives to layers across the process. These count within `model`.
    """
    layers, renamed, counts = model._flatten_layers(), dict[str, str](), Counter[str]()
    for layer in sorted(layers, key=lambda layer: (len(layer.name), layer.name)):
        stem = re.sub(r"_\d+$", "", layer.name)
        if stem.replace("_", "") == re.sub(r"[\W_]", "", type(layer).__name__.lower()):
            renamed.setdefault(layer.name, _numbered(stem, counts))
    found, counts = {}, Counter[str]()
    for x in model.weights:
        parts = x.path.removeprefix(model.name + "/").split("/")
        found[_numbered(".".join(renamed.get(part, part) for part in parts), counts)] = x
    return found


def _numbered(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return f"{name}_{counts[name] - 1}" if counts[name] > 1 else name
