"""Variables, and random draws, which come from our key."""

from __future__ import annotations

from typing import Any

from agnostic.port._internal import Node, noted
from agnostic_tensorflow._export._lowering import MISSING, RULES, GraphLowering, lowers
from agnostic_tensorflow._export._rules._indexing import gather
from agnostic_tensorflow._export._values import (
    HostTensor,
    NotLowered,
    SeedKey,
    Value,
    VariableState,
    sizes,
)

DRAWS = {
    **dict.fromkeys(("RandomStandardNormal", "StatelessRandomNormalV2"), "normal"),
    **dict.fromkeys(("RandomUniform", "StatelessRandomUniformV2"), "uniform"),
    **dict.fromkeys(("RandomUniformInt", "StatelessRandomUniformIntV2"), "randint"),
    **dict.fromkeys(("TruncatedNormal", "StatelessTruncatedNormalV2"), "truncated_normal"),
}


@lowers("ReadVariableOp")
def _read(t: GraphLowering, variable: VariableState) -> Any:
    if variable.kind == "seed":
        return SeedKey(t.g.key())
    if variable.kind == "metric":
        raise NotLowered(f"of the metric's variable {variable.name!r}")
    if variable.kind == "outside":
        t.g.notes.append(f"{variable.name!r} is no weight of the model, and became a constant.")
    return variable.value


def assign(variable: VariableState, value: Any) -> list[Any]:
    """Give a buffer a new value."""
    if variable.kind != "buffer":
        why = "is trainable" if variable.kind == "parameter" else "is no weight of the model"
        raise NotLowered(f"to {variable.name!r}, which {why}")
    variable.value, variable.written = value, True
    return []


@lowers("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
def _assign(t: GraphLowering, variable: VariableState, x: Value, *, op: Any) -> list[Any]:
    if variable.value is MISSING:
        return []
    if op.type != "AssignVariableOp":
        change = t.g.xp.add if "Add" in op.type else t.g.xp.subtract
        x = t.like(change(t.node(variable.value), t.node(x)), x)
    return assign(variable, t.like(t.g.call("stop_gradient", t.node(x)), x))


RULES.update(
    ResourceGather=lambda t, variable, indices, *, batch_dims: gather(
        t, _read(t, variable), indices, batch_dims, batch_dims
    ),
    VariableShape=lambda t, variable, *, out: HostTensor.of(list(variable.value.shape), out),
)


@lowers(*DRAWS)
def _draw(t: GraphLowering, shape: Value, *rest: Any, op: Any, out: str) -> Any:
    if op.op_def.is_stateful:
        key = t.g.key()
    elif isinstance(rest[0], SeedKey):
        key = rest[0].key
    elif isinstance(rest[0], HostTensor):  # a fixed seed: the same numbers in every call
        return t.fixed_results(op, list[Any]([shape, *rest]))
    else:
        raise NotLowered("with a seed that the model computes")
    lengths, kind = sizes(shape), DRAWS[op.type]
    if kind == "randint":
        drawn = t.g.random.randint(key, lengths, *map(t.operand, rest[-2:]))
        return t.cast(noted(drawn, lengths, "int32"), out)
    dtype = "float64" if out == "float64" else "float32"
    bounds = (-2.0, 2.0) if kind == "truncated_normal" else ()
    found: Node = t.g.call(f"random.{kind}", key, *bounds, lengths, dtype)
    return t.cast(noted(found, lengths, dtype), out)
