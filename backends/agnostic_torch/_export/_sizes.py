"""PyTorch's symbolic numbers as sizes, and its guards as conditions on them."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from agnostic.port._internal import Builder, Size, formula, symbol
from agnostic_torch._export._internals import ValueRanges, bound_sympy

_TEMPLATES = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "{} // {}"),
    **dict.fromkeys(("Mod", "PythonMod"), "{} % {}"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "{} / {}"),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "{} ** {}"),
    **dict.fromkeys(("floor", "FloorToInt"), "floor({})"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil({})"),
    "TruncToInt": "int({})",
    "TruncToFloat": "float(int({}))",
    "ToFloat": "float({})",
    "RoundToInt": "round({})",
    "Abs": "abs({})",
    "Not": "not {}",
    "Identity": "{}",
    **{f"OpaqueUnaryFn_{name}": f"{name}({{}})" for name in ("sqrt", "log", "log2")},
    "Equality": "{} == {}",
    "Unequality": "{} != {}",
    "LessThan": "{} <= {}",
    "StrictLessThan": "{} < {}",
    "GreaterThan": "{} >= {}",
    "StrictGreaterThan": "{} > {}",
}
_JOINED = {"Mul": " * ", "And": " and ", "Or": " or ", "Max": ", ", "Min": ", "}


class SymbolTable:
    """The free axes of one trace, given its fake inputs by path."""

    def __init__(self, g: Builder, inputs: Mapping[str, Tensor]) -> None:
        self._g, self._known = g, dict[Any, Any]()
        self._env = env = next(iter(inputs.values())).fake_mode.shape_env
        self._example: dict[Any, int] = {}
        axes = [
            (symbol(path, axis), n.node.expr, n.node.hint)
            for path, x in inputs.items()
            for axis, n in enumerate(x.shape)
            if isinstance(n, torch.SymInt) and n.node.expr.free_symbols
        ]
        for name, expression, length in sorted(axes, key=lambda axis: not axis[1].is_Symbol):
            if unknown := expression.free_symbols - set(self._known):
                # PyTorch writes a length that must be a multiple as such: 4 * s.
                (variable,) = unknown
                factor, offset = map(int, sympy.Poly(expression, variable).all_coeffs())
                while name in self._known.values():  # two paths may differ only in punctuation
                    name = Size(f"{name}_0")
                self._known[variable], self._known[expression] = (name - offset) // factor, name
                self._example[variable] = (length - offset) // factor
                if factor != 1:
                    g.require(formula("{} % {} == 0", name - offset, factor))
        self._guards = [env.replace(guard.expr) for guard in env.guards]

    def __call__(self, x: Any) -> Any:
        """A `Size` or a number. Raises `LookupError` for what depends on an array's values."""
        if not isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            return x
        return self._of(x.node.expr)

    def require_guards(self) -> None:
        """Hold inputs to all that tracing and lowering have assumed."""
        env, symbols = self._env, self._example.keys()
        # A guard of a decomposition may fix a length that the inputs already have as free.
        later = [guard.expr for guard in env.guards[len(self._guards) :]]
        later += [x.expr for asserts in env.deferred_runtime_asserts.values() for x in asserts]
        guards = [x if x.free_symbols <= symbols else env.replace(x) for x in self._guards + later]
        guards = [x for x in dict.fromkeys(guards) if x.free_symbols <= symbols]
        ranges = {x: env.var_to_range[x] for x in symbols}
        # Most guards say that some feature map is longer than 1, which a least length implies.
        for guard in guards:
            if len(guard.free_symbols) == 1 and not _implied(guard, ranges):
                (x,) = guard.free_symbols
                lowest = [ValueRanges(n, ranges[x].upper) for n in range(2, self._example[x] + 1)]
                at = bisect.bisect(lowest, False, key=lambda own: _implied(guard, {x: own}))
                ranges[x] &= lowest[at] if at < len(lowest) else ranges[x]
        guards = [x for x in guards if not _implied(x, ranges)]
        for x, bounds in reversed(ranges.items()):
            guards[:0] = [x <= bounds.upper] if bounds.upper.is_Integer else []
            guards[:0] = [x >= bounds.lower] if bounds.lower.is_Integer else []
        for guard in guards:
            self._g.require(self._of(guard))

    def _of(self, x: Any) -> Any:
        if x not in self._known:
            self._known[x] = self._converted(x)
        return self._known[x]

    def _converted(self, x: Any) -> Any:
        kind = type(x).__name__
        if x.is_Symbol:
            raise LookupError(x)
        if x.is_Number or kind.startswith("Boolean"):
            return int(x) if x.is_Integer else float(x) if x.is_Number else bool(x)
        if kind == "Add":
            terms = sorted(x.as_ordered_terms(), key=lambda term: term.could_extract_minus_sign())
            total = 0
            for term in terms:
                minus = term.could_extract_minus_sign()
                total = total - self._of(-term) if minus else total + self._of(term)
            return total
        if kind not in _JOINED and kind not in _TEMPLATES:
            raise ValueError(f"the size {x} has no portable form")
        terms = [self._of(term) for term in x.args]
        if kind in _TEMPLATES:
            return formula(_TEMPLATES[kind], *terms)
        call = kind.lower() if kind in ("Max", "Min") else ""
        return formula(f"{call}({_JOINED[kind].join(['{}'] * len(terms))})", *terms)


def _implied(guard: Any, ranges: Mapping[Any, Any]) -> bool:
    return bound_sympy(guard, dict(ranges)).lower is sympy.true
