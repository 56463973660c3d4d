"""Functions of each entry. At a kink, each has the slope that TensorFlow gives it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from agnostic.port._internal import Builder, Node, noted
from agnostic_tensorflow._export._lowering import PATTERNS, RULES, GraphLowering, Match, lowers
from agnostic_tensorflow._export._values import ComplexPair, NotLowered, Value

SELU_SCALE = 1.0507009873554805


def _extreme(g: Builder, x: Any, y: Any, beaten: Callable[[Any, Any], Node]) -> Node:
    """Of equal operands the first gets all of the gradient, and NaN wins."""
    wins = beaten(x, y)
    if isinstance(y, Node) and "float" in y.dtype:
        wins = wins | g.xp.isnan(y)
    return g.xp.where(wins, y, x)


def _unless_zero(g: Builder, guard: Node, function: Callable[[Node], Node], safe: Node) -> Node:
    """0 where `guard` is, and elsewhere `function(safe)`, with no NaN in the gradient."""
    zero = g.xp.equal(guard, 0)
    return g.xp.where(zero, 0.0, function(g.xp.where(zero, 1.0, safe)))


def _truncated_mod(g: Builder, x: Node, y: Node) -> Node:
    return g.xp.sign(x) * (g.xp.abs(x) % g.xp.abs(y))


_SAME_NAME = {
    "xp": (
        "Abs Acos Acosh Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh Exp Expm1 Floor IsFinite IsInf "
        "IsNan Log Log1p Round Sign Sin Sinh Sqrt Square Tan Tanh"
    ),
    "nn": "Elu Relu Relu6 Sigmoid Softplus Softsign",
    "special": "Digamma Erf Erfc Lgamma",
}
_CALLS = {
    **{x: f"{module}.{x.lower()}" for module, names in _SAME_NAME.items() for x in names.split()},
    "Inv": "xp.reciprocal",
    "Invert": "xp.bitwise_invert",
    "LogicalAnd": "xp.logical_and",
    "LogicalNot": "xp.logical_not",
    "LogicalOr": "xp.logical_or",
    "Neg": "xp.negative",
    "Reciprocal": "xp.reciprocal",
    "Rint": "xp.round",
    "StopGradient": "stop_gradient",
}
_OPERATORS = {
    "Add": "add",
    "AddV2": "add",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "FloorDiv": "floor_divide",
    "FloorMod": "remainder",
    "Greater": "greater",
    "GreaterEqual": "greater_equal",
    "LeftShift": "bitwise_left_shift",
    "Less": "less",
    "LessEqual": "less_equal",
    "Mul": "multiply",
    "NotEqual": "not_equal",
    "Pow": "pow",
    "RealDiv": "divide",
    "RightShift": "bitwise_right_shift",
    "Sub": "subtract",
}
_OF_OPERANDS: dict[str, Callable[..., Node]] = {
    **{
        kind: lambda g, x, y, name=name: g.call(f"xp.{name}", x, y)
        for kind, name in _OPERATORS.items()
    },
    "Maximum": lambda g, x, y: _extreme(g, x, y, g.xp.less),
    "Minimum": lambda g, x, y: _extreme(g, x, y, g.xp.greater),
    "SelectV2": lambda g, condition, x, y: g.xp.where(condition, x, y),
    "SquaredDifference": lambda g, x, y: g.xp.square(g.xp.subtract(x, y)),
}
"""One of their last two operands may be a Python number."""
_OF_ARRAYS: dict[str, Callable[..., Node]] = {
    "DivNoNan": lambda g, x, y: _unless_zero(g, y, lambda y: x / y, y),
    "Mod": _truncated_mod,
    "MulNoNan": lambda g, x, y: g.xp.where(g.xp.equal(y, 0) & ~g.xp.isfinite(x), 0.0, x) * y,
    "Rsqrt": lambda g, x: 1.0 / g.xp.sqrt(x),
    "Selu": lambda g, x: g.xp.where(x < 0, g.nn.selu(x), x * SELU_SCALE),
    "TruncateMod": _truncated_mod,
    "Xdivy": lambda g, x, y: _unless_zero(g, x, lambda y: x / y, y),
    "Xlog1py": lambda g, x, y: _unless_zero(g, x, lambda y: x * g.xp.log1p(y), y),
    "Xlogy": lambda g, x, y: _unless_zero(g, x, lambda y: x * g.xp.log(y), y),
}
_OF_ARRAYS["AddN"] = lambda g, *xs: functools.reduce(operator.add, xs)
_OF_ARRAYS |= {kind: lambda g, *xs, name=name: g.call(name, *xs) for kind, name in _CALLS.items()}


@lowers(*_OF_OPERANDS, *_OF_ARRAYS)
def _elementwise(t: GraphLowering, *inputs: Value, op: Any, out: str) -> Node:
    shape = t.lengths.broadcast(*[x.shape for x in inputs])
    if op.type in _OF_ARRAYS:
        return noted(_OF_ARRAYS[op.type](t.g, *map(t.node, inputs)), shape, out)
    operands = list(map(t.operand, inputs))
    if not any(isinstance(x, Node) for x in operands[-2:]):
        operands[-1] = t.node(inputs[-1])
    return noted(_OF_OPERANDS[op.type](t.g, *operands), shape, out)


@lowers("Identity", "CheckNumerics", "CheckNumericsV2", "EnsureShape", "Snapshot", "Conj")
@lowers("PlaceholderWithDefault")
def _identity(t: GraphLowering, x: Any) -> Any:
    return x


@lowers("Cast")
def _cast(t: GraphLowering, x: Value, *, out: str) -> Node | ComplexPair:
    if "complex" not in out:
        return t.cast(x, out)
    real = t.cast(x, tf.as_dtype(out).real_dtype.name)
    return ComplexPair(real, t.g.full(real.shape, 0.0, real.dtype))


@lowers("LeakyRelu")
def _leaky_relu(t: GraphLowering, x: Value, *, alpha: float) -> Node:
    return t.like(t.g.nn.leaky_relu(t.node(x), float(str(tf.float32.as_numpy_dtype(alpha)))), x)


@lowers("Select")
def _select(t: GraphLowering, condition: Value, x: Value, y: Value) -> Node:
    rows = t.reshape(condition, (*condition.shape, *[1] * (x.ndim - condition.ndim)))
    shape = t.lengths.broadcast(rows.shape, x.shape, y.shape)
    return noted(t.g.xp.where(rows, t.node(x), t.node(y)), shape, x.dtype)


@lowers("BiasAdd")
def _bias_add(t: GraphLowering, x: Value, bias: Value, *, data_format: str) -> Node:
    if data_format.startswith("NC"):
        bias = t.reshape(bias, (*bias.shape, *[1] * (x.ndim - 2)))
    return noted(t.node(x) + t.node(bias), t.lengths.broadcast(x.shape, bias.shape), x.dtype)


@lowers("Bucketize")
def _bucketize(t: GraphLowering, x: Value, *, boundaries: list[float]) -> Node:
    edges = t.g.constant(tf.constant(boundaries, tf.float32).numpy())
    found = t.g.xp.searchsorted(edges, t.reshape(t.cast(x, "float32"), (-1,)), side="right")
    return t.cast(noted(t.g.xp.reshape(found, x.shape), x.shape, None), "int32")


@lowers("IdentityN")
def _identities(t: GraphLowering, *inputs: Any, op: Any) -> list[Any]:
    if "_gradient_op_type" in op.node_def.attr:
        if not t.frozen:
            raise NotLowered("(a custom gradient, which needs model.trainable = False)")
        t.g.notes.append("Custom gradients are left out, so do not differentiate through it.")
    return list(inputs)


def _marked(t: GraphLowering, op: Any) -> Match | None:
    """A layer that is taken whole, or `tf.nn.silu`, which has a custom gradient."""
    if (name := op.name.rpartition("/")[2]) in t.marks.fused:
        return t.marks.fused[name], op.inputs[int(name.rpartition("_")[2]) :]
    if len(op.inputs) != 3 or (product := op.inputs[0].op).type != "Mul":
        return None
    _, x, beta = op.inputs
    if product.inputs[0] is not x or (gate := product.inputs[1].op).type != "Sigmoid":
        return None
    scaled = gate.inputs[0].op
    if scaled.type != "Mul" or [*map(id, scaled.inputs)] != [id(beta), id(x)]:
        return None
    if tf.get_static_value(beta) != 1:
        return RULES["Identity"], op.inputs[:1]
    return lambda t, x: t.like(t.g.nn.silu(t.node(x)), x), [x]


def _sign_bit(t: GraphLowering, op: Any) -> Match | None:
    """How `keras.ops.signbit` is written, which `argmax` calls."""
    masked, zero = op.inputs
    if masked.op.type != "BitwiseAnd" or (bits := masked.op.inputs[0].op).type != "Bitcast":
        return None
    constants = [tf.get_static_value(x) for x in (masked.op.inputs[1], zero)]
    if bits.inputs[0].dtype != tf.float32 or constants != [-(2**31), 0]:
        return None
    return lambda t, x: t.like(t.g.xp.signbit(t.node(x)), x, "bool"), bits.inputs


PATTERNS.update(IdentityN=_marked, Less=_sign_bit)
