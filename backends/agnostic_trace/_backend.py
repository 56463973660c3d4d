"""`TapeBackend`: reverse-mode gradients and `compile` for an array library that has neither."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.extend import Array, FlatFunction
from agnostic_trace._array import Tracer
from agnostic_trace._names import PRIMITIVES
from agnostic_trace._namespace import Namespace
from agnostic_trace._program import Program
from agnostic_trace._tape import ITEM, Recorded, Tape, apply, concrete, items
from agnostic_trace.derivatives import RULES, SliceGradient


def gradients(tape: Tape, loss: Any, inputs: Sequence[Recorded]) -> list[Any]:
    """The gradient of the scalar `loss` in each of `inputs`. This uses the tape up."""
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

    if tape.holds(loss):
        totals[loss.index] = xp.ones_like(concrete(loss))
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


class TapeBackend(Backend):
    """A backend for NumPy or a look-alike, given its array-api-compat namespace `base`.

    `kernels` holds functions on plain arrays by name. It needs `scatter_add` and
    `to_device(x, device)`, and `polygamma(x, order)` if it has `lgamma`. It may also hold the other
    named primitives, and replacements for functions of `base`.
    """

    xp: Namespace

    def __init__(self, base: Any, kernels: Mapping[str, Callable[..., Any]]) -> None:
        self.xp = Namespace(base, kernels)
        self.primitives = {
            name: functools.partial(apply, self.xp.ops[name])
            for name in sorted(PRIMITIVES)
            if name in kernels
        }

    def owns(self, x: Any) -> bool:
        if isinstance(x, Recorded):
            return x.tape.backend is self
        return isinstance(x, self.xp.base.ndarray)

    def stop_gradient(self, x: Array) -> Array:
        return self.xp.call("stop_gradient", x)

    def differentiate(
        self, fn: FlatFunction, arrays: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        with Tape(self, Tracer, readable=True) as tape:
            inputs = [tape.input(x) for x in arrays]
            outputs = fn(inputs)
            values = [x.value if tape.holds(x) else x for x in outputs]
            with np.errstate(all="ignore"):  # an infinite slope is a result, as on other backends
                grads = gradients(tape, outputs[0], inputs)
        return values, self._separate(grads, [])

    def trace(self, fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
        with Tape(self, Tracer, readable=False) as tape, np.errstate(all="ignore"):
            inputs = [tape.input(concrete(x)) for x in arrays]
            program = Program(tape, inputs, fn(inputs))
        constants = [x for x in program.constants.values() if self.owns(x)]

        def run(arrays: list[Array]) -> list[Array]:
            with np.errstate(all="ignore"):
                return self._separate(program(arrays), [*constants, *arrays])

        return run

    def _separate(self, results: list[Array], others: Iterable[Array]) -> list[Array]:
        """Writable, C-ordered `results` that share no memory with each other or with `others`."""
        taken, separate = {self._owner(concrete(x)) for x in others}, []
        for x in results:
            if not isinstance(x, Recorded):
                owner, flags = self._owner(x), x.flags
                if owner in taken or not (flags.c_contiguous and getattr(flags, "writeable", True)):
                    x = self.xp.base.array(x, order="C")
                else:
                    taken.add(owner)
            separate.append(x)
        return separate

    def _owner(self, x: Array) -> int:
        while isinstance(x.base, self.xp.base.ndarray):
            x = x.base
        return id(x)
