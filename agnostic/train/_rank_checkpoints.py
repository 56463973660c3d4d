"""The checkpoints of a run on several ranks."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from agnostic.backend._internal import is_array
from agnostic.distributed import Communicator
from agnostic.distributed._internal import from_first, together
from agnostic.train._checkpoints import Checkpoint, Checkpoints
from agnostic.tree import flatten
from agnostic.tree._internal import Tree


def checkpoints_for(communicator: Communicator, *arguments: Any) -> Checkpoints:
    """`Checkpoints(*arguments)`, which only rank 0 reads and writes."""
    if communicator.world_size == 1:
        return Checkpoints(*arguments)
    with together(communicator):
        return _FirstRanksCheckpoints(communicator, *arguments)


class _FirstRanksCheckpoints(Checkpoints):
    """The other ranks never touch the folder, so it need not be on a shared disk."""

    def __init__(self, communicator: Communicator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._communicator = communicator

    def latest(self) -> Checkpoint | None:
        def read() -> Any:
            found = Checkpoints.latest(self)
            return None if found is None else found.tree()

        with together(self._communicator):
            tree = read() if self._communicator.rank == 0 else None
        tree = _broadcast_in_place(self._communicator, tree)
        return None if tree is None else Checkpoint.of(tree, self.folder)

    def lock(self, until: ExitStack) -> None:
        from_first(self._communicator, partial(super().lock, until))

    def check_free(self) -> None:
        from_first(self._communicator, super().check_free)

    def save(self, checkpoint: Checkpoint) -> None:
        if self._communicator.rank == 0:
            super().save(checkpoint)


def _broadcast_in_place(world: Communicator, tree: Tree) -> Tree:
    """Rank 0's tree of NumPy arrays. They travel one by one, so no rank holds a second copy."""
    leaves, structure = flatten(tree)
    arrays = {at: x for at, x in enumerate(leaves) if is_array(x) and x.ndim and x.size}
    outline = [np.empty(0, x.dtype) if at in arrays else x for at, x in enumerate(leaves)]
    shapes = {at: x.shape for at, x in arrays.items()}
    tree, shapes = world.broadcast((structure.unflatten(outline), shapes))
    leaves, structure = flatten(tree)
    for at, shape in shapes.items():
        leaves[at] = arrays[at] if world.rank == 0 else np.empty(shape, leaves[at].dtype)
        world._broadcast(leaves[at].reshape(-1).view(np.uint8), 0)
    return structure.unflatten(leaves)
