"""JAX's random keys and draws, as ours.

An array of keys that derive from the call's key is one key of ours, from which a draw for all of
them is made at once. So a key that is used twice gives the same draw, and no other two do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from agnostic.port._internal import DRAWN, Builder, Node, Size, noted
from agnostic_jax._export._arrays import NoPortableForm, Rule, Target, compact, like, number
from agnostic_jax._export._axes import sort
from agnostic_jax._export._elementwise import UNCHANGED, cast
from agnostic_jax._internals import core

KEY, BITS = "a random key", "random bits"
"""The dtypes noted for keys, and for raw bits. Those are uniform floats, with few uses."""


def function_name(eqn: Any) -> tuple[str | None, bool]:
    """The name of the function that an equation calls, and whether that is one of JAX's own."""
    called = eqn.params.get("jaxpr" if eqn.primitive.name == "jit" else "call_jaxpr")
    if called is None:
        return None, False
    info = called.jaxpr.debug_info
    own = Path(info.func_filename or "").is_relative_to(Path(jax.__file__).parent)
    return eqn.params.get("name", info.func_name), own


def fold(key: Node, *parts: Any) -> Node:
    """A node among `parts` is an integer scalar."""
    parts = tuple([_index(x) if isinstance(x, Node) else x for x in parts])
    return noted(key.builder.random.fold(key, *parts), (2,), KEY)


class DrawnKeys:
    """Numbers the keys that are drawn from, so that each is one fold away from the call's key."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Any, ...], int] = {}

    def numbered(self, key: Node) -> Node:
        """A key that is the same whenever `key` is."""
        root, path = key, tuple[Any, ...]()
        while root.op == "random.fold":
            root, path = root.args[0], (*root.args[1:], *path)
        if root.op != "key" or any(isinstance(x, Node | Size) for x in path):
            return key
        return fold(root, self._numbers.setdefault(path, len(self._numbers)))


def first_key(g: Builder) -> Node:
    """The key that the source is given. It is none of those that `DrawnKeys` numbers."""
    return fold(g.key().args[0], "source")


def _index(x: Node) -> Any:
    return cast(x, "int32") if number(x) is None else number(x)


def _first(x: Node) -> Node:
    x = compact(x)
    return noted(x[(0,) * x.ndim], (), x.dtype) if x.ndim else x


def _is_count(x: Node) -> bool:
    x = compact(x)
    return _is_count(x.args[0]) if x.op == "xp.astype" else x.op == "xp.arange"


def _fold_in(out: Target, key: Node, data: Node, *, shapes: Any) -> Node:
    if shapes[0] == out.shape:
        return fold(key, _first(data))
    if not (_is_count(data) and data.shape == out.shape == compact(data).shape):
        raise NoPortableForm("of one key with many numbers")
    return fold(key, "split")


def _gather(out: Target, key: Node, indices: Node, **_: Any) -> Node:
    if indices.shape != (1,):
        raise NoPortableForm("of several random keys")
    return fold(key, _first(indices))


def _slice(out: Target, key: Node, *, start_indices: Any, shapes: Any, **_: Any) -> Node:
    cut = [at for at, n in enumerate(shapes[0]) if n != out.shape[at]]
    return fold(key, *[start_indices[at] for at in cut]) if cut else key


def _dynamic_slice(out: Target, key: Node, *starts: Node, shapes: Any, **_: Any) -> Node:
    return _slice(out, key, start_indices=starts, shapes=shapes)


def _broadcast(out: Target, key: Node, *, shapes: Any, **_: Any) -> Node:
    if [n for n in out.shape if n != 1] != [n for n in shapes[0] if n != 1]:
        raise NoPortableForm("that repeats a random key")
    return key


def _bits(out: Target, key: Node, **_: Any) -> Node:
    return noted(out.g.random.uniform(key, out.shape), out.shape, BITS)


def _bits_as_float(out: Target, bits: Node, **_: Any) -> Node:
    """`jax.random.uniform` makes them the digits of a float from 1 to 2."""
    u = noted(out.g.random.uniform(*bits.args), bits.shape, "float32")
    if (digits := jnp.finfo(out.dtype).nmant) < 23:
        u = like(u, out.g.xp.floor(u * 2.0**digits) / 2.0**digits)
    return like(cast(u, out.dtype), cast(u, out.dtype) + 1.0)


def _unchanged(out: Target, x: Node, *_: Node, **params: Any) -> Node:
    return x


_KEEPING = ["random_clone", "random_unwrap", "random_wrap", "reshape", "squeeze", "transpose"]
RANDOM: dict[str, dict[str, Rule]] = {
    KEY: {
        **dict.fromkeys((*UNCHANGED, *_KEEPING), _unchanged),
        "broadcast_in_dim": _broadcast,
        "dynamic_slice": _dynamic_slice,
        "gather": _gather,
        "random_bits": _bits,
        "random_fold_in": _fold_in,
        "random_split": lambda out, key, **_: fold(key, "split"),
        "slice": _slice,
        "unstack": lambda out, key, *, axis, shapes: [
            fold(key, at) for at in range(shapes[0][axis])
        ],
    },
    BITS: {
        **dict.fromkeys(("convert_element_type", "or", "shift_right_logical"), _unchanged),
        "bitcast_convert_type": _bits_as_float,
        "sort": sort,
    },
}
"""By the dtype of the first operand. These rules are also given the `shapes` of the operands."""


def _bernoulli(out: Target, key: Node, p: Node) -> Node:
    """The mask that `ag.nn.dropout` has, so that dropout can be recognised later."""
    g, kept = out.g, number(p)
    if kept is None or isinstance(kept, Size) or not 0 < kept <= 1:
        return g.random.bernoulli(key, p, out.shape)
    ones = g.full(out.shape, 1.0, "float32")
    return g.xp.not_equal(g.nn.dropout(ones, round(1 - kept, 12), key=key), 0.0)


def _normal(out: Target, key: Node) -> Node:
    return cast(noted(out.g.random.normal(key, out.shape), out.shape, "float32"), out.dtype)


def _randint(out: Target, key: Node, low: Node, high: Node) -> Node:
    drawn = out.g.random.randint(key, out.shape, _index(low), _index(high))
    return cast(noted(drawn, out.shape, "int32"), out.dtype)


_DRAWS: dict[str, tuple[Rule, Callable[..., Any]]] = {
    "_bernoulli": (_bernoulli, lambda key, p: True),
    "_normal_real": (_normal, lambda key: DRAWN),
    "_randint": (_randint, lambda key, low, high: low),
}
"""Functions of `jax.random`, with their rule and their value in the self-check."""


def draw_of(eqn: Any) -> tuple[Rule, Callable[..., Any]] | None:
    """The entry for a draw with scalar parameters. Other draws are made from uniform ones."""
    name, own = function_name(eqn)
    scalars = all(x.aval.shape == () for x in eqn.invars[1:])
    return _DRAWS.get(name or "") if own and scalars else None


def steadied(jaxpr: Any, keyed: Sequence[bool]) -> Any:
    """`jaxpr`, where all draws from the last inputs that are `keyed` are as the self-check's."""
    if isinstance(jaxpr, core.ClosedJaxpr) and not isinstance(jaxpr, core.Jaxpr):  # before JAX 0.11
        return jaxpr.replace(jaxpr=steadied(jaxpr.jaxpr, keyed))
    if type(jaxpr) is tuple:
        return tuple([steadied(x, keyed) for x in jaxpr])
    if not isinstance(jaxpr, core.Jaxpr):
        return jaxpr
    derived = {x for x, flag in zip(jaxpr.invars[::-1], keyed[::-1], strict=False) if flag}
    eqns = []
    for eqn in jaxpr.eqns:
        flags = [isinstance(x, core.Var) and x in derived for x in eqn.invars]
        if any(flags):
            derived.update(eqn.outvars)
            if eqn.primitive.name == "random_bits":
                eqn = _filled(eqn, partial(_half_range, eqn.params["bit_width"]))
            elif flags[0] and (draw := draw_of(eqn)):
                eqn = _filled(eqn, draw[1])
            else:
                eqn = eqn.replace(params={k: steadied(x, flags) for k, x in eqn.params.items()})
        eqns.append(eqn)
    return jaxpr.replace(eqns=eqns)


def _half_range(width: int, key: Any) -> Any:
    return jnp.dtype(f"uint{width}").type(DRAWN * 2**width)


def _filled(eqn: Any, value: Callable[..., Any]) -> Any:
    out = eqn.outvars[0].aval
    fill = jax.make_jaxpr(lambda *args: jnp.full(out.shape, value(*args), out.dtype))
    closed = fill(*[x.aval for x in eqn.invars])
    return eqn.replace(primitive=core.primitives.closed_call_p, params={"call_jaxpr": closed})
