"""Finding out which axes of the inputs can stay free.

JAX traces with symbolic sizes, but only checks them: it does not work out that a mask is as long as
its text, or that a length must fit a table. So each axis starts with a symbol of its own, and each
failed trace adds one assumption, read from the comparison of sizes that it failed on.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np

from agnostic.port._internal import Free, Size, patched, symbol

_LIBRARIES = {"jax", "jaxtyping", "einops", "numpy", *sys.stdlib_module_names}
"""These compare sizes to check them or to take a shortcut, and not to decide what is computed."""
_INFIX: dict[str, Any] = {"floordiv": ast.FloorDiv, "mod": ast.Mod}
_INCONCLUSIVE = re.compile(r"comparison '(.+?)' ([<>]=?) '(.+?)' is inconclusive")
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_PART = re.compile(r"\bpartOf(\d+)_(\w+)")
"""Where `x_1` must be a multiple of 8, JAX is given ``8*partOf8_x_1`` for it."""
_NAME = re.compile(r"[a-z]\w*_\d+")


class _Infix(ast.NodeTransformer):
    def visit_Call(self, node: Any) -> Any:
        self.generic_visit(node)
        sign = _INFIX.get(node.func.id)
        return node if sign is None else ast.BinOp(node.args[0], sign(), node.args[1])


def _parsed(text: str) -> Any:
    return ast.parse(text.replace("^", "**"), mode="eval")


@functools.lru_cache(maxsize=4096)
def _size(text: str) -> Size:
    text = _PART.sub(r"(\2 // \1)", re.sub(r"(?<![\w*])(\d+)\*partOf\1_(\w+)\b(?!\^)", r"\2", text))
    return Size(ast.unparse(_Infix().visit(_parsed(text))))


def size_of(dim: Any) -> Any:
    """One of JAX's dimensions as a `Size` or an integer."""
    return _size(str(dim)) if jax.export.is_symbolic_dim(dim) else dim


class _Assumption(NamedTuple):
    """In JAX's syntax. With the sign ``=``, `right` takes the place of the symbol `left`."""

    left: str
    sign: str
    right: str


class SymbolicTrace(NamedTuple):
    result: Any
    shapes: dict[str, tuple[Any, ...]]
    conditions: list[Size]


class _Branched(Exception):
    """The model's own code found two sizes to differ that are equal in the example."""


class FreeAxes:
    """Calls `trace` with shapes that are as free as it allows."""

    def __init__(
        self, shapes: Mapping[str, Sequence[int]], free: Free, trace: Callable[[Any], Any]
    ) -> None:
        self._trace, self._example = trace, dict[str, int]()
        self._shapes = {path: list(map(str, shape)) for path, shape in shapes.items()}
        for path, axes in free.items():
            for axis in axes:
                name = symbol(path, axis).text
                while name in self._example:
                    name = f"other_{name}"
                self._shapes[path][axis], self._example[name] = name, shapes[path][axis]
        self._compared: list[tuple[str, str]] = []
        """Sizes that the latest trace took to differ, but that are equal in the example."""

    def traced(self) -> SymbolicTrace:
        assumed: list[_Assumption] = []
        while True:
            try:
                found = self._attempt(assumed)
                break
            except Exception as error:
                new = next((x for x in self._remedies(error, assumed) if x not in assumed), None)
                if new is None:
                    raise
                assumed.append(new)
        for doubtful in assumed[-2::-1]:  # a later one may have been all that was needed
            with contextlib.suppress(Exception):
                found = self._attempt(fewer := [x for x in assumed if x != doubtful])
                assumed = fewer
        return found

    def _attempt(self, assumed: list[_Assumption]) -> SymbolicTrace:
        self._compared = []
        given = {x.left: x.right for x in assumed if x.sign == "="}

        def resolved(text: str) -> str:
            if text in given:
                return resolved(given[text])
            return _NAME.sub(
                lambda m: _factor(resolved(given[m[0]])) if m[0] in given else m[0], text
            )

        bounds = [resolved(" ".join(x)) for x in assumed if x.sign != "="]
        bounds = [text for text in bounds if _NAME.search(text)]
        scope = jax.export.SymbolicScope(bounds)
        shapes = {
            path: tuple([_dimension(resolved(text), scope) for text in shape])
            for path, shape in self._shapes.items()
        }
        parts = dict.fromkeys(_PART.findall(str(list(shapes.values()))))
        conditions = list(map(_size, [*(f"{name} % {k} == 0" for k, name in parts), *bounds]))
        with self._comparing(scope, conditions):
            return SymbolicTrace(self._trace(shapes), shapes, conditions)

    @contextlib.contextmanager
    def _comparing(self, scope: Any, conditions: list[Size]) -> Iterator[None]:
        """JAX answers "no" where two sizes may be equal, so the graph holds if they differ."""
        kind: Any = type(jax.export.symbolic_shape("n")[0])
        native_equal: Any = kind.__eq__
        native_hash: Any = kind.__hash__

        def equal(one: Any, other: Any) -> bool:
            if native_equal(one, other):
                return True
            if one.scope is scope and (
                isinstance(other, int | float | np.number) or getattr(other, "scope", 0) is scope
            ):
                own = _own_caller()
                if self._holds(f"{one} == {other}"):
                    self._compared.append((str(one), str(other)))
                    if own:
                        raise _Branched
                elif own:
                    conditions.append(_size(f"{one} != {other}"))
            return False

        def truth(one: Any) -> bool:
            return not _own_caller() or one != 0

        def hashed(one: Any) -> int:
            """A set or a dict would miss the size without comparing it with anything."""
            if one.scope is scope and (own := _own_caller()) and _looks_up(own):
                self._compared.append((str(one), str(self._holds(str(one)))))
                raise _Branched
            return native_hash(one)

        with (
            patched(kind, "__eq__", equal),
            patched(kind, "__hash__", hashed),
            patched(kind, "__bool__", truth),
            patched(kind, "__floordiv__", functools.partialmethod(_quotient, kind.__floordiv__)),
        ):
            yield

    def _holds(self, text: str) -> Any:
        return _size(text).value(self._example)

    def _remedies(self, error: Exception, assumed: list[_Assumption]) -> Iterator[_Assumption]:
        """What may help, the likeliest first. In the end every axis is fixed, from the last."""
        if asked := _INCONCLUSIVE.search(f"{error} {error.__cause__}"):
            left, sign, right = asked.groups()
            yield _bound(
                left, sign if self._holds(f"{left} {sign} {right}") else _OPPOSITE[sign], right
            )
        # Every broadcast compares with 1, so another pair says more.
        pairs = [pair for pair in self._compared if "1" not in pair] or self._compared
        suspects = _NAME.findall(str(error))
        if pairs and not asked:
            yield from self._equating(*pairs[-1])
            suspects = _NAME.findall(" ".join(pairs[-1]))
        given = {x.left for x in assumed if x.sign == "="}
        for names in suspects, self._example:
            for name in sorted(names, key=lambda name: -int(name.rpartition("_")[2])):
                if name in self._example and name not in given:
                    yield _Assumption(name, "=", str(self._example[name]))

    def _multiples(self, equation: Size) -> Iterator[_Assumption]:
        """An axis as a multiple of the least number that will do, as a U-Net's must be."""
        for name in sorted(equation.symbols):
            n = self._example[name]
            for k in (k for k in range(1, n + 1) if n % k == 0):
                tried = (self._example | {name: n + k * step} for step in range(1, 9))
                if all(map(equation.value, tried)):
                    if k > 1:
                        self._example[f"partOf{k}_{name}"] = n // k
                        yield _Assumption(name, "=", f"{k}*partOf{k}_{name}")
                    break

    def _equating(self, *pair: str) -> Iterator[_Assumption]:
        """Ways to make two sizes the same expression."""
        for name in reversed(self._example):
            if name in pair and name not in _NAME.findall(other := pair[pair[0] == name]):
                yield _Assumption(name, "=", other)
                return
        yield from self._multiples(_size(" == ".join(pair)))
        for call in (x for text in pair for x in ast.walk(_parsed(text)) if type(x) is ast.Call):
            terms = call.func, *call.args
            function, left, right = (ast.unparse(x).replace("**", "^") for x in terms)
            if function in ("min", "max"):
                smaller = self._holds(f"{left} <= {right}")
                if self._holds(f"{left} == {right}"):  # a slice of a table, which it fills
                    smaller = right.isdigit() == (function == "min")
                yield _bound(left, "<=" if smaller else ">=", right)
            elif self._holds(f"mod({left}, {right}) == 0"):
                if function == "floordiv" and right.isdigit():
                    yield _Assumption(f"{right}*floordiv({left}, {right})", "==", left)
                yield _Assumption(f"mod({left}, {right})", "==", "0")
        ours, theirs = (set(_NAME.findall(text)) for text in pair)
        for first, second in itertools.combinations(self._example, 2):
            apart = {first, second} <= ours ^ theirs and (first in ours) != (second in ours)
            if apart and self._example[first] == self._example[second]:
                yield _Assumption(second, "=", first)


def _quotient(size: Any, native: Any, divisor: Any) -> Any:
    """``size // divisor`` in one spelling, so that two strided paths end at the same size."""
    if not isinstance(divisor, int | np.integer) or divisor < 1:
        return native(size, divisor)
    if str(size).startswith("-"):
        return -_quotient(int(divisor) - 1 - size, native, divisor)
    constant = re.search(r" ([+-]) (\d+)$", str(size))
    whole = int("".join(constant.groups())) // int(divisor) if constant else 0
    return size if divisor == 1 else native(size - whole * int(divisor), divisor) + whole


def _own_caller() -> FrameType | None:
    """The frame that called a special method of a size, if that is the model's own code."""
    caller = sys._getframe(2)
    while caller.f_code.co_name == "__ne__" and caller.f_back:
        caller = caller.f_back
    return None if caller.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES else caller


def _looks_up(frame: FrameType) -> bool:
    """Whether it may be running ``in`` or ``get``. A call of a jitted function hashes sizes too."""
    code = frame.f_code
    return dis.opname[code.co_code[frame.f_lasti]] == "CONTAINS_OP" or "get" in code.co_names


def _bound(left: str, sign: str, right: str) -> _Assumption:
    """JAX takes no strict inequality."""
    step = {"<": " - 1", ">": " + 1"}.get(sign, "")
    right = str(_size(right + step).value({})) if right.isdigit() else right + step
    return _Assumption(left, f"{sign[0]}=", right)


def _factor(text: str) -> str:
    """JAX's syntax has no brackets but those of a call."""
    return text if re.fullmatch(r"\w+", text) else f"floordiv({text}, 1)"


def _dimension(text: str, scope: Any) -> Any:
    size = _size(text)
    return jax.export.symbolic_shape(text, scope=scope)[0] if size.symbols else size.value({})
