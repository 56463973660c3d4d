"""The backward pass over a tape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from agnostic_trace._tape import ITEM, Recorded, Tape, concrete, items
from agnostic_trace.derivatives import RULES, SliceGradient


def gradients(
    tape: Tape, seeds: Sequence[tuple[Any, Any]], inputs: Sequence[Recorded]
) -> list[Any]:
    """The gradient of each of `inputs`, from results paired with theirs. This uses the tape up."""
    xp = tape.backend.xp
    totals: dict[int, Any] = {}
    pieces: dict[int, list[SliceGradient]] = defaultdict(list)

    def collect(node: Recorded) -> Any:
        total = totals.pop(node.index, None)
        if node.index not in pieces:
            return total
        keys, values = zip(*pieces.pop(node.index), strict=True)
        assembled = xp.call("assemble", *values, keys=keys, shape=node.value.shape)
        return assembled if total is None else total + assembled

    tape.unwinding = True
    for y, g in seeds:
        if tape.holds(y) and g is not None:
            totals[y.index] = totals[y.index] + g if y.index in totals else g
    while tape.nodes:
        node = tape.nodes.pop()
        if node.op is ITEM and (g := collect(node)) is not None:
            (results,), at = node.args, node.options["index"]
            parts = totals.setdefault(results.index, [None] * len(concrete(results)))
            parts[at] = g if parts[at] is None else parts[at] + g
        elif node.op is not None and (g := collect(node)) is not None:
            for operand, part in _backward(xp, node, g):
                if isinstance(part, SliceGradient):
                    pieces[operand.index].append(part)
                elif part is not None:
                    part = part.value if tape.holds(part) else part  # from a custom gradient
                    part, total = _fit(xp, part, concrete(operand)), totals.get(operand.index)
                    totals[operand.index] = part if total is None else total + part
        node.args = ()  # frees the forward values as the walk goes
    found = [collect(x) for x in inputs]
    return [
        xp.zeros_like(concrete(x)) if g is None else g for x, g in zip(inputs, found, strict=True)
    ]


def _backward(xp: Any, node: Any, g: Any) -> Iterator[tuple[Recorded, Any]]:
    """Each recorded operand of `node`, with its part of the gradient."""
    holds, rules = node.tape.holds, node.op.rule or RULES[node.op.name]
    values = [arg.value if holds(arg) else arg for arg in node.args]
    y = items(node.value) if type(g) is list else node.value
    if callable(rules):
        wanted = [tuple(map(holds, node.args))] if node.op.rule else []
        parts = rules(xp, *wanted, g, y, *values, **node.options)
        yield from ((arg, part) for arg, part in zip(node.args, parts, strict=True) if holds(arg))
        return
    for arg, rule in zip(node.args, rules, strict=False):
        if rule is not None and holds(arg):
            yield arg, rule(xp, g, y, *values, **node.options)


def _fit(xp: Any, g: Any, x: Any) -> Any:
    """`g` summed over the axes that `x` was broadcast along, in the dtype of `x`."""
    if g.shape != x.shape:
        extra = g.ndim - x.ndim
        axes = tuple(a for a, n in enumerate(g.shape) if a < extra or x.shape[a - extra] != n)
        wide = xp.float32 if g.dtype.itemsize < 4 else None
        g = xp.reshape(xp.sum(g, axis=axes, dtype=wide), x.shape)
    return g if g.dtype == x.dtype else xp.astype(g, x.dtype)
