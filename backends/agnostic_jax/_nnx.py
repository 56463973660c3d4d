"""An NNX module as a function of its parameters and buffers."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp
from flax import nnx

from agnostic.backend._internal import is_array
from agnostic.errors import DataError
from agnostic.extend import Tree
from agnostic.random._internal import note_own_draws
from agnostic.train import Context
from agnostic.train._internal import (
    Fallback,
    Forward,
    ModelLoss,
    OwnValues,
    current_effects,
    is_probing,
    model_fallback,
)
from agnostic.tree import format_path, to_paths
from agnostic.tree._internal import nest
from agnostic_jax._flax import is_key, placed, restored, step_key, stored

Path = tuple[Any, ...]
Attribute = tuple[Path, str]

_SWITCHES = ("deterministic", "use_running_average")
"""The attributes that `train` clears and `eval` sets."""
_OUTPUTS = (nnx.Intermediate, nnx.Perturbation)
"""What a call may leave behind for the loss alone, as it may any tuple that `sow` makes."""


class NnxModel:
    """Each call runs on a new copy of the module, which was put in training mode once."""

    def __init__(self, module: Any, loss: ModelLoss) -> None:
        self._module, self._loss = module, loss
        model = nnx.clone(module)
        _start_training(model)
        self._graph, state = nnx.split(model)
        self._variables = dict(nnx.to_flat_state(state))
        self._streams = [p for p, x in self._variables.items() if isinstance(x, nnx.RngState)]
        held = {p: x for p, x in self._variables.items() if not isinstance(x, nnx.RngState)}
        self._trained = [p for p, x in held.items() if isinstance(x, nnx.Param)]
        self._kept = [p for p, x in held.items() if not isinstance(x, nnx.Param)]
        values = {path: stored(_raw(x)) for path, x in held.items()}
        self.params, self.buffers = _tree(values, self._trained), _tree(values, self._kept)
        self._python_state: dict[Attribute, Any] = {}
        """The Python values that differ from the graph's."""
        self._changing: set[Attribute] = set()
        owners, modal = dict(nnx.iter_modules(module)), _effect_of_eval(model)[0]
        self._followed = [
            (vars(owners[path]), name, getattr(owners[path], name), path)
            for path, name in _python_attributes(module).keys() - modal
        ]
        self._modal, self._as_reviewed = modal, _python_attributes(module)
        self._fallbacks: WeakSet[Fallback] = WeakSet()
        self._own = OwnValues(partial(_identities, module))

    def run(self, params: Tree, batch: Tree, ctx: Context) -> Forward:
        self._follow_edits()
        if fallback := model_fallback():
            fallback.guards.add(_guard(self._followed))
            self._fallbacks.add(fallback)
        if ctx.train and (effects := current_effects()) and self._review not in effects.reviews:
            effects.reviews.append(self._review)
            self._own.watch(effects)
        given, fixed = self._by_path(params, ctx.buffers), set[Path]()
        while True:
            read: set[Path] = set()
            model = self._merged(given, self._fresh_streams(ctx, fixed, read))
            before = in_training = _raw_state(model)
            if not ctx.train:
                _start_evaluating(model)
                before = _raw_state(model)
            attributes = _python_attributes(model)
            result = self._loss(model, batch, ctx)
            after = _raw_state(model)
            changed = _changed(before, after)
            # A key that is used but never advanced gives the same draws at every step.
            constant = {p for p in read if changed.isdisjoint((p, (*p[:-1], "count")))}
            if not constant:
                break
            fixed |= constant
        self._refuse_removed(before.keys() - after.keys())
        if ctx.train and read:
            note_own_draws("Flax")
        self._keep_attributes(attributes, _python_attributes(model))
        if not ctx.train:  # what `eval` itself wrote to, `train` would undo
            changed -= _changed(in_training, before, references=False)
        written = self._written(model, changed)
        overwritten = _tree(written, [path for path in self._trained if path in written])
        return Forward(result, _tree(given | written, self._kept), to_paths(overwritten))

    def write(self, params: Tree, buffers: Tree) -> None:
        self._follow_edits()
        values = self._by_path(*placed((params, buffers), (self.params, self.buffers)))
        model = self._merged(values, {}, sown=True)
        if not any(_effect_of_eval(self._module)):
            model.eval()
        state = dict(nnx.to_flat_state(nnx.state(model)))
        nnx.update(self._module, nnx.from_flat_state({path: state[path] for path in values}))
        _set_attributes(self._module, self._python_state)
        self._own.accept()
        self._as_reviewed = _python_attributes(self._module)

    def _by_path(self, params: Tree, buffers: Tree) -> dict[Path, Any]:
        values = {}
        for paths, root in (self._trained, params), (self._kept, buffers):
            for path in paths:
                values[path] = root
                for key in _keys(path):
                    values[path] = values[path][key]
        return values

    def _merged(self, values: dict[Path, Any], streams: dict[Path, Any], sown: bool = False) -> Any:
        """A module with `values`, which no hook sees. What was sown before is left out."""
        state = {}
        for path, x in self._variables.items():
            value = restored(values[path], _raw(x)) if path in values else _raw(x)
            if isinstance(x, nnx.Variable):
                value = x.replace(() if _is_sown(x) and not sown else value)
            state[path] = value
        model = nnx.merge(self._graph, nnx.from_flat_state(state | streams))
        _set_attributes(model, self._python_state)
        return model

    def _fresh_streams(self, ctx: Context, fixed: set[Path], read: set[Path]) -> dict[Path, Any]:
        """The random state of this step. The path of each key that gets used is added to `read`."""
        streams = {}
        for number, path in enumerate(self._streams):
            x = self._variables[path]
            if path in fixed or (path[-1] == "count" and (*path[:-1], "key") in fixed):
                continue
            old = _raw(x)[...]
            if is_key(old):
                key = jax.random.split(jax.random.fold_in(step_key(ctx), number), old.shape)
                streams[path] = x.replace(key, on_get_value=_Reading(path, read))
            else:
                streams[path] = x.replace(jnp.zeros_like(old))
        return streams

    def _written(self, model: Any, changed: set[Path]) -> dict[Path, Any]:
        """The new values that last beyond this call."""
        written = {}
        for path, x in nnx.to_flat_state(nnx.state(model)):
            if path not in changed or isinstance(x, nnx.RngState) or _is_sown(x):
                continue
            if path in self._variables:
                written[path] = stored(_raw(x))
            elif not _is_output(x):
                raise DataError(
                    f"The module creates the variable {format_path(_keys(path))!r} when it is "
                    "called. Call it on one batch before trainable, or nnx.pop the variable."
                )
        return written

    def _refuse_removed(self, gone: set[Path]) -> None:
        for path in (*self._trained, *self._kept):
            if path in gone and not _is_output(self._variables[path]):
                raise DataError(
                    f"The module removes the variable {format_path(_keys(path))!r} when it is "
                    "called, or makes it one with another. Assign values, as in a[...] = b[...]."
                )

    def _keep_attributes(self, before: dict[Any, Any], after: dict[Any, Any]) -> None:
        """Carry Python values from call to call, as `nnx.jit` does by tracing each time."""
        changed = _edited(before, after)
        if not is_probing():
            self._python_state |= {at: jax.tree.unflatten(x[1], x[0]) for at, x in changed.items()}
        self._changing.update(changed)
        names = sorted(map(_name, self._changing))
        if names and (fallback := model_fallback()):
            fallback.run_eagerly(f"it sets the attribute {names[0]!r}")
        if effects := current_effects():
            effects.unsaved += names

    def _follow_edits(self) -> None:
        """Take over the Python attributes that were set on the user's module, as by a callback."""
        for at, (owner, name, value, path) in enumerate(self._followed):
            if owner.get(name, value) is not value:
                self._python_state[path, name] = owner[name]
                self._followed[at] = owner, name, owner[name], path

    def _review(self) -> None:
        """Between epochs there is time to look for new attributes too, and inside containers."""
        before, self._as_reviewed = self._as_reviewed, _python_attributes(self._module)
        for at, (leaves, structure) in _edited(before, self._as_reviewed).items():
            if at not in self._modal:
                self._python_state[at] = jax.tree.unflatten(structure, leaves)
                for fallback in self._fallbacks:
                    fallback.run_eagerly(f"its attribute {_name(at)!r} was set during training")


class _Same:
    """Equal to another that holds the very same arrays. JAX's are never written to."""

    def __init__(self, leaves: list[Any]) -> None:
        self._leaves = leaves

    def __eq__(self, other: Any) -> bool:
        return list(map(id, self._leaves)) == list(map(id, other._leaves))


def _identities(module: Any) -> dict[str, _Same]:
    flat = [x for x in nnx.to_flat_state(nnx.state(module)) if not isinstance(x[1], nnx.RngState)]
    leaves = {path: jax.tree.leaves(_raw(x)) for path, x in flat if not _is_sown(x)}
    return {format_path(_keys(k)): _Same(x) for k, x in leaves.items() if all(map(is_array, x))}


class _Reading:
    """A variable's hook that notes its use. All are equal, since JAX compares metadata."""

    def __init__(self, path: Path, read: set[Path]) -> None:
        self._path, self._read = path, read

    def __call__(self, variable: Any, value: Any) -> Any:
        self._read.add(self._path)
        return value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reading)

    def __hash__(self) -> int:
        return 0


def _guard(followed: list[Any]) -> Callable[[], str | None]:
    """A function that tells when an attribute is no longer what it is in this trace."""
    traced = list(followed)

    def outdated() -> str | None:
        for owner, name, value, path in traced:
            if owner.get(name, value) is not value:
                return f"its attribute {_name((path, name))!r} was set during training"
        return None

    return outdated


def _start_training(model: Any) -> None:
    """Call `train`, but keep frozen layers so. An override decides if no layer is training."""
    switches = [
        (x, name) for _, x in nnx.iter_modules(model) for name in _SWITCHES if name in vars(x)
    ]
    frozen = [(x, name) for x, name in switches if getattr(x, name) is True]
    mixed = any(getattr(x, name) is False for x, name in switches)
    if type(model).train is not nnx.Module.train and not mixed:
        frozen = []
    if frozen and not mixed:
        warnings.warn(
            "Every dropout and norm of the module is in evaluation mode, and will stay so in "
            "training. If they are not meant to be frozen, call module.train() first.",
            stacklevel=4,
        )
    model.train()
    for x, name in frozen:
        setattr(x, name, True)


def _start_evaluating(model: Any) -> None:
    """Call `eval`, and `set_view` of the layers that take a switch only in that way."""
    for _, x in nnx.iter_modules(model):
        if hasattr(x, "set_view"):
            taken = inspect.signature(x.set_view).parameters
            if flags := {
                name: True for name in _SWITCHES if name in taken and not hasattr(x, name)
            }:
                x.set_view(**flags)
    model.eval()


def _effect_of_eval(module: Any) -> tuple[set[Attribute], set[Path]]:
    """The Python attributes and the arrays that evaluation mode would change."""
    model = nnx.clone(module)
    attributes, arrays = _python_attributes(model), _raw_state(model)
    _start_evaluating(model)
    changed = _changed(arrays, _raw_state(model), references=False)
    return set(_edited(attributes, _python_attributes(model))), changed


def _python_attributes(model: Any) -> dict[Attribute, Any]:
    """The flattened attributes that hold no array, variable or module, but for the mode."""

    def is_state(x: Any) -> bool:
        return isinstance(x, (nnx.Variable, nnx.Pytree, jax.Ref)) or is_array(x)

    found = {}
    for path, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            if name not in _SWITCHES and not name.startswith("_pytree__"):
                flat = jax.tree.flatten(value, is_leaf=is_state)
                if not any(map(is_state, flat[0])):
                    found[path, name] = flat
    return found


def _set_attributes(model: Any, values: dict[Attribute, Any]) -> None:
    modules = dict(nnx.iter_modules(model)) if values else {}
    for (path, name), value in values.items():
        setattr(modules[path], name, jax.tree.map(lambda x: x, value))


def _edited(before: dict[Attribute, Any], after: dict[Attribute, Any]) -> dict[Attribute, Any]:
    """The entries in which two results of `_python_attributes` differ."""
    return {at: x for at, x in after.items() if (x == before.get(at)) is not True}


def _changed(before: dict[Path, Any], after: dict[Path, Any], references: bool = True) -> set[Path]:
    """Where two results of `_raw_state` differ, or hold `references`, which hide a write."""

    def identities(leaves: list[Any]) -> list[int]:
        return list(map(id, leaves))

    return {
        path
        for path, leaves in after.items()
        if identities(leaves) != identities(before.get(path, []))
        or (references and any(isinstance(x, jax.Ref) for x in leaves))
    }


def _name(attribute: Attribute) -> str:
    return format_path((*_keys(attribute[0]), attribute[1]))


def _is_output(x: Any) -> bool:
    return isinstance(x, _OUTPUTS) or type(_raw(x)) is tuple


def _is_sown(x: Any) -> bool:
    return isinstance(x, nnx.Intermediate) and type(_raw(x)) is tuple


def _raw(x: Any) -> Any:
    return x.get_raw_value() if isinstance(x, nnx.Variable) else x


def _raw_state(model: Any) -> dict[Path, Any]:
    flat = nnx.to_flat_state(nnx.state(model))
    return {path: jax.tree.leaves(_raw(x)) for path, x in flat}


def _keys(path: Path) -> list[Any]:
    """`SpectralNorm` and `WeightNorm` have tuples for keys, which a tree cannot."""
    return ["/".join(map(str, key)) if isinstance(key, tuple) else key for key in path]


def _tree(values: dict[Path, Any], paths: list[Path]) -> Tree:
    return nest((_keys(path), values[path]) for path in paths)
