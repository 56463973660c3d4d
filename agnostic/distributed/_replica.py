"""What one rank holds of an optimizer. A `Replica` holds all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from agnostic.backend import convert
from agnostic.backend._internal import Array, backend_of, is_array
from agnostic.distributed._communicator import Communicator
from agnostic.optim import Rule
from agnostic.optim._internal import Binding, view
from agnostic.tree import flatten, to_paths
from agnostic.tree._internal import Tree


class Replica:
    """All parameters and all state, stepped alike on every rank."""

    def __init__(self, rule: Rule, params: Tree, *, compile: bool) -> None:
        self._binding = Binding(rule, params, compile=compile)
        self.optimizer, self.tree = view(self._binding), self._binding.tree

    def params(self) -> Tree:
        return self._binding.params()

    def set_params(self, params: Tree) -> None:
        self._binding.set_params(params)

    def eval_params(self) -> Tree:
        return self.optimizer.eval_params

    def step(self, grads: Sequence[Array | None], inputs: dict[str, Any]) -> None:
        self._binding.step_leaves(grads, inputs)

    def state(self) -> Tree:
        """A copy of the whole state, laid out as `Rule.init` makes it."""
        return convert(self._binding.state(), self.tree.backend)

    def load_state(self, state: Tree) -> None:
        self._binding.load_state(state)


def first_ranks(communicator: Communicator, tree: Tree) -> Tree:
    """`tree` with the values that its arrays have on rank 0, each on its own device."""
    if communicator.world_size == 1:
        return tree
    arrays = {path: x for path, x in to_paths(tree).items() if is_array(x)}
    first, (leaves, structure) = communicator.broadcast(arrays), flatten(tree)
    for position, path in enumerate(structure.paths()):
        if path in arrays:
            backend = backend_of(x := leaves[position])
            leaves[position] = backend.asarray(first[path], device=backend.device_of(x))
    return structure.unflatten(leaves)
