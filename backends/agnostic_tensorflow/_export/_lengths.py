"""The lengths of axes, in a normal form: sums of products, with whole coefficients.

TensorFlow only knows that a length is unknown. Without this, the expression of one would grow with
every reshape, and equal ones would not look equal.
"""

from __future__ import annotations

import ast
import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from agnostic.port._internal import Builder, Size, formula

Length = int | Size
Terms = dict[tuple[str, ...], int]
"""The coefficient of each product. A factor is a free axis, or the text of anything else."""


def simplified(n: Any) -> Any:
    """A whole number or `Size` in the normal form."""
    return _simplified(n.text) if isinstance(n, Size) else n


def product(lengths: Iterable[Length]) -> Length:
    """The number of entries of a shape."""
    return simplified(math.prod(lengths))


def never_negative(n: Length | str) -> bool:
    """Whether that follows from every free axis having an entry."""
    terms = _terms(ast.parse(str(n), mode="eval").body)
    least = sum(c for factors, c in terms.items() if all(map(str.isidentifier, factors)))
    return least >= 0 and all(c > 0 and all(map(_is_count, x)) for x, c in terms.items() if x)


def _is_count(factor: str) -> bool:
    match ast.parse(factor, mode="eval").body:
        case ast.BinOp(left=x, op=ast.FloorDiv(), right=y):
            return all(never_negative(ast.unparse(n)) for n in (x, y))
        case ast.BinOp(op=ast.Mod(), right=y):
            return never_negative(ast.unparse(y))
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=terms):
            return (all if name == "min" else any)(never_negative(ast.unparse(n)) for n in terms)
    return factor.isidentifier()


class Lengths:
    """What one pass over a trace finds out about the free axes."""

    def __init__(self, g: Builder, example: Mapping[str, int]) -> None:
        self._g, self._example = g, example
        self.bound: dict[str, Length] = {}
        """Axes that are fixed after all, or equal an earlier one. The pass must be repeated."""

    def at_example(self, n: Any) -> Any:
        """The value of `n` for the example's inputs."""
        return n.value(self._example) if isinstance(n, Size) else n

    def fixed(self, n: Any) -> Any:
        """The value of `n`, whose axes are no longer free."""
        self.bound.update({name: self._example[name] for name in getattr(n, "symbols", ())})
        return self.at_example(n)

    def decided(self, condition: Size | bool) -> bool:
        """The truth of `condition` for the example, which then is required of all inputs."""
        holds = bool(self.at_example(condition))
        self._g.require(condition if holds else formula("not {}", condition))
        return holds

    def ordered(self, low: Length, high: Length) -> bool:
        """Whether ``low <= high``, decided by the example if it does not always hold."""
        return never_negative(high - low) or self.decided(formula("{} <= {}", low, high))

    def same(self, *lengths: Length) -> Length:
        """The simplest of `lengths`, which are required to be equal."""
        first, *others = sorted({*map(simplified, lengths)}, key=self._complexity)
        for other in others:
            if self.at_example(other) != self.at_example(first):
                raise ValueError(f"Expected equal lengths, but got {first} and {other}.")
            if str(other) in self._example:
                self.bound.setdefault(str(other), first)
            else:
                self._g.require(formula("{} == {}", other, first))
        return first

    def broadcast(self, *shapes: tuple[Length, ...]) -> tuple[Length, ...]:
        """The common shape. A free axis is stretched only if it is so in the example."""
        found = []
        for axis in range(-max(map(len, shapes)), 0):
            lengths = [x[axis] for x in shapes if len(x) >= -axis and x[axis] != 1]
            long = [n for n in lengths if self.at_example(n) != 1] or lengths
            self.same(1, *[n for n in lengths if n not in long])
            found.append(self.same(*long) if long else 1)
        return tuple(found)

    def _complexity(self, n: Length) -> tuple[int, int, str]:
        if str(n) in self._example:
            return 1, list(self._example).index(str(n)), ""
        return 2 * isinstance(n, Size), len(str(n)), str(n)


@functools.lru_cache(maxsize=4096)
def _simplified(text: str) -> Length:
    return formula("{}", _text(_terms(ast.parse(text, mode="eval").body)))


def _terms(term: ast.expr) -> Terms:
    match term:
        case ast.Constant(value=int() as number):
            return _sum([((), number)])
        case ast.UnaryOp(op=ast.USub(), operand=x):
            return {factors: -c for factors, c in _terms(x).items()}
        case ast.BinOp(left=x, op=ast.Add() | ast.Sub() as op, right=y):
            negated = ast.UnaryOp(ast.USub(), y) if isinstance(op, ast.Sub) else y
            return _sum([*_terms(x).items(), *_terms(negated).items()])
        case ast.BinOp(left=x, op=ast.Mult(), right=y):
            left, right = _terms(x).items(), _terms(y).items()
            return _sum((tuple(sorted(a + b)), c * d) for a, c in left for b, d in right)
        case ast.BinOp(left=x, op=ast.FloorDiv() | ast.Mod() as op, right=y):
            whole, rest = _divided(_terms(x), divisor := _terms(y))
            small = set(divisor) == {()} and set(rest) <= {()}
            if isinstance(op, ast.Mod):
                return (
                    rest if small or not rest else {(f"(({_text(rest)}) % ({_text(divisor)}))",): 1}
                )
            more = [] if small or not rest else [((f"(({_text(rest)}) // ({_text(divisor)}))",), 1)]
            return _sum([*whole.items(), *more])
        case ast.Name(id=name):
            return {(name,): 1}
    return {(f"({ast.unparse(term)})",): 1}


def _divided(terms: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """A quotient and a rest, such that ``terms == quotient * divisor + rest``."""
    if terms == divisor or len(divisor) != 1:
        return ({(): 1}, {}) if terms == divisor else ({}, terms)
    ((below, d),), whole, rest = divisor.items(), [], []
    for above, c in terms.items():
        if Counter(below) <= Counter(above) and (c % d == 0 or not above):
            whole.append((tuple((Counter(above) - Counter(below)).elements()), c // d))
            c %= d
        rest.append((above, c))
    return _sum(whole), _sum(rest)


def _sum(terms: Iterable[tuple[tuple[str, ...], int]]) -> Terms:
    total = Counter[tuple[str, ...]]()
    for factors, c in terms:
        total[factors] += c
    return {factors: c for factors, c in total.items() if c}


def _text(terms: Terms) -> str:
    text = ""
    for factors, c in sorted(terms.items(), key=lambda x: (x[1] < 0, not x[0], x[0])):
        numbers = [str(abs(c))] if abs(c) != 1 or not factors else []
        text += (" - " if c < 0 else " + ") + " * ".join([*factors, *numbers])
    return "0" + text if text.startswith(" - ") else text[3:] or "0"
