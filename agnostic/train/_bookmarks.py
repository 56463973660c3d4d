"""Where a loader stands, so that a resumed run need not go through the batches it has used."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from agnostic.backend import get_backend
from agnostic.backend._internal import backend_of, is_array
from agnostic.distributed import Communicator
from agnostic.errors import DataError
from agnostic.snapshot._internal import dumps, loads
from agnostic.train._metrics import Position
from agnostic.tree import flatten
from agnostic.tree._internal import Tree

_PROTOCOLS = ("state_dict", "load_state_dict"), ("get_state", "set_state")


class Bookmark(NamedTuple):
    """One process's loader, after a batch."""

    epoch: int
    batches: int
    """How many it has given in this epoch."""
    rows: int
    last: bool = False
    """Whether it has no more."""
    state: list[Tree] | None = None
    """Its own, if it has one. Without that, `batches` are drawn again and dropped."""


def is_stateful(x: Any) -> bool:
    return bool(_methods(x))


def _methods(x: Any) -> list[Any]:
    """Those that read and restore the state of `x`, if it has both."""
    pairs = ([getattr(x, name, None) for name in names] for names in _PROTOCOLS)
    return next((pair for pair in pairs if all(map(callable, pair))), [])


class OpenLoader:
    """A pass of `loader`, which goes on from `state` if that is given.

    A loader takes its state before it makes an iterator, as torchdata's do. Grain keeps the state
    in the iterator.
    """

    def __init__(self, loader: Any, state: list[Tree] | None) -> None:
        stream = None if is_stateful(loader) else iter(loader)
        self._owners = list(filter(is_stateful, [loader if stream is None else stream]))
        # Without workers, torchdata leaves its generator elsewhere than an unbroken pass would.
        generator = getattr(loader, "generator", None)
        if stream is None and is_stateful(generator) and getattr(loader, "num_workers", 1) == 0:
            self._owners.append(generator)
        if state is not None and not self._owners:
            raise DataError(
                f"The run has saved the state of its loader, but this {type(loader).__name__} has "
                "no load_state_dict, and its iterator no set_state. Resume with the same loader."
            )
        saved = list(zip(self._owners, copy.deepcopy(state or []), strict=False))
        for owner, x in saved[:1]:
            _methods(owner)[1](x)
        self.stream: Iterator[Any] = iter(loader) if stream is None else stream
        for owner, x in saved[1:]:
            _methods(owner)[1](x)
        self._readers = [_methods(x)[0] for x in self._owners]

    def state(self) -> list[Tree] | None:
        """A copy of the state, if there is one."""
        return [copy.deepcopy(read()) for read in self._readers] or None

    def check(self) -> str | None:
        """If a checkpoint could not give the state back as it is, do without, and say why."""
        try:
            state = self.state()
            if state is None or flatten(loads(dumps(state)))[1] == flatten(state)[1]:
                return None
            fault = "it has containers other than dicts, lists and tuples"
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        self._readers = []
        return fault


class Bookmarks:
    """The latest bookmark of this process, and the way of all ranks' into a checkpoint and back."""

    def __init__(self, world: Communicator) -> None:
        self._world = world
        self.own: Bookmark | None = None
        self._whole = True
        """Whether this process's loader has given all the rows of its pass."""

    def note(self, own: Bookmark | None, at: Position) -> None:
        self.own, self._whole = own, own is None or own.rows == at.rows

    def saved(self, at: Position) -> list[Tree] | None:
        """One entry, or one for each rank with a loader of its own. All ranks make this call."""
        own, whole = self.own, self._whole
        matters = own is not None and (own.state is not None or (not whole and at.batch > 0))
        entries = [[None if own is None else _packed(own), whole, matters]]
        if self._world.world_size > 1:
            entries = self._world.all_gather(entries[0])
        packed, wholes, matter = zip(*entries, strict=True)
        alike = all(wholes) and None not in packed
        return list(packed[:1] if alike else packed) if any(matter) else None

    def chosen(self, saved: list[Tree] | None, at: Position) -> Bookmark | None:
        """This process's bookmark among those of a checkpoint."""
        ranks = self._world.world_size
        if saved and len(saved) not in (1, ranks):
            fault = f"Each of the run's {len(saved)} ranks had its own loader, and now there are"
            if at.batch:
                raise DataError(
                    f"{fault} {ranks}, which cannot tell what is left of the epoch. Resume on "
                    f"{len(saved)} ranks, or start a new run from the saved weights."
                )
            warnings.warn(f"{fault} {ranks}, so their states are not restored.", stacklevel=2)
            return None
        entry = saved[self._world.rank % len(saved)] if saved else None
        return None if entry is None else _unpacked(entry)

    def restore(self, own: Bookmark | None, saved: list[Tree] | None) -> None:
        self.own, self._whole = own, len(saved or ()) < 2


def _packed(bookmark: Bookmark) -> Tree:
    """Checkpoints are read with NumPy, but a loader wants back the arrays of its own framework."""
    leaves = flatten(bookmark.state)[0]
    names = [backend_of(x).name if is_array(x) else "numpy" for x in leaves]
    return {**bookmark._asdict(), "backends": {i: x for i, x in enumerate(names) if x != "numpy"}}


def _unpacked(entry: Tree) -> Bookmark:
    leaves, structure = flatten(entry["state"])
    for at, name in entry["backends"].items():
        leaves[at] = get_backend(name).asarray(leaves[at], device="cpu")
    fields = {name: entry[name] for name in Bookmark._fields}
    return Bookmark(**fields | {"state": structure.unflatten(leaves)})
