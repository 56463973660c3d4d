"""From an outline to the caller's tree: choosing a part, fitting a template, placing tensors."""

import dataclasses
from contextlib import closing
from typing import Any

import numpy as np

from agnostic.backend import Backend, get_backend
from agnostic.backend._internal import (
    FLOATING,
    Array,
    backend_of,
    describe_array,
    dtype_name,
    is_array,
    numpy_dtype,
)
from agnostic.errors import BackendError, DataError, SnapshotError
from agnostic.snapshot._dtypes import carrier
from agnostic.snapshot._faults import check_tree
from agnostic.snapshot._nodes import checked_key, is_tensor
from agnostic.snapshot._outline import Stored
from agnostic.snapshot._read import Reader
from agnostic.snapshot._scalars import is_scalar
from agnostic.snapshot._tensors import Tensor
from agnostic.tree import Structure, flatten, format_path, parse_path
from agnostic.tree._internal import (
    Key,
    Tree,
    children_of,
    describe,
    describe_all,
    extend,
    fields_of,
    is_box,
    is_filtered,
)


class Restorer:
    """The options of one `load`, checked before a file is opened."""

    def __init__(
        self,
        backend: Any = None,
        device: str | None = None,
        dtype: Any = None,
        subtree: str | None = None,
        like: Tree = None,
    ) -> None:
        self.backend = None if backend is None else get_backend(backend)
        self.dtype = None if dtype is None else numpy_dtype(dtype).name
        self.device, self.subtree, self.like = device, subtree, like
        if self.dtype not in (None, *FLOATING):
            raise SnapshotError(f"dtype must be one of {', '.join(FLOATING)}, not {self.dtype}.")
        if not isinstance(subtree, str | None):
            raise SnapshotError(f"subtree must be a path such as 'layers[0]', not {subtree!r}.")
        if device is not None and (backend is not None or like is None):
            (self.backend or get_backend("numpy")).resolve_device(device)
        check_tree(like)

    def restore(self, reader: Reader) -> Tree:
        """The tree of a file. No tensor is read until all of it is known to fit the template."""
        tree, flat = reader.tree, reader.header.version is None
        if self.subtree:
            tree = _with_prefix(tree, self.subtree) if flat else _descend(tree, self.subtree)
        fitting = _Fitting(self.dtype)
        structure = fitting.fit(_nest(tree, self.like) if flat else tree, self.like, "")
        leaves = fitting.checked_leaves()
        positions: dict[tuple[Stored, Backend | None, str | None], list[int]] = {}
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, (Stored, _Fitted)):
                stored, like = (leaf, None) if isinstance(leaf, Stored) else leaf.pair
                positions.setdefault((stored, *self._destination(stored, like)), []).append(
                    position
                )
        with closing(reader.read_each(key[0] for key in positions)) as arrays:
            for (key, tied), array in zip(positions.items(), arrays, strict=True):
                placed = self._place(array, *key)
                for position in tied:
                    leaves[position] = placed
        return structure.unflatten(leaves)

    def _destination(self, stored: Stored, like: Array) -> tuple[Backend | None, str | None]:
        """The backend and device for a tensor with this template, if it needs any."""
        on_host = like is None or isinstance(like, (np.ndarray, np.generic))
        if on_host and (stored.element or (self.backend is None and self.device is None)):
            return None, None
        backend = self.backend or (get_backend("numpy") if on_host else backend_of(like))
        if self.device is None and not on_host and backend.owns(like):
            device = backend.device_of(like)
            return backend, device if device in backend.devices() else None
        return backend, self.device

    def _place(
        self, array: np.ndarray, stored: Stored, backend: Backend | None, device: str | None
    ) -> Array:
        if stored.element and backend is None:
            return array[()]
        if self.dtype is not None and stored.dtype in FLOATING and not stored.element:
            array = _cast(array, self.dtype, stored.name)
        if backend is None or not is_array(array):
            return array
        try:
            return backend.asarray(array, device=device, copy=False)
        except (BackendError, TypeError) as error:  # a dtype that the framework lacks
            raise SnapshotError(f"Cannot place {describe(stored.name)}. {error}") from error


class _Fitted:
    """A stored tensor beside the leaf of the template whose place it takes."""

    def __init__(self, stored: Stored, like: Array) -> None:
        self.pair = stored, like


class _Fitting:
    """Orders an outline's leaves as a template's, and gathers all that does not fit."""

    def __init__(self, cast: str | None) -> None:
        self.cast = cast
        self.leaves: list[Any] = []
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.different: list[str] = []

    def fit(self, node: Tree, like: Tree, path: str, filtered: bool = False) -> Structure:
        """Add the leaves of `node`, and return the structure that they are to be put in."""
        wanted, found = children_of(like), children_of(node)
        if wanted is not None and is_box(wanted[0]):
            content = self.fit(node, next(iter(wanted[1])), path, filtered)
            return Structure(type(like), wanted[0], (content,))
        if wanted is not None and found is not None:
            fields, filtered = dict(zip(*found, strict=True)), filtered or is_filtered(wanted[0])
            if dataclasses.is_dataclass(like) and set(wanted[0]) < fields.keys():
                wanted = fields_of(like)  # release 0.1.0 stored the static fields too
            known = set(wanted[0])
            self.missing += [extend(path, key) for key in wanted[0] if key not in fields]
            self.unexpected += [extend(path, key) for key in fields if key not in known]
            children = [
                self.fit(fields[key], child, extend(path, key), filtered)
                for key, child in zip(*wanted, strict=True)
                if key in fields
            ]
            return Structure(type(like), wanted[0], tuple(children))
        if is_tensor(like):
            fits = isinstance(node, Stored) and self._agrees(node, like)
        else:
            fits = like is None or (wanted is None and found is None)
        if not fits:
            stored = str(node) if isinstance(node, Stored) else describe_array(node)
            self.different.append(f"{describe(path)} is {stored}, not {describe_array(like)}")
        elif is_tensor(like):
            node = _Fitted(node, like)
        elif filtered and node is None and not is_scalar(like):  # what a file cannot hold
            node = like
        leaves, structure = flatten(node)
        self.leaves += leaves
        return structure

    def checked_leaves(self) -> list[Any]:
        faults = [f"missing {describe_all(self.missing)}"] if self.missing else []
        faults += [f"unexpected {describe_all(self.unexpected)}"] if self.unexpected else []
        faults += self.different[:8]
        faults += [f"{len(self.different) - 8} more differ"] if len(self.different) > 8 else []
        if faults:
            raise SnapshotError(
                f"It does not fit the template: {'; '.join(faults)}. Change the template, or load "
                "without like= to see what is stored."
            )
        return self.leaves

    def _agrees(self, stored: Stored, like: Array) -> bool:
        if not is_array(like):  # text, whose width and length say nothing about the model
            return stored.dtype.startswith(("str", "bytes", "text", "object", "date", "time"))
        cast = self.cast if stored.dtype in FLOATING and not stored.element else None
        if carrier(dtype_name(like.dtype)) is None:  # such as a typed key of JAX
            like = Tensor(like)
        return (cast or stored.dtype, stored.shape) == (dtype_name(like.dtype), tuple(like.shape))


def _cast(array: np.ndarray, dtype: str, name: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        cast = array.astype(numpy_dtype(dtype), copy=False)
        if np.count_nonzero(np.isinf(cast)) != np.count_nonzero(np.isinf(array)):
            raise SnapshotError(
                f"{describe(name)} holds values too large for {dtype}. Choose a wider dtype."
            )
    return cast


def _descend(tree: Tree, subtree: str) -> Tree:
    try:
        keys = parse_path(subtree)
    except DataError as error:
        raise SnapshotError(str(error)) from None
    for depth, key in enumerate(keys):
        fields = dict(zip(*(children_of(tree) or ((), ())), strict=True))
        if key not in fields:
            parent = format_path(keys[:depth])
            there = describe_all(extend(parent, name) for name in fields) or "nothing below it"
            raise SnapshotError(f"It has no {describe(subtree)}: {describe(parent)} has {there}.")
        tree = fields[key]
    return tree


def _with_prefix(tensors: dict[str, Stored], name: str) -> Tree:
    """One tensor of an ordinary file, or those whose names go on from `name` with a dot."""
    if name in tensors:
        return tensors[name]
    found = {key[len(name) + 1 :]: x for key, x in tensors.items() if key.startswith(f"{name}.")}
    if not found:
        raise SnapshotError(
            f"It has no {describe(name)}, but {describe_all(tensors) or 'nothing'}."
        )
    return found


def _nest(tensors: Tree, like: Tree) -> Tree:
    """The tensors of an ordinary file, nested like a template by their dotted names or paths."""
    if not isinstance(tensors, dict) or children_of(like) is None:
        return tensors
    left = dict(tensors)

    def gather(node: Tree, keys: tuple[Key, ...]) -> Tree:
        parts = children_of(node)
        if parts is None:
            return left.pop(".".join(map(str, keys)), None) or left.pop(format_path(keys), None)
        if is_box(parts[0]):
            return gather(next(iter(parts[1])), keys)
        pairs = zip(*parts, strict=True)
        found = {key: gather(child, (*keys, checked_key(key))) for key, child in pairs}
        return {key: child for key, child in found.items() if child is not None}

    nested = gather(like, ())
    return nested | left
