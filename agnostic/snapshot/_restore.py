"""From an outline to the caller's tree: choosing a part, fitting a template, placing tensors."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend import Backend, get_backend
from agnostic.backend._internal import (
    FLOATING,
    Array,
    Block,
    backend_of,
    describe_array,
    dtype_name,
    is_array,
    is_sharded,
    narrow,
    numpy_dtype,
)
from agnostic.errors import BackendError, DataError, SnapshotError
from agnostic.snapshot._dtypes import carrier
from agnostic.snapshot._faults import check_tree
from agnostic.snapshot._manifest import whole
from agnostic.snapshot._nodes import checked_key, is_tensor
from agnostic.snapshot._outline import Stored
from agnostic.snapshot._ranks import World, several, world_of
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


class _Destination(NamedTuple):
    backend: Backend | None = None
    device: str | None = None
    sharding: Any = None


_ON_HOST = _Destination()


class Restorer:
    """The options of one `load`, checked before a file is opened.

    For a tensor without a template, `place(path, stored)` may give an array to be placed like.
    `keep(path, array)` gives the leaf for each tensor, as soon as that is placed.
    All ranks of `world` load together. It defaults to the job that the template is sharded over.
    """

    def __init__(
        self,
        backend: Any = None,
        device: str | None = None,
        dtype: Any = None,
        subtree: str | None = None,
        like: Tree = None,
        *,
        place: Callable[[str, Stored], Array] | None = None,
        keep: Callable[[str, Array], Any] | None = None,
        world: World | None = None,
    ) -> None:
        self.backend = None if backend is None else get_backend(backend)
        self.dtype = None if dtype is None else numpy_dtype(dtype).name
        self.device, self.subtree, self.like = device, subtree, like
        self.place, self.keep = place, keep
        if self.dtype not in (None, *FLOATING):
            raise SnapshotError(f"dtype must be one of {', '.join(FLOATING)}, not {self.dtype}.")
        if not isinstance(subtree, str | None):
            raise SnapshotError(f"subtree must be a path such as 'layers[0]', not {subtree!r}.")
        if device is not None and (backend is not None or like is None):
            (self.backend or get_backend("numpy")).resolve_device(device)
        check_tree(like)
        self.world = several(world or world_of(filter(self._keeps_sharding, flatten(like)[0])))

    def restore(self, reader: Reader) -> Tree:
        """The tree of a file. No tensor is read until all of it is known to fit the template."""
        tree, flat = reader.tree, reader.header.version is None
        if self.subtree:
            tree = _with_prefix(tree, self.subtree) if flat else _descend(tree, self.subtree)
        fitting = _Fitting(self.dtype)
        structure = fitting.fit(_nest(tree, self.like) if flat else tree, self.like, "")
        leaves = fitting.checked_leaves()
        paths = structure.paths() if self.place or self.keep else ()
        positions: dict[tuple[Stored, _Destination], list[int]] = {}
        templates = {}
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, (Stored, _Fitted)):
                stored, like = (leaf, None) if isinstance(leaf, Stored) else leaf.pair
                if like is None and self.place:
                    like = self.place(paths[at], stored)
                key = stored, self._destination(stored, like)
                positions.setdefault(key, []).append(at)
                if key[1].sharding is not None:
                    templates[key] = like, _blocks_of(stored, like)
        requests = ((key[0], templates[key][1] if key in templates else None) for key in positions)
        with closing(reader.read_each(requests)) as found:
            for (key, tied), arrays in zip(positions.items(), found, strict=True):
                if key in templates:
                    placed = self._assemble(arrays, key[0], *templates[key])
                else:
                    placed = self._place(arrays[0], *key)
                for at in tied:
                    leaves[at] = self.keep(paths[at], placed) if self.keep else placed
        return structure.unflatten(leaves)

    def _keeps_sharding(self, like: Any) -> bool:
        """Whether `like` is sharded, and neither another backend nor a device was asked for."""
        if self.device is None and is_array(like) and not isinstance(like, np.ndarray):
            with suppress(BackendError):  # an unknown kind of array is reported where it is met
                backend = self.backend or backend_of(like)
                ours = backend.owns(like) or backend._is_abstract(like)
                return ours and backend._sharding(like) is not None
        return False

    def _destination(self, stored: Stored, like: Array) -> _Destination:
        """Where a tensor with this template goes, unless it stays a NumPy array."""
        on_host = like is None or isinstance(like, (np.ndarray, np.generic))
        if on_host and (stored.element or (self.backend is None and self.device is None)):
            return _ON_HOST
        backend = self.backend or (get_backend("numpy") if on_host else backend_of(like))
        if self._keeps_sharding(like):
            return _Destination(backend, sharding=backend._sharding(like))
        if self.device is None and not on_host and backend.owns(like):
            device = backend.device_of(like)
            return _Destination(backend, device if device in backend.devices() else None)
        return _Destination(backend, self.device)

    def _place(self, array: np.ndarray, stored: Stored, to: _Destination) -> Array:
        if stored.element and to.backend is None:
            return array[()]
        array = self._cast(array, stored)
        if to.backend is None or not is_array(array):
            return array
        with _placing(stored):
            return to.backend.asarray(array, device=to.device, copy=False)

    def _assemble(
        self, arrays: list[np.ndarray], stored: Stored, like: Array, blocks: list[Block]
    ) -> Array:
        backend = backend_of(like)
        values: dict[Block, np.ndarray] = {}
        handed_out: set[Block] = set()

        def read(block: Block) -> np.ndarray:
            array = values[block].copy() if block in handed_out else values[block]
            handed_out.add(block)
            return array

        with _placing(stored):
            for block, array in zip(blocks, arrays, strict=True):
                values[block[: len(like.shape)]] = narrow(backend, self._cast(array, stored))
            return backend._assembled(like, read)

    def _cast(self, array: np.ndarray, stored: Stored) -> np.ndarray:
        if self.dtype is None or stored.dtype not in FLOATING or stored.element:
            return array
        return _cast(array, self.dtype, stored.name)


def _blocks_of(stored: Stored, like: Array) -> list[Block]:
    """The blocks of `stored` that this process holds, once it is sharded as `like` is."""
    with _placing(stored):
        if carrier(stored.dtype) is None or _form(like, stored)[1] != stored.shape:
            raise BackendError(f"It is {stored}, and cannot be sharded as {describe_array(like)}.")
        added = whole(stored.shape[len(like.shape) :])
        return [block + added for block in dict.fromkeys(backend_of(like)._blocks(like))]


def _form(like: Array, stored: Stored) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape that an array is stored with."""
    if carrier(dtype_name(like.dtype)) is not None:
        return dtype_name(like.dtype), tuple(like.shape)
    # A typed key of JAX is stored as its data, which a template may not be able to show.
    if is_sharded(like) or backend_of(like)._is_abstract(like):
        return "uint32", (*like.shape, *stored.shape[-1:])
    tensor = Tensor(like)
    return tensor.dtype, tensor.shape


@contextmanager
def _placing(stored: Stored) -> Iterator[None]:
    try:
        yield
    except (BackendError, TypeError) as error:  # such as a dtype that the framework lacks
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
        return (cast or stored.dtype, stored.shape) == _form(like, stored)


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
