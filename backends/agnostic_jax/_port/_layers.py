"""Describing a Flax module, of NNX or of Linen, or a bare tree of arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

from agnostic.backend._internal import describe_array
from agnostic.errors import PortError
from agnostic.port._internal import (
    ConvWindow,
    Findings,
    Model,
    Spec,
    Unit,
    batch_norm_settings,
    conv_settings,
    describe,
    join,
    modules_of,
    ported_model,
    transposed_settings,
    tree_units,
)
from agnostic.tree import format_path
from agnostic.tree._internal import Key
from agnostic_jax._optax import _keyed

Keys = tuple[Key, ...]
_NORMS = {"LayerNorm": "layer_norm", "RMSNorm": "rms_norm"}


def is_nnx(x: Any, name: str) -> bool:
    """Whether `x` is of a class of NNX, which is not imported to find that out."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, getattr(nnx, name))


class Weights:
    """The arrays of a module or tree by name: the path, without Linen's collection."""

    def __init__(self, params: Any, *, may_be_flat: bool = False) -> None:
        self._params, self.is_module = params, is_nnx(params, "Module")
        self.keys: dict[str, Keys] = {}
        self.specs: dict[str, Spec] = {}
        self.has_collections = isinstance(params, Mapping) and "params" in params
        self._held: dict[str, Any] = {}
        self.is_ported = hasattr(params, "_ported_variables") or (may_be_flat and _is_flat(params))
        for keys, x, parameter in self._variables() if self.is_module else self._leaves():
            name = str(keys[-1]) if self.is_ported else format_path(keys)
            if not _is_array(x) or name in self.keys:
                raise PortError(
                    "Expected an NNX module, or a tree of arrays with different paths, but "
                    f"{name or 'the root'!r} is {describe_array(x)}. For Linen, pass the variables."
                )
            self.keys[name], self._held[name] = keys, x
            self.specs[name] = Spec(tuple(x.shape), str(x.dtype), parameter)

    def _variables(self) -> list[tuple[Keys, Any, bool]]:
        from flax import nnx

        kept = nnx.Not(nnx.Any(nnx.RngState, nnx.Cache, nnx.Intermediate))
        held: Any = dict(nnx.iter_graph(self._params))
        paths: Any = [path for path, _ in nnx.to_flat_state(nnx.state(self._params, kept))]
        found = [(path, held.get(path)) for path in paths]
        return [(path, x, isinstance(x, nnx.Param)) for path, x in found if is_nnx(x, "Variable")]

    def _leaves(self) -> list[tuple[Keys, Any, bool]]:
        leaves = [(keys, x) for keys, x in _keyed(self._params) if x is not None]
        if self.has_collections:
            return [(keys[1:], x, keys[0] == "params") for keys, x in leaves]
        if _has_equinox(self._params):  # whose modules hold functions and settings as leaves
            return [(keys, x, _is_inexact(x)) for keys, x in leaves if _is_array(x)]
        return [(keys, x, True) for keys, x in leaves]

    def name_of(self, keys: Keys) -> str:
        """The name for a leaf of a tree like the parameters, with or without the collection."""
        if self.is_ported and keys:
            return str(keys[-1])
        inside = self.has_collections and format_path(keys) not in self.keys
        return format_path(keys[1:] if inside else keys)

    def trained(self, wrt: Any, whole: bool) -> Any:
        """The tree that optax is given: the variables `wrt`, and Linen's collections if `whole`."""
        if self.is_module:
            from flax import nnx

            return nnx.as_pure(nnx.state(self._params, wrt or nnx.Param))
        if _has_equinox(self._params):
            return jax.tree.map(lambda x: x if _is_inexact(x) else None, self._params)
        return self._params["params"] if self.has_collections and not whole else self._params

    def read(self, name: str) -> Any:
        return self._held[name].get_value() if self.is_module else self._held[name]

    def replaced(self, new: Callable[[str, Any], Any]) -> Any:
        """The module with, or a tree like the given one of, `new(name, old)` for each array."""
        if self.is_module:
            for name, variable in self._held.items():
                variable.set_value(new(name, variable.get_value()))
            return self._params
        values = iter([new(*x) for x in self._held.items()])
        return jax.tree.map(lambda x: next(values) if _is_array(x) else x, self._params)


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _is_inexact(x: Any) -> bool:
    return _is_array(x) and jax.dtypes.issubdtype(x.dtype, jax.numpy.inexact)


def _is_flat(tree: Any) -> bool:
    """Whether `tree` is the `params` of a ported model: its matrices have whole paths for keys."""
    if not isinstance(tree, dict) or not all(map(_is_array, tree.values())):
        return False
    return any(len(x.shape) > 1 and {".", "["} & set(str(key)) for key, x in tree.items())


def _has_equinox(tree: Any) -> bool:
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, module))
    return any(isinstance(x, module) for x in nodes)


def describe_model(
    params: Any,
    roles: Any,
    findings: Findings,
    module: Any = None,
    example: Any = None,
    *,
    seen: dict[str, Any] | None = None,
    lenient: bool = False,
) -> tuple[Model, Weights]:
    """The description of `params`, and its arrays.

    A Linen `module` is traced on `example`, unless its layers have been `seen` already, by path.
    """
    weights = Weights(params, may_be_flat=lenient and not roles)
    if weights.is_ported:
        return ported_model(weights.specs), weights
    if weights.is_module:
        seen = dict(_nnx_layers("", params, set()))
    elif seen is None:
        seen = {} if module is None and example is None else _linen_layers(module, example)
    known = {path: unit for path, layer in seen.items() if (unit := _unit(path, layer))}
    modules = modules_of((keys, name) for name, keys in weights.keys.items())
    units = list(tree_units(modules, weights.specs, known))
    for unit in units:
        if not seen and not roles and str(unit.form).startswith("conv_transpose"):
            findings.notes.add(
                "taken to have transpose_kernel=False, which a tree does not show. Pass module= "
                "and example=, or give its role in roles=.",
                unit.name,
            )
    model = describe(
        "jax", units, weights.specs, roles, findings.problems, ordered=bool(seen), lenient=lenient
    )
    return model, weights


def _nnx_layers(path: str, node: Any, visited: set[int]) -> list[tuple[str, Any]]:
    """Modules in the order in which they were assigned."""
    if id(node) in visited:
        return []
    visited.add(id(node))
    if isinstance(node, list | tuple | dict):
        children = node.items() if isinstance(node, dict) else enumerate(node)
    elif is_nnx(node, "Module"):
        children = vars(node).items()
    else:
        return []
    inner = [
        x for key, child in children for x in _nnx_layers(join(path, str(key)), child, visited)
    ]
    return [(path, node), *inner]


def _linen_layers(module: Any, example: Any) -> dict[str, Any]:
    """Modules in the order in which they are called. Nothing is computed."""
    from flax import linen

    if not isinstance(module, linen.Module) or example is None:
        raise PortError(
            "module= must be a Linen module, and example= what its init takes after the key: "
            "an array, or a tuple of arguments."
        )
    seen: dict[str, Any] = {}

    def note(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        seen.setdefault(join(*context.module.path), context.module)
        return method(*args, **kwargs)

    arguments = example if isinstance(example, tuple) else (example,)
    with linen.intercept_methods(note):
        jax.eval_shape(lambda: module.init(jax.random.key(0), *arguments))
    return seen


def _unit(path: str, layer: Any) -> Unit | None:
    """NNX and Linen give their layers and settings the same names."""
    classes = {x.__name__ for x in type(layer).__mro__ if x.__module__.startswith("flax.")}
    if classes & {"Linear", "Dense"}:
        return Unit(path, "dense:in,out", {})
    if classes & {"LinearGeneral", "DenseGeneral"}:
        batched = getattr(layer, "batch_axis", None) or getattr(layer, "batch_dims", None)
        axes = 1 if isinstance(layer.axis, int) else len(layer.axis)
        return Unit(path, None if batched else "dense:in,out", {}, input_axes=axes)
    if classes & {"Conv", "ConvTranspose"}:
        window = ConvWindow(layer.kernel_size, layer.strides, layer.kernel_dilation)
        groups, padding = getattr(layer, "feature_group_count", 1), layer.padding
        if "Conv" in classes:
            return Unit(path, "conv:window,in,out", {}, conv_settings(window, groups, padding))
        if not isinstance(padding, str):  # Flax pads the input, where others cut the output
            sides = zip(window.reach, window.sides(padding), strict=True)
            padding = [(reach - before, reach - after) for reach, (before, after) in sides]
        layout = "window,out,in" if layer.transpose_kernel else "flipped,in,out"
        settings = transposed_settings(window, groups, padding)
        return Unit(path, f"conv_transpose:{layout}", {}, settings)
    if "Embed" in classes:
        return Unit(path, "embedding", {}, {"padding_index": None})
    if "BatchNorm" in classes:
        return Unit(path, "batch_norm", {}, batch_norm_settings(layer.epsilon, layer.momentum))
    if "GroupNorm" in classes:
        groups = {"groups": layer.num_groups} if layer.num_groups else {}
        return Unit(path, "group_norm", {}, {"eps": layer.epsilon, **groups})
    for name in classes & set(_NORMS):
        return Unit(path, _NORMS[name], {}, {"eps": layer.epsilon})
    # The `kernel` of a class that Flax does not have may lie any way round.
    return None if classes & {"DenseParams", "List", "Dict"} else Unit(path, None, {}, layer=layer)
