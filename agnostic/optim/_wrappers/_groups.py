"""Different settings, or different rules, for groups of parameters chosen by path."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from agnostic._internal import match_stars
from agnostic.backend._internal import Array, Leaf, Namespace, Slots
from agnostic.errors import OptimError
from agnostic.optim._rule import Rule
from agnostic.optim._settings import require, with_values
from agnostic.optim._step import Outcome, StepContext, prefixed, scoped
from agnostic.optim._wrappers._wrapper import RULE, Wrapper, check_size
from agnostic.tree._internal import describe_all

FROZEN = "frozen"


@dataclass(frozen=True)
class Groups(Wrapper):
    """Treat the parameters that match a pattern differently; `rule` takes the rest.

    `groups` maps a pattern, or a tuple of patterns, to settings that replace those of `rule`, to
    a rule of its own, or to ``"frozen"``. A pattern names a parameter or a subtree by its path,
    and `*` stands for any text. The first group that matches a parameter takes it. A pattern that
    matches nothing is an error.

    >>> from agnostic.optim import AdamW
    >>> rule = Groups(AdamW(), {"embedding": "frozen", "*.bias": {"weight_decay": 0.0}})
    """

    groups: Any = ()

    def __post_init__(self) -> None:
        require("Groups", "rule", self.rule, RULE)
        pairs = tuple(self.groups.items()) if isinstance(self.groups, Mapping) else self.groups
        if not _are_pairs(pairs):
            raise OptimError(
                f"Groups needs a dict from patterns to settings, but got {self.groups!r}."
            )
        check_size(len(self.rule._walk()) * len(pairs))
        groups = tuple([_normalized(*pair) for pair in pairs])
        object.__setattr__(self, "groups", groups)
        # The rule of the remaining parameters, then that of each group, or None if it is frozen.
        rules = [self.rule, *[self._resolved(choice) for _, choice in groups]]
        object.__setattr__(self, "_rules", tuple(rules))
        super().__post_init__()

    def _resolved(self, choice: Any) -> Rule | None:
        if isinstance(choice, tuple):
            return self.rule.replace(**dict(choice))
        return choice if isinstance(choice, Rule) else None

    @property
    def _members(self) -> tuple[Rule | None, ...]:
        return vars(self)["_rules"]

    def _index(self, path: str) -> int:
        """The position in `_members` of the rule for `path`."""
        for index, (patterns, _) in enumerate(self.groups):
            if path in patterns or True in [matches(pattern, path) for pattern in patterns]:
                return index + 1
        return 0

    def _member(self, path: str) -> Any:
        return self._members[self._index(path)]

    def _parts(self) -> tuple[Rule, ...]:
        return tuple([rule for rule in self._members if rule is not None])

    def _with_parts(self, parts: tuple[Rule, ...]) -> Self:
        source = iter(parts)
        rules = tuple([None if rule is None else next(source) for rule in self._members])
        groups = [(g[0], r or FROZEN) for g, r in zip(self.groups, rules[1:], strict=True)]
        return with_values(self, rule=rules[0], groups=tuple(groups), _rules=rules)

    def _position(self, index: int) -> int:
        """The position in `_members` of one of `_parts`."""
        return [i for i, rule in enumerate(self._members) if rule is not None][index]

    def _trained_patterns(self) -> list[tuple[str, ...]]:
        """The patterns of each of `_parts` but the first."""
        return [patterns for patterns, choice in self.groups if choice != FROZEN]

    def _with_part(self, index: int, part: Rule, settings: dict[str, Any]) -> Rule:
        if index == 0:
            return self.replace(rule=part)
        groups, position = list(self.groups), self._position(index) - 1
        patterns, old = groups[position]
        groups[position] = patterns, part
        # A group that was given as settings stays one, and so goes on following the main rule.
        if isinstance(old, tuple):
            with suppress(OptimError):
                if self.rule.replace(**(merged := {**dict(old), **settings})) == part:
                    groups[position] = patterns, merged
        return self.replace(groups=groups)

    def _prefixes(self, index: int) -> tuple[str, str]:
        return "", self._prefix(self._position(index))

    def _label(self, index: int) -> str:
        return self._trained_patterns()[index - 1][0] if index else ""

    def _sends(self, index: int, path: str) -> bool:
        return self._index(path) == self._position(index) and self._trains(path)

    def _spoils_search(self) -> str | None:
        return "its groups may only be frozen" if len(self._parts()) > 1 else None

    def _trains(self, path: str) -> bool:
        return self._member(path) is not None and self._member(path)._trains(path)

    def _kind(self, path: str) -> Hashable:
        member = self._member(path)
        return self._index(path), None if member is None else member._kind(path)

    def _form(self) -> object:
        return type(self), tuple([patterns for patterns, _ in self.groups])

    def _check_paths(self, paths: list[str]) -> None:
        for pattern in [pattern for patterns, _ in self.groups for pattern in patterns]:
            if pattern not in paths and True not in [matches(pattern, path) for path in paths]:
                raise OptimError(
                    f"The pattern {pattern!r} of Groups matches no parameter. "
                    f"The paths are {describe_all(paths)}."
                )
        super()._check_paths(paths)

    def _init_leaf(self, xp: Namespace, path: str, p: Array) -> Slots:
        return self._member(path)._init_leaf(xp, path, p)

    def _leaf_slots(self, path: str) -> tuple[str, ...]:
        return self._member(path)._leaf_slots(path)

    def _evaluated(self, xp: Namespace, leaf: Leaf) -> Array:
        return self._member(leaf.path)._evaluated(xp, leaf)

    def _prefix(self, index: int) -> str:
        """What the shared slots of a member start with."""
        return f"{self._name('group')}_{index}/" if index else ""

    def _shared_slots(self) -> dict[str, int | float]:
        slots: dict[str, int | float] = {}
        for index, rule in enumerate(self._members):
            if rule is not None:
                slots.update(prefixed(self._prefix(index), rule._shared_slots()))
        return slots

    def _apply(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        indices = [self._index(leaf.path) for leaf in leaves]
        results, new = {}, dict(shared)
        for index, rule in enumerate(self._members):
            if rule is not None:
                members = [leaf for leaf, i in zip(leaves, indices, strict=True) if i == index]
                stepped, own = rule._apply(ctx, members, scoped(self._prefix(index), shared))
                results.update({leaf.path: leaf for leaf in stepped})
                new.update(prefixed(self._prefix(index), own))
        return [results[leaf.path] for leaf in leaves], new


def matches(pattern: str, path: str) -> bool:
    """Whether `pattern` names the leaf at `path` or a subtree that holds it."""
    # A flat dict with dotted keys, as PyTorch's are, is matched as if it were nested.
    for text in (path, path.replace('["', ".").replace('"]', "").removeprefix(".")):
        if True in [match_stars(pattern + end, text) is not None for end in ("", ".*", "[*")]:
            return True
    return False


def _are_pairs(items: Any) -> bool:
    sequences = (tuple, list)
    return isinstance(items, sequences) and all(
        isinstance(item, sequences) and len(item) == 2 for item in items
    )


def _normalized(patterns: Any, choice: Any) -> tuple[tuple[str, ...], Any]:
    """One group in a form that is hashable and compares by value."""
    patterns = tuple(patterns) if isinstance(patterns, (tuple, list)) else (patterns,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise OptimError(f"Patterns of Groups must be strings, but got {patterns!r}.")
    if isinstance(choice, Rule) or (isinstance(choice, str) and choice == FROZEN):
        return patterns, choice
    pairs = tuple(choice.items()) if isinstance(choice, Mapping) else choice
    if not _are_pairs(pairs) or not all(isinstance(name, str) for name, _ in pairs):
        raise OptimError(
            f"The group {patterns!r} must be given a dict of settings, a rule or {FROZEN!r}, "
            f"but got {choice!r}."
        )
    settings = [(k, tuple(v) if isinstance(v, list) else v) for k, v in pairs]
    return patterns, tuple(settings)
