"""Writing a snapshot to an open file, after finding all that could not be saved."""

import json
import os
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
from xxhash import xxh3_64

from agnostic.backend._internal import Array, is_sharded
from agnostic.errors import AgnosticError, SnapshotError
from agnostic.snapshot._dtypes import CODES, RAGGED, WIDTHS
from agnostic.snapshot._faults import check_header_size, check_tree
from agnostic.snapshot._header import Draft, Entry, SpanHash
from agnostic.snapshot._manifest import block_name, whole
from agnostic.snapshot._nodes import checked_key, is_list, is_tensor, not_a_node
from agnostic.snapshot._ranks import World, world_of
from agnostic.snapshot._scalars import is_scalar, scalar_to_json, text_size
from agnostic.snapshot._tensors import SplitTensor, Tensor, Ties, split_sharded
from agnostic.tree._internal import Key, Tree, children_of, describe, extend, is_box, is_filtered


class FileContents:
    """All that goes into one file."""

    def __init__(self, tensors: dict[str, Tensor], root: Any, version: int) -> None:
        self.tensors, self.version = tensors, version
        self.metadata: dict[str, str] = {}
        self.outline = json.dumps(
            root, separators=(",", ":"), allow_nan=False, check_circular=False
        )

    def detach(self) -> None:
        """Copy every tensor, so that nothing depends on the caller's arrays any longer."""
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


class FilePlan(FileContents):
    """The contents for a tree. Making them finds what cannot be stored, before any write.

    With `sharded`, an array that no device holds all of, or that spans processes, is kept `apart`.
    """

    def __init__(self, tree: Tree, *, sharded: bool = False) -> None:
        check_tree(tree)
        self.tensors = {}
        self.apart: dict[str, SplitTensor] = {}
        """The tensors that are to lie in shard files."""
        self.world: World | None = None
        self.numbers: list[tuple[str, float | complex]] = []
        """The floats of the tree, each with its path."""
        self._sharded, self._ties, self._shard_ties = sharded, Ties(), Ties()
        self._sharded_names: dict[Hashable, str] = {}
        self._spread: set[str] = set()
        self._text_bytes = text_size(tree)
        check_header_size(self._text_bytes)
        super().__init__(self.tensors, self._node(tree, ""), version=1)
        del self._ties, self._shard_ties  # they hold the caller's arrays

    def set_apart(self, names: Iterable[str]) -> None:
        """Have the ordinary tensors with these names lie in a shard file too, as one block each."""
        for name in names:
            x = self.tensors.get(name)
            if x is not None and x.nbytes and x.dtype not in RAGGED:
                self.apart[name] = SplitTensor(x.shape, x.dtype, {whole(x.shape): x})
                del self.tensors[name]

    def keep_shards_only(self) -> None:
        """Leave to rank 0 all that does not span processes."""
        self.tensors.clear()
        self.apart = {name: self.apart[name] for name in self.apart if name in self._spread}

    def blocks(self, names: Iterable[str]) -> FileContents:
        """A shard file of this process's blocks of these tensors."""
        return shard_contents(
            {
                block_name(name, block): tensor
                for name in names
                for block, tensor in self.apart[name].blocks.items()
            }
        )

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
        # safetensors keeps that name for itself, and no other path is spelt like this one.
        name = '["__metadata__"]' if path == "__metadata__" else path
        if self._sharded and not isinstance(array, (np.ndarray, np.generic)) and is_sharded(array):
            return self._sharded_tensor(array, name)
        tensor, name = Tensor(array), self._ties.first_name(array, name)
        self.tensors.setdefault(name, tensor)
        return _leaf("element" if isinstance(array, np.generic) else "tensor", name, tensor)

    def _sharded_tensor(self, array: Array, name: str) -> list[Any]:
        world, (split, parts) = world_of([array]), split_sharded(array)
        self.world = self.world or world
        # Arrays are tied if all their parts are, as in a `state_dict()`.
        firsts = [self._shard_ties.first_name(x, f"{name} {at}") for at, x in enumerate(parts)]
        key = (split.shape, *split.blocks, *firsts) if parts else id(array)
        name = self._sharded_names.setdefault(key, name)
        if world is None and whole(split.shape) in split.blocks:
            self.tensors.setdefault(name, split.blocks[whole(split.shape)])
        else:
            self.apart.setdefault(name, split)
            self._spread.update([name] if world else [])
        return _leaf("tensor", name, split)


def shard_contents(blocks: dict[str, Tensor]) -> FileContents:
    nodes = [_leaf("tensor", name, tensor) for name, tensor in blocks.items()]
    return FileContents(blocks, ["dict", list(blocks), nodes], version=2)


def _leaf(kind: str, name: str, tensor: Tensor | SplitTensor) -> list[Any]:
    return [kind, name] if tensor.dtype in CODES else [kind, name, tensor.dtype, tensor.shape]


def _unstorable(path: str, error: Exception) -> SnapshotError:
    return SnapshotError(f"Cannot store {describe(path)}. {error}")


_WRITE_BACK_BYTES = 32 << 20


def write(file: IO[bytes], plan: FileContents, metadata: Mapping[str, str]) -> None:
    """Write the tensors, hashing them on the way, and then the header in front of them."""
    entries, position = {}, 0
    # With the widest dtypes first, every tensor is aligned without gaps, which safetensors forbids.
    for name, tensor in sorted(plan.tensors.items(), key=lambda item: -WIDTHS[item[1].code]):
        entries[name] = Entry(tensor.code, tensor.stored_shape, position, position + tensor.nbytes)
        position += tensor.nbytes
    draft = Draft(
        entries, {"agnostic.tree": plan.outline, **plan.metadata, **metadata}, plan.version
    )
    file.seek(draft.size)
    digests, started = {}, 0
    for name, entry in entries.items():
        digests[name] = digest_of(plan, name, file)
        if entry.end - started >= _WRITE_BACK_BYTES:
            _start_write_back(file, draft.size + started, entry.end - started)
            started = entry.end
    file.seek(0)
    file.write(draft.finish(digests))


def digest_of(plan: FileContents, name: str, file: IO[bytes] | None = None) -> str:
    """The digests of a tensor, which is written to `file` on the way."""
    state = xxh3_64() if plan.version == 1 else SpanHash()
    for piece in plan.pieces(name):
        data = piece.view(np.uint8).data
        state.update(data)
        if file is not None:
            file.write(data)
    return state.hexdigest()


def _start_write_back(file: IO[bytes], start: int, size: int) -> None:
    """Have the disk work while the next tensors are copied, which shortens the final fsync."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):  # only advice, and a file in memory has no descriptor
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
