"""The arrays of a model by name, and the model again from other arrays, in either mode."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agnostic.errors import PortError
from agnostic.port._internal import Weights
from agnostic.tree import format_path
from agnostic.tree._internal import describe_all
from agnostic_jax._flax import is_key
from agnostic_jax._optax import _keyed
from agnostic_jax._pytrees import key_of

SWITCHES = {
    **dict.fromkeys(("train", "training", "is_train", "is_training"), True),
    **dict.fromkeys(("deterministic", "use_running_average", "inference"), False),
}
"""The usual names of an argument or attribute that holds the mode, and its value in training."""


def is_a(x: Any, module: str, name: str) -> bool:
    """Whether `x` is of a class of a library, which is not imported to find that out."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_weight(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic) and not is_key(x)


def _is_inexact(x: Any) -> bool:
    return bool(jax.dtypes.issubdtype(x.dtype, np.inexact))


def _switches(layer: Any) -> list[str]:
    return [name for name in SWITCHES if isinstance(vars(layer).get(name), bool)]


def _held_back(layers: Mapping[str, Any]) -> list[str]:
    """The layers that evaluate while others train, and so are meant to stay that way."""
    modes = [(k, getattr(x, n) == SWITCHES[n]) for k, x in layers.items() for n in _switches(x)]
    held = list({path: None for path, training in modes if not training})
    return held if any(training for _, training in modes) else []


def _set_mode(layer: Any, train: bool) -> None:
    """For a copy, so it may be written to even if its class is immutable."""
    for name in _switches(layer):
        object.__setattr__(layer, name, SWITCHES[name] == train)


class TreeVariables:
    """A pytree of parameters, such as Linen's variables or an Equinox model, and one of state."""

    def __init__(self, tree: Any, state: Any = None) -> None:
        if not self.layers(tree):  # `jax.grad` takes a number for a parameter, unlike Equinox
            tree = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, tree)
        self._tree, self._state = tree, state
        self.arrays: Weights = {}
        self.parameters: list[str] = []
        self._names: list[str | None] = []
        """For each leaf of the tree and then of the state, unless it is no weight."""
        collections = isinstance(tree, Mapping) and "params" in tree
        found: list[Any] = [
            ("params", keys, x) for keys, x in _keyed(self._without_first_state(tree))
        ]
        if collections:  # an array beside them is a parameter too
            found = [(k[0], k[1:], x) if k[1:] else (kind, k, x) for kind, k, x in found]
        found += [("state", keys, x) for keys, x in self._state_leaves()]
        trained = {keys for kind, keys, x in found if kind == "params" and x is not None}
        for kind, keys, x in found:
            name = format_path(keys)
            if not keys or name in self.arrays or (kind != "params" and keys in trained):
                name = format_path((kind, *keys))
            self._names.append(name if is_weight(x) else None)
            if is_weight(x):
                self.arrays[name] = x
                self.parameters += [name] * (kind == "params" and _is_inexact(x))
        self.ties = self._shared()
        self.held_back = _held_back(self.layers(tree))

    def layers(self, tree: Any) -> dict[str, Any]:
        """The Equinox modules in `tree`, by path."""
        return {format_path(keys): x for keys, x in _modules(tree, ())}

    def assembled(self, weights: Weights, train: bool, key: Any) -> tuple[Any, Any]:
        """The tree and the state, with `weights`."""
        tree, state = self.replaced(weights)
        for path, layer in self.layers(tree).items():
            _set_mode(layer, train and path not in self.held_back)
        return tree, state

    def read(self, tree: Any, state: Any) -> Weights:
        """The weights after a call."""
        old, structure = self._flattened(self._tree, self._state)
        leaves, found = self._flattened(tree, state)
        if len(leaves) != len(old):
            raise PortError(
                f"Expected the call to keep the state as {structure}, but got {found}. "
                "Leave out a collection that `sow` fills."
            )
        if any(is_key(x) and x is not y for x, y in zip(leaves, old, strict=True)):
            raise PortError("The model keeps a random key in its state. Pass it as an argument.")
        return {name: x for name, x in zip(self._names, leaves, strict=True) if name is not None}

    def replaced(self, weights: Weights) -> tuple[Any, Any]:
        leaves, structure = self._flattened(self._tree, self._state)
        new = [
            x if name is None else weights[name]
            for name, x in zip(self._names, leaves, strict=True)
        ]
        return structure.unflatten(new)

    def _flattened(self, tree: Any, state: Any) -> tuple[list[Any], Any]:
        return jax.tree.flatten((tree, state), is_leaf=lambda x: x is None or _is_index(x))

    def _without_first_state(self, tree: Any) -> Any:
        """A `StateIndex` may still hold the state that it started with."""
        return jax.tree.map(lambda x: None if _is_index(x) else x, tree, is_leaf=_is_index)

    def _state_leaves(self) -> list[tuple[tuple[Any, ...], Any]]:
        """Equinox's state is named after the layer that it belongs to."""
        if not is_a(self._state, "equinox.nn", "State"):
            return _keyed(self._state)
        owners = {x.marker: keys for keys, x in _modules(self._tree, ()) if _is_index(x)}
        values, markers = self._state.tree_flatten()
        if unknown := [str(x) for x in markers if x not in owners]:
            raise PortError(f"Expected this model's state, but it has no {describe_all(unknown)}.")
        pairs = zip(markers, values, strict=True)
        return [((*owners[x], *keys), leaf) for x, value in pairs for keys, leaf in _keyed(value)]

    def _shared(self) -> dict[str, str]:
        """The places that an `eqx.nn.Shared` fills from others."""
        ties: dict[str, str] = {}
        for outer, layer in _modules(self._tree, ()):
            if is_a(layer, "equinox.nn", "Shared"):
                own, filled = (
                    {format_path((*outer, "pytree", *k)): x for k, x in _keyed(y) if is_weight(x)}
                    for y in (layer.pytree, layer())
                )
                names = {id(x): name for name, x in own.items()}
                ties |= {
                    k: names[id(x)] for k, x in filled.items() if k not in own and id(x) in names
                }
        return ties


def _is_index(x: Any) -> bool:
    return is_a(x, "equinox.nn", "StateIndex")


def _modules(tree: Any, outer: tuple[Any, ...]) -> list[tuple[tuple[Any, ...], Any]]:
    def is_inner(x: Any) -> bool:
        return x is not tree and is_a(x, "equinox", "Module")

    found = [(outer, tree)] * is_a(tree, "equinox", "Module")
    for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_inner):
        if is_inner(x):
            found += _modules(x, (*outer, *map(key_of, path)))
    return found


class NnxVariables:
    """An NNX module. Its random streams are no weights, and start afresh from each call's key."""

    def __init__(self, module: Any) -> None:
        from flax import nnx

        self._module = module
        self._graph, state = nnx.split(module)
        self._variables = dict(nnx.to_flat_state(state))
        self.arrays = self.read(module, None)
        trained = {k: x for k, x in self._variables.items() if isinstance(x, nnx.Param)}
        self.parameters = [name for name, x in _nnx_arrays(trained).items() if _is_inexact(x)]
        self.ties: dict[str, str] = {}
        for paths in nnx.find_duplicates(module):
            self._tie(paths)
        self.held_back = _held_back(self.layers(module))

    def layers(self, module: Any) -> dict[str, Any]:
        """The modules in `module`, by path."""
        from flax import nnx

        return {format_path(map(key_of, path)): x for path, x in nnx.iter_modules(module)}

    def _tie(self, paths: list[Any]) -> None:
        """Note the names of a variable or a module that is at all of `paths`."""
        for owner, other in itertools.permutations(paths, 2):
            inside = {k: x for k, x in self._variables.items() if k[: len(owner)] == owner}
            moved = {(*other, *k[len(owner) :]): x for k, x in inside.items()}
            self.ties.update(zip(_nnx_arrays(moved), _nnx_arrays(inside), strict=True))

    def assembled(self, weights: Weights, train: bool, key: Any) -> tuple[Any, Any]:
        """A copy of the module with `weights`, and no state beside it."""
        from flax import nnx

        from agnostic_jax._nnx import _start_evaluating

        state = self._state(weights)
        for number, (path, x) in enumerate(self._variables.items()):
            if isinstance(x, nnx.RngKey):
                state[path] = x.replace(fresh_keys(x.get_raw_value(), key, number))
            elif isinstance(x, nnx.RngCount):
                state[path] = x.replace(np.zeros(x.shape, x.dtype))
        module = nnx.merge(self._graph, nnx.from_flat_state(state), copy=True)
        module.train() if train else _start_evaluating(module)
        overridden = type(module).train is not nnx.Module.train
        for name, layer in self.layers(module).items():
            if name in self.held_back or not overridden:
                _set_mode(layer, train and name not in self.held_back)
        return module, None

    def read(self, module: Any, state: Any) -> Weights:
        """The weights of `module`."""
        from flax import nnx

        return _nnx_arrays(dict(nnx.to_flat_state(nnx.state(module))))

    def replaced(self, weights: Weights) -> tuple[Any, Any]:
        """The module itself, after writing to it."""
        from flax import nnx

        nnx.update(self._module, nnx.from_flat_state(self._state(weights)))
        return self._module, None

    def _state(self, weights: Weights) -> dict[Any, Any]:
        state = {}
        for path, x in self._variables.items():
            leaves, structure = jax.tree.flatten(x, is_leaf=lambda x: x is None)
            names = [format_path((*map(key_of, path), *keys)) for keys, _ in _keyed(x)]
            state[path] = structure.unflatten(map(weights.get, names, leaves))
        return state


def _nnx_arrays(variables: Mapping[Any, Any]) -> Weights:
    """Without random state, and without what a call leaves behind for others to read."""
    from flax import nnx

    return {
        format_path((*map(key_of, path), *keys)): (
            x if is_weight(x) else np.asarray(x, jax.dtypes.canonicalize_dtype(type(x)))
        )
        for path, variable in variables.items()
        if not isinstance(variable, nnx.RngState | nnx.Intermediate)
        for keys, x in _keyed(variable)
        if is_weight(x) or isinstance(x, int | float)
    }


def fresh_keys(old: Any, key: Any, number: int) -> Any:
    """Keys of the shape and kind of `old`, which derive from `key`."""
    key = jax.random.fold_in(key, number)
    shape = old.shape if is_key(old) else old.shape[:-1]
    keys = jax.random.split(key, shape) if shape else key
    return keys if is_key(old) else jax.random.key_data(keys)
