"""What ranks find out about each other's data: digests, samplers that divide it, and fillers."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from agnostic._internal import digest, digest_values
from agnostic.backend._internal import Array, backend_of, is_array
from agnostic.distributed import Communicator
from agnostic.distributed._internal import together
from agnostic.errors import DataError
from agnostic.snapshot._internal import dumps, loads
from agnostic.train._epochs import parts_of
from agnostic.train._source import Batch, Place
from agnostic.tree import Structure, flatten, to_paths
from agnostic.tree._internal import Tree

_READ_AT_ONCE = 2**24
"""About how many entries of an array come to the host together."""
_PADDING = ("DistributedSampler.__iter__", "StatefulDistributedSampler.__iter__")


def bits_of(tree: Tree) -> list[Any]:
    """What is equal for trees of the same bits."""
    return [_described(x, digest) for x in flatten(tree)[0]]


def values_of(tree: Tree) -> list[Any]:
    """The slower `bits_of`, to which dtypes and the order of a dict do not matter."""
    leaves = [x for _, x in sorted(to_paths(tree).items())]
    return [_described(x, lambda part: digest_values([(part.real, "f8")])) for x in leaves]


def _described(x: Any, hashed: Any) -> Any:
    if not is_array(x):
        return x if isinstance(x, (str, bytes)) else None
    backend, shape = backend_of(x), tuple(x.shape)
    if backend._sharding(x) is not None:  # it is one array of all ranks
        return shape
    if math.prod(shape) <= _READ_AT_ONCE:
        return shape, hashed(backend.to_host(x))
    step = max(_READ_AT_ONCE // math.prod(shape[1:]), 1)
    return shape, [hashed(backend.to_host(x[at : at + step])) for at in range(0, shape[0], step)]


def as_number(facts: Any) -> int:
    """60 bits of a digest of plain values."""
    return int(digest(np.frombuffer(repr(facts).encode(), np.uint8))[:15], 16)


class DigestingPlace:
    """A `Place` that takes a batch's digest before the batch has left the host."""

    def __init__(self, place: Place) -> None:
        self._place, self.wanted = place, True
        self._latest: tuple[list[Array], Any] = [], None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._place, name)

    def batch(self, tree: Tree, *arguments: Any, **options: Any) -> Batch:
        made = self._place.batch(tree, *arguments, **options)
        if self.wanted:
            self._latest = made.arrays, bits_of(tree)
        return made

    def bits(self, batch: Batch) -> Any:
        (arrays, found), self._latest = self._latest, ([], None)
        return found if arrays is batch.arrays else bits_of(batch.layout.fill(batch.arrays))


def samplers_in(loader: Any) -> list[Any]:
    """The parts of `loader` that give it one of several parts of the data."""
    if isinstance(loader, (list, tuple)):
        return []
    found = [(x, getattr(x, "__dict__", {})) for x in parts_of(loader)]
    return [
        x
        for x, own in found
        if all(type(own.get(name)) is int for name in ("rank", "num_replicas"))
        and own["num_replicas"] > 1
    ]


@contextmanager
def unpadded(sampler: Any) -> Iterator[None]:
    """Keeps PyTorch's `DistributedSampler` from repeating rows to give all ranks equally many."""
    known = getattr(getattr(type(sampler), "__iter__", None), "__qualname__", None) in _PADDING
    if not known or getattr(sampler, "drop_last", True) or not hasattr(sampler, "total_size"):
        yield
        return
    before, rows = (sampler.total_size, sampler.num_samples), len(sampler.dataset)
    sampler.total_size = rows
    sampler.num_samples = len(range(sampler.rank, rows, sampler.num_replicas))
    try:
        yield
    finally:
        sampler.total_size, sampler.num_samples = before


def lent(world: Communicator, batch: Tree, lender: int) -> Tree:
    """The `batch` of rank `lender`, in its own containers. All ranks make this call."""
    with together(world), _lending():
        leaves, structure = flatten(batch)
        sent = dumps([_named(structure), leaves]) if world.rank == lender else None
    sent = world.broadcast(sent, lender)
    with together(world), _lending():
        names, leaves = loads(sent)
        batch = _looked_up(names).unflatten(leaves)
    return batch


@contextmanager
def _lending() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DataError(
            "Every rank must run a sharded model, so a rank without batches takes one of another "
            f"rank's, which could not be sent ({type(error).__name__}: {error}). Hold the arrays "
            "of a batch in dicts, lists, tuples or classes defined at the top of a module."
        ) from error


def _named(structure: Structure) -> Tree:
    kind, keys, children = structure
    return kind and [kind.__module__, kind.__qualname__, keys, [*map(_named, children)]]


def _looked_up(names: Tree) -> Structure:
    """The ranks run one program, so this one has imported the classes too."""
    if names is None:
        return Structure(None, (), ())
    module, name, keys, children = names
    kind: Any = reduce(getattr, name.split("."), sys.modules[module])
    return Structure(kind, keys, tuple(map(_looked_up, children)))
