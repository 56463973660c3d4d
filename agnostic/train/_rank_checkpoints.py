"""The checkpoints of a run on several ranks."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from agnostic.backend._internal import Array, backend_of, dtype_name, is_array, numpy_dtype
from agnostic.distributed import Communicator
from agnostic.distributed._internal import agree, from_first, together
from agnostic.train._checkpoints import Checkpoint, Checkpoints
from agnostic.train._divergence import diverged_steps
from agnostic.tree import flatten
from agnostic.tree._internal import Tree


def checkpoints_for(communicator: Communicator, *arguments: Any) -> Checkpoints:
    """`Checkpoints(*arguments)`, for this rank."""
    if communicator.world_size == 1:
        return Checkpoints(*arguments)
    with together(communicator):
        return _RanksCheckpoints(communicator, *arguments)


class _RanksCheckpoints(Checkpoints):
    """Rank 0 holds the lock, keeps the history and chooses the step to resume from.

    The others write and read their own shards. If the model has none they never touch the folder,
    so it need not be on a shared disk.
    """

    def __init__(self, communicator: Communicator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._world, self._first = communicator, communicator.rank == 0

    @property
    def _sharded(self) -> bool:
        return self._arrays is not None and self._arrays.sharded

    def lock(self, until: ExitStack) -> None:
        if self._sharded:
            agree(
                self._world,
                {},
                save_every_steps=self.every_steps,
                save_every_epochs=self.every_epochs,
            )
        from_first(self._world, partial(super().lock, until))

    def check_free(self) -> None:
        from_first(self._world, super().check_free)

    def latest(self) -> Checkpoint | None:
        if self._sharded:
            return self._latest_shards()
        with together(self._world):
            found = super().latest() if self._first else None
        keep = self._arrays.keeper() if self._arrays and not self._first else lambda _, x: x
        tree = _broadcast_in_place(self._world, found and found.tree(), keep)
        return found or (None if tree is None else Checkpoint.of(tree, self.folder))

    def _latest_shards(self) -> Checkpoint | None:
        world, repository = self._world, self.repository
        passed = from_first(
            world, lambda: sorted(diverged_steps(repository)) if repository.steps() else None
        )
        if passed is None:
            return None
        step, tree = self._read(set(passed), world)
        with together(world):
            if self._first:
                found = self._resumed(step, tree)
            else:
                found = Checkpoint.of(tree, repository.path(step), lambda _: [])
        self._suspicion.start_from(tree, world)
        history = world.broadcast(json.dumps(found.position.history))
        if not self._first:
            found.position.history = json.loads(history)
        return found

    def save(self, checkpoint: Checkpoint) -> None:
        if self._sharded:
            with together(self._world):
                self.repository.wait()
                history = self._history_entry(checkpoint) if self._first else ""
            self._write(checkpoint, history, self._world)
        elif self._first:
            super().save(checkpoint)


def _broadcast_in_place(
    world: Communicator, tree: Tree, keep: Callable[[str, Array], Array]
) -> Tree:
    """Rank 0's tree. Its arrays travel one by one, so no rank holds a second copy."""
    own, structure = flatten(tree)
    shapes = {at: tuple(x.shape) for at, x in enumerate(own) if is_array(x)}
    shapes = {at: shape for at, shape in shapes.items() if shape and 0 not in shape}
    outline = [
        np.empty(0, numpy_dtype(dtype_name(x.dtype))) if at in shapes else x
        for at, x in enumerate(own)
    ]
    tree, shapes = world.broadcast((structure.unflatten(outline), shapes))
    leaves, structure = flatten(tree)
    paths = structure.paths()
    for at, shape in shapes.items():
        if world.rank == 0:
            values = np.ascontiguousarray(backend_of(own[at]).to_host(own[at]))
        else:
            values = np.empty(shape, leaves[at].dtype)
        world._broadcast(values.reshape(-1).view(np.uint8), 0)
        leaves[at] = own[at] if world.rank == 0 else keep(paths[at], values)
    return structure.unflatten(leaves)
