"""Where a loader stands, so that a resumed run need not go through the batches it has used."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from agnostic.backend import get_backend
from agnostic.backend._internal import backend_of, is_array
from agnostic.distributed import Communicator
from agnostic.errors import DataError
from agnostic.snapshot._internal import dumps, loads
from agnostic.train._metrics import Position
from agnostic.train._rank_data import as_number, values_of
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
    following: Tree = None
    """With a `state`: the batch that came next, or its `batch_digest`."""


def batch_digest(batch: Tree) -> int:
    return batch if isinstance(batch, int) else as_number(values_of(batch))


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
        try:
            for owner, x in saved[:1]:
                _methods(owner)[1](x)
            self.stream: Iterator[Any] = _without_restart(loader) if stream is None else stream
            for owner, x in saved[1:]:
                _methods(owner)[1](x)
        except Exception as error:
            if not saved:
                raise
            raise DataError(
                f"This {type(loader).__name__} cannot take the state that the run has saved of its "
                f"loader ({error!r}). Resume with a loader that is built in the same way."
            ) from error
        self._readers = [_methods(x)[0] for x in self._owners]

    def state(self) -> list[Tree] | None:
        """A copy of the state, if there is one."""
        return [copy.deepcopy(read()) for read in self._readers] or None

    def has_left(self, state: list[Tree] | None) -> bool:
        """Whether the loader was used since it had `state`."""
        return state is not None and dumps(self.state()) != dumps(state)

    def check(self) -> str | None:
        """If a checkpoint could not give the state back as it is, do without, and say why."""
        try:
            state = self.state()
            if state is None or flatten(loads(dumps(state)))[1] == flatten(state)[1]:
                return None
            fault: str | None = "it has containers other than dicts, lists and tuples"
        except (AttributeError, NotImplementedError):  # as accelerate's loaders without one raise
            fault = None
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        self._readers = []
        return fault


def _without_restart(loader: Any) -> Iterator[Any]:
    """`iter(loader)`, which stays empty if the loader has been given the state at an epoch's end.

    torchdata's `nodes.Loader` would begin the next epoch, and report that old state ever after.
    """
    if getattr(loader, "restart_on_stop_iteration", None) is not True:
        return iter(loader)
    loader.restart_on_stop_iteration = False
    try:
        return iter(loader)
    finally:
        loader.restart_on_stop_iteration = True


class Bookmarks:
    """The latest bookmark of this process, and the way of all ranks' into a checkpoint and back."""

    def __init__(self, world: Communicator) -> None:
        self._world = world
        self.own: Bookmark | None = None
        self.whole = True
        """Whether this process's loader has given all the rows of its pass."""

    def note(self, own: Bookmark | None, at: Position) -> None:
        self.own, self.whole = own, own is None or own.rows == at.rows

    def saved(self) -> list[Tree] | None:
        """One entry, or one for each rank with a loader of its own. All ranks make this call."""
        own, whole = self.own, self.whole
        matters = own is not None and (own.state is not None or not whole)
        entries = [[None if own is None else _packed(own), whole, matters]]
        if self._world.world_size > 1:
            entries = self._world.all_gather(entries[0])
        packed, wholes, matter = zip(*entries, strict=True)
        alike = all(wholes) and None not in packed
        return list(packed[:1] if alike else packed) if any(matter) else None

    def regroups(self, saved: list[Tree] | None, *, split: bool) -> bool:
        """Whether the data is now in another number of parts. It is known to be `split` by rank."""
        before = len(saved or [None])
        return before != self._world.world_size and (split or before > 1)

    def chosen(self, saved: list[Tree] | None) -> Bookmark | None:
        """This process's bookmark among those of a checkpoint."""
        entry = saved[self._world.rank % len(saved)] if saved else None
        return None if entry is None else _unpacked(entry)

    def restore(self, own: Bookmark | None, saved: list[Tree] | None) -> None:
        self.own, self.whole = own, len(saved or ()) < 2


def _packed(bookmark: Bookmark) -> Tree:
    """Checkpoints are read with NumPy, but a loader wants back the arrays of its own framework."""
    if bookmark.following is not None:
        bookmark = bookmark._replace(following=batch_digest(bookmark.following))
    leaves = flatten(bookmark.state)[0]
    names = [backend_of(x).name if is_array(x) else "numpy" for x in leaves]
    return {**bookmark._asdict(), "backends": {i: x for i, x in enumerate(names) if x != "numpy"}}


def _unpacked(entry: Tree) -> Bookmark:
    leaves, structure = flatten(entry["state"])
    for at, name in entry["backends"].items():
        leaves[at] = get_backend(name).asarray(leaves[at], device="cpu")
    fields = {name: entry.get(name) for name in Bookmark._fields}
    return Bookmark(**fields | {"state": structure.unflatten(leaves)})
