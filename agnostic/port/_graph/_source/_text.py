"""Python as text. What a file says reaches it only in quotes, or through `identifier`."""

from __future__ import annotations

import builtins
import itertools
import keyword
import re
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

WIDTH, INDENT = 100, "    "
CHOICE, COMPARISON, UNARY, POWER, ATOM = 0, 1, 8, 9, 10
LEVELS = {
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), COMPARISON),
    "|": 2,
    "^": 3,
    "&": 4,
    "<<": 5,
    ">>": 5,
    "+": 6,
    "-": 6,
    "**": POWER,
    **dict.fromkeys(("*", "/", "//", "%", "@"), 7),
}
"""How tightly each operator binds."""
RESERVED = {*keyword.kwlist, *dir(builtins), "m", "xp"}


class Code(NamedTuple):
    """An expression. If it ends in brackets, `items` are what is in them, and a line may break."""

    text: str
    level: int = ATOM
    head: str = ""
    items: Sequence[Code] = ()

    def within(self, level: int) -> Code:
        """As an operand that must bind at least as tightly as `level`."""
        return self if self.level >= level else Code(f"({self.text})")

    def after(self, prefix: str, level: int | None = None) -> Code:
        """With `prefix` before it."""
        level = self.level if level is None else level
        return Code(prefix + self.text, level, prefix + self.head, self.items)

    def lines(self, indent: str, end: str = "") -> list[str]:
        """Broken as a formatter would."""
        if len(indent + self.text + end) <= WIDTH or not self.items:
            return [indent + self.text + end]
        inner = indent + INDENT
        middle = [inner + self.text[len(self.head) : -1]]
        if len(middle[0]) > WIDTH:
            commas = "," * (len(self.items) > 1 or self.text[-2] == ",")
            middle = [line for item in self.items for line in item.lines(inner, commas)]
        return [indent + self.head, *middle, indent + self.text[-1] + end]


def bracketed(head: str, items: Iterable[Code]) -> Code:
    """`items` after `head`, which ends with the opening bracket."""
    items = list(items)
    comma = "," * (head == "(" and len(items) == 1)
    closing = {"(": ")", "[": "]", "{": "}"}[head[-1]]
    return Code(head + ", ".join(x.text for x in items) + comma + closing, ATOM, head, items)


def operation(left: Code, sign: str, right: Code) -> Code:
    """A binary operator. Operands keep their grouping, since rounding depends on it."""
    level = LEVELS[sign]
    left = left.within(level + (level in (COMPARISON, POWER)))
    return right.within(UNARY if level == POWER else level + 1).after(f"{left.text} {sign} ", level)


def escaped(text: str) -> str:
    """`text` in ASCII on one line, to stand between double quotes."""
    return text.encode("unicode_escape").decode().replace('"', '\\"')


def quoted(text: str) -> Code:
    """A string literal."""
    return Code(f'"{escaped(text)}"')


def identifier(hint: str, *taken: Container[str]) -> str:
    """A name in snake case that resembles `hint`, and is neither reserved nor `taken`."""
    spaced = re.sub(
        r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])|(?<=[0-9])(?=[A-Z]{2})", " ", hint[:60]
    )
    name = "_".join(re.findall(r"[a-z0-9]+", spaced.lower(), re.ASCII)) or "x"
    name = "x" if name == "input" else name if name[0].isalpha() else f"x{name}"
    usual = ("x", "y", "z", "h") if name == "x" else (name,)
    many = sum(len(names) for names in taken if isinstance(names, set | dict))
    numbers = itertools.chain(range(2, 20), itertools.count(many))
    candidates = itertools.chain(usual, (f"{name}_{n}" for n in numbers))
    return next(x for x in candidates if not any(x in names for names in (RESERVED, *taken)))
