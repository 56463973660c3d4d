"""Separating a tree's arrays, which an adapter sees, from everything else in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from agnostic.backend._arrays import Array, is_array
from agnostic.backend._registry import backend_of
from agnostic.errors import BackendError
from agnostic.tree._path import describe
from agnostic.tree._structure import Tree, flatten

if TYPE_CHECKING:
    from agnostic.backend._protocol import Backend

GAP = object()
"""Stands in a frame where an array was."""


class Split:
    """A tree split into its wrapped arrays and the frame that is left without them."""

    def __init__(self, backend: Backend, tree: Tree, what: str) -> None:
        self.leaves, self.structure = flatten(tree)
        self.frame = list(self.leaves)
        self.arrays: list[Array] = []
        self.wrapped = False
        for position, leaf in enumerate(self.leaves):
            if backend.owns(leaf):
                self.wrapped = self.wrapped or backend.is_wrapped(leaf)
                self.arrays.append(backend.wrap(leaf))
                self.frame[position] = GAP
            elif is_array(leaf) and not isinstance(leaf, np.generic):
                raise BackendError(
                    f"Expected {backend.name} arrays in {what}, but {self.path(position)} is a "
                    f"{backend_of(leaf).name} array. Use ag.convert(tree, {backend.name!r})."
                )

    def path(self, position: int) -> str:
        return describe(self.structure.paths()[position])

    def fill(self, arrays: Sequence[Array]) -> Tree:
        """The tree with `arrays` in place of its own."""
        source = iter(arrays)
        return self.structure.unflatten([next(source) if x is GAP else x for x in self.frame])

    def returned(self, backend: Backend, results: list[Array]) -> list[Array]:
        """Results are wrapped when these arguments were, so that nested calls stay portable."""
        return results if self.wrapped else list(map(backend.unwrap, results))

    def release(self) -> list[Array]:
        """Hand over the arrays, which a split that outlives the call must not keep alive."""
        arrays, self.leaves, self.arrays = self.arrays, [], []
        return arrays
