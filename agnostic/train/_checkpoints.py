"""When checkpoints are written, what they hold, and whether one fits a run.

The layout is described in ``docs/checkpoints.md``. A change to it needs a new `VERSION`, and a
reader for the old one.
"""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, NamedTuple

from agnostic._internal import check_version
from agnostic.backend._internal import (
    describe_array,
    dtype_name,
    is_array,
    non_parameters,
    numpy_dtype,
)
from agnostic.distributed import Communicator
from agnostic.errors import DataError, SnapshotError
from agnostic.optim._internal import whole_number
from agnostic.snapshot import Repository
from agnostic.snapshot._internal import FolderLock, Restorer, make_folder
from agnostic.train._divergence import Suspicion, diverged_steps
from agnostic.train._frozen import HasState, ModelArrays
from agnostic.train._history import LINES_FILE, HistoryStore
from agnostic.train._metrics import Position, Record, Totals
from agnostic.train._renderers import JsonRenderer
from agnostic.train._source import Fingerprint
from agnostic.train._train_step import TrainState
from agnostic.tree import flatten, to_paths
from agnostic.tree._internal import Tree, describe, describe_mismatch

FORMAT, VERSION = "agnostic.train", 3
KEEP_LAST = 3


class Checkpoint(NamedTuple):
    """A run, between two steps."""

    state: TrainState
    position: Position
    settings: dict[str, Any]
    """Plain values that a resumed run must share, such as the seed."""
    extras: dict[str, Tree]
    """The state of callbacks and of whatever else takes part, by name."""
    metadata: Tree
    """Whatever the owner of the run wants to find again."""
    fingerprints: list[Fingerprint]
    """Of the data of each level."""
    loaders: list[Tree] | None = None
    """The bookmark of each rank's loader, or one for all, if `position` does not say as much."""

    def without_arrays(self) -> Checkpoint:
        return self._replace(state=TrainState(None, None, None))

    def tree(self, history: str | dict[str, Any] | None = None) -> Tree:
        """`history` is the entry from a `HistoryStore`. If that is text, this is version 1."""
        position = self.position
        history = json.dumps(position.history) if history is None else history
        counters = {f.name: getattr(position, f.name) for f in fields(position) if f.type == "int"}
        return {
            "format": FORMAT,
            "version": 3 if self.loaders else 1 if isinstance(history, str) else 2,
            "params": self.state.params,
            "buffers": self.state.buffers,
            "optimizer": self.state.opt_state,
            "position": counters,
            # As text, so that a metric that is NaN does not make the model look diverged.
            "totals": json.dumps([vars(totals) for totals in position.totals]),
            "history": history,
            "settings": self.settings,
            "fingerprints": self.fingerprints,
            "extras": self.extras,
            "metadata": self.metadata,
            **({"loaders": self.loaders} if self.loaders else {}),
        }

    @classmethod
    def of(
        cls, tree: Tree, where: object, read: Callable[[Any], list[Record]] = json.loads
    ) -> Checkpoint:
        """The inverse of `tree`."""
        if not isinstance(tree, dict) or str(tree.get("format")) != FORMAT:
            raise SnapshotError(
                f"{where} is not a checkpoint of a training run. Use another folder."
            )
        check_version(str(where), tree.get("version"), VERSION, SnapshotError)
        try:
            totals = [Totals(**entry) for entry in json.loads(tree["totals"])]
            history = read(tree["history"])
            return cls(
                TrainState(tree["params"], tree["buffers"], tree["optimizer"]),
                Position(**tree["position"], totals=totals, history=history),
                dict(tree["settings"]),
                dict(tree["extras"]),
                tree["metadata"],
                [dict(entry) for entry in tree.get("fingerprints", ())],
                tree.get("loaders"),
            )
        except (LookupError, TypeError, ValueError) as error:
            raise SnapshotError(
                f"{where} lacks part of a checkpoint ({error!r}). Remove it to resume from the "
                "one before."
            ) from error


class Checkpoints:
    """The checkpoints of one run, in a folder or a `Repository`."""

    def __init__(
        self, directory: Any, every_steps: int | None = None, every_epochs: int | None = 1
    ) -> None:
        if not isinstance(directory, (str, os.PathLike, Repository)):
            raise DataError(
                f"directory must be a path or an ag.snapshot.Repository, not {directory!r}."
            )
        if not isinstance(directory, Repository):
            directory = Repository(directory, KEEP_LAST)
        self.repository: Repository = directory
        self.folder = self.repository.folder
        self.every_steps, self.every_epochs = (
            None if every is None else whole_number(f"save_every_{unit}", every, least=1)
            for unit, every in (("steps", every_steps), ("epochs", every_epochs))
        )
        self.history_file = JsonRenderer(self.folder / LINES_FILE)
        self.ours = False
        """Whether the run in the folder is the one in memory."""
        self._index, self._arrivals, self._overtaken = self.repository._index, 0, False
        self._history, self._suspicion = HistoryStore(self.folder, self._index.watch), Suspicion()
        self._arrays: ModelArrays | None = None

    def follow(self, model: HasState) -> None:
        """Take note of the model whose checkpoints these are."""
        self._arrays = ModelArrays(model)

    def lock(self, until: ExitStack) -> None:
        """Make sure that saving will work, and keep other runs out `until` that is closed."""
        index = self._index
        try:
            make_folder(self.folder)
            if not os.access(self.folder, os.W_OK | os.X_OK):
                raise PermissionError("it is not writable")
            with index.watch.own_change():
                until.callback(self._release, FolderLock(self.folder))
        except BlockingIOError:
            raise SnapshotError(
                f"Another run is training in {self.folder}. Wait for it to end, or give each run "
                "a folder of its own."
            ) from None
        except OSError as error:
            raise SnapshotError(f"Cannot keep checkpoints in {self.folder}: {error}") from error
        self.repository._counted = self._suspicion
        if self.ours:
            index.refresh()
            self._overtaken = index.arrivals != self._arrivals
            self.ours = not self._overtaken

    def _release(self, lock: FolderLock) -> None:
        self.repository._counted, self._arrivals = list, self._index.arrivals
        with self._index.watch.own_change():
            lock.release()

    def latest(self) -> Checkpoint | None:
        """The latest checkpoint that is intact and has not diverged.

        Its arrays are NumPy's, but for those that are sharded in the model, which lie as they do
        there, and for frozen ones that the model has already, which are the model's own.
        """
        if not self.repository.steps():
            return None
        step, tree = self._read(diverged_steps(self.repository))
        found = self._resumed(step, tree)
        self._suspicion.start_from(tree)
        return found

    def _read(self, passed: set[int], world: Communicator | None = None) -> tuple[int, Tree]:
        arrays = self._arrays
        place, keep = (arrays.placer(), arrays.keeper()) if arrays else (None, None)
        return self.repository._load_latest(Restorer(place=place, keep=keep, world=world), passed)

    def _resumed(self, step: int, tree: Tree) -> Checkpoint:
        if step != self.repository.steps()[-1]:
            message = (
                f"Resuming from step {step}: the later ones have diverged or are damaged, or the "
                "run was rolled back."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        if self._overtaken and not self.ours:
            message = (
                f"Another run has saved in {self.folder} since this learner's last fit. Resuming "
                f"from that run's step {step}, in place of the model in memory."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        return Checkpoint.of(tree, self.repository.path(step), self._history.read)

    def check_free(self) -> None:
        """Make sure that saving the run in memory will replace no other."""
        if not self.ours and (steps := self.repository.steps()):
            whose = ", which was saved since this learner's last fit" * self._overtaken
            raise SnapshotError(
                f"{self.folder} holds a run already, at step {steps[-1]}{whose}. Resume it "
                "(resume=True), or choose another folder, or delete this one."
            )

    def save(self, checkpoint: Checkpoint) -> None:
        """Start writing in the background. The arrays are copied before this returns."""
        self.repository.wait()
        self._write(checkpoint, self._history_entry(checkpoint))

    def _history_entry(self, checkpoint: Checkpoint) -> str | dict[str, Any]:
        return self._history.entry(checkpoint.position.history, lambda: _bytes_of(checkpoint.state))

    def _write(
        self,
        checkpoint: Checkpoint,
        history: str | dict[str, Any],
        world: Communicator | None = None,
    ) -> None:
        position = checkpoint.position
        ended = position.history[-1] if position.at_record else {}
        metrics = {name: x for name, x in ended.items() if math.isfinite(x)}
        # The guard keeps a diverged model finite, so the repository has to be told of it. One
        # skipped step proves little, unless the next save is too near for that to matter.
        if position.skipped_in_a_row > (0 if self.every_steps == 1 else 1):
            metrics["loss"] = math.nan
        arguments = position.step, checkpoint.tree(history), metrics
        frozen = self._arrays.frozen(checkpoint.extras) if self._arrays else []
        if frozen or world:
            self.repository._save(*arguments, background=True, frozen=frozen, world=world)
        else:
            self.repository.save(*arguments, background=True)
        self.ours = True


def _bytes_of(tree: Tree) -> int:
    arrays = filter(is_array, flatten(tree)[0])
    return sum(math.prod(x.shape) * numpy_dtype(dtype_name(x.dtype)).itemsize for x in arrays)


def check_settings(saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Refuse to resume a run under other settings."""
    before, now = to_paths(saved), to_paths(given)
    changed = [path for path in {**before, **now} if before.get(path) != now.get(path)]
    if changed:
        listed = "; ".join(
            f"{path} was {before.get(path)!r} and is now {now.get(path)!r}" for path in changed[:8]
        )
        raise DataError(
            f"The run cannot resume with other settings: {listed}. Use those that it started with, "
            "or start a new run, in another folder."
        )


def like(template: Tree, saved: Tree, what: str) -> Tree:
    """The saved arrays in the containers of `template`, if paths, shapes and dtypes agree."""
    (leaves, structure), found = flatten(template), to_paths(saved)
    paths = structure.paths()
    for at in non_parameters(leaves, structure):  # a file cannot hold an activation function
        if found.get(paths[at]) is None and not is_array(leaves[at]):
            found[paths[at]] = leaves[at]
    wanted, got = (
        {path: x for path, x in pairs if x is not None}
        for pairs in (zip(paths, leaves, strict=True), found.items())
    )
    faults = [mismatch] if (mismatch := describe_mismatch(wanted, got)) else []
    faults += [
        f"{describe(path)} is {describe_array(x)} in this model and "
        f"{describe_array(got[path])} as saved"
        for path, x in wanted.items()
        if path in got and _kind(x) != _kind(got[path])
    ]
    if faults:
        raise DataError(
            f"The saved {what} are those of another model: {'; '.join(faults[:8])}. Use the model "
            "that they were trained with, or start a new run, in another folder."
        )
    return structure.unflatten([got.get(path) for path in paths])


def _kind(x: Any) -> Any:
    return (tuple(x.shape), dtype_name(x.dtype)) if is_array(x) else None
