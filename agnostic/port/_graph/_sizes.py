"""`Size`: a number that follows from the free axes of the inputs, such as ``x_0 * 12``.

Its text has Python's syntax, but only this module's table gives it a meaning.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from agnostic.errors import PortError

MAX_LENGTH, MAX_TERMS = 4000, 600
SYMBOL = re.compile(r"[a-z][a-z0-9_]*_[0-9]+")
"""A free axis is named after its input and position, and so is never a keyword or a function."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (abs, float, int, max, min)},
    **{name: getattr(math, name) for name in ("ceil", "floor", "log", "log2", "sqrt")},
    "round": lambda x: round(x),
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda x, y: (math.pow(x, y), x**y)[1],  # the first overflows before ** could hang
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
Formula = Callable[[Mapping[str, int]], Any]


def _arithmetic(sign: str, *, reflected: bool = False) -> Callable[[Size, Any], Any]:
    neutral = {"+": 0, "*": 1} | ({} if reflected else {"-": 0, "//": 1})

    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        if isinstance(other, int) and neutral.get(sign) == other:
            return self
        return Size(f"({other}) {sign} ({self})" if reflected else f"({self}) {sign} ({other})")

    return method


class Size:
    """An expression of free axes. `==` compares the text; `formula` makes an equation."""

    def __init__(self, text: str) -> None:
        self.text, self.symbols, self._formula = _parsed(text)

    def value(self, sizes: Mapping[str, int]) -> Any:
        """The number or truth value for these lengths of the axes."""
        try:
            return self._formula(sizes)
        except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise PortError(f"The size {self} has no value for {dict(sizes)}: {error!r}") from None

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __bool__(self) -> bool:
        raise TypeError(f"The value of {self} is not known before the model runs.")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Size, (self.text,)

    def __neg__(self) -> Size:
        return Size(f"-({self})")

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", reflected=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("/"), _arithmetic("/", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", reflected=True)
    __pow__, __rpow__ = _arithmetic("**"), _arithmetic("**", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_arithmetic, ("<", "<=", ">", ">="))


def formula(template: str, *terms: Any) -> Any:
    """`template` with sizes or numbers in its ``{}``: a `Size`, or a number if none is free."""
    size = Size(template.format(*[f"({term})" for term in terms]))
    return size if size.symbols else size.value({})


def symbol(path: str, axis: int) -> Size:
    """The length of one axis of the input at `path`."""
    name = "_".join(re.findall(r"[a-z0-9]+", path.lower()))
    return Size(f"{name if name[:1].isalpha() else 'input' + name}_{axis}")


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> tuple[str, frozenset[str], Formula]:
    try:
        if len(text) > MAX_LENGTH or not re.fullmatch(r"[\w .,+\-*/%()<>=!]+", text, re.ASCII):
            raise ValueError(f"it has other characters, or more than {MAX_LENGTH}")
        if re.search(r"\b[0-9][0-9.]*(?![0-9.]|e[-+]?[0-9]+\b)\w", text):
            raise ValueError("a number runs into a name")
        tree = ast.parse(text, mode="eval").body
        terms = [x for x in ast.walk(tree) if isinstance(x, ast.expr)]
        if len(terms) > MAX_TERMS:
            raise ValueError(f"it has more than {MAX_TERMS} terms")
        names = {x.id for x in terms if isinstance(x, ast.Name)} - set(FUNCTIONS)
        meaning = _meaning(tree)
        return ast.unparse(tree), frozenset(names), meaning
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise PortError(f"Expected arithmetic on sizes, but got {text[:80]!r}: {error}.") from None


def _meaning(term: ast.expr) -> Formula:
    match term:
        case ast.Constant(value=int() | float() as number):
            return _applied(lambda: number)
        case ast.Name(id=name) if SYMBOL.fullmatch(name):
            return operator.itemgetter(name)
        case ast.UnaryOp(op=sign, operand=x) if type(sign) in _OPERATORS:
            return _applied(_OPERATORS[type(sign)], x)
        case ast.BinOp(left=x, op=sign, right=y) | ast.Compare(x, [sign], [y]) if (
            type(sign) in _OPERATORS
        ):
            return _applied(_OPERATORS[type(sign)], x, y)
        case ast.Call(func=ast.Name(id=name), args=terms, keywords=[]) if name in FUNCTIONS:
            return _applied(FUNCTIONS[name], *terms)
        case ast.BoolOp(op=sign, values=terms):
            return functools.partial(_first, isinstance(sign, ast.Or), list(map(_meaning, terms)))
        case ast.IfExp(test=test, body=x, orelse=y):
            holds, yes, no = map(_meaning, (test, x, y))
            return lambda sizes: yes(sizes) if holds(sizes) else no(sizes)
    raise ValueError(f"{ast.unparse(term)[:80]} is not allowed there")


def _first(truth: bool, parts: list[Formula], sizes: Mapping[str, int]) -> Any:
    """``or`` and ``and`` as in Python, in which `source` writes a size."""
    for part in parts:
        if bool(value := part(sizes)) is truth:
            break
    return value


def _applied(function: Callable[..., Any], *terms: ast.expr) -> Formula:
    parts = list(map(_meaning, terms))

    def value(sizes: Mapping[str, int]) -> Any:
        result = function(*[part(sizes) for part in parts])
        if isinstance(result, int) and result.bit_length() > 64:
            raise OverflowError("more than 64 bits")
        return result

    return value
