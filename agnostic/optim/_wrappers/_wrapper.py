"""`Wrapper`: a rule around one other rule, with slots of its own beside that rule's."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, Self

from agnostic.backend._arrays import Array, Namespace
from agnostic.backend._stepper import Leaf, Slots
from agnostic.errors import OptimError
from agnostic.optim._rule import Rule
from agnostic.optim._settings import Check, required, with_values

MAX_NESTING = 16

RULE = Check("a rule, such as ag.optim.AdamW()", lambda x: isinstance(x, Rule))


def check_nesting(rule: Rule, depth: int = 0) -> None:
    """Refuse wrappers that are nested beyond `MAX_NESTING`."""
    if depth > MAX_NESTING:
        raise OptimError(f"Wrappers may be nested at most {MAX_NESTING} deep.")
    for part in rule._parts():
        check_nesting(part, depth + 1)


@dataclasses.dataclass(frozen=True)
class Wrapper(Rule):
    """Passes everything on to `rule`. Subclasses add slots and write `_apply`."""

    rule: Rule = required(RULE)

    _own_slots: ClassVar[tuple[str, ...]] = ()
    _own_shared: ClassVar[dict[str, int | float]] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_nesting(self)

    def replace(self, **settings: Any) -> Self:
        own = {field.name for field in dataclasses.fields(self)}
        mine = {name: value for name, value in settings.items() if name in own}
        if rest := {name: value for name, value in settings.items() if name not in own}:
            mine["rule"] = mine.get("rule", self.rule).replace(**rest)
        return super().replace(**mine)

    def _name(self, slot: str) -> str:
        """A slot's name in the state. It is numbered if this class of wrapper occurs within."""
        within = len([rule for rule in self.rule._walk() if type(rule) is type(self)])
        return f"{slot}_{within + 1}" if within else slot

    def _init_own(self, xp: Namespace, p: Array) -> list[Array]:
        """The first values of `_own_slots`."""
        return []

    def _init_leaf(self, xp: Namespace, path: str, p: Array) -> Slots:
        inner = self.rule._init_leaf(xp, path, p)
        names = [self._name(slot) for slot in self._own_slots]
        if taken := [name for name in names if name in inner]:
            raise OptimError(
                f"{type(self).__name__} keeps a slot named {taken[0]!r}, and so does the rule "
                "inside it. Rename that rule's slot."
            )
        return {**inner, **dict(zip(names, self._init_own(xp, p), strict=True))}

    def _leaf_slots(self, path: str) -> tuple[str, ...]:
        return (*self.rule._leaf_slots(path), *[self._name(slot) for slot in self._own_slots])

    def _shared_slots(self) -> dict[str, int | float]:
        own = {self._name(slot): value for slot, value in self._own_shared.items()}
        return {**self.rule._shared_slots(), **own}

    def _evaluated(self, xp: Namespace, leaf: Leaf) -> Array:
        return self.rule._evaluated(xp, leaf)

    def _parts(self) -> tuple[Rule, ...]:
        return (self.rule,)

    def _with_parts(self, parts: tuple[Rule, ...]) -> Rule:
        return with_values(self, rule=parts[0])

    def _trains(self, path: str) -> bool:
        return self.rule._trains(path)
