"""Primitives that hold a jaxpr and do more than call it: scans, branches and custom derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from agnostic.port._internal import DTYPES, Builder, Node
from agnostic_jax._export._arrays import NoPortableForm, arange, broadcast, is_float, like, number
from agnostic_jax._export._elementwise import apply, compare, where
from agnostic_jax._export._random import KEY, fold
from agnostic_jax._internals import scan_counts

Nodes = list[Any]
"""None stands for a result that nothing needs."""
Emit = Callable[..., Nodes]
"""``emit(jaxpr, operands, wanted=None)``."""


def bind(eqn: Any, operands: list[Any]) -> list[Any]:
    """Run one equation in JAX."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def scan(g: Builder, emit: Emit, operands: Nodes, wanted: list[bool], params: Any) -> Nodes:
    """What the body passes on untouched stays the same node, as NNX's weights must."""
    (fixed, count), length = scan_counts(params), params["length"]
    consts, rest = operands[:fixed], operands[fixed:]
    carry, xs = rest[:count], rest[count:]
    _refuse("over", [x for x in rest if x.dtype != KEY])
    arrays = [x for x in xs if x.dtype != KEY]
    results: Nodes = []
    untouched: dict[int, Node] = {}

    def step(state: Nodes, slices: Nodes) -> tuple[Nodes, Nodes]:
        remaining = iter(slices)
        rows = [fold(x, slices[-1]) if x.dtype == KEY else next(remaining) for x in xs]
        results.extend(
            emit(params["jaxpr"], [*consts, *state, *rows], [True] * count + wanted[count:])
        )
        sources = dict(zip(rows, xs, strict=True))
        for at, y in enumerate(results):
            if y is state[at] if at < count else y is None or y in sources:
                untouched[at] = carry[at] if at < count else sources.get(y, y)
        ys = [y for at, y in enumerate(results) if at >= count and at not in untouched]
        _refuse("that returns", ys)
        return results[:count], ys

    steps = [arange(g, length)] * (len(arrays) < len(xs))
    last, stacked = g.scan(step, carry, arrays + steps, length, params["reverse"])
    made = iter(stacked)
    return [
        untouched[at]
        if at in untouched
        else like(carry[at], last[at])
        if at < count
        else next(made)
        for at in range(len(results))
    ]


def cond(emit: Emit, operands: Nodes, wanted: list[bool], branches: Any) -> Nodes:
    """Runs every branch. One that is not taken has no slope, even where its own is not finite."""
    index, *given = operands
    chosen: Nodes = []
    for at, branch in enumerate(branches):
        taken = compare("equal", index, at)
        guarded = [
            broadcast(where(taken, x, apply("stop_gradient", x)), x.shape)
            if x.dtype in DTYPES and is_float(x.dtype) and number(x) is None
            else x
            for x in given
        ]
        sources = dict(zip(guarded, given, strict=True))
        results: Nodes = [sources.get(y, y) for y in emit(branch, guarded, wanted)]
        pairs = list(zip(results, chosen or results, strict=True))
        _refuse("that returns", [y for y, other in pairs if y is not other])
        chosen = [
            y if y is other else broadcast(where(taken, y, other), y.shape) for y, other in pairs
        ]
    return chosen


def _refuse(how: str, nodes: Nodes) -> None:
    if kinds := [x.dtype for x in nodes if x.dtype not in DTYPES]:
        raise NoPortableForm(f"{how} {kinds[0]}")


def with_own_derivative(
    g: Builder, emit: Emit, eqn: Any, operands: Nodes, varied: list[int]
) -> Nodes:
    """The value of a function, plus its own linear map of tangents that are 0 but have a slope."""
    name, avals = eqn.params["call_jaxpr"].jaxpr.debug_info.func_name, [x.aval for x in eqn.invars]
    try:
        tangents = jax.make_jaxpr(functools.partial(_tangents, eqn, varied))
        linear = tangents(avals, [avals[at] for at in varied])
    except (AssertionError, NotImplementedError, TypeError, ValueError):
        raise NoPortableForm(f"{name!r}, whose gradient is not linear in the cotangent") from None
    g.notes.append(f"Of the custom derivative of {name!r}, only the first order is kept.")

    def finite(x: Node) -> Node:
        return g.xp.where(g.xp.isfinite(x), x, 0.0)

    stopped = [like(x, g.call("stop_gradient", x)) if is_float(x.dtype) else x for x in operands]
    zeros = [like(operands[at], finite(operands[at] - stopped[at])) for at in varied]
    values, slopes = emit(eqn.params["call_jaxpr"], stopped), iter(emit(linear, stopped + zeros))
    return [y + finite(next(slopes)) if is_float(y.dtype) else y for y in values]


def _tangents(eqn: Any, varied: list[int], primals: list[Any], tangents: list[Any]) -> Any:
    def function(*some: Any) -> list[Any]:
        given = dict(enumerate(primals)) | dict(zip(varied, some, strict=True))
        return [y for y in bind(eqn, list(given.values())) if is_float(str(y.dtype))]

    if eqn.primitive.name == "custom_jvp_call":
        return jax.jvp(function, [primals[at] for at in varied], tangents)[1]
    results, pull_back = jax.vjp(function, *[primals[at] for at in varied])
    return jax.linear_transpose(pull_back, results)(tuple(tangents))
