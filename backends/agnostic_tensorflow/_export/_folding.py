"""Operations on constants and sizes, which are carried out during the export."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from agnostic.port._internal import Node, Size, formula
from agnostic_tensorflow._export._emitter import ShapedBuilder
from agnostic_tensorflow._export._lengths import never_negative, simplified
from agnostic_tensorflow._export._values import HostTensor

MAX_SIZES = 64
"""A tensor with more entries than this is no shape."""

_MOVED = {
    **dict.fromkeys(
        (
            *("BroadcastTo", "ExpandDims", "GatherV2", "Pad", "Reshape", "ReverseV2", "Slice"),
            *("SplitV", "Squeeze", "StridedSlice", "Tile", "Transpose", "Unpack"),
        ),
        slice(1),
    ),
    **dict.fromkeys(("Fill", "Select", "SelectV2", "Split"), slice(1, None)),
    "ConcatV2": slice(-1),
    "Pack": slice(None),
    **dict.fromkeys(("PadV2", "TensorScatterUpdate"), slice(0, 3, 2)),
}
"""Operations that only move entries, and the inputs that they take them from."""
_FORMULAS = {
    "Abs": "abs({})",
    "AddV2": "{} + {}",
    "Equal": "{} == {}",
    "FloorDiv": "{} // {}",
    "FloorMod": "{} % {}",
    "Greater": "{} > {}",
    "GreaterEqual": "{} >= {}",
    "Less": "{} < {}",
    "LessEqual": "{} <= {}",
    "LogicalAnd": "{} and {}",
    "LogicalNot": "not {}",
    "LogicalOr": "{} or {}",
    "Maximum": "max({}, {})",
    "Minimum": "min({}, {})",
    "Mul": "{} * {}",
    "Neg": "-{}",
    "NotEqual": "{} != {}",
    "RealDiv": "{} / {}",
    "Select": "{1} if {0} else {2}",
    "SelectV2": "{1} if {0} else {2}",
    "Sqrt": "sqrt({})",
    "Square": "{0} * {0}",
    "Sub": "{} - {}",
}
_ROUNDING = {"Cast": "int", "Ceil": "ceil", "Floor": "floor"}
_REDUCED = {
    "All": "LogicalAnd",
    "Any": "LogicalOr",
    "Max": "Maximum",
    "Min": "Minimum",
    "Prod": "Mul",
    "Sum": "AddV2",
}


def executed(op: Any, inputs: Sequence[Any]) -> list[np.ndarray]:
    """What TensorFlow's own kernel gives for `op` on these arrays."""
    function, left = getattr(tf.raw_ops, op.type), [tf.constant(x) for x in inputs]
    names = list(inspect.signature(function).parameters)
    arguments = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
    for name, arg in zip(names, op.op_def.input_arg, strict=False):
        if arg.number_attr:
            count = op.get_attr(arg.number_attr)
            arguments[name], left = left[:count], left[count:]
        elif arg.type_list_attr:
            arguments[name], left = left, []
        else:
            arguments[name] = left.pop(0)
    return [np.asarray(x.numpy()) for x in tf.nest.flatten(function(**arguments))]


def folded(op: Any, inputs: Sequence[HostTensor]) -> list[HostTensor]:
    """The results of `op` on constants."""
    found = zip(executed(op, [x.values for x in inputs]), op.outputs, strict=True)
    return [HostTensor(x, y.dtype.name) for x, y in found]


def on_sizes(t: ShapedBuilder, op: Any, inputs: list[Any]) -> list[HostTensor] | None:
    """The results of `op`, if it computes sizes from sizes."""
    dtype = op.outputs[0].dtype.name if op.outputs else ""
    if op.type == "Pack" and "int" in dtype and not inputs[0].ndim:  # the position of a slice
        inputs = [HostTensor.of(x, dtype) if isinstance(x, Node) else x for x in inputs]
    if not all(isinstance(x, HostTensor) and x.values.size <= MAX_SIZES for x in inputs):
        return None
    if op.type in _MOVED and (moved := _moved(op, inputs)):
        return moved
    arrays = [x.values.astype(object) for x in inputs]
    if any(isinstance(entry, Node) for x in arrays for entry in x.flat):
        return None
    if op.type in _FORMULAS:
        entry = functools.partial(_entry, op.type, inputs[-1].dtype, dtype)
    elif op.type in _ROUNDING:
        entry = functools.partial(_rounded, t, _ROUNDING[op.type], inputs[0].dtype, dtype)
    elif op.type in _REDUCED and inputs[1].is_constant:
        pair = np.frompyfunc(functools.partial(_entry, _REDUCED[op.type], dtype, dtype), 2, 1)
        total = arrays[0]
        for axis in (axes := tuple(inputs[1].values.flat)):
            total = pair.reduce(total, axis, keepdims=True)
        return [HostTensor.of(total if op.get_attr("keep_dims") else total.squeeze(axes), dtype)]
    else:
        return None
    return [HostTensor.of(np.frompyfunc(entry, len(arrays), 1)(*arrays), dtype)]


def _moved(op: Any, inputs: list[HostTensor]) -> list[HostTensor] | None:
    """Runs `op` on a number for each entry, and looks up where those went."""
    sources, table, arrays = range(len(inputs))[_MOVED[op.type]], [0], []
    for at, x in enumerate(inputs):
        if at in sources:
            arrays.append(len(table) + np.arange(x.values.size, dtype=np.int32).reshape(x.shape))
            table += list(x.values.astype(object).flat)
        elif x.is_constant:
            arrays.append(x.values)
        else:
            return None
    found, dtype = executed(op, arrays), op.outputs[0].dtype.name
    if any(x.size > MAX_SIZES for x in found):
        return None
    lookup = HostTensor.of(table, dtype).values.astype(object)
    return [HostTensor.of(lookup[x.ravel()].reshape(x.shape), dtype) for x in found]


def _entry(kind: str, given: str, dtype: str, *terms: Any) -> Any:
    if kind.startswith("Select") and not isinstance(terms[0], Size):
        return terms[1 if terms[0] else 2]
    if "int" in given and len(terms) == 2:
        x, y = terms
        for low, high, margin in ((x, y, 0), (y, x, 0), (x, y, 1), (y, x, 1)):
            if not never_negative(high - low - margin):
                continue
            if kind in ("Maximum", "Minimum"):
                return high if kind == "Maximum" else low
            outcomes = {
                formula(_FORMULAS[kind], *((0, gap) if low is x else (gap, 0)))
                for gap in (margin, 1)
                if dtype == "bool"
            }
            if len(outcomes) == 1:
                return outcomes.pop()
    result = formula(_FORMULAS[kind], *terms)
    return simplified(result) if "int" in dtype else result


def _rounded(t: ShapedBuilder, function: str, given: str, dtype: str, x: Any) -> Any:
    if "float" in given and (function != "int" or "int" in dtype):
        # Sizes are computed in float64. Next to a whole number, float32 could round the other way.
        t.g.require(formula("{0} == round({0}) or abs({0} - round({0})) > 1e-06 * abs({0})", x))
        x = formula(function + "({})", x)
    elif given == "bool":
        x = formula("int({})", x)
    return formula("{} != 0" if dtype == "bool" else "float({})" if "float" in dtype else "{}", x)
