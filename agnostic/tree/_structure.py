"""Taking a tree apart into leaves and putting it together again.

Mappings, lists, tuples, named tuples, dataclasses and a framework's registered pytrees are
containers. Everything else is a leaf, `None` included. This code runs inside `torch.compile`, so it
keeps to plain Python.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from agnostic.errors import DataError
from agnostic.tree._path import Key, describe, describe_mismatch, extend
from agnostic.tree._static import (
    Children,
    Splitter,
    StaticKeys,
    fields_of,
    from_fields,
    split_fields,
)

MAX_DEPTH = 64

Tree = Any

SPLITTER_SOURCES: list[Callable[[type], Splitter | None]] = []
"""Where to ask about a class. `agnostic.backend` adds the adapters, which this cannot import."""


class Structure(NamedTuple):
    """A tree without its leaves. It is hashable, and equal for trees of the same layout."""

    kind: type | None
    """The container's class, or `None` for a leaf."""
    keys: tuple[Key, ...]
    children: tuple[Structure, ...]

    def paths(self, prefix: str = "") -> list[str]:
        """The path of each leaf, in the order of `flatten`."""
        if self.kind is None:
            return [prefix]
        if is_box(self.keys):
            return self.children[0].paths(prefix)
        found = []
        for key, child in zip(self.keys, self.children, strict=True):
            if not isinstance(key, (str, int)) or isinstance(key, bool):
                raise DataError(
                    f"Keys in a tree must be strings or integers, but {describe(prefix)} has the "
                    f"{type(key).__name__} key {key!r}. Use str(key) instead."
                )
            found += child.paths(extend(prefix, key))
        return found

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        """The tree of this structure that holds `leaves`."""
        return _build(self, iter(leaves))


_LEAF = Structure(None, (), ())


def children_of(node: Any) -> Children | None:
    """The keys and values of a container, or `None` for a leaf."""
    kind = type(node)
    if kind is dict:
        return tuple(node), node.values()
    if kind is list or kind is tuple:
        return tuple(range(len(node))), node
    if node is None:
        return None
    # Most other nodes are arrays, and these two attributes are the cheapest way to say so.
    if hasattr(kind, "__dlpack__") and not hasattr(node, "__dataclass_fields__"):
        return None
    if isinstance(node, (list, tuple)):
        return getattr(node, "_fields", None) or tuple(range(len(node))), node
    if kind.__module__ not in ("builtins", "collections"):
        for source in SPLITTER_SOURCES:
            if (split := source(kind)) is not None and (parts := split(node)) is not None:
                return parts
    if isinstance(node, (dict, Mapping)):
        return tuple(node.keys()), node.values()
    if hasattr(kind, "__dataclass_fields__"):
        static = [x.name for x in dataclasses.fields(node) if x.metadata.get("static") is True]
        return split_fields(static, node) if static else fields_of(node)
    return None


def rebuild(kind: type, keys: tuple[Key, ...], values: list[Any]) -> Any:
    """A container of class `kind`: the inverse of `children_of`."""
    if kind is dict or kind is defaultdict:
        return dict(zip(keys, values, strict=True))
    if kind is list or kind is tuple:
        return kind(values)
    if isinstance(keys, StaticKeys):
        return keys.build(values)
    if issubclass(kind, (list, tuple)):
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    if issubclass(kind, Mapping):
        return _mapping(kind, dict(zip(keys, values, strict=True)))
    return from_fields(kind, zip(keys, values, strict=True))


def _mapping(kind: Any, items: dict[Key, Any]) -> Any:
    """The constructor of a mapping may mean something else by its argument, as a model's does."""
    try:
        made = kind(dict(items))
        if False not in [made[k] is x for k, x in items.items() if hasattr(x, "dtype")]:
            return made
    except (TypeError, KeyError):
        pass
    raise DataError(
        f"A {kind.__name__} cannot be part of a tree, since it cannot be made from a dict of its "
        "items. Use plain dicts, such as model.trainable_parameters() for a module of MLX."
    )


def is_box(keys: tuple[Key, ...]) -> bool:
    """Whether these are the keys of a container that adds nothing to the path of its one value."""
    return type(keys) is StaticKeys and keys.box


def is_filtered(keys: tuple[Key, ...]) -> bool:
    """Whether these are the keys of a container that holds other leaves among its parameters."""
    return type(keys) is StaticKeys and keys.filtered


def filtered(structure: Structure, inside: bool = False) -> list[bool]:
    """For each leaf, whether it lies inside a container that `is_filtered`."""
    if structure.kind is None:
        return [inside]
    inside = inside or is_filtered(structure.keys)
    return [flag for child in structure.children for flag in filtered(child, inside)]


def static_paths(structure: Structure, prefix: str = "") -> list[str]:
    """The paths of the static fields of dataclasses, which release 0.1.0 took for leaves."""
    kind, keys, children = structure
    fields = getattr(kind, "__dataclass_fields__", ()) if type(keys) is StaticKeys else ()
    found = [extend(prefix, name) for name in fields if name not in keys]
    for key, child in zip(keys, children, strict=True):
        if child.kind is not None:
            found += static_paths(child, prefix if is_box(keys) else extend(prefix, key))
    return found


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, depth first in each container's own order, and its structure."""
    found: list[Any] = []
    return found, _take_apart(tree, found, 0)


def leaves(tree: Tree) -> list[Any]:
    """The leaves of `tree`, in the order of `flatten`."""
    return flatten(tree)[0]


def to_paths(tree: Tree) -> dict[str, Any]:
    """The leaves of `tree` by path.

    >>> to_paths({"layers": [{"w": 1}], "bias": 2})
    {'layers[0].w': 1, 'bias': 2}
    """
    found, structure = flatten(tree)
    return dict(zip(structure.paths(), found, strict=True))


def nest(pairs: Iterable[tuple[Iterable[Key], Any]]) -> Tree:
    """Nested dicts that hold each leaf under its keys."""
    root: dict[Any, Any] = {}
    for keys, leaf in pairs:
        node, last = root, None
        for key in keys:
            node, last = node.setdefault(last, {}), key
        node[last] = leaf
    return root.get(None, {})


def map(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `fn` to each leaf of `tree`, with the leaves at the same path in `others`."""
    found, structure = flatten(tree)
    columns = [align(structure, other) for other in others]
    return structure.unflatten([fn(*row) for row in zip(found, *columns, strict=True)])


def align(structure: Structure, tree: Tree) -> list[Any]:
    """The leaves of `tree` in the order of `structure`, matched by path."""
    found, actual = flatten(tree)
    if actual == structure:
        return found
    by_path = dict(zip(actual.paths(), found, strict=True))
    paths = structure.paths()
    if mismatch := describe_mismatch(paths, by_path):
        raise DataError(f"The trees must have the same paths: {mismatch}.")
    return [by_path[path] for path in paths]


def _take_apart(node: Any, found: list[Any], depth: int) -> Structure:
    parts = children_of(node)
    if parts is None:
        found.append(node)
        return _LEAF
    if depth == MAX_DEPTH:
        raise DataError(
            f"A tree may be nested at most {MAX_DEPTH} deep. This is deeper, or contains itself."
        )
    below = tuple([_take_apart(value, found, depth + 1) for value in parts[1]])
    return Structure(type(node), parts[0], below)


def _build(structure: Structure, source: Iterator[Any]) -> Tree:
    if structure.kind is None:
        return next(source)
    values = [_build(child, source) for child in structure.children]
    return rebuild(structure.kind, structure.keys, values)
