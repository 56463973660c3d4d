"""Every kind of model as one pure function of its weights, its inputs, its mode and a key."""

from __future__ import annotations

import dataclasses
import inspect
import re
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agnostic.backend._internal import describe_array
from agnostic.errors import PortError
from agnostic.extend import Tree
from agnostic.port._internal import Inputs, Weights, by_name, patched, plain, positional_names
from agnostic.tree import map as tree_map
from agnostic_jax._export._layers import LayerWatch
from agnostic_jax._export._variables import (
    SWITCHES,
    NnxVariables,
    TreeVariables,
    fresh_keys,
    is_a,
    is_weight,
)
from agnostic_jax._flax import is_key

_KEY_NAME = re.compile(r"(\w+_)?(key|p?rngs?)")
_ARGUMENTS = SWITCHES | {"enable_dropout": True}
_LAYERS_OWN = ("deterministic", "use_running_average", "inference")
"""As an argument of None, these leave the mode to the attributes of the layers."""


def variables_of(tree: Any, state: Any) -> NnxVariables | TreeVariables:
    if not is_a(tree, "flax.nnx", "Module"):
        return TreeVariables(tree, state)
    if state is not None:
        raise PortError("An NNX module holds its own state. Leave state= out.")
    return NnxVariables(tree)


class PureCall:
    """A function, as ``function(params, state, *args)`` with those of the two that it has."""

    sets_attributes = False
    """Whether the layers are told the mode by their attributes."""

    def __init__(self, function: Any, params: Any, state: Any) -> None:
        self.variables = variables_of(params, state)
        self._function, self._has_state = function, state is not None
        self._leading = (params is not None) + self._has_state
        self._has_params = params is not None

    def take_example(self, args: Any, kwargs: Any, training: Any, in_axes: Any) -> None:
        """Sort the arguments into inputs, random keys and those that hold the mode."""
        count = len(args) if isinstance(args, tuple | list) else 0
        self._order = positional_names(self._function, count, self._leading)
        given = by_name(self._order, args, kwargs)
        declared = list(inspect.signature(self._function).parameters.values())[self._leading :]
        defaults = {
            x.name: x.default for x in declared if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        }
        values = defaults | given
        self._keys = {name: x for name, x in values.items() if _holds_keys(name, x)}
        """None for one that only training is given."""
        self._switches = {
            name: _ARGUMENTS[name]
            for name, x in values.items()
            if name in _ARGUMENTS and (isinstance(x, bool) or self._decides(name, x))
        }
        self._training = dict(training or {})
        self.told = bool(self._switches) or training is not None
        self.flags = [name for name, x in values.items() if isinstance(x, bool)]
        hidden = {*self._keys, *self._hidden(given)}
        self.arguments = [name for name in self._order if name not in hidden]
        self.inputs: Inputs = {
            name: tree_map(lambda x: jnp.asarray(x) if is_weight(x) else x, x)
            for name, x in (given | {k: not x for k, x in self._switches.items()}).items()
            if name not in hidden
        }
        self._in_axes = _axes_by_name(in_axes, self._order[:count], self.inputs)
        for name, x in self._keys.items() if self._in_axes else ():
            if isinstance(x, jax.Array | np.ndarray) and x.ndim > (not is_key(x)):
                self._keys[name] = x if self._in_axes.get(name, 0) is None else x[0]

    def __call__(
        self, weights: Weights, inputs: Inputs, train: bool, key: Any, watch: LayerWatch
    ) -> tuple[Tree, Weights]:
        """The outputs, and the weights after the call."""
        if self._in_axes is None:
            return self._once(weights, inputs, train, key, watch)
        mapped = {name: x for name, x in inputs.items() if self._in_axes.get(name) is not None}
        name, example = next(iter(mapped.items()))
        keys = jax.random.split(key, jax.tree.leaves(example)[0].shape[self._in_axes[name]])
        layers = self.variables.layers(self.variables.assembled(weights, train, key)[0]).values()
        return jax.vmap(
            lambda mapped, key: self._once(weights, inputs | mapped, train, key, watch),
            ({name: self._in_axes[name] for name in mapped}, 0),
            (0, None),
            next((x.axis_name for x in layers if getattr(x, "axis_name", None)), "batch"),
        )(mapped, keys)

    def _once(
        self, weights: Weights, inputs: Inputs, train: bool, key: Any, watch: LayerWatch
    ) -> tuple[Tree, Weights]:
        named = dict(inputs)
        for number, (name, example) in enumerate(self._keys.items(), 1):
            named[name] = _keys_like(name, example, jax.random.fold_in(key, number), train)
        if train:
            named |= self._switches | self._training
        key = jax.random.fold_in(key, 0)
        model, state = self.variables.assembled(weights, train, key)
        with watch.watching(self.variables.layers(model)):
            outputs, model, state = self._invoke(model, state, named, train, key)
        return plain(outputs), self.variables.read(model, state)

    def _invoke(self, model: Any, state: Any, named: Inputs, train: bool, key: Any) -> Any:
        """The outputs, and the model and its state after the call."""
        args, kwargs = self._arguments(named)
        result = self._function(
            *[model] * self._has_params, *[state] * self._has_state, *args, **kwargs
        )
        outputs, state = _with_state(result) if self._has_state else (result, None)
        return outputs, model, state

    def _arguments(self, named: Inputs) -> tuple[list[Any], Inputs]:
        kwargs, args = dict(named), []
        for name in self._order:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        return args, kwargs

    def _decides(self, name: str, value: Any) -> bool:
        """Whether an argument that is missing or None is how the model is told its mode."""
        unset = value is None and not (self.sets_attributes and name in _LAYERS_OWN)
        return unset or value is inspect.Parameter.empty

    def _hidden(self, given: Inputs) -> list[str]:
        return []


class ModuleCall(PureCall):
    """A method of an NNX or an Equinox module. The latter may take a state and return it."""

    sets_attributes = True

    def __init__(self, module: Any, method: str, state: Any) -> None:
        super().__init__(getattr(module, method), module, state)
        self._method, self._leading, self._state_name = method, 0, "state"

    def _hidden(self, given: Inputs) -> list[str]:
        if self._has_state:
            states = [name for name, x in given.items() if is_a(x, "equinox.nn", "State")]
            unused = [name for name in self._order if name not in given and name not in self._keys]
            self._state_name = (states or ["state"] * ("state" in unused) or unused or ["state"])[0]
        return [self._state_name] * self._has_state

    def _invoke(self, model: Any, state: Any, named: Inputs, train: bool, key: Any) -> Any:
        args, kwargs = self._arguments(
            named | ({self._state_name: state} if self._has_state else {})
        )
        result = getattr(model, self._method)(*args, **kwargs)
        outputs, state = _with_state(result) if self._has_state else (result, None)
        return outputs, model, state


class LinenCall(PureCall):
    """A method of a Linen module, by `apply`."""

    def __init__(self, module: Any, method: str, variables: Any) -> None:
        super().__init__(getattr(type(module), method), variables, None)
        self._module, self._method = module, method
        self._streams = ["params"]
        self._allowed: dict[type, None] = {}
        """The errors of evaluation that showed it to draw, or to write to a collection."""

    def take_example(self, args: Any, kwargs: Any, training: Any, in_axes: Any) -> None:
        if isinstance(kwargs, Mapping):  # these are arguments of `apply`, which are chosen here
            method = kwargs.get("method") or self._method
            self._method = method if isinstance(method, str) else method.__name__
            self._function = getattr(type(self._module), self._method)
            kwargs = {k: x for k, x in kwargs.items() if k not in ("method", "mutable", "rngs")}
        super().take_example(args, kwargs, training, in_axes)
        self.told |= _in_mode(self._module, True) != _in_mode(self._module, False)

    def _decides(self, name: str, value: Any) -> bool:
        return getattr(self._module, name, None) is None and super()._decides(name, value)

    def _invoke(self, model: Any, state: Any, named: Inputs, train: bool, key: Any) -> Any:
        from flax.core import Scope
        from flax.errors import InvalidRngError, ModifyScopeVariableError

        def has_rng(scope: Any, name: str) -> bool:
            """Linen would draw a missing stream from "params", which transforms split otherwise."""
            self._streams += [name] * (name not in self._streams)
            return name in scope.rngs

        (args, kwargs), module = self._arguments(named), _in_mode(self._module, train)
        while True:
            streams = list(self._streams) if train or InvalidRngError in self._allowed else []
            rngs = {x: jax.random.fold_in(key, zlib.crc32(x.encode()) >> 1) for x in streams}
            writes = train or ModifyScopeVariableError in self._allowed
            mutable = [x for x in model if x not in ("params", "intermediates")] if writes else []
            try:
                with patched(Scope, "has_rng", has_rng):
                    outputs, changed = module.apply(
                        model, *args, rngs=rngs, mutable=mutable, method=self._method, **kwargs
                    )
            except (InvalidRngError, ModifyScopeVariableError) as error:
                if not (streams and streams != self._streams) and (
                    train or type(error) in self._allowed
                ):
                    raise
                self._allowed.update({} if train else {type(error): None})
                continue
            if not streams or streams == self._streams:
                return outputs, {**model, **changed}, state


def _in_mode(x: Any, train: bool) -> Any:
    """A Linen module, with the mode set in its fields and in those of its configuration."""
    changes = {}
    for field in dataclasses.fields(x):
        value = getattr(x, field.name)
        if field.name in SWITCHES and isinstance(value, bool):
            changes[field.name] = SWITCHES[field.name] == train
        elif _is_configuration(value) and (new := _in_mode(value, train)) is not value:
            changes[field.name] = new
    return dataclasses.replace(x, **changes) if changes else x


def _is_configuration(x: Any) -> bool:
    return dataclasses.is_dataclass(type(x)) and not is_a(x, "flax.linen", "Module")


def _holds_keys(name: str, x: Any) -> bool:
    if any(map(is_key, leaves := jax.tree.leaves(x))):
        if any(map(is_weight, leaves)) and not is_a(x, "flax.nnx", "Pytree"):
            raise PortError(f"Expected the random key in {name!r} as an argument of its own.")
        return True
    if leaves and all(map(_is_raw_key, leaves)):
        return bool(_KEY_NAME.fullmatch(name.removesuffix("s")))
    return bool(_KEY_NAME.fullmatch(name)) and (x is None or x is inspect.Parameter.empty)


def _is_raw_key(x: Any) -> bool:
    """As from `jax.random.PRNGKey`."""
    return is_weight(x) and x.dtype == jnp.uint32 and x.shape[-1:] == (2,)


def _keys_like(name: str, example: Any, key: Any, train: bool) -> Any:
    """What an argument for randomness gets: a key, an `nnx.Rngs`, or a tree like its example."""
    if example is None and not train:
        return None
    if example is None or example is inspect.Parameter.empty:
        if not name.endswith("rngs"):
            return key
        from flax import nnx

        return nnx.Rngs(key)
    leaves, structure = jax.tree.flatten(example)
    return structure.unflatten(
        [
            fresh_keys(x, key, at) if is_key(x) or _is_raw_key(x) else x
            for at, x in enumerate(leaves)
        ]
    )


def _with_state(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) < 2:
        raise PortError(
            f"Expected the outputs and the new state, but got {describe_array(result)}."
        )
    at = next(
        (at for at, x in enumerate(result) if is_a(x, "equinox.nn", "State")), len(result) - 1
    )
    outputs = (*result[:at], *result[at + 1 :])
    return outputs[0] if len(outputs) == 1 else outputs, result[at]


def _axes_by_name(in_axes: Any, positional: list[str], inputs: Inputs) -> Any:
    """As in `jax.vmap`, an argument that goes by name is mapped along its first axis."""
    if in_axes is None:
        return None
    arrays = [name for name, x in inputs.items() if any(map(is_weight, jax.tree.leaves(x)))]
    axes = [in_axes] * len(positional) if isinstance(in_axes, int) else in_axes
    if isinstance(axes, tuple | list) and len(axes) == len(positional):
        given = dict(zip(positional, axes, strict=True))
        found = {name: given.get(name, 0) for name in arrays}
        if any(isinstance(axis, int) for axis in found.values()):
            return found | {name: None for name, axis in given.items() if axis is None}
    raise PortError(
        f"Expected an axis as in_axes, or an axis or None for each of the {len(positional)} "
        f"positional arguments, so that some array is mapped, but got {in_axes!r}."
    )


def pure_call(
    model: Any, args: Any, kwargs: Any, variables: Any, params: Any, state: Any
) -> PureCall:
    """The call of a module, of one of its methods, or of a function."""
    owner = getattr(model, "__self__", model)
    method = "__call__" if owner is model else model.__name__
    if is_a(owner, "flax.linen", "Module"):
        if owner.scope is not None and variables is None:
            owner, variables = owner.unbind()
        variables = {"params": params} if variables is None and params is not None else variables
        if not isinstance(variables, Mapping) or state is not None:
            raise PortError(
                "A Linen module needs variables=module.init(key, example), and no state=."
            )
        return LinenCall(
            owner, "__call__" if method == "apply" else method, {"params": {}, **variables}
        )
    if _is_module(owner):
        if variables is not None or params is not None:
            raise PortError(
                "An NNX or Equinox module holds its weights. Leave variables= and params= out."
            )
        given = [*(args if isinstance(args, tuple | list) else ()), *dict(kwargs or {}).values()]
        state = next((x for x in given if is_a(x, "equinox.nn", "State")), state)
        return ModuleCall(owner, method, state)
    if not callable(model) or isinstance(model, type):
        raise PortError(
            f"Expected a Flax or Equinox module or a function, but got {describe_array(model)}."
        )
    if _is_module(inspect.unwrap(model)):
        raise PortError(
            "Expected the module itself, since a transform hides its weights. "
            "For jax.vmap(model), pass the model and in_axes=0."
        )
    params = variables if params is None else params
    return PureCall(model if params is None else _params_first(model), params, state)


def _params_first(function: Any) -> Any:
    """For a function with ``params=None`` after its inputs, as a model of Hugging Face has."""
    signature = inspect.signature(function)
    others = dict(signature.parameters)
    starred = any(x.kind == x.VAR_POSITIONAL for x in others.values())
    if starred or "params" not in list(others)[1:] or others.pop("params").default is not None:
        return function
    first = inspect.Parameter("params", inspect.Parameter.POSITIONAL_ONLY)

    def reordered(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(**dict(zip(others, args, strict=False)), **kwargs, params=params)

    vars(reordered)["__signature__"] = signature.replace(parameters=[first, *others.values()])
    return reordered


def _is_module(x: Any) -> bool:
    return is_a(x, "flax.nnx", "Module") or is_a(x, "equinox", "Module")
