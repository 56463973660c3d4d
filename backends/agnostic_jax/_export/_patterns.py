"""Recognising the functions of `ag.nn` in the arithmetic that JAX's libraries spell them with.

A pattern is a tuple of an operation, its arguments and perhaps a dict of its options. In it, a name
stands for anything, but for the same thing each time. A match is replaced only if that cannot
change the result by more than rounding, so a miss costs nothing but speed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from agnostic.port._internal import Node, noted
from agnostic_jax._export._arrays import expanded, is_float, lengths, like, number

Pattern = Any
Rewrite = Callable[..., Node | None]
_REWRITES: dict[str, list[tuple[Pattern, Rewrite]]] = {}
_COMMUTING = ("xp.add", "xp.multiply", "xp.maximum")


def raised(node: Node) -> Node:
    """The call that `node` completes, or else `node`."""
    for pattern, rewrite in _REWRITES.get(node.op, ()) if is_float(node.dtype) else ():
        if (found := _match(pattern, node, {})) is not None:
            result = rewrite(node.builder, **found)
            if result is not None and result.shape == node.shape:
                return result
    return node


def _match(pattern: Pattern, x: Any, found: dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(pattern, str):
        return {**found, pattern: x} if found.get(pattern, x) == x else None
    if not isinstance(pattern, tuple):
        value = number(x) if isinstance(x, Node) else x
        close = isinstance(value, int | float) and math.isclose(value, pattern, rel_tol=1e-7)
        return found if close else None
    op, *args = pattern
    options = args.pop() if isinstance(args[-1], dict) else {}
    if not isinstance(x, Node) or (x.op, len(x.args), set(x.kwargs)) != (op, len(args), {*options}):
        return None
    for order in (x.args, x.args[::-1])[: 1 + (op in _COMMUTING)]:
        bound: dict[str, Any] | None = found
        for part, y in zip(
            [*args, *options.values()], [*order, *map(x.kwargs.get, options)], strict=True
        ):
            bound = None if bound is None else _match(part, y, bound)
        if bound is not None:
            return bound
    return None


def _rewrites(*patterns: Pattern) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for pattern in patterns:
            _REWRITES.setdefault(pattern[0], []).append((pattern, rewrite))
        return rewrite

    return register


def _op(name: str) -> Callable[..., Pattern]:
    return lambda *args, **options: (name, *args, *[options] * bool(options))


_add, _sub, _mul, _div, _max, _pow, _square, _exp, _expand, _sum, _mean = (
    _op(f"xp.{name}")
    for name in [
        "add",
        "subtract",
        "multiply",
        "divide",
        "maximum",
        "pow",
        "square",
        "exp",
        "expand_dims",
        "sum",
        "mean",
    ]
)


def _is_vector(x: Any, of: Node) -> bool:
    return isinstance(x, Node) and x.shape == of.shape[-1:] and x.dtype == of.dtype


# Activations


@_rewrites(_mul("x", ("nn.sigmoid", "x")))
def _silu(g: Any, x: Node) -> Node:
    return like(x, g.nn.silu(x))


_CUBIC = _mul(math.sqrt(2 / math.pi), _add("x", _mul(0.044715, _pow("x", 3))))


@_rewrites(_mul("x", _mul(0.5, _add(1, ("xp.tanh", _CUBIC)))))
def _tanh_gelu(g: Any, x: Node) -> Node:
    return like(x, g.nn.gelu(x, approximate="tanh"))


@_rewrites(_mul(_mul(0.5, "x"), ("special.erfc", _mul(("xp.negative", "x"), math.sqrt(0.5)))))
def _gelu(g: Any, x: Node) -> Node:
    return like(x, g.nn.gelu(x))


_PEAK = _max(-math.inf, ("xp.max", "x", {"axis": "axis"}))
_SHIFTED = _sub("x", ("stop_gradient", _expand(_PEAK, axis="axis")))
_TOTAL = _expand(_sum(_exp(_SHIFTED), axis="axis"), axis="axis")


@_rewrites(_div(_exp(_SHIFTED), _TOTAL))
def _softmax(g: Any, x: Node, axis: int) -> Node:
    return like(x, g.nn.softmax(x, axis))


@_rewrites(_sub(_SHIFTED, ("xp.log", _TOTAL)))
def _log_softmax(g: Any, x: Node, axis: int) -> Node:
    return like(x, g.nn.log_softmax(x, axis))


# Layers


@_rewrites(_add(("nn.linear", "x", "weight"), "bias"))
def _biased(g: Any, x: Node, weight: Node, bias: Any) -> Node | None:
    if not isinstance(bias, Node) or bias.shape != weight.shape[:1]:
        return None
    return noted(g.nn.linear(x, weight, bias), (*x.shape[:-1], *bias.shape), x.dtype)


_KEPT = ("xp.not_equal", ("nn.dropout", "ones", "p", {"key": "key"}), 0)


@_rewrites(("xp.where", _KEPT, _div("x", "kept"), 0))
def _dropout(g: Any, x: Any, ones: Node, p: float, kept: Any, key: Node) -> Node | None:
    if getattr(x, "shape", None) != ones.shape or number(ones) != 1:  # a mask that is broadcast
        return None
    if not (isinstance(kept, float) and math.isclose(kept, 1 - p)):
        return None
    return like(x, g.nn.dropout(x, p, key=key))


@_rewrites(_sub(_add(("random.uniform", "key", "shape"), 1), 1))
def _uniform(g: Any, key: Node, shape: Any) -> Node:
    return noted(g.random.uniform(key, shape), shape, "float32")


@_rewrites(_div(_sum("x", axis="axis"), "count"))
def _averaged(g: Any, x: Node, axis: Any, count: Any) -> Node | None:
    axes = [axis % x.ndim] if isinstance(axis, int) else axis
    if math.prod(lengths(x, axes)) != count:
        return None
    shape = [n for at, n in enumerate(x.shape) if at not in axes]
    return noted(g.xp.mean(x, axis=axis), shape, x.dtype)


@_rewrites(_div(_expand(_sum("x", axis=-1), axis=-1), "count"))
def _row_means(g: Any, x: Node, count: Any) -> Node | None:
    mean = _averaged(g, x, -1, count)
    return None if mean is None else expanded(mean, [mean.ndim])


# Norms over the last axis, as Flax, Equinox and most hand-written models spell them


def _column(pattern: Pattern) -> Pattern:
    return _expand(pattern, axis=-1)


def _inverse_roots(*variances: Pattern) -> list[Pattern]:
    """Each variance may get its last axis back before it meets `eps`, or after."""
    return [
        pattern
        for v in variances
        for pattern in (_pow(_add(_column(v), "eps"), -0.5), _column(_pow(_add(v, "eps"), -0.5)))
    ]


_MEAN, _MEAN_SQUARE = _mean("x", axis=-1), _mean(_square("x"), axis=-1)
_CENTRED = _sub("x", _column(_MEAN))
_VARIANCE = _mean(_square(_CENTRED), axis=-1)
_SCALES = [
    *_inverse_roots(_VARIANCE, _max(0, _sub(_MEAN_SQUARE, _square(_MEAN)))),
    _pow(_add(_max(0, _column(_VARIANCE)), "eps"), -0.5),
]


def _norm(
    name: str, g: Any, x: Node, eps: Any, weight: Any = None, bias: Any = None
) -> Node | None:
    affine = [y for y in (weight, bias) if y is not None]
    if not isinstance(eps, float) or eps < 0 or not all(_is_vector(y, x) for y in affine):
        return None
    return like(x, g.call(name, x, x.shape[-1:], *affine, eps=eps))


@_rewrites(
    *[_mul(_CENTRED, y) for scale in _SCALES for y in (scale, _mul(scale, "weight"))],
    _div(_CENTRED, ("xp.sqrt", _add(_column(_VARIANCE), "eps"))),
    _mul(("nn.layer_norm", "x", "shape", {"eps": "eps"}), "weight"),
    _add(("nn.layer_norm", "x", "shape", "weight", {"eps": "eps"}), "bias"),
)
def _layer_norm(g: Any, shape: Any = None, **found: Any) -> Node | None:
    return _norm("nn.layer_norm", g, **found)


@_rewrites(
    *[
        _mul(x, y)
        for x in ("x", _sub("x", 0))
        for scale in _inverse_roots(_MEAN_SQUARE)
        for y in (scale, _mul(scale, "weight"))
    ],
    _mul(("nn.rms_norm", "x", "shape", {"eps": "eps"}), "weight"),
)
def _rms_norm(g: Any, shape: Any = None, **found: Any) -> Node | None:
    return _norm("nn.rms_norm", g, **found)
