"""A Keras model as a loss function and a tree of parameters, whichever framework runs it."""

from __future__ import annotations

import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from agnostic import random
from agnostic._internal import digest
from agnostic.backend import convert
from agnostic.errors import DataError
from agnostic.extend import Array, Tree
from agnostic.port._internal import patched
from agnostic.train import Aux, Context, Trainable
from agnostic.train._internal import (
    Forward,
    ModelLoss,
    OwnValues,
    check_arguments,
    current_effects,
    make_trainable,
    model_fallback,
    own_precision,
    scaled_loss,
    split_loss,
    unscaled_loss,
)
from agnostic_keras._host import current_host
from agnostic_keras._internals import keras_globals
from agnostic_keras._port._layers import numbered
from agnostic_keras._precision import mixed_policy

LOSS_SCALE = 2.0**15
"""Where Keras's `LossScaleOptimizer` starts."""


def trainable(model: Any, loss: ModelLoss) -> Trainable:
    """`model` and `loss(model, batch, ctx)`, as the arguments of an `ag.train.Learner`.

    `loss` is given plain tensors, and calls `model(x, training=ctx.train)`. The model's own losses,
    such as its regularizers', are added unless `loss` adds them. Dropout draws from `ctx.key`.
    """
    check_arguments(model, keras.Layer, "a Keras model", loss)
    if not model.built:
        raise DataError("The model is not built. Give it a keras.Input, or call it on one batch.")
    for name in ("train_step", "test_step"):
        if overrides(model, name):
            warnings.warn(
                f"{type(model).__name__}.{name} is not called: the learner takes its own steps, "
                "on the loss that trainable is given. Move what it computes into that loss.",
                stacklevel=2,
            )
    adapter = current_host().model(model, loss)
    params, buffers = adapter.start()
    constrained = any(adapter.weights[name].constraint is not None for name in params)
    return make_trainable(
        adapter.run,
        params,
        buffers,
        adapter.write,
        constrain=adapter.constrain if constrained else None,
        skips_unused=adapter.skips_unused,
    )


class KerasModel:
    """What `fit` does around a model's call. A subclass gives the model the learner's values."""

    skips_unused = True
    """Whether `fit` leaves alone a weight that the loss does not reach."""

    def __init__(self, model: Any, loss: ModelLoss) -> None:
        self._model, self._loss, self._host = model, loss, current_host()
        self._backend, self.weights = self._host.backend, named_weights(model)
        self._known = set(map(id, self.weights.values()))
        seeds = [x for x in model.variables if x.name == "seed_generator_state"]
        seeds = [x for x in seeds if id(x) not in self._known]
        self._seeds = [*{id(x): (number, x) for number, x in enumerate(seeds)}.values()]
        self._unseeded = keras.random.SeedGenerator(0, name="unseeded")
        self._scaled = any(x.dtype_policy.name == "mixed_float16" for x in model._flatten_layers())
        self._updated = set(self.weights)
        """The weights that have had a gradient in the last step."""
        self._lock, self._own = threading.RLock(), OwnValues(self._digests)

    def start(self) -> tuple[Tree, Tree]:
        """The parameters and the buffers."""
        trained = set(map(id, self._model.trainable_weights))
        values = {name: self._host.copy(self._host.read(x)) for name, x in self.weights.items()}
        params = {name: x for name, x in values.items() if id(self.weights[name]) in trained}
        return params, {name: x for name, x in values.items() if name not in params}

    def run(self, params: Tree, batch: Tree, ctx: Context) -> Forward:
        if getattr(self._model, "run_eagerly", False) and (fallback := model_fallback()):
            fallback.run_eagerly("the model was compiled with run_eagerly=True")
        with self._lock, own_precision(ctx) as half, ExitStack() as mixed:
            if half:  # the loss scale is then the learner's, and else the model's own
                mixed.enter_context(mixed_policy(self._model, half))
                mixed.enter_context(patched(self, "_scaled", False))
            else:
                ctx = Context(ctx.key, ctx.train, ctx.step, ctx.buffers)
            forward = self._forward(params, batch, ctx)
        if created := [x.path for x in self._model.weights if id(x) not in self._known]:
            raise DataError(
                f"The model has gained the weight {created[0]!r} since trainable was called. Call "
                "the model on one batch first, so that all of it is built."
            )
        value, aux = forward.result
        return forward._replace(result=(self._rescaled(unscaled_loss, value, ctx), aux))

    def constrain(self, params: Tree) -> Tree:
        """As a Keras optimizer does: in order, and only for the weights that it has updated."""
        result = dict(params)
        with self._lock, self._holding({k: self._backend.unwrap(x) for k, x in params.items()}):
            for name, x in self.weights.items():
                if x.constraint is not None and name in self._updated and name in params:
                    result[name] = self._backend.wrap(x.assign(x.constraint(x)))
        return result

    def write(self, params: Tree, buffers: Tree) -> None:
        with self._lock:
            for name, x in convert({**params, **buffers}, self._backend, donate=True).items():
                self.weights[name].assign(self._host.copy(x))
            self._own.accept()

    def _forward(self, params: Tree, batch: Tree, ctx: Context) -> Forward:
        """Call `_total_loss` with these values in the model."""
        raise NotImplementedError

    def _holding(self, values: dict[str, Array]) -> Any:
        """A scope in which these weights have these values, and assignments do not last."""
        return keras.StatelessScope([(self.weights[name], x) for name, x in values.items()])

    def _own_loss(self, batch: Tree, ctx: Context) -> tuple[Array, Aux, Callable[[], bool]]:
        """`_call`, and a way to ask if a gradient flows to any of the losses that it has read."""
        raise NotImplementedError

    def _seeded(self, key: Array) -> list[tuple[Any, Array]]:
        """The state of each seed generator, with the key that it starts from in this step."""
        root = random.fold(key, "model") if self._seeds else None
        keys = [(x, random.fold(root, number)) for number, x in self._seeds]
        return [*keys, (self._unseeded.state, key)]

    def _total_loss(self, batch: Tree, ctx: Context) -> tuple[Array, Aux]:
        """The user's loss, plus `model.losses` unless it adds some itself, as `scaled_loss`."""
        model, computed = self._model, list[bool]()
        compute = model.compute_loss if overrides(model, "compute_loss") else None

        def on_compute_loss(*args: Any, **kwargs: Any) -> Any:
            computed.append(True)
            return compute(*args, **kwargs)  # type: ignore[misc]

        with ExitStack() as spying:
            if compute:
                spying.enter_context(patched(model, "compute_loss", on_compute_loss))
            value, aux, adds_losses = self._own_loss(batch, ctx)
        if compute and not computed:
            warnings.warn(
                f"{type(model).__name__}.compute_loss is not called: the learner uses the loss "
                "that trainable is given. Return model.compute_loss(x, y, y_pred) from that.",
                stacklevel=2,
            )
        penalties = [] if computed else model.losses
        if penalties and not adds_losses():
            for penalty in penalties:
                value = value + keras.ops.cast(keras.ops.sum(penalty), value.dtype)
        return self._rescaled(scaled_loss, value, ctx), aux

    def _rescaled(self, fn: Callable[[Array, Context], Array], loss: Array, ctx: Context) -> Array:
        return self._backend.unwrap(fn(self._backend.wrap(loss), ctx))

    def _call(self, batch: Tree, ctx: Context, see: Callable[[Array], Array]) -> tuple[Array, Aux]:
        """The user's loss. Each of the model's losses that it reads goes through `see`."""

        def seeing(read: Callable[[], list[Any]]) -> Callable[[], list[Any]]:
            return lambda: [see(x) if self._is_floating(x) else x for x in read()]

        with ExitStack() as spying:
            for layer in self._model._flatten_layers():
                for name in ("_get_own_losses", "_get_regularization_losses"):
                    spying.enter_context(patched(layer, name, seeing(getattr(layer, name))))
            value, aux = split_loss(self._loss(self._model, batch, ctx))
        return self._backend.unwrap(value), aux

    def _is_floating(self, x: Any) -> bool:
        return keras.ops.is_tensor(x) and keras.backend.is_float_dtype(x.dtype)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Inside, draws without a seed come from ours, and no other call's losses are seen."""
        self._model._clear_losses()
        try:
            with unseeded_from(self._unseeded):
                yield
        finally:
            self._model._clear_losses()

    def _note_unsaved(self, variables: list[Any]) -> None:
        """Report the variables that a training step has changed, and that are no weights."""
        if variables and (effects := current_effects()):
            metrics = set(map(id, self._model.metrics_variables))
            effects.unsaved += [x.path for x in variables if id(x) not in metrics]

    def _digests(self) -> dict[str, str]:
        host = self._host
        with host.outside_graphs():
            return {k: digest(host.backend.to_host(host.read(x))) for k, x in self.weights.items()}


@contextmanager
def unseeded_from(generator: Any) -> Iterator[None]:
    """Inside, `keras.random` takes this `SeedGenerator` when it is given none."""
    before = keras_globals.get_global_attribute("global_seed_generator")
    keras_globals.set_global_attribute("global_seed_generator", generator)
    try:
        yield
    finally:
        keras_globals.set_global_attribute("global_seed_generator", before)


def overrides(model: Any, name: str) -> bool:
    """Whether a model has its own form of a method of `keras.Model`."""
    return isinstance(model, keras.Model) and (
        getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)
    )


def named_weights(model: Any) -> dict[str, Any]:
    """The weights by dotted path.

    Keras numbers the names that it gives to layers across the process. These count within `model`.
    Unnamed weights and the halves of a `Bidirectional` keep theirs, as in released checkpoints.
    """
    layers, renamed, counts = model._flatten_layers(), dict[str, str](), Counter[str]()
    for layer in sorted(layers, key=lambda layer: (len(layer.name), layer.name)):
        stem = re.sub(r"_\d+$", "", layer.name)
        if stem.replace("_", "") == re.sub(r"[\W_]", "", type(layer).__name__.lower()):
            renamed.setdefault(layer.name, numbered(stem, counts))
    found, counts = {}, Counter[str]()
    for x in model.weights:
        parts = x.path.removeprefix(model.name + "/").split("/")
        found[numbered(".".join(renamed.get(part, part) for part in parts), counts)] = x
    return found
