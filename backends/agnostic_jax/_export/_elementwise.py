"""Elementwise primitives, with JAX's values and JAX's derivatives at kinks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from agnostic.extend import numpy_dtype
from agnostic.port._internal import Builder, Node, Size, formula, noted
from agnostic_jax._export._arrays import (
    NoPortableForm,
    Rule,
    Target,
    broadcast,
    common_shape,
    compact,
    is_float,
    like,
    number,
)
from agnostic_jax._export._patterns import raised

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh ceil cos cosh exp expm1 floor log log1p sign sin sinh "
    "sqrt square tan tanh"
)
_FUNCTIONS = {
    **{name: f"xp.{name}" for name in _SAME_NAME.split()},
    **{name: f"special.{name}" for name in ("digamma", "erf", "erfc", "lgamma")},
    "add": "xp.add",
    "add_any": "xp.add",
    "sub": "xp.subtract",
    "mul": "xp.multiply",
    "neg": "xp.negative",
    "max": "xp.maximum",
    "min": "xp.minimum",
    "eq": "xp.equal",
    "ne": "xp.not_equal",
    "lt": "xp.less",
    "le": "xp.less_equal",
    "gt": "xp.greater",
    "ge": "xp.greater_equal",
    "and": "xp.bitwise_and",
    "or": "xp.bitwise_or",
    "xor": "xp.bitwise_xor",
    "not": "xp.bitwise_invert",
    "is_finite": "xp.isfinite",
    "logistic": "nn.sigmoid",
    "stop_gradient": "stop_gradient",
}
_ON_BOOLS = {
    **dict.fromkeys(("xp.bitwise_and", "xp.minimum", "xp.multiply"), "xp.logical_and"),
    **dict.fromkeys(("xp.bitwise_or", "xp.maximum", "xp.add"), "xp.logical_or"),
    "xp.bitwise_xor": "xp.logical_xor",
    "xp.bitwise_invert": "xp.logical_not",
}
_OPERATORS = {
    "xp.add": "{} + {}",
    "xp.subtract": "{} - {}",
    "xp.multiply": "{} * {}",
    "xp.divide": "{} / {}",
    "xp.equal": "{} == {}",
    "xp.not_equal": "{} != {}",
    "xp.less": "{} < {}",
    "xp.less_equal": "{} <= {}",
    "xp.greater": "{} > {}",
    "xp.greater_equal": "{} >= {}",
}
"""These take a Python number on either side."""
_OF_SIZES = _OPERATORS | {
    "xp.maximum": "max({}, {})",
    "xp.minimum": "min({}, {})",
    "xp.where": "{1} if {0} else {2}",
}
_ERF_INV = (
    (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
     -0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
    (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
     -0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)  # fmt: skip
"""The centre and the tails, from Giles, "Approximating the erfinv function" (2010)."""


def scalar(value: Any) -> Any:
    """A Python number. A float32 gets the fewest digits that give it back."""
    short = value.dtype == np.float32 and abs(value) < 1e38  # and not rounded up beyond the largest
    return float(str(value[()])) if short else value.item()


def apply(op: str, *operands: Any, dtype: str | None = None) -> Node:
    """One broadcasting call. Python numbers among `operands` take the dtype of the last node."""
    last = [x for x in operands if isinstance(x, Node)][-1]
    g, dtype = last.builder, dtype or last.dtype
    nodes = [compact(x) if isinstance(x, Node) else g.full((), x, last.dtype) for x in operands]
    op = _ON_BOOLS.get(op, op) if last.dtype == "bool" else op
    if (value := _folded(op, nodes)) is not None:
        return g.full((), value, dtype)
    args: list[Any] = list(nodes)
    if op in _OPERATORS or op == "xp.where":
        bare = [at for at in (-1, -2) if number(nodes[at]) is not None and last.dtype != "bool"]
        for at in bare[:1]:
            args[at] = number(nodes[at])
    return raised(noted(g.call(op, *args), common_shape(nodes), dtype))


def _folded(op: str, operands: list[Node]) -> Any:
    """The result, if it follows from numbers and sizes alone."""
    values = [number(x) for x in operands]
    if any(x is None for x in values):
        return None
    if op == "stop_gradient":
        return values[0]
    if any(isinstance(x, Size) for x in values):
        exact = op in _OF_SIZES and operands[-1].dtype in ("int32", "int64")
        return formula(_OF_SIZES[op], *values) if exact else None
    if not op.startswith("xp."):
        return None
    with np.errstate(all="ignore"):
        typed = [np.asarray(x, numpy_dtype(y.dtype)) for x, y in zip(values, operands, strict=True)]
        return scalar(getattr(np, op[3:])(*typed))


def compare(op: str, x: Any, y: Any) -> Node:
    return apply(f"xp.{op}", x, y, dtype="bool")


def where(condition: Node, x: Any, y: Any) -> Node:
    if isinstance(number(condition), bool) and isinstance(
        chosen := (y, x)[number(condition)], Node
    ):
        return chosen
    return apply("xp.where", condition, x, y)


def cast(x: Node, dtype: str) -> Node:
    g, value = x.builder, number(x)
    if x.dtype == dtype:
        return x
    if isinstance(value, Size) and x.dtype.startswith("int") and dtype[-2:] in ("32", "64"):
        return g.full(x.shape, value, dtype)
    if value is not None and not isinstance(value, Size):
        with np.errstate(all="ignore"):
            value = np.asarray(value, numpy_dtype(x.dtype)).astype(numpy_dtype(dtype))
        return g.full(x.shape, scalar(value), dtype)
    return broadcast(g.cast(compact(x), dtype), x.shape)


def _call(op: str, out: Target, *operands: Node, **_: Any) -> Node:
    if out.dtype != "bool":
        operands = tuple([cast(x, out.dtype) for x in operands])
    elif op.startswith(("xp.less", "xp.greater")) and operands[0].dtype == "bool":
        operands = tuple([cast(x, "int32") for x in operands])
    return apply(op, *operands, dtype=out.dtype)


def _convert(out: Target, x: Node, **_: Any) -> Node:
    """JAX takes a float to the nearest integer that the dtype has, and NaN to 0."""
    if not (is_float(x.dtype) and "int" in out.dtype):
        return cast(x, out.dtype)
    limits = np.iinfo(out.dtype)
    x = x if x.dtype == "float64" else cast(x, "float32")
    low, high = compare("less_equal", x, float(limits.min)), compare("less", x, float(limits.max))
    inner = cast(
        where(apply("xp.bitwise_and", high, apply("xp.bitwise_invert", low)), x, 0.0), out.dtype
    )
    above = compare("greater_equal", x, float(limits.max))
    return where(above, limits.max, where(low, limits.min, inner))


def _abs(out: Target, x: Node) -> Node:
    """Its slope at 0 is 1. Subtracting from 0, and adding 0, leave no negative zero."""
    if not is_float(x.dtype):
        return apply("xp.abs", x)
    return where(compare("less", x, 0.0), apply("xp.negative", x), apply("xp.add", x, 0.0))


def _rem(out: Target, x: Node, y: Node) -> Node:
    """With the sign of `x`."""
    sign = where(compare("less", x, 0), -1, out.g.full((), 1, x.dtype)) if x.dtype[0] != "u" else 1
    size = apply("xp.remainder", apply("xp.multiply", x, sign), apply("xp.abs", y))
    return apply("xp.multiply", size, sign)


def _div(out: Target, x: Node, y: Node) -> Node:
    """Integers are rounded toward 0."""
    if is_float(out.dtype):
        return apply("xp.divide", x, y)
    return apply("xp.floor_divide", apply("xp.subtract", x, _rem(out, x, y)), y)


def _integer_pow(out: Target, x: Node, *, y: int) -> Node:
    if y == 2:
        return apply("xp.square", x)
    return like(compact(x), compact(x) ** y)


def _pow(out: Target, x: Node, y: Node) -> Node:
    x, y = compact(x), compact(cast(y, out.dtype))
    return apply("xp.pow", x, y) if number(y) is None else like(x, x ** number(y))


def _round(out: Target, x: Node, *, rounding_method: Any) -> Node:
    nearest = apply("xp.round", x)
    if rounding_method.name == "TO_NEAREST_EVEN":
        return nearest
    tie = compare("equal", apply("xp.abs", apply("xp.subtract", x, nearest)), 0.5)
    away = apply("xp.add", apply("xp.trunc", x), apply("xp.sign", x))
    return where(tie, away, nearest)


def _reduce_precision(out: Target, x: Node, *, exponent_bits: int, mantissa_bits: int) -> Node:
    own = ml_dtypes.finfo(numpy_dtype(x.dtype))
    if exponent_bits < own.nexp or mantissa_bits < own.nmant:
        raise NoPortableForm("to fewer bits than its dtype has")
    return x


def _select(out: Target, which: Node, *cases: Node) -> Node:
    if which.dtype == "bool":
        return where(which, *cases[::-1])
    chosen = cases[0]
    for at, case in enumerate(cases[1:], 1):
        chosen = where(compare("greater_equal", which, at), case, chosen)
    return chosen


def _clamp(out: Target, low: Node, x: Node, high: Node) -> Node:
    """At a bound, nothing has a gradient."""
    for op, bound in ("less", low), ("greater", high):
        edge = where(compare("equal", x, bound), apply("stop_gradient", x), x)
        x = where(compare(op, x, bound), bound, edge)
    return x


def _total_order(name: str, out: Target, x: Node, y: Node) -> Node:
    """NaN is the largest, and equal to itself."""
    if not is_float(x.dtype):
        return compare(name, x, y)
    missing = [cast(compare("not_equal", z, z), "int32") for z in (x, y)]
    either = compare("greater", apply("xp.add", *missing), 0)
    return where(either, compare(name, *missing), compare(name, x, y))


def _shift(op: str, out: Target, x: Node, count: Node, *, logical: bool = False) -> Node:
    bits, signed = np.iinfo(x.dtype).bits, x.dtype[0] != "u"
    if op == "right" and not logical and not signed:
        raise NoPortableForm("of unsigned integers")
    inside = apply(
        "xp.bitwise_and", compare("greater_equal", count, 0), compare("less", count, bits)
    )
    y = apply(f"xp.bitwise_{op}_shift", x, where(inside, count, bits - 1))
    if logical and signed:  # clear the copies of the sign
        top = apply("xp.bitwise_right_shift", np.iinfo(x.dtype).min, where(inside, count, 0))
        copies = apply("xp.bitwise_left_shift", top, 1)
        y = apply("xp.bitwise_and", y, apply("xp.bitwise_invert", copies))
    return y if op == "right" and not logical else where(inside, y, 0)


def _formula(function: Callable[[Builder, Node], Node]) -> Rule:
    def rule(out: Target, x: Node, **_: Any) -> Node:
        return like(compact(x), function(out.g, compact(x)))

    return rule


def _polynomial(terms: Any, x: Node) -> Node:
    return functools.reduce(lambda total, term: total * x + term, terms)


def _erf_inv(out: Target, x: Node) -> Node:
    if x.dtype == "float64":
        raise NoPortableForm("in float64")
    xp, x = out.g.xp, cast(x, "float32")
    w = -xp.log((1.0 - x) * (1.0 + x))
    centre = _polynomial(_ERF_INV[0], w - 2.5)
    tails = _polynomial(_ERF_INV[1], xp.sqrt(xp.clip(w, 5.0, None)) - 3.0)
    factor = xp.where(xp.equal(xp.abs(x), 1.0), math.inf, xp.where(w < 5.0, centre, tails))
    return cast(like(x, factor * x), out.dtype)


def _same(out: Target, *operands: Node, **_: Any) -> Any:
    return operands


def _broadcasting(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def whole(out: Target, *operands: Node, **params: Any) -> Node:
        return broadcast(rule(out, *operands, **params), out.shape)

    return whole


_RULES: dict[str, Rule] = {
    **{name: functools.partial(_call, op) for name, op in _FUNCTIONS.items()},
    "abs": _abs,
    "cbrt": _formula(lambda g, x: g.xp.sign(x) * g.xp.abs(x) ** (1 / 3)),
    "clamp": _clamp,
    "convert_element_type": _convert,
    "div": _div,
    "erf_inv": _erf_inv,
    "exp2": _formula(lambda g, x: g.xp.exp(x * math.log(2))),
    "integer_pow": _integer_pow,
    "le_to": functools.partial(_total_order, "less_equal"),
    "lt_to": functools.partial(_total_order, "less"),
    "one_minus_square": _formula(lambda g, x: (1 + x) * (1 - x)),
    "pow": _pow,
    "reduce_precision": _reduce_precision,
    "rem": _rem,
    "round": _round,
    "rsqrt": _formula(lambda g, x: x**-0.5),
    "select_n": _select,
    "shift_left": functools.partial(_shift, "left"),
    "shift_right_arithmetic": functools.partial(_shift, "right"),
    "shift_right_logical": functools.partial(_shift, "right", logical=True),
}
UNCHANGED = [
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "reshard",
    "sharding_constraint",
    "stage",
]
ELEMENTWISE: dict[str, Rule] = {
    **{name: _broadcasting(rule) for name, rule in _RULES.items()},
    **dict.fromkeys(UNCHANGED, _same),
}
