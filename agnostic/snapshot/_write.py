"""Writing a snapshot to an open file, after finding all that could not be saved."""

import json
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
from xxhash import xxh3_64

from agnostic.errors import AgnosticError, SnapshotError
from agnostic.snapshot._dtypes import CODES, WIDTHS
from agnostic.snapshot._faults import check_header_size, check_tree
from agnostic.snapshot._header import Draft, Entry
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


_WRITE_BACK_BYTES = 32 << 20


def write(file: IO[bytes], plan: FilePlan, metadata: Mapping[str, str]) -> None:
    """Write the tensors, hashing them on the way, and then the header in front of them."""
    entries, position = {}, 0
    # With the widest dtypes first, every tensor is aligned without gaps, which safetensors forbids.
    for name, tensor in sorted(plan.tensors.items(), key=lambda item: -WIDTHS[item[1].code]):
        entries[name] = Entry(tensor.code, tensor.stored_shape, position, position + tensor.nbytes)
        position += tensor.nbytes
    draft = Draft(entries, {"agnostic.tree": plan.outline, **metadata})
    file.seek(draft.size)
    digests, started = {}, 0
    for name, entry in entries.items():
        digests[name] = _write_tensor(file, plan, name)
        if entry.end - started >= _WRITE_BACK_BYTES:
            _start_write_back(file, draft.size + started, entry.end - started)
            started = entry.end
    file.seek(0)
    file.write(draft.finish(digests))


def _write_tensor(file: IO[bytes], plan: FilePlan, name: str) -> str:
    state = xxh3_64()
    for piece in plan.pieces(name):
        data = piece.view(np.uint8).data
        state.update(data)
        file.write(data)
    return state.hexdigest()


def _start_write_back(file: IO[bytes], start: int, size: int) -> None:
    """Have the disk work while the next tensors are copied, which shortens the final fsync."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):  # only advice, and a file in memory has no descriptor
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
