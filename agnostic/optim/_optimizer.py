"""`Optimizer`: the base of the stateful classes that `Rule.bind` returns."""

from __future__ import annotations

from typing import Any

from agnostic.backend._convert import convert
from agnostic.optim._binding import Binding
from agnostic.optim._execution import Execution
from agnostic.tree._structure import Tree


class Optimizer:
    """A rule bound to parameters, which it steps in place. `Rule.bind` makes one."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    def step(self, grads: Tree, **inputs: Any) -> None:
        """Take one step. `grads` and `inputs` are as for `Rule.update`."""
        self._binding.step(grads, inputs)

    @property
    def params(self) -> Tree:
        """The parameters, valid until the next step. Setting them copies, and keeps the state."""
        return self._binding.params()

    @params.setter
    def params(self, params: Tree) -> None:
        self._binding.set_params(params)

    @property
    def execution(self) -> Execution:
        """``"fused"``, ``"compiled"`` or ``"plain"``, with the attributes `engine` and `reason`."""
        return self._binding.execution

    def state_dict(self) -> Tree:
        """A copy of the state, laid out as `Rule.init` makes it."""
        return convert(self._binding.state(), self._binding.backend)

    def load_state_dict(self, state: Tree) -> None:
        """Go on from a copy of `state`, which may come from any backend."""
        self._binding.load_state(state)


def view(binding: Binding) -> Optimizer:
    """The optimizer of the class that fits the binding's rule."""
    return Optimizer(binding)
