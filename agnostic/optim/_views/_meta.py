"""The classes of rules that act through other rules: wrappers, and rules under a schedule."""

from __future__ import annotations

from typing import Any

from agnostic.backend._arrays import Array
from agnostic.backend._stepper import Leaf, Slots
from agnostic.errors import OptimError
from agnostic.optim._optimizer import Optimizer, view
from agnostic.optim._schedule import Schedule
from agnostic.optim._settings import Check, require
from agnostic.optim._step import Outcome, Step, scalar_beside
from agnostic.optim._views._place import Place
from agnostic.optim._views._rate import current_rate, lr_of, number, set_rate
from agnostic.optim._views._setting import Setting
from agnostic.optim._wrappers._accumulate import Accumulate
from agnostic.optim._wrappers._averages import Follower
from agnostic.tree._structure import Tree

_METRIC = Check("a number", lambda x: isinstance(x, (int, float)) and not isinstance(x, bool))
_SCHEDULE = Check("a schedule or a function of the step count", callable)


class MetaOptimizer(Optimizer):
    """The optimizer of a rule that acts through another."""

    @property
    def base_optimizer(self) -> Any:
        """A live view of the rule inside, on the same state.

        Of `Groups` it is the main rule, of `Composite` the first, and of a rule with a schedule
        that same rule, as the class that it has without one.
        """
        parts = self._place.parts()
        return view(self._binding, (parts[0] if parts else self._place).route, bare=not parts)

    def apply_meta_strategy(self) -> None:
        """Do now what the wrapper holds back for later.

        `Lookahead` moves the slow weights and restarts from them. `Average` makes its average the
        parameters. `Accumulate` steps with the gradients of an unfinished group, if there is one.
        The others do all their work within each step, so for them this changes nothing.
        """
        rule = self._place.rule
        if isinstance(rule, Follower):
            self._place.edit_leaves(rule._adopted)
        elif isinstance(rule, Accumulate) and self._place.numbers()[rule._name("micro_steps")]:
            nothing = [None] * len(self._binding.tree.paths)
            self._binding.step_leaves(nothing, {"weight": 0.0, "last": True})


class LookaheadOptimizer(MetaOptimizer):
    """The optimizer of `Lookahead`."""

    lookahead_alpha = Setting[float]("alpha", "How far the slow weights move to the fast ones.")
    lookahead_k = Setting[int]("k", "The slow weights move at each multiple of this many steps.")

    @property
    def slow_weights(self) -> dict[str, Array]:
        """The slow weights by path, valid until the next step."""
        return self._place.buffers(self._place.rule._name("slow"))


class GroupedOptimizer(MetaOptimizer):
    """The optimizer of `Groups`."""

    @property
    def groups(self) -> dict[Any, Any]:
        """A live view of each group that is not frozen, by its pattern or tuple of patterns."""
        patterns = self._place.rule._trained_patterns()
        return {
            key[0] if len(key) == 1 else key: view(self._binding, part.route)
            for key, part in zip(patterns, self._place.parts()[1:], strict=True)
        }


class CompositeOptimizer(MetaOptimizer):
    """The optimizer of `Composite`."""

    component_weights = Setting[tuple[float, ...]]("weights", "The weight of each update.")

    @property
    def components(self) -> tuple[Any, ...]:
        """A live view of each rule."""
        return tuple([view(self._binding, part.route) for part in self._place.parts()])

    def apply_composite_update(self, grads: Tree, **inputs: Any) -> None:
        """Step by the weighted sum of the components' updates, as `step` does."""
        self.step(grads, **inputs)


class ScheduledOptimizer(MetaOptimizer):
    """The optimizer of a rule that has a schedule for its rate, at any depth."""

    def _scheduled(self) -> list[Place]:
        cores = self._place.cores()
        return [core for core in cores if callable(lr_of(core))] or cores

    @property
    def scheduler(self) -> Any:
        """The schedule; the first, if groups or components have several."""
        return lr_of(self._scheduled()[0])

    @scheduler.setter
    def scheduler(self, schedule: Any) -> None:
        require(type(self).__name__, "scheduler", schedule, _SCHEDULE)
        set_rate(self._scheduled()[0], schedule)

    @property
    def current_lr(self) -> float | None:
        """The rate that `scheduler` gives for the next step."""
        return current_rate(self._scheduled()[0])

    def update_lr(self, metric: Any = None) -> float | None:
        """Report a metric to every schedule that follows one, and return `current_lr`.

        Only `ReduceOnPlateau` needs this call: the others advance with each step by themselves.
        """
        cores = [core for core in self._scheduled() if isinstance(lr_of(core), Schedule)]
        if metric is None:
            if any(lr_of(core)._slots() for core in cores):
                raise OptimError("This schedule follows a metric: call opt.update_lr(loss).")
            return self.current_lr
        metric = number(metric)
        require("update_lr", "metric", metric, _METRIC)
        changes = {
            core.prefixes()[1] + name: value
            for core in cores
            for name, value in lr_of(core)._observe(core.numbers(), metric).items()
        }

        def observed(step: Step, leaves: list[Leaf], shared: Slots) -> Outcome:
            return leaves, {
                name: scalar_beside(step.xp, shared[name], value, shared[name].dtype)
                for name, value in changes.items()
            }

        if changes:
            Place(self._binding).edit(observed)
        return self.current_lr
