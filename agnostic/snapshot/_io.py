"""Saving and loading one snapshot, at once or in a thread."""

import gc
import io
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from agnostic.backend._internal import describe_array
from agnostic.errors import BackendError, SnapshotError
from agnostic.snapshot._atomic import FolderWatch, atomic_write
from agnostic.snapshot._faults import ReplacedError, reporting
from agnostic.snapshot._manifest import shard_folder
from agnostic.snapshot._ranks import World, exchange, several, telling, world_of_tree
from agnostic.snapshot._read import Reader, open_file
from agnostic.snapshot._restore import Restorer
from agnostic.snapshot._retention import NonFinite
from agnostic.snapshot._sharded import Commit, ShardedSave, Sharing, facts_of
from agnostic.snapshot._sweep import Sweeper
from agnostic.snapshot._write import FilePlan, write
from agnostic.tree._internal import Tree


@contextmanager
def collector_paused() -> Iterator[None]:
    """No collections in the block. They would make its time grow faster than the tree."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_running: dict[Path, threading.Thread] = {}


class PendingSave:
    """A save in the background. The interpreter does not exit before it ends.

    If it fails and `wait` is never called, the error comes as a `RuntimeWarning`.
    """

    def __init__(self, path: Path, work: Callable[[], None]) -> None:
        self.path = path
        self._errors: list[BaseException] = []
        self._unreported = weakref.finalize(self, _warn, self._errors)
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="agnostic-save", daemon=False
        )
        _running[path] = self._thread
        self._thread.start()

    def done(self) -> bool:
        """Whether the save has ended, well or badly."""
        return not self._thread.is_alive()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the file is durable. Raises the save's error, or `TimeoutError`."""
        self._thread.join(timeout)
        if not self.done():
            raise TimeoutError(f"{self.path} is still being saved after {timeout} s.")
        self._unreported.detach()
        if self._errors:
            raise self._errors[0]

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            # A traceback would keep the copied tensors alive, and this handle with them.
            link: BaseException | None = error
            while link is not None:
                link.__traceback__, link = None, link.__cause__ or link.__context__
            self._errors.append(error)
        finally:
            if _running.get(self.path) is self._thread:
                del _running[self.path]


def settle(path: Path) -> None:
    """Wait for this process's save to `path`, so that saves and loads keep their order."""
    thread = _running.get(path)
    if thread is not None and thread.is_alive():
        thread.join()


def _warn(errors: list[BaseException]) -> None:
    if errors:
        warnings.warn(f"A background save failed. {errors[0]}", RuntimeWarning, stacklevel=1)


PathLike = str | os.PathLike[str]


@overload
def save(path: PathLike, tree: Tree, *, background: Literal[True]) -> PendingSave: ...
@overload
def save(path: PathLike, tree: Tree, *, background: bool = False) -> PendingSave | None: ...
def save(path: PathLike, tree: Tree, *, background: bool = False) -> PendingSave | None:
    """Write `tree` to one safetensors file, atomically and durably.

    If the save fails or is killed, a file that was at `path` stays as it was. With
    `background=True` the tensors are copied to the host and a `PendingSave` is returned at once;
    the caller may then change its arrays.

    Sharded arrays go into a file for each process, in the folder ``path + ".shards"``. If they
    span several processes, each of those must make this call.
    """
    with telling(partial(world_of_tree, tree)):
        target = resolve(path)

    def commit(plan: FilePlan, in_shards: list[NonFinite]) -> list[str]:
        write_file(target, plan, {})
        return [shard_folder(target).name]

    return start_save(target, tree, commit, background, Sharing(Sweeper(target.parent)))


def load(
    path: PathLike,
    backend: Any = None,
    *,
    device: str | None = None,
    dtype: Any = None,
    subtree: str | None = None,
    like: Tree = None,
) -> Tree:
    """The tree in a snapshot, with every tensor checked against its checksum.

    Tensors go to `backend` (NumPy by default) and `device`, and `dtype` casts the floating-point
    ones. `subtree` is the path of the only part to read. `like` is a template of that part: paths,
    shapes and dtypes must agree with it, and the result has its container classes and, by default,
    its backends, devices and shardings. If those span several processes, each must make this
    call. An ordinary safetensors file gives a dict of its tensors by name.
    """
    source, restorer = resolve(path), Restorer(backend, device, dtype, subtree, like)
    settle(source)
    while True:
        with suppress(ReplacedError):
            return restore(partial(reading, source, os.fspath(path)), restorer)


@contextmanager
def reading(path: Path, name: object) -> Iterator[Reader]:
    with reporting(f"load {name}"), open_file(path) as file, collector_paused():
        yield Reader(file, path)


def restore(opened: Callable[[], AbstractContextManager[Reader]], restorer: Restorer) -> Tree:
    """The tree of a file, on all the ranks that load together or on none."""
    with telling(lambda: restorer.world), opened() as reader:
        tree = restorer.restore(reader)
    seen = exchange(restorer.world, (reader.header.checksum, str(reader.path)))
    for rank, (checksum, path) in enumerate(seen):
        if checksum != seen[0][0]:
            raise SnapshotError(
                f"Cannot load {seen[0][1]} on rank 0 together with {path} on rank {rank}, which "
                "is a different snapshot. Every rank must load the same one."
            )
    return tree


def dumps(tree: Tree) -> bytes:
    """The bytes of the file that `save` would write."""
    file = io.BytesIO()
    write(file, FilePlan(tree), {})
    return file.getvalue()


def loads(data: bytes, backend: Any = None, **options: Any) -> Tree:
    """`load` from bytes."""
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise SnapshotError(f"Expected the bytes of a snapshot, but got {describe_array(data)}.")
    restorer = Restorer(backend, **options)
    with reporting("load these bytes"), collector_paused():
        return restorer.restore(Reader(io.BytesIO(data)))


def resolve(path: PathLike) -> Path:
    """`path` in a form that a later change of the working folder does not affect."""
    if not isinstance(path, (str, os.PathLike)):
        raise SnapshotError(f"Expected a path as first argument, but got {describe_array(path)}.")
    if "\0" in (name := os.fsdecode(path)) or not name:
        raise SnapshotError(f"Expected a path, but no file can have the name {name!r}.")
    return Path(os.path.realpath(os.path.expanduser(name)))


def start_save(
    path: Path,
    tree: Tree,
    commit: Commit,
    background: bool,
    sharing: Sharing,
    world: World | None = None,
) -> PendingSave | None:
    """Plan a save and finish it, now or in a thread. Rank 0 ends it with `commit`.

    Where `world` is given, the ranks need to agree only on the sharded arrays.
    """
    settle(path)
    with reporting(f"save {path}"), collector_paused():
        with telling(lambda: world or world_of_tree(tree)):
            plan = FilePlan(tree, sharded=True)
            plan.set_apart(sharing.frozen)
            job = several(world or plan.world)
            facts = {} if job is None else facts_of(tree, sharded_only=world is not None)
        shards = ShardedSave(path, plan, job, sharing) if plan.apart or job else None
        if shards is not None:
            shards.prepare(facts, copy=background)
        elif background:
            plan.detach()

    def work() -> None:
        with reporting(f"save {path}"):
            if shards is not None:
                shards.finish(commit)
            else:
                sharing.sweeper.sweep(commit(plan, []), path.name)

    if background:
        return PendingSave(path, work)
    with collector_paused():
        work()
    with suppress(BackendError):  # the save stands, even if a rank has died since
        exchange(job)  # rank 0 has now tidied the folder too
    return None


def write_file(
    path: Path, plan: FilePlan, metadata: Mapping[str, str], watch: FolderWatch | None = None
) -> None:
    with atomic_write(path, watch=watch) as file:
        write(file, plan, metadata)
