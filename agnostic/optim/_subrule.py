"""`Subrule`: one of the rules inside a binding, with its share of the parameters and state."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from agnostic.backend._internal import SCALE, Leaf, Slots
from agnostic.errors import OptimError
from agnostic.optim import _pure
from agnostic.optim._base import BaseRule
from agnostic.optim._binding import Binding
from agnostic.optim._codes import decoded, encoded
from agnostic.optim._parameters import RESIDUAL
from agnostic.optim._rates import (
    Route,
    Schedule,
    as_number,
    cores_by_route,
    map_scheduled,
    way_to,
)
from agnostic.optim._step import (
    CLEARED_AT,
    Outcome,
    StepContext,
    below_limit,
    map_leaves,
    prefixed,
    scoped,
    with_state,
)

Change = Callable[[StepContext, list[Leaf], Slots], Outcome]
"""A function like `BaseRule._apply`."""

Names = dict[str, str]
"""For each slot of a rule, its name in the whole state."""


@dataclass(frozen=True)
class Subrule:
    """It is found anew at each use, so it stays right whatever settings change."""

    binding: Binding
    route: Route = ()

    @property
    def rule(self) -> Any:
        rule = self.binding.rule
        for index in self.route:
            rule = rule._parts()[index]
        return rule

    def parts(self) -> list[Subrule]:
        return [Subrule(self.binding, (*self.route, i)) for i in range(len(self.rule._parts()))]

    def cores(self) -> list[Subrule]:
        """The rules in here that wrap no other. The first is the main one."""
        return [Subrule(self.binding, (*self.route, *x)) for x in cores_by_route(self.rule)]

    def paths(self) -> list[str]:
        """The parameters that this rule steps."""
        paths = self.binding.tree.paths
        for nest, index in way_to(self.binding.rule, self.route):
            paths = [path for path in paths if nest._sends(index, path)]
        return paths

    def sizes(self) -> list[int]:
        """The number of elements of each of `paths`."""
        expected = dict(zip(self.binding.tree.paths, self.binding.tree.expected, strict=True))
        return [math.prod(expected[path][0]) for path in self.paths()]

    def prefixes(self) -> tuple[str, str]:
        """What this rule's slots start with: those of each leaf, and the shared ones."""
        pairs = [nest._prefixes(i) for nest, i in way_to(self.binding.rule, self.route)]
        return "".join(pair[0] for pair in pairs), "".join(pair[1] for pair in pairs)

    def names(self, state: Any) -> tuple[dict[str, Names], Names]:
        """This rule's slots in the whole `state`: those of each path, and the shared ones."""
        rule, (leaf_prefix, shared_prefix) = self.rule, self.prefixes()

        def own(path: str) -> Names:
            slots = [x + ending for x in rule._leaf_slots(path) for ending in ("", CLEARED_AT)]
            names = {**{x: leaf_prefix + x for x in slots}, RESIDUAL: RESIDUAL}
            return {x: names[x] for x in sorted(names) if names[x] in state["leaves"][path]}

        shared = {x: shared_prefix + x for x in sorted(rule._shared_slots())}
        return {path: own(path) for path in self.paths()}, shared

    def numbers(self) -> dict[str, Any]:
        """The shared state that this rule sees, as Python numbers."""
        with self.binding.lock:
            shared = scoped(self.prefixes()[1], self.binding.shared())
            return {name: self.binding.backend.to_numpy(x).tolist() for name, x in shared.items()}

    def replaced(self, whole: BaseRule, settings: dict[str, Any]) -> BaseRule:
        """`whole` with these settings for this rule."""
        return _mapped(whole, self.route, lambda rule: rule.replace(**settings), settings)

    def replace(self, **settings: Any) -> None:
        self.binding.set_rule(self.replaced(self.binding.rule, settings))

    def substituted(self, rule: BaseRule) -> BaseRule:
        """The whole rule, with `rule` in place of this one."""
        return _mapped(self.binding.rule, self.route, lambda old: rule, {})

    @property
    def lr(self) -> Any:
        """The `lr` setting of a rule that wraps no other, or `None` if it has none."""
        return as_number(getattr(self.rule, "lr", None))

    def current_rate(self) -> float | None:
        """What `lr` gives for the next step."""
        lr = self.lr
        return None if lr is None else self._value(lr)

    def current(self, steps: int | None = None) -> Any:
        """The rule with a number for each scheduled setting but `lr`, now or after `steps`."""
        return map_scheduled(self.rule, lambda x: self._value(x, steps))

    def _value(self, setting: Any, steps: int | None = None) -> float:
        if isinstance(setting, Schedule):
            shared = {name: np.asarray(x) for name, x in self.numbers().items()}
            t = shared[self.rule._count_slot()] if steps is None else steps
            setting = setting._at(np, np.asarray(t, np.float64), shared)
        elif callable(setting):
            with self.binding.lock:
                backend, slot = self.binding.backend, self.prefixes()[1] + self.rule._count_slot()
                count = backend.wrap(self.binding.shared()[slot])
                count = count if steps is None else backend.xp.full_like(count, steps)
                setting = as_number(setting(below_limit(backend.xp, count)))
        return float(setting)

    def set_rate(self, lr: Any) -> None:
        """Give the main rule in here another rate or schedule."""
        targets, whole = self._main_cores(), self.binding.rule
        if any(core.lr != targets[0].lr for core in targets):
            raise OptimError(
                "The components of this Composite have different learning rates, so one value "
                "cannot replace them. Set each by itself, as in opt.components[0].lr = 0.01."
            )
        for core in targets:
            whole = core.replaced(whole, {"lr": as_number(lr)})
        self.binding.set_rule(whole)

    def _main_cores(self) -> list[Subrule]:
        parts = self.parts()
        return [x for index in self.rule._main_parts() for x in parts[index]._main_cores()] or [
            self
        ]

    def run(self, change: Change, grads: Any = None, **inputs: Any) -> Outcome:
        """All leaves and shared slots as they would be after `change` of this rule's share."""
        binding, (leaves, shared) = self.binding, self.binding.leaves()
        if grads is not None:
            leaves = [x._replace(g=g) for x, g in zip(leaves, grads, strict=True)]
        edit = _Edit(change, frozenset(self.paths()), *self.prefixes())
        return _pure.stepped(edit, binding.tree, leaves, shared, inputs)

    def edit(self, change: Change) -> None:
        """Load the result of `change`."""
        self.binding.restart(lambda: (self.binding.rule, *self.run(change)))

    def edit_leaves(self, change: Callable[[Any, Leaf], Leaf]) -> None:
        """`edit` with `change(xp, leaf)` for each leaf."""
        self.edit(lambda ctx, leaves, shared: ([change(ctx.xp, x) for x in leaves], shared))

    def buffers(self, slot: str) -> dict[str, Any]:
        """One slot of each parameter that has it, by path. A quantized one is decoded."""
        backend, name, paths = self.binding.backend, self.prefixes()[0] + slot, set(self.paths())

        def opened(leaf: Leaf) -> Leaf:
            own = {k: x for k, x in leaf.state.items() if k.partition(SCALE)[0] == name}
            return Leaf(leaf.path, None, None, {"values": decoded(backend.xp, leaf.p, own)[name]})

        with self.binding.lock:
            leaves = [x for x in self.binding.leaves()[0] if x.path in paths and name in x.state]
            found = map_leaves(backend, opened, leaves)
            return {leaf.path: backend.unwrap(leaf.state["values"]) for leaf in found}


def _mapped(rule: Any, route: Route, fn: Callable[[BaseRule], BaseRule], settings: Any) -> BaseRule:
    if not route:
        return fn(rule)
    part = _mapped(rule._parts()[route[0]], route[1:], fn, settings)
    return rule._with_part(route[0], part, settings)


@dataclass(frozen=True)
class _Edit(BaseRule):
    """Lets a change run as a step does, so that half precision is widened and rounded alike."""

    change: Change
    paths: frozenset[str]
    leaf_prefix: str
    shared_prefix: str

    _counts: ClassVar[bool] = False

    def _apply(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        opened = [x._replace(state=decoded(ctx.xp, x.p, x.state)) for x in leaves]
        results = {leaf.path: leaf for leaf in opened}
        own = [
            x._replace(state=scoped(self.leaf_prefix, x.state))
            for x in opened
            if x.path in self.paths
        ]
        changed, new = self.change(ctx, own, scoped(self.shared_prefix, shared))
        for leaf in changed:
            slots = prefixed(self.leaf_prefix, leaf.state)
            results[leaf.path] = with_state(results[leaf.path], slots, leaf.p)
        closed = [
            x._replace(state=encoded(ctx.xp, x.state, held.state, seen.state))
            for x, held, seen in zip(results.values(), leaves, opened, strict=True)
        ]
        return closed, {**shared, **prefixed(self.shared_prefix, new)}
