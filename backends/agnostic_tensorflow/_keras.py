"""`KerasOptimizer`: any rule as a Keras optimizer."""

from __future__ import annotations

import json
from typing import Any

import keras
import tensorflow as tf

from agnostic import tree
from agnostic.errors import BackendError, OptimError
from agnostic.optim import Rule
from agnostic.optim._config import from_config, to_config
from agnostic.optim._pure import rule_compiles
from agnostic.optim._settings import NON_NEGATIVE, require
from agnostic.optim._wrappers._wrapper import innermost
from agnostic.tree._structure import nest
from agnostic_tensorflow._array import Array
from agnostic_tensorflow._operands import tensor


@keras.saving.register_keras_serializable(package="agnostic")
class KerasOptimizer(keras.optimizers.Optimizer):
    """An optimizer for `model.compile` that steps by `rule`.

    If the rule's `lr` is a number, it becomes `learning_rate`, which callbacks may set. Parameters
    have paths such as ``dense.kernel``. `options` are those of every Keras optimizer, such as
    `clipnorm`. Import `agnostic_tensorflow` before loading a model that was saved with it.

    >>> import agnostic as ag
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    >>> model.compile(KerasOptimizer(ag.optim.Lion(lr=1e-4)), loss="mse")
    """

    def __init__(self, rule: Rule, **options: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            raise BackendError(
                f"KerasOptimizer needs Keras on TensorFlow, not on {keras.backend.backend()}. "
                "Set KERAS_BACKEND=tensorflow before importing it."
            )
        if not isinstance(rule, Rule) or not rule_compiles(rule):
            raise OptimError(
                "KerasOptimizer needs a rule without a line search, such as ag.optim.AdamW(), "
                f"but got {rule!r}."
            )
        lr: Any = getattr(innermost(rule), "lr", None)
        settable = lr is not None and not callable(lr)
        if settable:
            rate = options.setdefault("learning_rate", float(lr))
            if isinstance(rate, (int, float)):
                require("KerasOptimizer", "learning_rate", rate, NON_NEGATIVE)
        elif "learning_rate" in options:
            raise OptimError("This rule sets its own rates, so learning_rate cannot be given.")
        else:
            options["learning_rate"] = _OwnRate(self)
        super().__init__(**options)
        self.rule, self._settable = rule, settable

    def build(self, variables: list[Any]) -> None:
        if self.built:
            return
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise BackendError("KerasOptimizer runs on one replica, not under this strategy.")
        super().build(variables)
        self._keys = _Plain(_unique_keys(variables))
        with tf.init_scope():
            values = [tensor(variable) for variable in variables]
            first = self.rule.init(self._tree(values))
        # Keras saves variables by position, so their order must not depend on the layers' names.
        paths = [tree.format_path(keys) for keys in self._keys.value]
        leaves = {path: first["leaves"][path] for path in paths if path in first["leaves"]}
        state = {"shared": first["shared"], "leaves": leaves}
        self._state = _Plain(tree.map(self._add_slot, state))

    def _add_slot(self, value: tf.Tensor) -> Any:
        name = f"slot_{len(self.variables)}"
        variable = self.add_variable(value.shape, dtype=value.dtype.name, name=name)
        with tf.init_scope():
            variable.assign(value)
        return variable

    def _tree(self, leaves: list[Any]) -> Any:
        return nest(zip(self._keys.value, leaves, strict=True))

    @tf.autograph.experimental.do_not_convert
    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        """Keras's hook for stepping all variables at once, which a global norm needs."""
        given: list[Any] = [None] * len(self._trainable_variables)
        for variable, g in zip(variables, grads, strict=True):
            given[self._get_variable_index(variable)] = g
        rule = self.rule.replace(lr=Array(tensor(learning_rate))) if self._settable else self.rule
        held = self._tree(self._trainable_variables), self._state.value
        before = tree.map(tensor, held)
        after = rule.update(before[0], self._tree(given), before[1])
        tree.map(lambda x, old, new: new is old or x.assign(new), held, before, after)

    def state_dict(self) -> Any:
        """A copy of the rule's state, laid out as `Rule.init` makes it."""
        if not self.built:
            raise OptimError("There is no state before the first step or optimizer.build.")
        return tree.map(tensor, self._state.value)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "rule": json.dumps(to_config(self.rule))}
        if not self._settable:
            del config["learning_rate"]
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> KerasOptimizer:
        rule = from_config(json.loads(config["rule"]))
        return super().from_config({**config, "rule": rule}, custom_objects)


class _OwnRate(keras.optimizers.schedules.LearningRateSchedule):
    """Shows the rate of a rule's own schedule to Keras, and keeps callbacks from setting it."""

    def __init__(self, optimizer: KerasOptimizer) -> None:
        self._optimizer = _Plain(optimizer)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, iterations: Any) -> tf.Tensor:
        optimizer = self._optimizer.value
        lr = getattr(innermost(optimizer.rule), "lr", None)
        if lr is None:
            return tf.constant(float("nan"))
        shared = optimizer._state.value["shared"] if optimizer.built else {"count": 0}
        count = Array(tf.convert_to_tensor(shared["count"]))
        return tf.convert_to_tensor(lr(count))

    def get_config(self) -> dict[str, Any]:
        return {}


class _Plain:
    """Keeps Keras and TensorFlow from wrapping a value's containers in tracking ones."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _unique_keys(variables: list[Any]) -> list[tuple[str, ...]]:
    """The parts of each variable's path, numbered where it equals or contains another."""
    names = [getattr(variable, "path", None) or variable.name for variable in variables]
    parents = {name[:end] for name in names for end, c in enumerate(name) if c == "/"}
    found: dict[str, None] = {}
    for position, name in enumerate(names):
        found[f"{name}:{position}" if name in found or name in parents else name] = None
    return [tuple(name.split("/")) for name in found]
