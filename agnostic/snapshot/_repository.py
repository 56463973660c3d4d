"""A folder of snapshots, one for each step of a run.

The folder holds no index and no lock. Each file carries its own step and metrics, appears by
one rename, and is removed only by a writer that has made a later step durable.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from agnostic.backend._internal import describe_array, host_array, is_array, is_whole
from agnostic.errors import SnapshotError
from agnostic.snapshot._faults import DamagedError, ReplacedError, reporting
from agnostic.snapshot._frozen import FrozenStore
from agnostic.snapshot._index import NOTE_KEY, StepIndex, file_name, list_steps, read_note
from agnostic.snapshot._io import (
    PathLike,
    PendingSave,
    reading,
    resolve,
    restore,
    settle,
    start_save,
    write_file,
)
from agnostic.snapshot._manifest import FROZEN_FOLDER
from agnostic.snapshot._ranks import World, exchange, telling, world_of_tree
from agnostic.snapshot._read import Reader
from agnostic.snapshot._restore import Restorer
from agnostic.snapshot._retention import NonFinite, Note, Policy, diverged, non_finite_leaves
from agnostic.snapshot._sharded import Sharing
from agnostic.snapshot._sweep import Sweeper
from agnostic.snapshot._write import FilePlan
from agnostic.tree._internal import Tree


class Repository:
    """The checkpoints of one run, in `folder`, which is made at the first save.

    A step stays if any rule keeps it: the `keep_last` latest, every multiple of `keep_every`, and
    the `keep_best` with the lowest (`mode="min"`) or highest value of `metric`. Without rules all
    steps stay, and the latest always does. Steps in which values have turned NaN or infinite never
    push out those from before.
    """

    def __init__(
        self,
        folder: PathLike,
        keep_last: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str = "loss",
        mode: str = "min",
    ) -> None:
        self.folder = resolve(folder)
        self._policy = Policy(keep_last, keep_every, keep_best, metric, mode)
        self._pending: PendingSave | None = None
        self._index = StepIndex(self.folder, self._policy)
        self._counted: Callable[[Iterable[NonFinite]], list[NonFinite]] = list
        """Picks the non-finite leaves that speak against a step. A training run knows better."""
        self._known: set[int] = set()
        """The steps to go back from: all but those that another writer has added since."""
        self._sweeper, self._frozen = Sweeper(self.folder), FrozenStore(self.folder / FROZEN_FOLDER)
        with suppress(SnapshotError):
            self._known.update(list_steps(self.folder))

    def __repr__(self) -> str:
        return f"Repository({str(self.folder)!r})"

    def path(self, step: int) -> Path:
        """The file that holds `step`, or would."""
        if not is_whole(step):
            raise SnapshotError(
                f"A step must be an integer, not {describe_array(step)}. Use int()."
            )
        if not 0 <= step < 2**63:
            raise SnapshotError("A step must be at least 0 and less than 2**63.")
        return self.folder / file_name(step)

    def save(
        self,
        step: int,
        tree: Tree,
        metrics: Mapping[str, Any] | None = None,
        *,
        background: bool = False,
    ) -> PendingSave | None:
        """Save `tree` as `step`, and then remove the earlier steps that no rule keeps.

        An earlier background save is waited for first, and its error raised here. Saving a step
        again replaces it. Saving one below the latest rolls the run back: it becomes the latest,
        and the higher ones stay until the run has passed them. If `tree` is sharded over several
        processes, each must make this call, and the metrics are those of rank 0.
        """
        return self._save(step, tree, metrics, background=background)

    def _save(
        self,
        step: int,
        tree: Tree,
        metrics: Mapping[str, Any] | None = None,
        *,
        background: bool = False,
        frozen: Collection[str] = (),
        world: World | None = None,
    ) -> PendingSave | None:
        """`save`. The tensors at the paths `frozen` lie in files that steps share while they can.

        With a `world`, all its ranks save together, and whatever is not sharded is rank 0's.
        """
        with telling(lambda: world or world_of_tree(tree)):
            path, values = self.path(step), _numbers(metrics)
            self.wait()
            if self._policy.keep_best and values and self._policy.metric not in values:
                self._warn_if_never_scored(values)

        def commit(plan: FilePlan, in_shards: list[NonFinite]) -> set[str]:
            index, leaves = self._index, self._counted([*non_finite_leaves(plan), *in_shards])
            index.refresh()
            index.remove_leftovers()
            note = Note.of(int(step), values, leaves, index.rewinds(int(step), self._known))
            write_file(path, plan, {NOTE_KEY: note.text()}, index.watch)
            self._known.add(note.step)
            return index.unswept([note.step, *self._prune(note.step)])

        sharing = Sharing(self._sweeper, self._frozen, set(frozen))
        self._pending = start_save(path, tree, commit, background, sharing, world)
        return self._pending

    def wait(self) -> None:
        """Wait for the background save, if there is one, and raise its error if it failed."""
        pending = self._pending
        if pending is not None:
            settle(pending.path)
            self._pending = None
            pending.wait()

    def steps(self) -> list[int]:
        """The steps that have a file, in rising order."""
        self._settle()
        return list_steps(self.folder)

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics that were saved with `step`."""
        path = self.path(step)
        settle(path)
        with reporting(f"read {path}"):
            note = read_note(path, step)
        return {} if note is None else note.metrics

    def best_step(self) -> int | None:
        """The step with the best finite value of the metric, or `None` if none has one.

        Steps in which values have turned NaN or infinite come after all others.
        """
        notes = self._notes()
        scores, suspect = filter(None, map(self._policy.score, notes.values())), diverged(notes)
        return min((step for _, step in sorted(scores)), key=suspect.__contains__, default=None)

    def load(self, step: int, backend: Any = None, **options: Any) -> Tree:
        """The tree of one step. The options are those of `ag.snapshot.load`."""
        restorer = Restorer(backend, **options)
        while True:
            with telling(lambda: restorer.world):
                path, steps = self.path(step), self.steps()
                if step not in steps:
                    latest = ", ".join(map(str, steps[-8:])) or "none"
                    raise SnapshotError(
                        f"{self.folder} has no step {step}. Its latest steps: {latest}."
                    )
            self._known.update(steps)
            with suppress(ReplacedError):
                return _load(path, restorer)

    def load_latest(
        self, backend: Any = None, *, finite: bool = False, **options: Any
    ) -> tuple[int, Tree]:
        """The latest step that is intact, and its tree. Each damaged one gives a `RuntimeWarning`.

        That is the highest, unless the run was wound back by saving a lower one.
        With `finite=True`, steps in which values have turned NaN or infinite are passed over too.
        The other options are those of `ag.snapshot.load`.
        """
        restorer = Restorer(backend, **options)
        with telling(lambda: restorer.world):
            passed = diverged(self._notes()) if finite else set()
        return self._load_latest(restorer, passed)

    def _load_latest(self, restorer: Restorer, passed: set[int]) -> tuple[int, Tree]:
        faults: dict[int, str] = {}
        while (step := self._latest({*faults, *passed}, restorer.world)) is not None:
            try:
                tree = _load(self.path(step), restorer)
            except DamagedError as error:
                faults[step] = str(error)
            except ReplacedError:
                continue
            else:
                for damaged, fault in faults.items():
                    message = f"Step {damaged} is damaged, so step {step} was loaded. {fault}"
                    warnings.warn(message, RuntimeWarning, stacklevel=3)
                return step, tree
        if faults:
            raise SnapshotError(f"No step in {self.folder} is intact. {faults[max(faults)]}")
        raise SnapshotError(f"{self.folder} has no steps. Check steps() before loading.")

    def _latest(self, passed: set[int], world: World | None) -> int | None:
        """The latest step but for those `passed`, as rank 0 sees the folder."""
        self._settle()
        with telling(lambda: world):
            steps = self._by_age() if world is None or world.rank == 0 else []
        left = [step for step in steps if step not in passed]
        self._known.update(left)
        return exchange(world, left[-1] if left else None)[0]

    def _settle(self) -> None:
        if (pending := self._pending) is not None:
            settle(pending.path)

    def _notes(self) -> dict[int, Note]:
        self._settle()
        return self._index.scan()

    def _by_age(self) -> list[int]:
        """The steps, the latest last. One without a note is taken to belong to the current run."""
        steps = self.steps()
        rewinds = {step: note.rewinds for step, note in self._notes().items()}
        current = max(rewinds.values(), default=0)
        return sorted(steps, key=lambda step: rewinds.get(step, current))

    def _prune(self, saved: int) -> list[int]:
        surplus = self._index.surplus(saved)
        for step in surplus:
            try:
                self._index.remove(step)
            except OSError as error:
                message = f"Step {saved} is saved, but step {step} cannot be removed: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return surplus

    def _warn_if_never_scored(self, given: dict[str, float]) -> None:
        metric = self._policy.metric
        self._index.refresh()
        if not self._index.scored:
            warnings.warn(
                f"keep_best ranks steps by {metric!r}, which no step has so far; this one has "
                f"{', '.join(map(repr, given))}. Name one of those with metric=.",
                RuntimeWarning,
                stacklevel=4,
            )


def _load(path: Path, restorer: Restorer) -> Tree:
    return restore(partial(_reading_step, path, restorer.world), restorer)


@contextmanager
def _reading_step(path: Path, world: World | None) -> Iterator[Reader]:
    try:
        with reading(path, path) as reader:
            if reader.header.version is None:
                raise DamagedError(
                    "It is an ordinary safetensors file, without checksums or a tree."
                )
            yield reader
    except SnapshotError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        if path.is_symlink():
            raise DamagedError(str(error)) from error.__cause__
        if world is not None and world.rank:
            raise SnapshotError(f"{error} Every rank must see the same folder.") from None
        raise ReplacedError(str(error)) from error.__cause__


def _numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise SnapshotError(f"metrics must be a dict of numbers, not {describe_array(metrics)}.")
    found = {}
    for name, value in (metrics or {}).items():
        if is_array(value) and math.prod(value.shape) == 1:
            value = host_array(value, None).item()
        if not isinstance(name, str) or not isinstance(value, (int, float)):
            raise SnapshotError(
                f"Each metric must be one real number under a name, but {name!r} is "
                f"{describe_array(value)}. Put anything else in the tree."
            )
        found[name] = float(value)
    return found
