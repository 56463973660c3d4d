"""Turning a jaxpr into a graph, one equation at a time."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from agnostic.port._internal import DTYPES, Builder, Node, Size, formula, noted
from agnostic_jax._export._arrays import NoPortableForm, Rule, Target, broadcast, is_float, number
from agnostic_jax._export._axes import AXES
from agnostic_jax._export._complex import fft, is_complex, on_complex, paired
from agnostic_jax._export._elementwise import ELEMENTWISE, apply, scalar
from agnostic_jax._export._indexing import INDEXING
from agnostic_jax._export._layers import CONTROL_FLOW, frames_of
from agnostic_jax._export._nested import Nodes, bind, cond, scan, with_own_derivative
from agnostic_jax._export._products import PRODUCTS
from agnostic_jax._export._random import BITS, KEY, RANDOM, DrawnKeys, draw_of, function_name
from agnostic_jax._export._shapes import size_of
from agnostic_jax._flax import is_key
from agnostic_jax._internals import core

RULES: dict[str, Rule] = ELEMENTWISE | AXES | PRODUCTS | INDEXING
"""A new primitive is one entry in one of these."""
_CUSTOM: dict[str | None, Rule] = {
    "relu": lambda out, x: out.g.nn.relu(x),
    "relu6": lambda out, x: out.g.nn.relu6(x),
}
"""JAX's functions with a custom derivative, which is that of ours."""
_CALLS = ("call", "closed_call", "custom_vmap_call", "jit", "remat2")
_SEEDED = "a key with a fixed seed"
"""The dtype noted for such a key. What is drawn from it is drawn by JAX, and is a constant."""


class JaxprLowering:
    """Emits jaxprs with one builder."""

    def __init__(self, g: Builder, operations: Mapping[str, Callable[..., Any]]) -> None:
        self._g, self._operations = g, dict(operations)
        self._values: dict[Node, Callable[[], Any]] = {}
        """How JAX computes each node that depends on no input, weight or size."""
        self._keys, self._in_derivative = DrawnKeys(), False

    def emit(self, jaxpr: Any, operands: Nodes, wanted: Sequence[bool] | None = None) -> Nodes:
        """The results of `jaxpr`, of which only those that are `wanted` are made."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        nodes = *map(self._constant, consts), *operands
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), nodes, strict=True))
        outputs = [
            x if wanted is None or wanted[at] else None for at, x in enumerate(jaxpr.outvars)
        ]
        live = {x for x in outputs if isinstance(x, core.Var)}
        for eqn in reversed(jaxpr.eqns):
            if not live.isdisjoint(eqn.outvars):
                live.update(x for x in eqn.invars if isinstance(x, core.Var))

        def read(x: Any) -> Node:
            literal = isinstance(x, core.Literal)
            return self._constant(np.asarray(x.val, x.aval.dtype)) if literal else env[x]

        outer = self._g.scope
        for eqn in jaxpr.eqns:
            if any(needed := [x in live for x in eqn.outvars]):
                self._g.scope = (*outer, *frames_of(eqn))
                results = self._equation(eqn, list(map(read, eqn.invars)), needed)
                env.update(zip(eqn.outvars, results, strict=True))
        self._g.scope = outer
        return [None if x is None else read(x) for x in outputs]

    def _constant(self, value: Any) -> Node:
        if is_key(value):
            node = Node(_SEEDED, (), {}, (), self._g, tuple(value.shape), _SEEDED)
        elif np.iscomplexobj(value):
            node = paired(self._constant(np.real(value)), self._constant(np.imag(value)))
        elif (array := np.asarray(value)).size == 1:
            node = self._g.full(array.shape, scalar(array.reshape(())), array.dtype.name)
        else:
            node = self._g.constant(array)
        self._values[node] = lambda: value
        return node

    def _equation(self, eqn: Any, operands: Nodes, wanted: list[bool]) -> Nodes:
        """An equation of constants that has no rule is computed now."""
        params = {name: _sized(x) for name, x in eqn.params.items()}
        shapes = [_sized(x.aval.shape) for x in eqn.outvars]
        values = [self._values[x] for x in operands if x in self._values]
        constant = len(values) == len(operands) and not _has_size((*shapes, *params.values()))
        computed = functools.cache(lambda: bind(eqn, [value() for value in values]))
        # What follows from an unsupported call and is no real array has been reported with that.
        reported = any(x.op == "unsupported" and x.dtype not in DTYPES for x in operands)
        try:
            if reported or (constant and any(x.dtype == _SEEDED for x in operands)):
                raise NoPortableForm
            results = self._call(eqn, operands, params, wanted)
        except NoPortableForm as reason:
            name = eqn.primitive.name
            if constant:
                return list(map(self._constant, computed()))
            if name == "while":
                self._g.unsupported(f"{CONTROL_FLOW}, in lax.while_loop")
            elif name == "random_wrap":
                self._g.unsupported("a raw random key, unless its argument is named key or rng")
            elif not reported:
                self._g.unsupported(f"{name} {reason}".strip())
            results = [Node("unsupported", (), {}, (), self._g) for _ in shapes]
        results = list(results) if isinstance(results, list | tuple) else [results]
        for at, (x, shape, var) in enumerate(zip(results, shapes, eqn.outvars, strict=True)):
            if x is not None and x.dtype not in (KEY, BITS, _SEEDED):
                noted(x, shape, str(var.aval.dtype))
            if x is not None and constant:
                self._values.setdefault(x, functools.partial(lambda at: computed()[at], at))
        return results

    def _call(self, eqn: Any, operands: Nodes, params: Any, wanted: list[bool]) -> Any:
        name, (called, own), aval = eqn.primitive.name, function_name(eqn), eqn.outvars[0].aval
        out = Target(self._g, _sized(aval.shape), str(aval.dtype))
        for known in self._operations.keys() & {name, called}:
            return self._registered(known, eqn, operands)
        if (draw := draw_of(eqn)) and operands[0].dtype == KEY:
            return draw[0](out, self._keys.numbered(operands[0]), *operands[1:])
        if name == "random_bits" and operands[0].dtype == KEY:
            operands = [self._keys.numbered(operands[0])]
        if name == "jit" and own and (node := _by_name(called, eqn, out, operands)) is not None:
            return node
        if called == "branched_error_if_impl" and not wanted[0]:  # `eqx.error_if` is left out
            checked = [x.aval for x in eqn.outvars[1:]]
            if checked == [x.aval for x in eqn.invars[: len(checked)]]:
                return [None, *operands[: len(checked)]]
        if name in _CALLS:
            body = next(x for x in params.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr))
            return self.emit(body, operands, wanted)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            if own and called in _CUSTOM and is_float(out.dtype):
                return _CUSTOM[called](out, *operands)
            if own and called == "logaddexp" and any(number(x) == 0 for x in operands):  # softplus
                return broadcast(apply("xp.logaddexp", *operands), out.shape)
            return self._custom(eqn, operands)
        if name == "scan":
            return scan(self._g, self.emit, operands, wanted, params)
        if name == "cond" and operands[0] in self._values:
            taken = params["branches"][int(self._values[operands[0]]())]
            return self.emit(taken, operands[1:], wanted)
        if name == "cond":
            return cond(self.emit, operands, wanted, params["branches"])
        if name == "fft":
            closed = jax.make_jaxpr(functools.partial(fft, **eqn.params))(eqn.invars[0].aval)
            return self.emit(closed, operands)
        if name == "reshape" and (count := eqn.invars[0].aval.size) != aval.size:
            self._g.require(formula("{} == {}", size_of(count), size_of(aval.size)))  # JAX does not
        return _by_table(eqn, out, operands, params)

    def _registered(self, name: str, eqn: Any, operands: Nodes) -> Nodes:
        """The user's function, which gets those of a primitive's parameters that it names."""
        function = self._operations.pop(name)  # so that it may use the operation in another way
        try:
            asked = inspect.signature(function).parameters if name == eqn.primitive.name else {}
            call = functools.partial(
                function, **{k: x for k, x in eqn.params.items() if k in asked}
            )
            closed = jax.make_jaxpr(call)(*[x.aval for x in eqn.invars])
            got, expected = (
                [f"{x.aval.dtype}{list(x.aval.shape)}" for x in y.outvars]
                for y in (closed.jaxpr, eqn)
            )
            if got != expected:
                raise NoPortableForm(f"gives {expected}, but operations[{name!r}] gives {got}")
            return self.emit(closed, operands)
        finally:
            self._operations[name] = function

    def _custom(self, eqn: Any, operands: Nodes) -> Nodes:
        if any(is_complex(x.dtype) for x in operands):
            raise NoPortableForm("of complex numbers")
        given = list(enumerate(operands))[eqn.params["num_consts"] :]
        varied = [at for at, x in given if is_float(x.dtype) and x not in self._values]
        if self._in_derivative or not varied:
            return self.emit(eqn.params["call_jaxpr"], operands)
        self._in_derivative = True
        try:
            return with_own_derivative(self._g, self.emit, eqn, operands, varied)
        finally:
            self._in_derivative = False


def _by_name(called: str | None, eqn: Any, out: Target, operands: Nodes) -> Node | None:
    """Functions of JAX that use bits, or unsigned integers, which PyTorch lacks."""
    dtypes = [x.dtype for x in operands]
    if called == "signbit" and is_float(dtypes[0]):
        return out.g.xp.signbit(*operands)
    if called == "searchsorted" and dtypes == dtypes[:1] * 2 and operands[0].ndim == 1:
        test = re.search(r"= (le|lt)_to ", str(eqn.params["jaxpr"]))  # all that tells the side
        if test and operands[1].shape == out.shape:
            side = "left" if test[1] == "le" else "right"
            return out.g.cast(out.g.xp.searchsorted(*operands, side=side), out.dtype)
    return None


def _by_table(eqn: Any, out: Target, operands: Nodes, params: Any) -> Any:
    name, kinds = eqn.primitive.name, [x.dtype for x in operands if x.dtype not in DTYPES]
    if kinds and kinds == [operands[0].dtype] and name in RANDOM.get(kinds[0], ()):
        shapes = [_sized(x.aval.shape) for x in eqn.invars]
        return RANDOM[kinds[0]][name](out, *operands, shapes=shapes, **params)
    if refused := [kind for kind in kinds if not is_complex(kind)]:
        raise NoPortableForm(f"of {refused[0]}")
    if kinds or is_complex(out.dtype):
        return on_complex(name, RULES.get(name), out, *operands, **params)
    if name not in RULES or out.dtype not in DTYPES:
        raise NoPortableForm("" if name not in RULES else f"to {out.dtype}")
    return RULES[name](out, *operands, **params)


def _sized(x: Any) -> Any:
    """A shape or a parameter, with a `Size` for each symbolic dimension."""
    if type(x) in (tuple, list):
        return tuple(map(_sized, x))
    return int(x) if isinstance(x, np.integer) else size_of(x)


def _has_size(x: Any) -> bool:
    return any(map(_has_size, x)) if type(x) is tuple else isinstance(x, Size)
