"""Classes that are registered with JAX, taken apart one level at a time for `ag.tree`."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import jax

from agnostic.tree._internal import Children, Key, Splitter, StaticKeys, from_fields, split_fields


def splitter(kind: type) -> Splitter | None:
    """What takes apart a registered class, unless it is a leaf or a plain mapping to us."""
    if (
        not jax.tree_util.is_tree_node(kind)
        or hasattr(kind, "todense")  # a sparse array
        or _derives(kind, "flax.nnx", "Pytree")  # a mutable graph, which `trainable` follows
        or _derives(kind, "flax.core", "FrozenDict")  # JAX would sort its keys
    ):
        return None
    return _split


def key_of(entry: Any) -> Key:
    """One entry of a JAX key path as a key of ours."""
    key = next((getattr(entry, x) for x in ("key", "idx", "name") if hasattr(entry, x)), entry)
    return key if type(key) in (str, int) else str(key)


def _split(node: Any) -> Children | None:
    """A dataclass or a mapping keeps the names of its entries, however it was registered."""
    kind, answers = type(node), iter([False])
    pairs, layout = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(answers, True))
    names = [key_of(path[0]) for path, _ in pairs]
    if isinstance(node, Mapping):
        if set(names) != set(node):
            return None
    elif dataclasses.is_dataclass(node) and not set(names) <= set(node.__dataclass_fields__):
        return _split_unnamed(node)
    elif len(set(names)) < len(names):
        names = list(range(len(names)))
    keys = StaticKeys.of(names, layout.node_data()[1], layout.unflatten)
    keys.box = _derives(kind, "flax.nnx", "Variable")
    keys.filtered = _derives(kind, "equinox", "Module")
    return keys, [child for _, child in pairs]


def _split_unnamed(node: Any) -> Children | None:
    """A dataclass that was registered without keys. Markers show which fields are its children."""
    markers = {field.name: object() for field in dataclasses.fields(node)}
    try:
        children = jax.tree.leaves(from_fields(type(node), markers.items()))
    except Exception:  # its own code looks into a field, so all of them count as children
        return None
    return split_fields([name for name, x in markers.items() if x not in children], node)


def _derives(kind: type, module: str, name: str) -> bool:
    """Whether `kind` derives from a library's class. This does not import the library."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))
