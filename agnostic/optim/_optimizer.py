"""`Optimizer`: the base of the stateful classes that `Rule.bind` returns."""

from __future__ import annotations

import math
from typing import Any

from agnostic.backend._convert import convert
from agnostic.errors import OptimError
from agnostic.optim._binding import Binding
from agnostic.optim._execution import Execution
from agnostic.optim._pure import needs_no_gradients
from agnostic.optim._rule import Rule
from agnostic.optim._settings import unknown_setting
from agnostic.optim._views._place import Place
from agnostic.optim._views._rate import current_rate, set_rate
from agnostic.tree._structure import Tree

_OMITTED: Any = object()


class Optimizer:
    """A rule bound to parameters, which it steps in place. `Rule.bind` makes one.

    The view of an inner rule, such as a `base_optimizer`, has the settings and state of that rule.
    Its `step`, `params`, `eval_params` and `execution` are those of the whole optimizer.
    """

    def __init__(self, place: Place, *, bare: bool = False) -> None:
        if not isinstance(place, Place):
            raise OptimError("Make an optimizer with rule.bind(params), which chooses its class.")
        self._place, self._binding, self._bare = place, place.binding, bare
        self._one_rate = len(Place(place.binding).cores()) == 1

    def step(self, grads: Tree = _OMITTED, **inputs: Any) -> None:
        """Take one step. `grads` and `inputs` are as for `Rule.update`."""
        if grads is not None and grads is not _OMITTED:
            self._binding.step(grads, inputs)
        elif needs_no_gradients(self._binding.rule):
            self._binding.step_leaves([None] * len(self._binding.tree.paths), inputs)
        elif grads is None:
            self._binding.step(grads, inputs)
        else:
            raise OptimError(
                f"A step of {type(self._binding.rule).__name__} needs gradients: opt.step(grads). "
                "Only second-order rules take the loss function instead."
            )

    @property
    def params(self) -> Tree:
        """The parameters, valid until the next step. Setting them copies, and keeps the state."""
        return self._binding.params()

    @params.setter
    def params(self, params: Tree) -> None:
        self._binding.set_params(params)

    @property
    def eval_params(self) -> Tree:
        """The parameters to evaluate: the average if the rule keeps one, else `params`."""
        with self._binding.lock:
            return self._binding.rule.eval_params(self.params, self._binding.state())

    @property
    def rule(self) -> Rule:
        """The rule, with the settings that are in force."""
        return self._place.rule

    @property
    def lr(self) -> float | None:
        """The rate of the next step, or `None` if the rule has none.

        Set it to a number, which never recompiles if it was one before, or to a schedule. Of
        `Groups` it is the main rule's rate, which the groups without one of their own follow.
        """
        if self._one_rate and self._binding.rates:
            return self._binding.rates[0]
        return current_rate(self._place.cores()[0])

    @lr.setter
    def lr(self, lr: Any) -> None:
        if self._one_rate and self._binding.rates and type(lr) is float and 0 < lr < math.inf:
            self._binding.rates = [lr]
        else:
            set_rate(self._place, lr)
            self._refit()

    @property
    def execution(self) -> Execution:
        """``"fused"``, ``"compiled"`` or ``"plain"``, with the attributes `engine` and `reason`."""
        return self._binding.execution

    def _refit(self) -> None:
        """Take the class that fits now that a schedule may have come or gone."""
        self.__class__ = type(view(self._binding, self._place.route, self._bare))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            advice = "Reach a wrapped rule through base_optimizer, and any setting through config."
            raise unknown_setting(type(self), name, advice)
        object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        binding = self._binding
        with binding.lock:  # the arrays are read only after this call, so they must be copies
            whole = binding.rule, *convert((binding.params(), binding.state()), binding.backend)
        return _rebuilt, (*whole, binding._compile, self._place.route, self._bare)

    def __repr__(self) -> str:
        sizes, backend = self._place.sizes(), self._binding.backend
        return (
            f"<{type(self).__name__} {self.rule!r}: {sum(sizes):,} parameters in {len(sizes)} "
            f"{backend.name} array{'' if len(sizes) == 1 else 's'}, {self.execution}>"
        )


def view(binding: Binding, route: tuple[int, ...] = (), bare: bool = False) -> Any:
    """The optimizer of the class that fits a rule in `binding`; if `bare`, its schedule aside."""
    from agnostic.optim._views._classes import class_for

    place = Place(binding, route)
    return class_for(place.rule, bare)(place, bare=bare)


def _rebuilt(
    rule: Rule, params: Tree, state: Tree, compile: bool, route: tuple[int, ...], bare: bool
) -> Optimizer:
    binding = Binding(rule, params, compile=compile)
    binding.load_state(state)
    return view(binding, route, bare)
