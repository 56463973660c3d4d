"""How the processes of a job agree on the outcome of a save or a load.

The caller's thread uses collective calls. The thread of a background save must not, as they could
interleave with those of training, so the ranks end a save through files in its folder.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from agnostic.backend._internal import backend_of, is_sharded
from agnostic.errors import AgnosticError, BackendError, SnapshotError
from agnostic.snapshot._atomic import FolderLock, is_locked, revalidate
from agnostic.snapshot._faults import DamagedError, ReplacedError, check_tree
from agnostic.tree import flatten
from agnostic.tree._internal import Tree

Report = dict[str, Any]
"""JSON data, with a message under ``"fault"`` if something has failed."""

_TIMEOUT = 600.0
_KINDS = (SnapshotError, ReplacedError, DamagedError)
"""Where ranks fail in different ways, all raise the first of these that occurred."""


class World(Protocol):
    """What is needed of a `Communicator`, which is itself built on snapshots."""

    rank: int
    world_size: int
    timeout: float | None

    def all_gather(self, tree: Tree) -> list[Tree]: ...
    def broadcast(self, tree: Tree = None, root: int = 0) -> Tree: ...


def several(world: World | None) -> World | None:
    return world if world is not None and world.world_size > 1 else None


def world_of(arrays: Iterable[Any]) -> World | None:
    """The job, if any of these sharded arrays spans several processes."""
    return next(filter(None, (backend_of(x)._communicator(x) for x in arrays)), None)


def world_of_tree(tree: Tree) -> World | None:
    """`world_of` for any tree, even one that cannot be saved."""
    sharded = []
    with suppress(AgnosticError):
        check_tree(tree)
        for leaf in flatten(tree)[0]:
            with suppress(BackendError):
                sharded += [leaf] if is_sharded(leaf) else []
    return world_of(sharded)


def exchange(world: World | None, value: Tree = None, fault: Exception | None = None) -> list[Tree]:
    """Every rank's `value`, or the error of a rank that has failed while `telling`."""
    if world is None:
        return [value]
    kind = _KINDS.index(type(fault)) if type(fault) in _KINDS else 0
    found = world.all_gather((value, None if fault is None else (kind, describe_fault(fault))))
    faults = [(x[0], rank, x[1]) for rank, (_, x) in enumerate(found) if x is not None]
    if faults and (fault is None or min(faults)[0] < kind):
        kind, rank, message = min(faults)
        raise _KINDS[kind](f"On rank {rank}: {message}")
    return [value for value, _ in found]


@contextmanager
def telling(find_world: Callable[[], World | None]) -> Iterator[None]:
    """A block whose error also reaches the other ranks, at their next `exchange`."""
    try:
        yield
    except Exception as error:
        with suppress(BackendError):  # a rank that is gone cannot be told
            exchange(several(find_world()), fault=error)
        raise


def describe_fault(error: BaseException) -> str:
    return str(error) if isinstance(error, AgnosticError) else f"{type(error).__name__}: {error}"


def polling(world: World | None, awaited: str, since: float) -> Iterator[None]:
    """Yields again and again, and raises when the job's timeout has passed `since`."""
    timeout = (world and world.timeout) or _TIMEOUT
    while True:
        waited = time.monotonic() - since
        yield
        if waited > timeout:
            raise SnapshotError(
                f"{awaited} within {timeout:g} s. If it is only slow, raise "
                "AGNOSTIC_DISTRIBUTED_TIMEOUT."
            )
        time.sleep(min(0.0005 + waited / 100, 0.1))


class StatusFiles:
    """A file for each rank, which it writes its report into, and keeps locked until it leaves.

    The lock ends with its process, so a rank that was killed is noticed at once. Where one machine
    does not see the locks of another, it is noticed by the timeout.
    """

    def __init__(self, folder: Path, token: str, world: World) -> None:
        self._folder, self._token, self._world = folder, token, world
        if world.rank and not _is_visible(self._path(0)):
            raise SnapshotError(
                f"Rank {world.rank} does not see what rank 0 has written in {folder}. Every rank "
                "must save to the same path or step, on a disk that all of them share."
            )
        self.sees_lock = is_locked(self._path(0))
        self.locks_show: list[bool] = []
        """For each rank, whether it and rank 0 see each other's locks."""
        self._reported: list[int] = []
        self.leave = FolderLock(folder, self._path(world.rank).name).release

    def submit(self, report: Report) -> Report:
        """Hand this rank's report to rank 0, and return the outcome that it announces."""
        self._write(report)
        return self._wait_for(0, time.monotonic())

    def collect(self) -> list[Report]:
        """On rank 0, the reports of the others."""
        since = time.monotonic()
        return [self._wait_for(rank, since) for rank in range(1, self._world.world_size)]

    def announce(self, outcome: Report) -> None:
        """On rank 0, say how it has ended, and wait until those that will read it have done so."""
        self._write(outcome)
        with suppress(SnapshotError):
            for _ in polling(self._world, "The ranks did not leave", time.monotonic()):
                if all(map(self._has_left, self._reported)):
                    return

    def _path(self, rank: int) -> Path:
        return self._folder / f"{self._token}-{rank}.status"

    def _write(self, report: Report) -> None:
        try:
            self._path(self._world.rank).write_text(json.dumps(report), encoding="utf-8")
        except OSError:
            self.leave()

    def _wait_for(self, rank: int, since: float) -> Report:
        for _ in polling(self._world, f"Rank {rank} did not finish in {self._folder}", since):
            has_left = self._has_left(rank)
            with suppress(OSError, ValueError):  # nothing is written yet, or not all
                report = json.loads(self._path(rank).read_bytes())
                self._reported.append(rank)
                return report
            if has_left:
                break
        return {"fault": f"Rank {rank} has ended, or cannot write to {self._folder}."}

    def _has_left(self, rank: int) -> bool:
        if self.locks_show[max(rank, self._world.rank)]:
            return not is_locked(self._path(rank))
        return not _is_visible(self._path(rank))


def _is_visible(path: Path) -> bool:
    for folder in reversed(path.parents[:3]):
        with suppress(OSError):
            revalidate(folder)
    return os.path.exists(path)
