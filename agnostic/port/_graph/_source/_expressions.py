"""The expression of each kind of statement."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from agnostic.port._graph._nodes import DType
from agnostic.port._graph._operations import CREATING, OPERATIONS, OPERATORS
from agnostic.port._graph._sizes import Size
from agnostic.port._graph._source._layers import Definition
from agnostic.port._graph._source._statements import Statement, Table, Variable, spelling
from agnostic.port._graph._source._text import (
    ATOM,
    CHOICE,
    COMPARISON,
    UNARY,
    Code,
    bracketed,
    escaped,
    operation,
    quoted,
)

_SIGNS = {f"xp.{name}": sign for name, (sign, _) in OPERATORS.items()} | {"xp.matmul": "@"}
_UNARY = {"xp.negative": "-", "xp.bitwise_invert": "~"}
_OF_MATH = ("ceil", "floor", "log", "log2", "sqrt")
_STANDARD = ("bool", "float32", "int8", "int16", "int32", "uint8")
"""The dtypes that every namespace has as they are."""


@dataclass
class Globals:
    """The names that all functions of a file share."""

    taken: set[str]
    axes: dict[str, str] = field(default_factory=dict)
    """For each symbol of a `Size`."""
    shared_axes: set[str] = field(default_factory=set)
    """The symbols that are free in both modes."""
    tables: dict[Table, str] = field(default_factory=dict)
    functions: dict[Definition, str] = field(default_factory=dict)
    settings: dict[Definition, dict[str, str]] = field(default_factory=dict)


class Expressions:
    """Writes expressions, with the `names` of variables and the statements that are `inlined`."""

    def __init__(self, file: Globals) -> None:
        self.file = file
        self.names: dict[Variable, str] = {}
        self.inlined: dict[Variable, Statement] = {}
        self.optional: list[Variable] = []
        """The arguments that are None in evaluation."""
        self.lists: set[Variable] = set()
        """What loops collect."""
        self.axes: set[str] = set()
        """The symbols that have been written."""

    def value(self, x: Any) -> Code:
        """An argument."""
        match x:
            case Variable() if x in self.inlined:
                return self.statement(self.inlined[x])
            case Variable():
                return Code(self.names.get(x, x.hint[:20]))
            case tuple() | list():
                return bracketed("(" if isinstance(x, tuple) else "[", self._items(x))
            case dict():
                items = [self.value(y).after(f"{self.value(k).text}: ") for k, y in x.items()]
                return bracketed("{", items)
            case slice():
                return bracketed("slice(", map(self.value, (x.start, x.stop, x.step)))
            case Size():
                return self.size(x)
            case DType(name):
                return Code(f"xp.{name}" if name in _STANDARD else f"m.dtype({quoted(name).text})")
            case Table():
                return Code(self.file.tables.setdefault(x, f"TABLE_{len(self.file.tables) + 1}"))
            case str():
                return quoted(x)
            case float() if not math.isfinite(x):
                return Code(str(x).replace("inf", "math.inf").replace("nan", "math.nan"), UNARY)
        text = "..." if x is ... else repr(x)
        return Code(text, UNARY if text[0] == "-" else ATOM)

    def size(self, x: Size) -> Code:
        """A size, whose syntax is Python's."""

        def renamed(found: re.Match[str]) -> str:
            if found[0] not in x.symbols:
                return f"math.{found[0]}" if found[0] in _OF_MATH else found[0]
            name = self.file.axes[found[0]]
            return name if found[0] in self.file.shared_axes else f'm.sizes["{name}"]'

        self.axes |= x.symbols & self.file.shared_axes
        simple = isinstance(ast.parse(x.text, mode="eval").body, ast.Name | ast.Call)
        return Code(re.sub(r"\b[a-z]\w*", renamed, x.text), ATOM if simple else CHOICE)

    def statement(self, statement: Statement) -> Code:
        """The right-hand side of a statement that has no block."""
        op, args, kwargs = statement.op, statement.args, statement.kwargs
        if op == "getitem":
            return self._index(self.value(args[0]), args[1])
        if op == "format":
            return self._format(args)
        codes = list(map(self.value, args))
        arrays = all(isinstance(x, Variable) for x in args)
        if op in _SIGNS and (arrays or op != "xp.matmul"):
            return operation(codes[0], _SIGNS[op], codes[1])
        if op in _UNARY and arrays:
            return codes[0].within(ATOM).after(_UNARY[op], UNARY)
        match op, [x.text for x in codes]:
            case "weight", _:
                return bracketed("m[", codes)
            case "item", _:
                return bracketed(f"{codes[0].within(ATOM).text}[", codes[1:])
            case "pack", _:
                return codes[0]
            case "length", [array, axis]:
                return Code(f"{array}.shape[{axis}]")
            case "choice", ["True", "False"]:
                return Code("m.train")
            case "choice", [_, "None"] if any(args[0] is x for x in self.optional):
                return codes[0]
            case "xp.permute_dims", [_, "(1, 0)"] if isinstance(args[0], Variable):
                return Code(f"{codes[0].within(ATOM).text}.T")
            case "choice", _:
                yes, no = (x.within(COMPARISON) for x in codes)
                return no.after(f"{yes.text} if m.train else ", CHOICE)
            case "affine", [_, factor, offset]:
                code = codes[0] if factor == "1" else operation(codes[1], "*", codes[0])
                sign = "-" if type(args[2]) is int and args[2] < 0 else "+"
                term = self.value(-args[2]) if sign == "-" else codes[2]
                return code if offset == "0" else operation(code, sign, term)
            case "draw", [skip, *_]:
                return bracketed(
                    "m.next_key(", codes[1:] + [codes[0].after("skip=")] * (skip != "0")
                )
            case "call", [path, *_]:
                callee = statement.callee
                codes[0] = Code("m") if path == "None" else bracketed("m.at(", codes[:1])
                kwargs = {self.file.settings[callee][name]: x for name, x in kwargs.items()}
                return self.call(self.file.functions[callee], codes, kwargs)
            case "dropout", _:
                return bracketed("dropout(", [Code("m"), *codes])
            case "constant" | "key" | "update", _:
                return bracketed(f"m.{op}(", codes)
            case "stop_gradient", _:
                return bracketed("m.be.stop_gradient(", codes)
        if op.startswith("nn."):
            usual = OPERATIONS[op].signature.parameters
            kwargs = {k: x for k, x in kwargs.items() if spelling(x) != spelling(usual[k].default)}
        code = self.call(op, codes if "." in op else [Code("m.be"), *codes], kwargs)
        return (
            bracketed(code.head, [*code.items, Code("device=m.device")]) if op in CREATING else code
        )

    def call(self, function: str, args: list[Code], kwargs: dict[str, Any]) -> Code:
        """The names of `kwargs` are those of a signature, and never a file's."""
        named = [self.value(x).after(f"{name}=") for name, x in kwargs.items()]
        return bracketed(f"{function}(", args + named)

    def _items(self, items: Any) -> Iterator[Code]:
        """Those that follow each other in a list are written as a slice of it."""

        def origin(numbered: tuple[int, Any]) -> Any:
            at, x = numbered
            maker = self.inlined.get(x) if isinstance(x, Variable) else None
            if maker and maker.op == "item" and type(maker.args[1]) is int:
                return (maker.args[0], maker.args[1] - at) if maker.args[0] in self.lists else None
            return None

        for found, group in itertools.groupby(enumerate(items), origin):
            run = list(group)
            if found and len(run) > 1:
                start = found[1] + run[0][0]
                yield Code(f"*{self.value(found[0]).text}[{start or ''}:{start + len(run)}]")
            else:
                yield from (self.value(x) for _, x in run)

    def _index(self, array: Code, key: Any) -> Code:
        def axis(x: Any) -> Code:
            if not isinstance(x, slice):
                return self.value(x)
            bounds = ["" if n is None else self.value(n).text for n in (x.start, x.stop, x.step)]
            return Code(":".join(bounds).removesuffix(":"))

        bare = isinstance(key, tuple) and (len(key) > 1 or slice in map(type, key))
        items = list(map(axis, key)) if bare else [self.value(key)]
        return bracketed(f"{array.within(ATOM).text}[", items)

    def _format(self, pieces: tuple[Any, ...]) -> Code:
        texts = [
            re.sub(r"[{}]", r"\g<0>\g<0>", escaped(x))
            if isinstance(x, str)
            else f"{{{self.value(x).text}}}"
            for x in pieces
        ]
        return Code(f'f"{"".join(texts)}"')
