"""`Place`: one of the rules inside a binding, with its share of the parameters and state."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from agnostic.backend._blocks import SCALE
from agnostic.backend._stepper import Leaf, Slots
from agnostic.optim import _pure
from agnostic.optim._binding import Binding
from agnostic.optim._codes import decoded, encoded
from agnostic.optim._counts import CLEARED_AT
from agnostic.optim._parameters import RESIDUAL
from agnostic.optim._rule import Rule
from agnostic.optim._step import Outcome, Step, prefixed, scoped, with_state

Change = Callable[[Step, list[Leaf], Slots], Outcome]
"""A function like `Rule._apply`."""

Names = dict[str, str]
"""For each slot of a rule, its name in the whole state."""


@dataclass(frozen=True)
class Place:
    """It is found anew at each use, so it stays right whatever settings change."""

    binding: Binding
    route: tuple[int, ...] = ()
    """The position in `_parts` at each level, from the outside in."""

    def _chain(self) -> list[Any]:
        """The rules from the outermost to this one."""
        rules = [self.binding.rule]
        for index in self.route:
            rules.append(rules[-1]._parts()[index])
        return rules

    @property
    def rule(self) -> Any:
        return self._chain()[-1]

    def parts(self) -> list[Place]:
        return [Place(self.binding, (*self.route, i)) for i in range(len(self.rule._parts()))]

    def cores(self) -> list[Place]:
        """The places in here whose rule wraps no other. The first is the main one."""
        return [core for part in self.parts() for core in part.cores()] or [self]

    def paths(self) -> list[str]:
        """The parameters that this rule steps."""
        paths = self.binding.tree.paths
        for nest, index in zip(self._chain(), self.route, strict=False):
            paths = [path for path in paths if nest._sends(index, path)]
        return paths

    def sizes(self) -> list[int]:
        """The number of elements of each of `paths`."""
        expected = dict(zip(self.binding.tree.paths, self.binding.tree.expected, strict=True))
        return [math.prod(expected[path][0]) for path in self.paths()]

    def prefixes(self) -> tuple[str, str]:
        """What this rule's slots start with: those of each leaf, and the shared ones."""
        pairs = [nest._prefixes(i) for nest, i in zip(self._chain(), self.route, strict=False)]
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

    def replaced(self, whole: Rule, settings: dict[str, Any]) -> Rule:
        """`whole` with these settings for the rule at this place."""
        return _mapped(whole, self.route, lambda rule: rule.replace(**settings), settings)

    def replace(self, **settings: Any) -> None:
        self.binding.set_rule(self.replaced(self.binding.rule, settings))

    def substituted(self, rule: Rule) -> Rule:
        """The whole rule, with `rule` at this place."""
        return _mapped(self.binding.rule, self.route, lambda old: rule, {})

    def run(self, change: Change, grads: Any = None, **inputs: Any) -> Outcome:
        """All leaves and shared slots as they would be after `change` of this rule's share."""
        binding, (leaves, shared) = self.binding, self.binding.leaves()
        if grads is not None:
            leaves = [x._replace(g=g) for x, g in zip(leaves, grads, strict=True)]
        edit = _Edit(change, frozenset(self.paths()), *self.prefixes())
        xp, inputs = binding.backend.xp, {**inputs, "parameters": binding.tree}
        return _pure.advance(edit, xp, _pure.plain_total(xp), leaves, shared, inputs)

    def edit(self, change: Change) -> None:
        """Go on from the result of `change`."""
        self.binding.restart(lambda: (self.binding.rule, *self.run(change)))

    def edit_leaves(self, change: Callable[[Any, Leaf], Leaf]) -> None:
        """`edit` with `change(xp, leaf)` for each leaf."""
        self.edit(lambda step, leaves, shared: ([change(step.xp, x) for x in leaves], shared))

    def buffers(self, slot: str) -> dict[str, Any]:
        """One slot of each parameter that has it, by path. A quantized one is decoded."""
        backend, name, paths = self.binding.backend, self.prefixes()[0] + slot, set(self.paths())
        found = {}
        with self.binding.lock:
            for path, p, _, slots in self.binding.leaves()[0]:
                if path in paths and name in slots:
                    own = {k: x for k, x in slots.items() if k.partition(SCALE)[0] == name}
                    found[path] = backend.unwrap(decoded(backend.xp, p, own)[name])
        return found


def _mapped(rule: Any, route: tuple[int, ...], fn: Callable[[Rule], Rule], settings: Any) -> Rule:
    if not route:
        return fn(rule)
    part = _mapped(rule._parts()[route[0]], route[1:], fn, settings)
    return rule._with_part(route[0], part, settings)


@dataclass(frozen=True)
class _Edit(Rule):
    """Lets a change run as a step does, so that half precision is widened and rounded alike."""

    change: Change
    paths: frozenset[str]
    leaf_prefix: str
    shared_prefix: str

    _counts: ClassVar[bool] = False

    def _apply(self, step: Step, leaves: list[Leaf], shared: Slots) -> Outcome:
        opened = [x._replace(state=decoded(step.xp, x.p, x.state)) for x in leaves]
        results = {leaf.path: leaf for leaf in opened}
        own = [
            x._replace(state=scoped(self.leaf_prefix, x.state))
            for x in opened
            if x.path in self.paths
        ]
        changed, new = self.change(step, own, scoped(self.shared_prefix, shared))
        for leaf in changed:
            slots = prefixed(self.leaf_prefix, leaf.state)
            results[leaf.path] = with_state(results[leaf.path], slots, leaf.p)
        closed = [
            x._replace(state=encoded(step.xp, x.state, held.state, seen.state))
            for x, held, seen in zip(results.values(), leaves, opened, strict=True)
        ]
        return closed, {**shared, **prefixed(self.shared_prefix, new)}
