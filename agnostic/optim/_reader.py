"""Reading a tree whose structure is known, with as little Python for each leaf as can be."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from agnostic.tree._structure import Structure, Tree, flatten


def leaf_reader(structure: Structure, positions: list[int]) -> Callable[[Tree], list[Any] | None]:
    """A quick way to the leaves at `positions` of a tree like `structure`; `None` for another."""

    def reader(node: Structure) -> Callable[[Any, list[Any]], None]:
        if node.kind is None:
            return lambda x, found: found.append(x)
        kind, keys = node.kind, node.keys
        below = [reader(child) for child in node.children]
        flat = len(keys) > 1 and all(child.kind is None for child in node.children)
        pick = itemgetter(*keys) if keys and issubclass(kind, dict) else None

        def read(x: Any, found: list[Any]) -> None:
            given: type = type(x)
            if given is not kind or len(x) != len(keys):
                raise KeyError
            if flat:
                found.extend(pick(x) if pick else x)
            else:
                for step, child in zip(below, [x[key] for key in keys] if pick else x, strict=True):
                    step(child, found)

        return read if issubclass(kind, (dict, list, tuple)) else by_flattening(node)

    def by_flattening(node: Structure) -> Callable[[Any, list[Any]], None]:
        def read(x: Any, found: list[Any]) -> None:
            leaves, actual = flatten(x)
            if actual != node:
                raise KeyError
            found.extend(leaves)

        return read

    root = reader(structure)

    def read_tree(tree: Tree) -> list[Any] | None:
        found: list[Any] = []
        try:
            root(tree, found)
        except KeyError:
            return None
        return [found[position] for position in positions]

    return read_tree
