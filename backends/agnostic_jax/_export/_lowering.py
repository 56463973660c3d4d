"""Turning a jaxpr into a graph: calls, loops and custom derivatives here, the rest by tables."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from agnostic.port._internal import DTYPES, Builder, Node, Size, noted
from agnostic_jax._export._arrays import (
    NoPortableForm,
    Rule,
    Target,
    arange,
    broadcast,
    is_float,
    like,
)
from agnostic_jax._export._axes import AXES
from agnostic_jax._export._elementwise import ELEMENTWISE, apply, scalar
from agnostic_jax._export._indexing import INDEXING
from agnostic_jax._export._layers import CONTROL_FLOW, frames_of
from agnostic_jax._export._products import PRODUCTS
from agnostic_jax._export._random import BITS, KEY, RANDOM, draw_of, fold, function_name
from agnostic_jax._export._shapes import size_of
from agnostic_jax._flax import is_key

RULES: dict[str, Rule] = ELEMENTWISE | AXES | PRODUCTS | INDEXING
"""A new primitive is one entry here."""
_CUSTOM: dict[str, Rule] = {
    "relu": lambda out, x: out.g.nn.relu(x),
    "relu6": lambda out, x: out.g.nn.relu6(x),
    "_logaddexp": lambda out, x, y: broadcast(apply("xp.logaddexp", x, y), out.shape),
}
"""JAX's functions with a custom derivative, which is that of ours."""
_CALLS = ("jit", "closed_call", "call", "remat2", "custom_vmap_call")
_OPAQUE = "opaque"
"""The dtype noted for a constant that a graph cannot hold, such as a key made from a fixed seed."""
Nodes = list[Any]
"""None stands for a result that nothing needs."""


class Lowering:
    """Emits jaxprs with one builder."""

    def __init__(self, g: Builder, operations: Mapping[str, Callable[..., Any]]) -> None:
        self._g, self._operations = g, dict(operations)
        self._values: dict[Node, Callable[[], Any]] = {}
        """How to compute each node that depends on no input, weight or size."""
        self._in_derivative = False

    def emit(self, jaxpr: Any, operands: Nodes, wanted: Sequence[bool] | None = None) -> Nodes:
        """The results of `jaxpr`, of which only those that are `wanted` are made."""
        env = dict(
            zip(jaxpr.constvars, map(self._constant, getattr(jaxpr, "consts", ())), strict=True)
        )
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        env.update(zip(jaxpr.invars, operands, strict=True))
        wanted = [True] * len(jaxpr.outvars) if wanted is None else wanted
        live = {
            x for x, y in zip(jaxpr.outvars, wanted, strict=True) if y and isinstance(x, core.Var)
        }
        for eqn in reversed(jaxpr.eqns):
            if eqn.effects or not live.isdisjoint(eqn.outvars):
                live.update(x for x in eqn.invars if isinstance(x, core.Var))

        def read(x: Any) -> Node:
            return (
                env[x]
                if isinstance(x, core.Var)
                else self._constant(np.asarray(x.val, x.aval.dtype))
            )

        outer = self._g.scope
        for eqn in jaxpr.eqns:
            needed = [x in live for x in eqn.outvars]
            if any(needed):
                self._g.scope = (*outer, *frames_of(eqn))
                results = self._equation(eqn, list(map(read, eqn.invars)), needed)
                env.update(zip(eqn.outvars, results, strict=True))
        self._g.scope = outer
        return [read(x) if y else None for x, y in zip(jaxpr.outvars, wanted, strict=True)]

    def _constant(self, value: Any) -> Node:
        if is_key(value) or value.dtype.name not in DTYPES:
            node = Node(_OPAQUE, (), {}, (), self._g, tuple(value.shape), _OPAQUE)
        elif (array := np.asarray(value)).size == 1:
            node = self._g.full(array.shape, scalar(array.reshape(())), array.dtype.name)
        else:
            node = self._g.constant(array)
        self._values[node] = lambda: value
        return node

    def _equation(self, eqn: Any, operands: Nodes, needed: list[bool]) -> Nodes:
        params = {name: _sized(x) for name, x in eqn.params.items()}
        shapes = [_sized(x.aval.shape) for x in eqn.outvars]
        fixed = not _has_size((*shapes, *params.values())) and all(
            x in self._values for x in operands
        )
        values = [self._values[x] for x in operands] if fixed else []
        evaluated = functools.cache(lambda: _bind(eqn, [value() for value in values]))
        try:
            if fixed and any(x.dtype == _OPAQUE for x in operands):
                raise NoPortableForm
            results = self._dispatch(eqn, operands, params, needed)
        except NoPortableForm as reason:
            if fixed:
                return list(map(self._constant, evaluated()))
            if all(x.op != "unsupported" or x.dtype in DTYPES for x in operands):
                name = eqn.primitive.name
                self._g.unsupported(
                    str(reason) if name in ("cond", "while") else f"{name} {reason}".strip()
                )
            results = [Node("unsupported", (), {}, (), self._g) for _ in shapes]
        results = list(results) if isinstance(results, list | tuple) else [results]
        for at, (x, shape, var) in enumerate(zip(results, shapes, eqn.outvars, strict=True)):
            if x is not None and x.dtype not in (KEY, BITS, _OPAQUE):
                noted(x, shape, str(var.aval.dtype))
            if x is not None and fixed:
                self._values.setdefault(x, functools.partial(lambda at: evaluated()[at], at))
        return results

    def _dispatch(
        self, eqn: Any, operands: Nodes, params: dict[str, Any], needed: list[bool]
    ) -> Any:
        name, (called, own), aval = eqn.primitive.name, function_name(eqn), eqn.outvars[0].aval
        out = Target(self._g, _sized(aval.shape), str(aval.dtype))
        kinds = [x.dtype for x in operands if x.dtype not in DTYPES]
        for known in (name, called):
            if known in self._operations:
                return self._registered(known, eqn, operands)
        if kinds == [KEY] and (draw := draw_of(eqn)):
            return draw[0](out, *operands)
        if name in _CALLS:
            body = next(x for x in params.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr))
            return self.emit(body, operands, needed)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            if own and called in _CUSTOM and is_float(out.dtype) and not kinds:
                return _CUSTOM[called](out, *operands)
            return self._with_own_derivative(eqn, operands)
        if name == "scan":
            return self._scan(operands, needed, **params)
        if name == "cond" and operands[0] in self._values:
            return self.emit(
                params["branches"][int(self._values[operands[0]]())], operands[1:], needed
            )
        if name in ("cond", "while"):
            raise NoPortableForm(
                f"{CONTROL_FLOW}, in lax.{'cond' if name == 'cond' else 'while_loop'}"
            )
        if kinds == [operands[0].dtype] if operands else False:
            if name in RANDOM.get(kinds[0], ()):
                shapes = [_sized(x.aval.shape) for x in eqn.invars]
                return RANDOM[kinds[0]][name](out, *operands, shapes=shapes, **params)
        if kinds:
            fixed_key = jax.dtypes.issubdtype(eqn.invars[0].aval.dtype, jax.dtypes.prng_key)
            raise NoPortableForm(
                f"of {'a key with a fixed seed' if fixed_key and kinds[0] == _OPAQUE else kinds[0]}"
            )
        if name not in RULES or out.dtype not in DTYPES:
            raise NoPortableForm("" if name not in RULES else f"to {out.dtype}")
        return RULES[name](out, *operands, **params)

    def _registered(self, name: str, eqn: Any, operands: Nodes) -> Nodes:
        """The user's function, which gets those of a primitive's parameters that it names."""
        function = self._operations.pop(name)  # so that it may use the operation in another way
        try:
            asked = inspect.signature(function).parameters
            options = {
                k: x for k, x in eqn.params.items() if k in asked and name == eqn.primitive.name
            }
            closed = jax.make_jaxpr(functools.partial(function, **options))(*_avals(eqn.invars))
            got, expected = (
                [(x.shape, x.dtype) for x in avals]
                for avals in (closed.out_avals, _avals(eqn.outvars))
            )
            if got != expected:
                raise NoPortableForm(f"gives {expected}, but operations[{name!r}] gives {got}")
            return self.emit(closed, operands)
        finally:
            self._operations[name] = function

    def _scan(
        self,
        operands: Nodes,
        needed: list[bool],
        *,
        jaxpr: Any,
        num_consts: int,
        num_carry: int,
        **params: Any,
    ) -> Nodes:
        g, first = self._g, num_consts + num_carry
        consts, carry, xs = operands[:num_consts], operands[num_consts:first], operands[first:]
        if any(x.dtype in (BITS, _OPAQUE) for x in (*carry, *xs)):
            raise NoPortableForm("over raw random bits, or over keys with a fixed seed")
        keyed = any(x.dtype == KEY for x in xs)
        arrays = [x for x in xs if x.dtype != KEY] + [arange(g, params["length"])] * keyed
        results: Nodes = []
        untouched: dict[Node, Node] = {}

        def step(state: Nodes, rows: Nodes) -> tuple[Nodes, Nodes]:
            remaining = iter(rows)
            rows = [fold(x, rows[-1]) if x.dtype == KEY else next(remaining) for x in xs]
            wanted = [True] * num_carry + needed[num_carry:]
            results.extend(self.emit(jaxpr, [*consts, *state, *rows], wanted))
            untouched.update(zip(rows, xs, strict=True))
            ys = [y for y in results[num_carry:] if y is not None and y not in untouched]
            if any(y.dtype in (KEY, BITS, _OPAQUE) for y in ys):
                raise NoPortableForm("that returns random keys")
            same = [new is old for new, old in zip(results, state, strict=False)]
            last, results[:num_carry] = results[:num_carry], same
            return last, ys

        last, stacked = g.scan(step, carry, arrays, params["length"], params["reverse"])
        made = iter(stacked)
        return [
            *[
                old if same else like(old, new)
                for old, new, same in zip(carry, last, results, strict=False)
            ],
            *[
                y if y is None else untouched[y] if y in untouched else next(made)
                for y in results[num_carry:]
            ],
        ]

    def _with_own_derivative(self, eqn: Any, operands: Nodes) -> Nodes:
        """The function's value, plus its own linear map of tangents that are zero but have a slope."""
        g, body = self._g, eqn.params["call_jaxpr"]
        varied = [
            at
            for at, x in enumerate(operands)
            if at >= eqn.params["num_consts"] and is_float(x.dtype) and x not in self._values
        ]
        if self._in_derivative or not varied:
            return self.emit(body, operands)
        name = function_name(eqn)[0]
        try:
            tangents = jax.make_jaxpr(functools.partial(_tangents, eqn, varied))
            linear = tangents(_avals(eqn.invars), [eqn.invars[at].aval for at in varied])
        except (AssertionError, NotImplementedError, TypeError, ValueError):
            raise NoPortableForm(
                f"{name!r}, whose gradient is not linear in the cotangent"
            ) from None
        stopped = [
            like(x, g.call("stop_gradient", x)) if is_float(x.dtype) else x for x in operands
        ]
        zeros = [
            _zero_unless(g.xp.isfinite(stopped[at]), operands[at] - stopped[at], stopped[at])
            for at in varied
        ]
        self._in_derivative = True
        try:
            values, slopes = self.emit(body, stopped), iter(self.emit(linear, stopped + zeros))
        finally:
            self._in_derivative = False
        g.notes.append(f"{name!r} keeps its own first derivative, and has no second one.")
        return [
            y + _zero_unless(g.xp.isfinite(slope := next(slopes)), slope, y)
            if is_float(y.dtype)
            else y
            for y in values
        ]


def _zero_unless(condition: Node, x: Node, model: Node) -> Node:
    return like(model, model.builder.xp.where(condition, x, 0.0))


def _tangents(eqn: Any, varied: list[int], primals: list[Any], tangents: list[Any]) -> Any:
    def function(*some: Any) -> list[Any]:
        given = dict(enumerate(primals)) | dict(zip(varied, some, strict=True))
        return [y for y in _bind(eqn, list(given.values())) if is_float(str(y.dtype))]

    if eqn.primitive.name == "custom_jvp_call":
        return jax.jvp(function, [primals[at] for at in varied], tangents)[1]
    results, pull_back = jax.vjp(function, *[primals[at] for at in varied])
    return jax.linear_transpose(pull_back, results)(tuple(tangents))


def _bind(eqn: Any, operands: list[Any]) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _avals(variables: Sequence[Any]) -> list[Any]:
    return [x.aval for x in variables]


def _sized(x: Any) -> Any:
    """A shape or a parameter, with a `Size` for each symbolic dimension."""
    if type(x) in (tuple, list):
        return tuple(map(_sized, x))
    return (
        size_of(x) if jax.export.is_symbolic_dim(x) else int(x) if isinstance(x, np.integer) else x
    )


def _has_size(x: Any) -> bool:
    return any(map(_has_size, x)) if type(x) is tuple else isinstance(x, Size)
