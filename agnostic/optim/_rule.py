"""`Rule`: an immutable recipe for an optimizer, with its pure form and its bound form."""

from __future__ import annotations

import dataclasses
from typing import Any

from agnostic.optim import _pure
from agnostic.optim._base import BaseRule
from agnostic.optim._binding import Binding
from agnostic.optim._optimizer import Optimizer, view
from agnostic.tree._internal import Tree


@dataclasses.dataclass(frozen=True)
class Rule(BaseRule):
    """An optimizer's recipe. It holds settings and no state, and works on every backend.

    Its state is ``{"shared": {name: scalar}, "leaves": {path: {name: array}}}``. To write a rule
    of your own, subclass `ElementwiseRule`, or a class of `agnostic.extend`.
    """

    def init(self, params: Tree) -> Tree:
        """The state before the first step."""
        return _pure.init(self, params)

    def update(self, params: Tree, grads: Tree, state: Tree, **inputs: Any) -> tuple[Tree, Tree]:
        """The parameters and state after one step. The arguments are not changed.

        `grads` has the paths of `params`. A gradient of `None` leaves that parameter and its state
        alone. Some rules take keyword `inputs`, such as the `weight` of `Accumulate`.
        """
        return _pure.update(self, params, grads, state, inputs)

    def eval_params(self, params: Tree, state: Tree) -> Tree:
        """The parameters to evaluate: the average if the rule keeps one, else `params`."""
        return _pure.eval_params(self, params, state)

    def bind(self, params: Tree, *, donate: bool = False, compile: bool = True) -> Optimizer:
        """A stateful optimizer that steps a copy of `params` in place, by the fastest path.

        With `donate=True` it may take over the arrays of `params`, which must not be used again.
        With `compile=False` it runs the rule's calls one by one.
        """
        return view(Binding(self, params, donate=donate, compile=compile))
