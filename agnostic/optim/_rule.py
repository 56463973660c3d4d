"""`Rule`: an immutable recipe for an optimizer, and the private protocol that rules nest by."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from agnostic.backend._arrays import Array, Namespace
from agnostic.backend._stepper import Leaf, Slots
from agnostic.errors import OptimError
from agnostic.optim import _pure
from agnostic.optim._settings import settle, suggest
from agnostic.optim._step import Outcome, Step
from agnostic.tree._structure import Tree

if TYPE_CHECKING:
    from agnostic.optim._optimizer import Optimizer


@dataclasses.dataclass(frozen=True)
class Rule:
    """An optimizer's recipe. It holds settings and no state, and works on every backend.

    Its state is ``{"shared": {name: scalar}, "leaves": {path: {name: array}}}``. To write a rule
    of your own, subclass `ElementwiseRule`.
    """

    def __post_init__(self) -> None:
        settle(self)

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
        from agnostic.optim._binding import Binding
        from agnostic.optim._optimizer import view

        return view(Binding(self, params, donate=donate, compile=compile))

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings. A wrapper passes on those that are not its own."""
        known = [field.name for field in dataclasses.fields(self)]
        for name in settings:
            if name not in known:
                raise OptimError(
                    f"{type(self).__name__} has no setting {name!r}. {suggest(name, known)}"
                )
        return dataclasses.replace(self, **settings)

    # The rest is how rules and wrappers fit together. Arrays are wrapped, and parameters and
    # gradients are in the dtype that they are computed in: float32 for half precision.

    _elementwise: ClassVar[bool] = True
    """Whether this rule's own slots are scalars or shaped like the parameter. Only these fuse."""
    _compiles: ClassVar[bool] = True
    """False if a step reads values back, as a line search does."""
    _counts: ClassVar[bool] = True
    """Whether `_apply` may add to the step counts of the leaves."""

    def _period(self) -> int:
        """After how many steps all that this rule does by the step count repeats."""
        return math.lcm(*[part._period() for part in self._parts()])

    def _apply(self, step: Step, leaves: list[Leaf], shared: Slots) -> Outcome:
        """One step. Slots that it does not know are passed on as they are."""
        raise NotImplementedError

    def _init_leaf(self, xp: Namespace, path: str, p: Array) -> Slots:
        """The first state of one parameter."""
        raise NotImplementedError

    def _leaf_slots(self, path: str) -> tuple[str, ...]:
        """The names that `_init_leaf` gives."""
        raise NotImplementedError

    def _shared_slots(self) -> dict[str, int | float]:
        """The first shared state. Integers become int32 arrays."""
        raise NotImplementedError

    def _inputs(self) -> dict[str, Any]:
        """The keyword arguments that this rule's own step takes, with their defaults."""
        return {}

    def _evaluated(self, xp: Namespace, leaf: Leaf) -> Array:
        """What `eval_params` gives for one parameter."""
        return leaf.p

    def _parts(self) -> tuple[Rule, ...]:
        """The rules directly inside this one."""
        return ()

    def _with_parts(self, parts: tuple[Rule, ...]) -> Rule:
        """This rule around other parts, unchecked."""
        return self

    def _trains(self, path: str) -> bool:
        """False for a frozen parameter, which has no state and never reaches `_apply`."""
        return True

    def _kind(self, path: str) -> Hashable:
        """A label that is equal for paths that the rule treats alike."""
        return tuple([part._kind(path) for part in self._parts()])

    def _form(self) -> object:
        """A label that is equal for rules that send the same paths to their parts."""
        return type(self)

    def _check_paths(self, paths: list[str]) -> None:
        """Raise an `OptimError` if the rule cannot be meant for these parameters."""
        for part in self._parts():
            part._check_paths(paths)

    def _check_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Warn if the rule will treat some of its parameters in a way that users do not expect."""

    def _walk(self) -> list[Rule]:
        """This rule and all that are inside it, outermost first."""
        return [self, *[rule for part in self._parts() for rule in part._walk()]]
