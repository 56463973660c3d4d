"""The optimizer as `TrainStep.optimize` sees it, inside the compiled step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agnostic.backend._internal import Array, Namespace, Slots, compute_dtype, is_array
from agnostic.errors import OptimError
from agnostic.optim import Rule, Schedule
from agnostic.optim._internal import (
    DEFAULT,
    RATE,
    Parameters,
    StepContext,
    map_rates,
    named_rates,
    rate_at,
    scoped,
)
from agnostic.tree._internal import Tree, describe_mismatch


class StepOptimizer:
    """The parameters and the optimizer during one step. `params` and `lr` may be set.

    `lr` is a scalar, or a dict with ``"default"`` and the pattern of each group. A new rate holds
    for this step only.
    """

    def __init__(self, rule: Rule, params: Tree, state: Tree, inputs: dict[str, Any]) -> None:
        self.params = params
        self._rule, self._state, self._inputs = rule, state, inputs
        tree = Parameters(rule, params)
        xp, shared = tree.backend.xp, state["shared"]
        dtype = getattr(xp, compute_dtype(tree.arrays))
        step = StepContext(xp, sum, shared[min(shared)], dtype, inputs)
        self._rates = {
            name: rate_at(step, lr, scoped(prefix, shared))
            for name, prefix, lr in named_rates(rule)
        }
        self.lr: Any = dict(self._rates) if len(self._rates) > 1 else self._rates.get(DEFAULT)

    def step(self, grads: Tree, **inputs: Any) -> None:
        """Apply the rule to `params`, at the rate `lr`. `inputs` are as for `Rule.update`."""
        rates = iter(self._new_rates())
        rule = map_rates(self._rule, lambda lr: lr if (x := next(rates)) is None else _Given(x, lr))
        inputs = self._inputs | inputs
        self.params, self._state = rule.update(self.params, grads, self._state, **inputs)

    def _new_rates(self) -> list[Any]:
        """For each part with a rate, the new one, or `None` if it stays."""
        given = self.lr if isinstance(self.lr, Mapping) else dict.fromkeys(self._rates, self.lr)
        if mismatch := describe_mismatch(self._rates, given):
            raise OptimError(f"lr must have one rate for each group: {mismatch}.")
        for name, rate in given.items():
            if not RATE.holds(rate) or (callable(rate) and not is_array(rate)):
                raise OptimError(
                    f"The rate for {name!r} must be a scalar that is not negative, not {rate!r}."
                )
        return [None if given[name] is old else given[name] for name, old in self._rates.items()]


@dataclass(frozen=True)
class _Given(Schedule):
    """A rate for one step, which leaves the state of the schedule that it replaces in place."""

    rate: Any
    replaced: Any

    def _at(self, xp: Namespace, t: Array, shared: Slots) -> Array:
        return xp.astype(self.rate, t.dtype) if is_array(self.rate) else xp.full_like(t, self.rate)

    def _slots(self) -> dict[str, int | float]:
        return self.replaced._slots() if isinstance(self.replaced, Schedule) else {}
