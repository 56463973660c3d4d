"""`Optimizer`: the base of the stateful classes that `Rule.bind` returns, and the choice of one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from agnostic.backend import convert
from agnostic.errors import OptimError
from agnostic.optim._binding import Binding
from agnostic.optim._execution import Execution
from agnostic.optim._pure import needs_no_gradients
from agnostic.optim._rates import Route, as_number
from agnostic.optim._settings import unknown_setting
from agnostic.optim._subrule import Subrule
from agnostic.tree._internal import Tree

if TYPE_CHECKING:
    from agnostic.optim._rule import Rule

Value = TypeVar("Value")
Class = TypeVar("Class", bound=type)

OMITTED: Any = object()
_VIEWS: list[tuple[int, type, Callable[[Any, bool], object]]] = []


class Optimizer:
    """A rule bound to parameters, which it steps in place. `Rule.bind` makes one.

    The view of an inner rule, such as a `base_optimizer`, has the settings and state of that rule.
    Its `step`, `params`, `eval_params` and `execution` are those of the whole optimizer.
    """

    def __init__(self, subrule: Subrule, *, bare: bool = False) -> None:
        if not isinstance(subrule, Subrule):
            raise OptimError("Make an optimizer with rule.bind(params), which chooses its class.")
        self._subrule, self._binding, self._bare = subrule, subrule.binding, bare
        self._one_rate = len(Subrule(subrule.binding).cores()) == 1

    def step(self, grads: Tree = OMITTED, **inputs: Any) -> None:
        """Take one step. `grads` and `inputs` are as for `Rule.update`."""
        if grads is not None and grads is not OMITTED:
            self._binding.step(grads, inputs)
        elif needs_no_gradients(self._binding.rule):
            nothing = [None] * len(self._binding.tree.paths)
            self._binding.step_leaves(nothing, self._binding.agreed(inputs))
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
        return self._subrule.rule

    @property
    def lr(self) -> float | None:
        """The rate of the next step, or `None` if the rule has none.

        Set it to a number, which never recompiles if it was one before, or to a schedule. Of
        `Groups` it is the main rule's rate, which the groups without one of their own follow.
        """
        if self._one_rate and self._binding.rates:
            return self._binding.rates[0]
        return self._subrule.cores()[0].current_rate()

    @lr.setter
    def lr(self, lr: Any) -> None:
        if self._one_rate and self._binding.rates and type(lr) is float and 0 < lr < math.inf:
            self._binding.rates = [lr]
        else:
            self._subrule.set_rate(lr)
            self._refit()

    @property
    def execution(self) -> Execution:
        """``"fused"``, ``"compiled"`` or ``"plain"``, with the attributes `engine` and `reason`."""
        return self._binding.execution

    def _refit(self) -> None:
        """Take the class that fits now that a schedule may have come or gone."""
        self.__class__ = type(view(self._binding, self._subrule.route, self._bare))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            advice = "Reach a wrapped rule through base_optimizer, and any setting through config."
            raise unknown_setting(type(self), name, advice)
        object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        binding = self._binding
        with binding.lock:  # the arrays are read only after this call, so they must be copies
            whole = binding.rule, *convert((binding.params(), binding.state()), binding.backend)
        return _rebuilt, (*whole, binding._compile, self._subrule.route, self._bare)

    def __repr__(self) -> str:
        sizes, backend = self._subrule.sizes(), self._binding.backend
        return (
            f"<{type(self).__name__} {self.rule!r}: {sum(sizes):,} parameters in {len(sizes)} "
            f"{backend.name} array{'' if len(sizes) == 1 else 's'}, {self.execution}>"
        )


def view(binding: Binding, route: Route = (), bare: bool = False) -> Any:
    """The optimizer of the class that fits a rule in `binding`; if `bare`, its schedule aside."""
    subrule = Subrule(binding, route)
    classes = tuple([cls for _, cls, fits in _VIEWS if fits(subrule.rule, bare)])
    return _combined(classes)(subrule, bare=bare)


def view_of(fits: Callable[[Any, bool], object], rank: int) -> Callable[[Class], Class]:
    """Make a class a base of each optimizer for which `fits(rule, bare)`.

    The class of the highest `rank` comes first and gives the name, so a subclass outranks its base.
    """

    def offer(cls: Class) -> Class:
        _VIEWS.append((rank, cls, fits))
        _VIEWS.sort(key=lambda entry: -entry[0])
        return cls

    return offer


@functools.cache
def _combined(classes: tuple[type, ...]) -> type:
    """A class with no members of its own that derives from all of `classes`, named as the first."""
    return type(classes[0].__name__, classes, {"__doc__": classes[0].__doc__})


def _rebuilt(
    rule: Rule, params: Tree, state: Tree, compile: bool, route: Route, bare: bool
) -> Optimizer:
    binding = Binding(rule, params, compile=compile)
    binding.load_state(state)
    return view(binding, route, bare)


class Setting(property, Generic[Value]):
    """The next step's value of the setting `name`, or else `absent`. The rule checks new ones."""

    def __init__(self, name: str, doc: str, absent: Value | None = None) -> None:
        def read(opt: Optimizer) -> Any:
            return getattr(opt._subrule.current(), name, absent)

        def write(opt: Optimizer, value: Value) -> None:
            opt._subrule.replace(**{name: as_number(value)})

        super().__init__(read, write)
        self.__doc__ = doc
