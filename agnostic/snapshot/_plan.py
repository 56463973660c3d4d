"""A tree taken apart for writing: its outline as JSON, and its tensors by name."""

import json
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from agnostic.errors import AgnosticError, SnapshotError
from agnostic.snapshot._dtypes import CODES
from agnostic.snapshot._limits import check_header_size, check_tree
from agnostic.snapshot._nodes import checked_key, is_list, is_tensor, not_a_node
from agnostic.snapshot._scalars import is_scalar, scalar_to_json, text_size
from agnostic.snapshot._tensors import Tensor, Ties
from agnostic.tree._internal import Key, Tree, children_of, describe, extend, is_box, is_filtered


class FilePlan:
    """All that goes into one file. Making it finds what cannot be stored, before any write."""

    def __init__(self, tree: Tree) -> None:
        check_tree(tree)
        self.tensors: dict[str, Tensor] = {}
        self.numbers: list[tuple[str, float | complex]] = []
        """The floats of the tree, each with its path."""
        self._ties = Ties()
        self._text_bytes = text_size(tree)
        check_header_size(self._text_bytes)
        self.outline = json.dumps(
            self._node(tree, ""), separators=(",", ":"), allow_nan=False, check_circular=False
        )

    def detach(self) -> None:
        """Copy every tensor, so that the plan no longer depends on the caller's arrays."""
        self._ties = Ties()
        for name, tensor in self.tensors.items():
            try:
                tensor.detach()
            except SnapshotError as error:
                raise _unstorable(name, error) from error

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        """The values of one tensor, a piece at a time."""
        try:
            yield from self.tensors[name].pieces()
        except SnapshotError as error:
            raise _unstorable(name, error) from error

    def _node(self, node: Tree, path: str, filtered: bool = False) -> Any:
        try:
            if is_scalar(node):
                if isinstance(node, (float, complex)):
                    self.numbers.append((path, node))
                return scalar_to_json(node)
            if is_tensor(node):
                return self._tensor(node, path)
            parts = children_of(node)
            if parts is None:
                if filtered:  # such as an activation function, which a template gives back
                    return None
                raise SnapshotError(not_a_node(node))
            keys = parts[0] if is_list(node) else [checked_key(key) for key in parts[0]]
        except AgnosticError as error:
            raise _unstorable(path, error) from error
        if is_box(parts[0]):
            return self._node(next(iter(parts[1])), path, filtered)
        filtered = filtered or is_filtered(parts[0])
        pairs = zip(keys, parts[1], strict=True)
        children = [self._child(x, path, key, filtered) for key, x in pairs]
        if is_list(node):
            return ["list" if isinstance(node, list) else "tuple", children]
        kind = "ordered" if isinstance(node, OrderedDict) else "dict"
        return [kind, [scalar_to_json(key) for key in keys], children]

    def _child(self, node: Tree, parent: str, key: Key, filtered: bool) -> Any:
        path = extend(parent, key)
        self._text_bytes += len(path) + text_size(node)
        check_header_size(self._text_bytes)
        return self._node(node, path, filtered)

    def _tensor(self, array: Any, path: str) -> list[Any]:
        tensor = Tensor(array)
        # safetensors keeps that name for itself, and no other path is spelt like this one.
        name = self._ties.first_name(array, '["__metadata__"]' if path == "__metadata__" else path)
        self.tensors.setdefault(name, tensor)
        node = ["element" if isinstance(array, np.generic) else "tensor", name]
        return node if tensor.dtype in CODES else [*node, tensor.dtype, tensor.shape]


def _unstorable(path: str, error: Exception) -> SnapshotError:
    return SnapshotError(f"Cannot store {describe(path)}. {error}")
