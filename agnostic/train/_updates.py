"""Two ways to apply gradients: the bound optimizer in place, or the rule as a compiled function."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from agnostic.backend._arrays import Array
from agnostic.optim._binding import Binding
from agnostic.optim._execution import Execution
from agnostic.optim._parameters import Parameters
from agnostic.optim._state import split_state, state_tree
from agnostic.train._fallback import Fallback
from agnostic.train._passes import PerStep, Setup
from agnostic.train._step_optimizer import updated
from agnostic.train._steps import TrainStep, mean_of
from agnostic.tree._structure import Tree
from agnostic.tree._structure import map as tree_map

Sets = Sequence[Sequence[Array | None]]


class BoundUpdate:
    """The fused step, which writes into the parameters and so never copies them."""

    def __init__(self, setup: Setup, params: Tree, state: Tree) -> None:
        self._backend = backend = setup.place.backend
        plain = tree_map(backend.unwrap, params)
        self._binding = Binding(setup.rule, plain, donate=True, compile=setup.compile)
        if state is not None:
            self.load_state(state)
        self._mean = setup.compiled(mean_of)

    @property
    def execution(self) -> Execution:
        return self._binding.execution

    def apply(self, step: TrainStep, sets: Sets, inputs: dict[str, Any]) -> None:
        grads = sets[0] if len(sets) == 1 else self._mean(sets)
        unwrap = self._backend.unwrap
        self._binding.step_leaves([None if g is None else unwrap(g) for g in grads], inputs)

    def without_state(self) -> AbstractContextManager[None]:
        # The other paths hold two states during a step anyway, and would compile again.
        return self._binding.without_state() if self.execution == "fused" else nullcontext()

    def load(self, params: Tree, state: Tree) -> None:
        """Take over these arrays."""
        self._binding.take_over(tree_map(self._backend.unwrap, params), state)

    def load_state(self, state: Tree) -> None:
        self._binding.load_state(state)

    def set_params(self, params: Tree) -> None:
        self._binding.set_params(tree_map(self._backend.unwrap, params))

    def params(self) -> Tree:
        return self._binding.params()

    def state(self) -> Tree:
        return self._binding.state()

    def shared_slot(self, name: str) -> Array:
        return self._binding.shared_slot(name)


class PureUpdate:
    """The step's own `optimize`, compiled together with the rule."""

    _state: Tree

    def __init__(self, setup: Setup, params: Tree, state: Tree) -> None:
        self._setup, self._params = setup, params
        self.load_state(state)
        self._updated = PerStep(setup, partial(updated, setup), Fallback())
        self.execution = compiled_execution(setup, "the step has an optimize of its own")

    def apply(self, step: TrainStep, sets: Sets, inputs: dict[str, Any]) -> None:
        self._params, self._state = self._updated[step](self._params, self._state, sets, inputs)

    def load(self, params: Tree, state: Tree) -> None:
        """Take over these arrays."""
        self._params, self._state = params, first_state(self._setup, params, state)

    def load_state(self, state: Tree) -> None:
        self.load(self._params, state)

    def set_params(self, params: Tree) -> None:
        self._params = params

    def params(self) -> Tree:
        return self._params

    def state(self) -> Tree:
        return self._state

    def shared_slot(self, name: str) -> Array:
        return self._state["shared"][name]


def first_state(setup: Setup, params: Tree, saved: Tree) -> Tree:
    """The state for the pure form of the rule: a new one, or `saved`, which is known to fit."""
    if saved is None:
        return setup.rule.init(params)
    tree = Parameters(setup.rule, params)
    ordered = state_tree(tree, *split_state(setup.rule, tree, saved), lambda x: x)
    return setup.place.put(ordered, "the state")


def compiled_execution(setup: Setup, reason: str) -> Execution:
    """How the optimizer runs when it is not the bound one."""
    execution = Execution("compiled" if setup.compile else "plain")
    execution.engine, execution.reason = setup.place.backend.name, reason
    return execution
