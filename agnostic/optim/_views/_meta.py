"""The classes of rules that act through other rules: wrappers, and rules under a schedule."""

from __future__ import annotations

from typing import Any

from agnostic.backend._internal import Array
from agnostic.errors import OptimError
from agnostic.optim._optimizer import Optimizer, Setting, view, view_of
from agnostic.optim._rates import as_number, metric_followers, named_rates, observed
from agnostic.optim._settings import Check, require
from agnostic.optim._step import with_numbers
from agnostic.optim._subrule import Subrule
from agnostic.optim._wrappers._accumulate import Accumulate
from agnostic.optim._wrappers._averages import Follower, Lookahead
from agnostic.optim._wrappers._composite import Composite
from agnostic.optim._wrappers._groups import Groups
from agnostic.optim._wrappers._wrapper import Nest
from agnostic.tree._internal import Tree

_METRIC = Check("a number", lambda x: isinstance(x, (int, float)) and not isinstance(x, bool))
_SCHEDULE = Check("a schedule or a function of the step count", callable)


@view_of(lambda rule, bare: isinstance(rule, Nest), rank=2)
class MetaOptimizer(Optimizer):
    """The optimizer of a rule that acts through another."""

    @property
    def base_optimizer(self) -> Any:
        """A live view of the rule inside, on the same state.

        Of `Groups` it is the main rule, of `Composite` the first, and of a rule with a schedule
        that same rule, as the class that it has without one.
        """
        parts = self._subrule.parts()
        return view(self._binding, (parts[0] if parts else self._subrule).route, bare=not parts)

    def apply_meta_strategy(self) -> None:
        """Do now what the wrapper holds back for later.

        `Lookahead` moves the slow weights and restarts from them. `Average` makes its average the
        parameters. `Accumulate` steps with the gradients of an unfinished group, if there is one.
        The others do all their work within each step, so for them this changes nothing.
        """
        rule = self._subrule.rule
        if isinstance(rule, Follower):
            self._subrule.edit_leaves(rule._adopted)
        elif isinstance(rule, Accumulate) and self._subrule.numbers()[rule._name("micro_steps")]:
            nothing = [None] * len(self._binding.tree.paths)
            self._binding.step_leaves(nothing, {"weight": 0.0, "last": True})


@view_of(lambda rule, bare: isinstance(rule, Lookahead), rank=4)
class LookaheadOptimizer(MetaOptimizer):
    """The optimizer of `Lookahead`."""

    lookahead_alpha = Setting[float]("alpha", "How far the slow weights move to the fast ones.")
    lookahead_k = Setting[int]("k", "The slow weights move at each multiple of this many steps.")

    @property
    def slow_weights(self) -> dict[str, Array]:
        """The slow weights by path, valid until the next step."""
        return self._subrule.buffers(self._subrule.rule._name("slow"))


@view_of(lambda rule, bare: isinstance(rule, Groups), rank=4)
class GroupedOptimizer(MetaOptimizer):
    """The optimizer of `Groups`."""

    @property
    def groups(self) -> dict[Any, Any]:
        """A live view of each group that is not frozen, by its pattern or tuple of patterns."""
        patterns = self._subrule.rule._trained_patterns()
        return {
            key[0] if len(key) == 1 else key: view(self._binding, part.route)
            for key, part in zip(patterns, self._subrule.parts()[1:], strict=True)
        }


@view_of(lambda rule, bare: isinstance(rule, Composite), rank=4)
class CompositeOptimizer(MetaOptimizer):
    """The optimizer of `Composite`."""

    component_weights = Setting[tuple[float, ...]]("weights", "The weight of each update.")

    @property
    def components(self) -> tuple[Any, ...]:
        """A live view of each rule."""
        return tuple([view(self._binding, part.route) for part in self._subrule.parts()])

    def apply_composite_update(self, grads: Tree, **inputs: Any) -> None:
        """Step by the weighted sum of the components' updates, as `step` does."""
        self.step(grads, **inputs)


@view_of(lambda rule, bare: not bare and any(callable(x[2]) for x in named_rates(rule)), rank=3)
class ScheduledOptimizer(MetaOptimizer):
    """The optimizer of a rule that has a schedule for its rate, at any depth."""

    def _scheduled(self) -> list[Subrule]:
        cores = self._subrule.cores()
        return [core for core in cores if callable(core.lr)] or cores

    @property
    def scheduler(self) -> Any:
        """The schedule; the first, if groups or components have several."""
        return self._scheduled()[0].lr

    @scheduler.setter
    def scheduler(self, schedule: Any) -> None:
        require(type(self).__name__, "scheduler", schedule, _SCHEDULE)
        self._scheduled()[0].set_rate(schedule)

    @property
    def current_lr(self) -> float | None:
        """The rate that `scheduler` gives for the next step."""
        return self._scheduled()[0].current_rate()

    def update_lr(self, metric: Any = None) -> float | None:
        """Report a metric to every schedule that follows one, and return `current_lr`.

        Only `ReduceOnPlateau` needs this call: the others advance with each step by themselves.
        """
        subrule = self._subrule
        if metric is None:
            if metric_followers(subrule.rule):
                raise OptimError("This schedule follows a metric: call opt.update_lr(loss).")
            return self.current_lr
        metric = as_number(metric)
        require("update_lr", "metric", metric, _METRIC)
        if changes := observed(subrule.rule, subrule.numbers(), metric):
            subrule.edit(
                lambda ctx, leaves, shared: (leaves, with_numbers(ctx.xp, shared, changes))
            )
        return self.current_lr
