"""Sums, sorts and products of matrices."""

from __future__ import annotations

from typing import Any

from agnostic.port._internal import Node, noted
from agnostic_tensorflow._export._lowering import RULES, GraphLowering, lowers
from agnostic_tensorflow._export._values import NotLowered, Value, sizes

RULES.update(
    LogSoftmax=lambda t, x: t.like(t.g.nn.log_softmax(t.node(x), -1), x),
    Softmax=lambda t, x: t.like(t.g.nn.softmax(t.node(x), -1), x),
)


@lowers("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")
def _reduce(t: GraphLowering, x: Value, axes: Value, *, op: Any, keep_dims: bool, out: str) -> Node:
    given = t.static(axes) if axes.ndim else [t.static(axes)]
    reduced, x = sorted({axis % x.ndim for axis in given}), t.node(x)
    if op.type == "Mean" and "float" not in out:
        raise NotLowered("of integers")
    groups = [tuple(reduced)] if reduced else []
    if op.type in ("Mean", "Sum") and x.ndim - 1 not in reduced:
        groups = [(axis,) for axis in reversed(reduced)]  # or NumPy adds entry by entry
    kept = {"keepdims": True} if keep_dims else {}
    for group in groups:
        shape = [1 if axis in group else n for axis, n in enumerate(x.shape)]
        shape = shape if keep_dims else [n for axis, n in enumerate(shape) if axis not in group]
        options = {"axis": group if len(group) > 1 else group[0], **kept}
        x = noted(
            t.g.call(f"xp.{op.type.lower()}", x, **options), shape, None if "int" in out else out
        )
    return t.cast(x, out)


@lowers("ArgMax", "ArgMin")
def _position(t: GraphLowering, x: Value, axis: Value, *, op: Any, out: str) -> Node:
    at = t.static(axis) % x.ndim
    x = t.cast(x, "int32" if x.dtype == "bool" else x.dtype)
    found = t.g.call(f"xp.{op.type.lower()}", x, axis=at)
    return t.cast(noted(found, (*x.shape[:at], *x.shape[at + 1 :]), None), out)


@lowers("Cumsum", "Cumprod")
def _cumulative(
    t: GraphLowering, x: Value, axis: Value, *, op: Any, exclusive: bool, reverse: bool, out: str
) -> Node:
    at, sums = t.static(axis) % x.ndim, op.type == "Cumsum"
    x = t.flip(x, at) if reverse else t.node(x)
    if exclusive:
        x = t.pad(x, [(1, -1), *[(0, 0)] * (x.ndim - 1 - at)], 0 if sums else 1)
    found = t.g.call("xp.cumulative_sum" if sums else "xp.cumulative_prod", x, axis=at)
    found = t.cast(noted(found, x.shape, None if "int" in out else out), out)
    return t.flip(found, at) if reverse else found


@lowers("TopKV2")
def _top_k(t: GraphLowering, x: Value, k: Value, *, op: Any) -> list[Node]:
    values, indices = t.g.items(t.g.special.top_k(t.node(x), sizes(k)), 2)
    shape, dtype = (*x.shape[:-1], sizes(k)), op.outputs[1].dtype.name
    return [noted(values, shape, x.dtype), t.cast(noted(indices, shape, "int32"), dtype)]


@lowers("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(t: GraphLowering, a: Value, b: Value, *, op: Any, out: str) -> Node:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    a, b = (
        t.cast(t.move(x, -1, -2) if op.get_attr(flag) else x, out)
        for x, flag in zip((a, b), flags, strict=True)
    )
    t.lengths.same(a.shape[-1], b.shape[-2])
    batch = t.lengths.broadcast(a.shape[:-2], b.shape[:-2])
    return noted(a @ b, (*batch, a.shape[-2], b.shape[-1]), out)


@lowers("Einsum")
def _einsum(t: GraphLowering, *operands: Value, equation: str, out: str) -> Node:
    terms, result = equation.split("->")
    lengths: dict[str, list[Any]] = {}
    batches = []
    for term, x in zip(terms.split(","), operands, strict=True):
        head, _, tail = term.partition("...")
        end = x.ndim - len(tail)
        batches.append(x.shape[len(head) : end])
        for label, n in zip(head + tail, (*x.shape[: len(head)], *x.shape[end:]), strict=True):
            lengths.setdefault(label, []).append(n)
    found = {label: [t.lengths.same(*each)] for label, each in lengths.items()}
    found["."] = list(t.lengths.broadcast(*batches))
    shape = [n for label in result.replace("...", ".") for n in found[label]]
    return noted(t.g.special.einsum(equation, *map(t.node, operands)), shape, out)


@lowers("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(t: GraphLowering, logits: Value, labels: Value, *, out: str) -> Node:
    rows = t.lengths.same(logits.shape[0], labels.shape[0])
    losses = t.g.nn.cross_entropy(t.node(logits), t.node(labels), reduction="none")
    return noted(losses, (rows,), out)
