"""PyTorch's elementwise operations, reductions, products and draws, with its type promotion."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from agnostic.extend import dtype_name
from agnostic.port._internal import DType, Node, Size, noted
from agnostic_torch._export._table import LOWERINGS, AtenCall, along, lowers

_ALIKE = (
    "abs acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 reciprocal sign "
    "sin sinh sqrt square tan"
)
_UNARY = {
    **{name: f"xp.{name}" for name in _ALIKE.split()},
    **{name: f"special.{name}" for name in ("erf", "erfc", "lgamma", "digamma")},
    "neg": "xp.negative",
    "sgn": "xp.sign",
    "sigmoid": "nn.sigmoid",
    "tanh": "xp.tanh",
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


def _unary(op: str, c: AtenCall, x: Node) -> Node:
    return c.g.call(op, c.cast(x))


def _rounding(name: str, c: AtenCall, x: Node) -> Node:
    return c.g.call(f"xp.{name}", x) if "float" in x.dtype else x


def _testing(name: str, c: AtenCall, x: Node) -> Node:
    return c.g.call(f"xp.{name}", x if "float" in x.dtype else c.cast(x, "float32"))


def _comparison(name: str, c: AtenCall, x: Node, y: Any) -> Node:
    def like(x: Any) -> Any:
        if isinstance(x, Size):
            return x.value(dict.fromkeys(x.symbols, 2**10))
        if isinstance(x, Node):
            return torch.empty((1,) * x.ndim, dtype=getattr(torch, x.dtype), device="meta")
        return x

    dtype = dtype_name(torch.result_type(like(x), like(y)))
    dtype = "int32" if dtype == "bool" else dtype
    return c.g.call(f"xp.{name}", c.cast(x, dtype), c.cast(y, dtype))


def _on_arrays(name: str, c: AtenCall, x: Node, y: Any) -> Node:
    if c.dtype == "bool":
        name = {"maximum": "logical_or", "minimum": "logical_and"}.get(name, name)
    return c.g.call(f"xp.{name}", c.array(x), c.array(y))


def _operator(name: str, c: AtenCall, x: Any, y: Any) -> Node:
    if c.dtype == "bool":
        return _on_arrays(name.replace("bitwise", "logical"), c, x, y)
    return c.g.call(f"xp.{name}", c.cast(x) if isinstance(y, Node) else c.array(x), c.cast(y))


def _each(function: Callable[..., Node], names: str = "", **others: str) -> None:
    """Lower `names` to the operations of the same names, and `others` to theirs."""
    for name, op in ({name: name for name in names.split()} | others).items():
        LOWERINGS[name] = functools.partial(function, op)


_each(_unary, **_UNARY)
_each(_rounding, "ceil floor round trunc")
_each(_testing, "isnan isinf isfinite signbit")
_each(_comparison, **_COMPARISONS)
_each(_on_arrays, "atan2 copysign hypot logaddexp maximum minimum")
_each(_on_arrays, "logical_and logical_or logical_xor")
_each(_operator, "floor_divide remainder pow bitwise_and bitwise_or bitwise_xor")
_each(_operator, __and__="bitwise_and", __or__="bitwise_or", __xor__="bitwise_xor")
_each(_operator, "bitwise_left_shift", __lshift__="bitwise_left_shift")
_each(_operator, "bitwise_right_shift", __rshift__="bitwise_right_shift")

LOWERINGS.update(
    rsqrt=lambda c, x: 1.0 / c.xp.sqrt(c.cast(x)),
    logical_not=lambda c, x: c.xp.logical_not(c.cast(x)),
    bitwise_not=lambda c, x: c.xp.logical_not(x) if c.dtype == "bool" else ~x,
    exp2=lambda c, x: c.xp.pow(2.0, c.cast(x)),
    rsub=lambda c, x, y, alpha=1: _subtract(c, y, x, alpha),
    clamp_min=lambda c, x, low: _clamp(c, x, low),
    clamp_max=lambda c, x, high: _clamp(c, x, None, high),
    masked_fill=lambda c, x, mask, value: _where(c, mask, value, x),
    fmod=lambda c, x, y: c.cast(x) - _divide(c, x, y, rounding_mode="trunc") * c.cast(y),
)


@lowers("mul")
def _multiply(c: AtenCall, x: Any, y: Any) -> Node:
    return _operator("bitwise_and" if c.dtype == "bool" else "multiply", c, x, y)


@lowers("add")
def _add(c: AtenCall, x: Any, y: Any, alpha: Any = 1) -> Node:
    if y == 0 and "int" in c.dtype:
        return c.array(x)
    y = y if alpha == 1 else _scaled(c, y, alpha)
    return _operator("bitwise_or" if c.dtype == "bool" else "add", c, x, y)


@lowers("sub")
def _subtract(c: AtenCall, x: Any, y: Any, alpha: Any = 1) -> Node:
    return _operator("subtract", c, x, y if alpha == 1 else _scaled(c, y, alpha))


def _scaled(c: AtenCall, x: Any, factor: Any) -> Node:
    return noted(c.array(x) * c.cast(factor), None, c.dtype)


@lowers("div true_divide")
def _divide(c: AtenCall, x: Any, y: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return _operator("divide", c, x, y)
    if rounding_mode == "floor":
        return _operator("floor_divide", c, x, y)
    if "float" in c.dtype:
        return c.xp.trunc(_operator("divide", c, x, y))
    x, y = c.array(x), c.array(y)
    return c.xp.abs(x) // c.xp.abs(y) * c.xp.sign(x) * c.xp.sign(y)


@lowers("where")
def _where(c: AtenCall, mask: Node, x: Any, y: Any) -> Node:
    return c.xp.where(c.cast(mask, "bool"), c.array(x), c.array(y))


@lowers("clamp clip")
def _clamp(c: AtenCall, x: Node, min: Any = None, max: Any = None) -> Node:
    x = c.cast(x)
    for bound, beyond in ((min, operator.lt), (max, operator.gt)):
        if bound is not None:  # at a bound, the gradient goes to `x`
            x = c.xp.where(beyond(x, c.cast(bound)), c.array(bound), x)
    return x


# Reductions


def _axes(x: Node, dim: Any) -> Any:
    return None if dim in (None, (), []) or not x.ndim else dim


def _reduction(
    name: str, c: AtenCall, x: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    if c.dtype == "bool":
        name = {"max": "any", "min": "all"}.get(name, name)
    same = {"dtype": DType(c.dtype)} if name in ("sum", "prod") and "int" in c.dtype else {}
    x = c.cast(x, "bool" if name in ("any", "all") else c.dtype)
    y = c.g.call(f"xp.{name}", x, axis=_axes(x, dim), keepdims=keepdim, **same)
    return c.cast(y) if name in ("any", "all") and c.dtype != "bool" else y


def _position(name: str, c: AtenCall, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    x = c.cast(x, "int32") if x.dtype == "bool" else x
    return c.cast(c.g.call(f"xp.{name}", x, axis=_axes(x, dim), keepdims=keepdim), "int64")


def _extreme(name: str, c: AtenCall, x: Node, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Node):
        return _on_arrays(f"{name}imum", c, x, dim)
    if dim is None:
        return _reduction(name, c, x)
    at = _position(f"arg{name}", c, x, dim, keepdim=True)
    found = c.xp.take_along_axis(x, at, axis=dim), at
    return found if keepdim else [c.xp.squeeze(y, axis=dim) for y in found]


def _running(name: str, c: AtenCall, x: Node, dim: int, *, dtype: Any = None) -> Node:
    if not x.ndim:
        return c.cast(x)
    return c.g.call(f"xp.cumulative_{name}", c.cast(x), axis=dim, dtype=DType(c.dtype))


for _name in ("sum", "mean", "prod", "any", "all"):
    LOWERINGS[_name] = functools.partial(_reduction, _name)
for _name in ("max", "min"):
    LOWERINGS[_name] = functools.partial(_extreme, _name)
    LOWERINGS[f"a{_name}"] = functools.partial(_reduction, _name)
    LOWERINGS[f"arg{_name}"] = functools.partial(_position, f"arg{_name}")
for _name in ("sum", "prod"):
    LOWERINGS[f"cum{_name}"] = functools.partial(_running, _name)


@lowers("var")
def _variance(
    c: AtenCall,
    x: Node,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Node:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    correction = int(unbiased) if correction is None else correction
    return c.xp.var(x, axis=_axes(x, dim), keepdims=keepdim, correction=correction)


@lowers("var_mean")
def _moments(c: AtenCall, x: Node, dim: Any = None, *args: Any, **options: Any) -> Any:
    variance = _variance(c, x, dim, *args, **options)
    return variance, c.xp.mean(
        x, axis=variance.kwargs["axis"], keepdims=variance.kwargs["keepdims"]
    )


def _root(c: AtenCall, x: Node, order: float = 2.0) -> Node:
    """A root of a sum of powers, whose gradient at zero is zero, as in PyTorch."""
    zero = c.xp.equal(x, 0.0)
    safe = c.xp.where(zero, c.array(1), x)
    return c.xp.where(zero, c.array(0), c.xp.sqrt(safe) if order == 2 else safe ** (1 / order))


@lowers("std_mean")
def _deviation_and_mean(c: AtenCall, *args: Any, **options: Any) -> Any:
    variance, mean = _moments(c, *args, **options)
    return _root(c, variance), mean


LOWERINGS.update(
    std=lambda c, *args, **options: _root(c, _variance(c, *args, **options)),
    logsumexp=lambda c, x, dim, keepdim=False: c.special.logsumexp(
        c.cast(x), _axes(x, dim), keepdims=keepdim
    ),
)


@lowers("linalg_vector_norm norm")
def _norm(
    c: AtenCall,
    x: Node,
    order: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Node:
    order, x, over = (
        2 if order is None else order,
        c.cast(x),
        {"axis": _axes(x, dim), "keepdims": keepdim},
    )
    if order in (1, math.inf):
        return (c.xp.sum if order == 1 else c.xp.max)(c.xp.abs(x), **over)
    if order <= 0:
        raise NotImplementedError
    return _root(c, c.xp.sum(x * x if order == 2 else c.xp.abs(x) ** float(order), **over), order)


@lowers("sort")
def _sort(
    c: AtenCall, x: Node, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> Any:
    keys = c.cast(x, "int32") if x.dtype == "bool" else x
    order = c.xp.argsort(keys, axis=dim, descending=descending, stable=True)
    return c.xp.take_along_axis(x, order, axis=dim), c.cast(order, "int64")


@lowers("topk")
def _top(
    c: AtenCall, x: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if not largest:
        return [along(noted(y, x.shape, None), dim, slice(k)) for y in _sort(c, x, dim)]
    values, at = c.g.items(c.special.top_k(x, k, dim), 2)
    return values, c.cast(at, "int64")


@lowers("searchsorted")
def _search(
    c: AtenCall,
    edges: Node,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
) -> Node:
    if edges.ndim != 1 or not isinstance(x, Node) or x.dtype != edges.dtype:
        raise NotImplementedError
    return c.cast(c.xp.searchsorted(edges, x, side=side or ("right" if right else "left")))


LOWERINGS["bucketize"] = lambda c, x, edges, **options: _search(c, edges, x, **options)


@lowers("histc")
def _histogram(c: AtenCall, x: Node, bins: int = 100, min: float = 0, max: float = 0) -> Node:
    if min == max:
        raise NotImplementedError
    x = c.xp.reshape(c.cast(x, "float32"), (math.prod(x.shape), 1))
    at = c.xp.clip(c.xp.floor((x - float(min)) * float(bins) / float(max - min)), None, bins - 1.0)
    hits = c.xp.equal(at, c.arange(bins, dtype="float32")) & (x <= float(max))
    return c.xp.sum(c.cast(hits), axis=0, dtype=DType(c.dtype))


# Products

LOWERINGS.update(
    dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), lambda c, x, y: c.cast(x) @ c.cast(y)),
    einsum=lambda c, text, xs, *, path=None: c.special.einsum(text, *map(c.cast, xs)),
)


@lowers("addmm baddbmm addmv")
def _add_product(
    c: AtenCall, bias: Node, x: Node, y: Node, *, beta: Any = 1, alpha: Any = 1
) -> Node:
    product = c.cast(x) @ c.cast(y)
    product = product if alpha == 1 else product * c.cast(alpha)
    if beta == 0:
        return product
    return product + (c.cast(bias) if beta == 1 else c.cast(bias) * c.cast(beta))


@lowers("_grouped_mm transformers::grouped_mm_fallback")
def _experts(
    c: AtenCall, x: Node, weights: Node, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Node:
    """Each run of rows times its own matrix. The runs depend on values, so all rows meet each."""
    if (x.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None:
        raise NotImplementedError
    rows = c.arange(x.shape[0], 1, offs.dtype)
    group = c.xp.sum(c.cast(rows >= offs, "int32"), axis=1, keepdims=True, dtype=DType("int32"))

    def step(carry: list[Node], xs: list[Node]) -> tuple[list[Node], list[Node]]:
        return [c.xp.where(c.xp.equal(group, xs[0]), c.cast(x) @ xs[1], carry[0])], []

    count, zeros = weights.shape[0], c.g.full(c.shape, 0.0, c.dtype)
    return c.g.scan(step, [zeros], [c.arange(count), c.cast(weights)], count)[0][0]


# Draws


def _drawn(name: str, c: AtenCall) -> Node:
    return c.cast(c.g.call(f"random.{name}", c.g.key(), c.shape))


LOWERINGS.update(
    dict.fromkeys(("rand", "rand_like"), lambda c, like, **_: _drawn("uniform", c)),
    uniform=lambda c, x, low=0.0, high=1.0, **_: _drawn("uniform", c) * (high - low) + low,
    randint=lambda c, *args, **_: c.cast(
        c.g.random.randint(c.g.key(), c.shape, *(0, *args)[-3:-1])
    ),
)
LOWERINGS.update(dict.fromkeys(("randn", "randn_like"), lambda c, like, **_: _drawn("normal", c)))


@lowers("normal_")
def _normal(c: AtenCall, x: Any, mean: Any = 0.0, std: Any = 1.0, **options: Any) -> Node:
    if not (isinstance(x, Node) and isinstance(mean, float | int) and isinstance(std, float | int)):
        raise NotImplementedError
    return _drawn("normal", c) * float(std) + float(mean)


LOWERINGS["bernoulli_"] = lambda c, x, p=0.5, **options: _bernoulli(c, x, p)


@lowers("bernoulli")
def _bernoulli(c: AtenCall, x: Node, p: Any = None, **options: Any) -> Node:
    return c.cast(c.g.random.bernoulli(c.g.key(), x if p is None else p, c.shape))
