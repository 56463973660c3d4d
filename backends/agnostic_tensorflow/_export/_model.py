"""`export_model` and `import_weights` for Keras."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agnostic import tree
from agnostic.backend import convert, get_backend
from agnostic.backend._internal import HALF, describe_array, is_array
from agnostic.errors import PortError
from agnostic.port import PortedModel
from agnostic.port._internal import (
    Builder,
    Free,
    Inputs,
    ModelSource,
    by_name,
    check_weights,
    export,
    plain,
    positional_names,
)
from agnostic.tree._internal import describe_all
from agnostic_tensorflow._export._reference import KerasFunction, variables_of
from agnostic_tensorflow._export._tracing import KerasTrace
from agnostic_tensorflow._export._wrapper import PortedKerasModel
from agnostic_tensorflow._model import _overrides
from agnostic_tensorflow._port._layers import named_layers, refresh
from agnostic_tensorflow._port._optimizers import keeps_rows_apart

_REGISTER = (
    "To register one, write it with other operations, and pass operations={name: function}. For "
    "the name of a TensorFlow operation, the function takes its input tensors, and attributes as "
    "keyword-only arguments. For the name of a layer's class, it stands for `call`, with `self`. "
    "Write a branch on values with keras.ops.where."
)
_MASKED = "The outputs lose their Keras mask. Mask the loss yourself."
_SPARSE = (
    "In Keras the gradient of {} is sparse, and the model's optimizer squares or clips the rows of "
    "a repeated index one by one. A ported model sums them first, so it will not train as fit does."
)


def export_model(
    model: Any,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    free: Mapping[str, Any] | None = None,
    operations: Mapping[str, Callable[..., Any]] | None = None,
    return_losses: bool = False,
) -> PortedModel:
    """A built Keras `model` as data, in both modes. `args` and `kwargs` are an example call.

    `free` names the axes of each input that stay free, by default all that the model allows.
    `operations` has functions that stand for unsupported operations or layers, by name. With
    `return_losses`, the ported model returns `(outputs, loss)`, with the sum of `model.losses`.

    >>> import numpy as np
    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    >>> ported = export_model(model, (np.ones((4, 3), "float32"),)).to("numpy")
    >>> ported(np.ones((9, 3), "float32")).shape
    (9, 2)
    """
    _check_model(model)
    own = dict(operations or {})
    if odd := [str(name) for name, function in own.items() if not callable(function)]:
        raise PortError(f"Expected functions in operations, but {describe_all(odd)} is none.")
    count = len(args) if isinstance(args, tuple | list) else 0
    arguments = positional_names(model.call, count)
    inputs = tree.map(_as_tensor, plain(by_name(arguments, args, kwargs)))
    if "training" in inputs:
        raise PortError(
            "Leave `training` out of the example: both modes are exported. A model with several "
            "keras.Inputs takes them as one argument, as in args=([a, b],)."
        )
    source = KerasFunction(model, arguments[:count], return_losses)
    values = {name: tf.convert_to_tensor(x.value) for name, x in source.variables.items()}
    trained = set(map(id, model.trainable_weights))
    params = {name: x for name, x in values.items() if id(source.variables[name]) in trained}
    buffers = {name: x for name, x in values.items() if name not in params}
    learned = {id(x) for _, layer, _ in named_layers(model) for x in layer._trainable_variables}
    left_out: dict[str, None] = {}

    def trace(g: Builder, inputs: Inputs, train: bool, axes: Free) -> Any:
        axes = _allowed(source, inputs, axes, probe=free is None)
        found = KerasTrace(source, own, inputs, train, axes).lowered(g, params)
        left_out.update(dict.fromkeys(_left_out(source, return_losses)))
        if (
            train
            and keeps_rows_apart(getattr(model, "optimizer", None))
            and (tables := _only_looked_up(g, params))
        ):
            left_out[_SPARSE.format(describe_all(tables))] = None
        if source.has_masks and getattr(model, "compiled", False):  # so `fit` masks its loss
            left_out[_MASKED] = None
        g.notes += [*left_out, *[_MASKED] * source.has_masks]
        return found

    ported = export(
        ModelSource(
            get_backend("tensorflow"),
            arguments,
            inputs,
            params,
            buffers,
            trace,
            source.run,
            _REGISTER,
            frozen=tuple(name for name in buffers if id(source.variables[name]) in learned),
            extras={"keras": {"return_losses": True}} if return_losses else {},
            half=any(x.compute_dtype in HALF for _, x, _ in named_layers(model)),
        ),
        free,
        copy=False,  # a variable copies its buffer before it changes a shared one
    )
    for text in left_out:
        warnings.warn(text, stacklevel=2)
    return ported


def import_weights(ported: PortedModel, model: Any, /) -> Any:
    """Copy the weights of `ported` into the Keras model that it came from, or one like it.

    Returns `model`. After an error, that is unchanged.
    """
    if not isinstance(ported, PortedModel):
        raise PortError(f"Expected a ported model first, but got {describe_array(ported)}.")
    _check_model(model)
    variables, backend = variables_of(model), get_backend("tensorflow")
    weights = {**ported.params, **ported.buffers}
    narrowed = get_backend(weights).stored_dtype if weights else None
    check_weights("weights", weights, {name: x.value for name, x in variables.items()}, narrowed)
    for name, x in convert(weights, backend).items():
        variables[name].assign(tf.cast(x, variables[name].dtype))
    refresh(model)
    return model


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise PortError(f"Expected a Keras model, but got {describe_array(model)}.")
    if keras.backend.backend() != "tensorflow":
        raise PortError(f"Keras runs on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    if not model.built:
        raise PortError("The model is not built. Give it a keras.Input, or call it on one batch.")


def _as_tensor(x: Any) -> Any:
    x = x.value if isinstance(x, keras.Variable) else x
    if isinstance(x, tf.Tensor | np.ndarray) and tf.as_dtype(x.dtype) == tf.string:
        raise PortError("Expected numbers as inputs. Export the layers after those that read text.")
    if isinstance(x, tf.SparseTensor | tf.RaggedTensor):
        raise PortError(f"Expected dense inputs, but got a {type(x).__name__}. Pad or densify it.")
    return tf.convert_to_tensor(convert(x, "tensorflow")) if is_array(x) else x


def _allowed(source: KerasFunction, inputs: Inputs, free: Free, *, probe: bool) -> Free:
    """`free`, less the axes that `keras.Input` fixes, or that the model shows to be features."""
    arrays = {path: x for path, x in tree.to_paths(inputs).items() if tf.is_tensor(x)}
    if any(isinstance(x, PortedKerasModel) for _, x, _ in named_layers(source.model)):
        return dict.fromkeys(arrays, ())  # with unknown sizes, it traces as a `py_function`
    if (declared := _declared(source.model, inputs)) is not None:
        return {
            path: tuple(
                at for at in free[path] if declared.get(id(x), [None] * len(x.shape))[at] is None
            )
            for path, x in arrays.items()
        }
    last = {
        path: x.shape[-1] for path, x in arrays.items() if len(x.shape) - 1 in set(free[path]) - {0}
    }
    free = dict(free)
    for length in set(last.values()) if probe else ():
        group = [path for path in last if last[path] == length]
        others = {2 * length, length // 2} - {0}
        if not any(_runs(source, inputs, group, n) for n in others):
            for path in group:
                if len(group) == 1 or not any(_runs(source, inputs, [path], n) for n in others):
                    free[path] = free[path][:-1]
    return free


def _declared(model: Any, inputs: Inputs) -> dict[int, Any] | None:
    """The shape of the `keras.Input` of each array, by its `id`, if the model has those."""
    functional = getattr(model, "_functional", None) or model
    if not isinstance(functional, keras.Function):
        return None
    given, specs = next(iter(inputs.values())), functional.inputs
    if isinstance(given, dict) and not isinstance(functional.input, dict):
        given = [given.get(x.name) for x in specs]
    pairs = zip(keras.tree.flatten(given), specs, strict=False)
    return {id(x): spec.shape for x, spec in pairs if len(getattr(x, "shape", ())) == spec.ndim}


def _runs(source: KerasFunction, inputs: Inputs, paths: list[str], length: int) -> bool:
    """Whether the model takes another length on the last axis of these inputs."""
    leaves, structure = tree.flatten(inputs)
    for at, path in enumerate(structure.paths()):
        if path in paths:
            leaves[at] = tf.gather(leaves[at], tf.range(length) % leaves[at].shape[-1], axis=-1)
    try:
        with source.restoring({}):
            source.call(structure.unflatten(leaves), False)
    except Exception:
        return False
    return True


def _left_out(source: KerasFunction, return_losses: bool) -> list[str]:
    """What `fit` would do beyond calling the model."""
    found = []
    if source.has_losses and not return_losses:
        found.append(
            "The model's own losses, from regularizers or add_loss, are left out. To train with "
            "them, export it with return_losses=True."
        )
    if held := [k for k, x in source.variables.items() if x.constraint is not None and x.trainable]:
        found.append(
            f"The constraint of {describe_all(held)} is left out. Apply it after each step."
        )
    for name in ("train_step", "compute_loss"):
        if _overrides(source.model, name) and not hasattr(source.model, "ported"):
            found.append(
                f"{type(source.model).__name__}.{name} is left out: only call is exported."
            )
    return found


def _only_looked_up(g: Builder, params: Mapping[str, Any]) -> list[str]:
    """The parameters that are used as embeddings, and in no other way."""
    uses: dict[str, set[str]] = {}
    for node in g.nodes:
        for x in node.operands():
            if x.op == "weight":
                uses.setdefault(x.args[0], set()).add(node.op)
    return [name for name in params if uses.get(name) == {"nn.embedding"}]
