"""The table of all that a graph can call. Saved models rely on it, so an entry is permanent."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from agnostic import nn, random, special
from agnostic.backend import Backend
from agnostic.port._graph import _indexing

OPERATORS = {
    "add": ("+", operator.add),
    "subtract": ("-", operator.sub),
    "multiply": ("*", operator.mul),
    "divide": ("/", operator.truediv),
    "floor_divide": ("//", operator.floordiv),
    "remainder": ("%", operator.mod),
    "pow": ("**", operator.pow),
    "bitwise_and": ("&", operator.and_),
    "bitwise_or": ("|", operator.or_),
    "bitwise_xor": ("^", operator.xor),
    "bitwise_left_shift": ("<<", operator.lshift),
    "bitwise_right_shift": (">>", operator.rshift),
    "equal": ("==", operator.eq),
    "not_equal": ("!=", operator.ne),
    "less": ("<", operator.lt),
    "less_equal": ("<=", operator.le),
    "greater": (">", operator.gt),
    "greater_equal": (">=", operator.ge),
}
"""Array API functions that run as operators, so that either operand may be a Python number."""
CREATING = ("xp.arange", "xp.eye", "xp.full", "xp.linspace")
"""These are also given the device."""

# Functions of the Array API, by the arguments that a graph may give them. No `out=` is among those.
_ARRAY_API: dict[Callable[..., None], str] = {
    lambda x, /: None: (
        "abs acos acosh asin asinh atan atanh bitwise_invert ceil cos cosh exp expm1 floor "
        "isfinite isinf isnan log log10 log1p log2 logical_not matrix_transpose negative "
        "reciprocal round sign signbit sin sinh sqrt square tan tanh trunc"
    ),
    lambda x, y, /: None: (
        "astype atan2 broadcast_to copysign hypot logaddexp logical_and logical_or logical_xor "
        "matmul maximum minimum permute_dims reshape tile " + " ".join(OPERATORS)
    ),
    lambda x, y, z, /: None: "moveaxis where",
    lambda x, /, min=None, max=None: None: "clip",
    lambda x, /, *, axis=0: None: "concat expand_dims flip squeeze stack unstack",
    lambda x, y, /, *, axis=0: None: "repeat roll take take_along_axis",
    lambda x, /, *, axis=0, keepdims=0: None: "all any argmax argmin max mean min",
    lambda x, /, *, axis=0, keepdims=0, dtype=0: None: "prod sum",
    lambda x, /, *, axis=0, keepdims=0, correction=0: None: "std var",
    lambda x, /, *, axis=0, dtype=0: None: "cumulative_prod cumulative_sum",
    lambda x, /, *, axis=0, descending=0, stable=0: None: "argsort sort",
    lambda x, y, /, *, side=0: None: "searchsorted",
    lambda x, y, /, *, axes=0: None: "tensordot",
    lambda x, /, *, k=0: None: "tril triu",
    lambda x, /, *, dtype=0: None: "ones_like zeros_like",
    lambda x, y, /, *, dtype=0: None: "full_like",
    lambda x, y, /, *, dtype: None: "full",
    lambda x, y=0, z=0, /, *, dtype: None: "arange",
    lambda x, y=0, /, *, k=0, dtype: None: "eye",
    lambda x, y, z, /, *, dtype: None: "linspace",
}
_OURS = {
    nn: [name for name in nn.__all__ if name != "init"],
    special: ["digamma", "einsum", "erf", "erfc", "lgamma", "logsumexp", "scatter_add", "top_k"],
    random: ["bernoulli", "fold", "normal", "randint", "truncated_normal", "uniform"],
}


class Operation(NamedTuple):
    """One entry of the table."""

    function: Callable[..., Any]
    """It takes the backend, and then the node's arguments."""
    signature: inspect.Signature
    """That of the node's arguments."""


def _of_namespace(name: str, backend: Backend, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(backend.xp, name)(*args, **kwargs)


def _anywhere(function: Callable[..., Any], _: Backend, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _table() -> dict[str, Operation]:
    table = {}
    for arguments, names in _ARRAY_API.items():
        for name in names.split():
            call = partial(_of_namespace, name)
            if name in OPERATORS:
                call = partial(_anywhere, OPERATORS[name][1])
            table[f"xp.{name}"] = Operation(call, inspect.signature(arguments))
    for module, its_names in _OURS.items():
        for name in its_names:
            function, prefix = getattr(module, name), module.__name__.removeprefix("agnostic.")
            table[f"{prefix}.{name}"] = Operation(
                partial(_anywhere, function), inspect.signature(function)
            )
    others: dict[str, Callable[..., Any]] = {
        "getitem": lambda backend, x, key, /: x[key],
        "item": lambda backend, results, position, /: results[position],
        "stop_gradient": lambda backend, x, /: backend.stop_gradient(x),
        **{name: getattr(_indexing, name) for name in ("index", "index_put", "slice_put")},
    }
    for name, function in others.items():
        table[name] = Operation(function, inspect.signature(partial(function, None)))
    return table


OPERATIONS = _table()
"""Beside these, a graph has leaves and `scan`, which the interpreter runs itself."""
