"""What is certain of a result's shape, so that a function can read sizes from its arguments.

An axis is an integer, the name of a free axis, that name after ``<=`` for a slice that is no longer
and not empty, or None where more would be a guess.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

from agnostic.port._graph._operations import OPERATORS
from agnostic.port._graph._sizes import SYMBOL, Size
from agnostic.port._graph._source._statements import Variable, variables_in

Shape = tuple[Any, ...]
_ALIKE = (
    "abs astype bitwise_invert cos dropout elu erf exp full_like gelu group_norm "
    "hardsigmoid hardswish hardtanh layer_norm leaky_relu log log_softmax logical_not mish "
    "negative ones_like reciprocal relu relu6 rms_norm sigmoid silu sin softmax sqrt square "
    "stop_gradient tanh zeros_like"
)
_BROADCAST = {*OPERATORS, "logical_and", "logical_or", "maximum", "minimum", "where"}


def shape_of(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shape | None:
    """The shape of a call's result if the call succeeds, or of its first result."""
    try:
        return _shape(op.rpartition(".")[2], args, kwargs)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        return None  # an operand's rank is not known, or an argument is unusual


def _shape(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shape | None:
    if name in ("input", "reshape", "broadcast_to"):
        return _written(args[1])
    if name == "full":
        return _written(args[0])
    if name == "arange" and len(args) == 1:
        return _written(args)
    if name in _BROADCAST:
        return _broadcast([x.shape for x in args if not isinstance(x, Size | int | float)])
    if name == "concat":
        shape = list(_agreed([x.shape for x in args[0]]))
        shape[kwargs.get("axis", 0)] = None
        return tuple(shape)
    shape = list(args[0].shape)
    match name:
        case _ if name in _ALIKE.split():
            pass
        case "clip" if not variables_in((args[1:], kwargs)):
            pass
        case "linear" if len(args[1].shape) == 2:
            shape[-1] = args[1].shape[0]
        case "matmul" if len(args[1].shape) == 2:
            shape[-1] = args[1].shape[1]
        case "embedding":
            shape += args[1].shape[1:]
        case "permute_dims":
            shape = [shape[operator.index(axis)] for axis in args[1]]
        case "mean" | "sum" | "max" | "var" if kwargs["keepdims"] is True:
            axes = kwargs["axis"]
            for axis in axes if isinstance(axes, tuple) else (axes,):
                shape[axis] = 1
        case "expand_dims":
            shape.insert(range(len(shape) + 1)[kwargs["axis"]], 1)
        case "getitem":
            return _indexed(shape, args[1])
        case "conv1d" | "conv2d" | "conv3d" if len(shape) == int(name[4]) + 2:
            shape[1:] = [args[1].shape[0]] + [None] * int(name[4])
        case _:
            return None
    return tuple(shape)


def _written(shape: Shape) -> Shape:
    def axis(n: Any) -> Any:
        if isinstance(n, Size):
            return n.text if SYMBOL.fullmatch(n.text) else None
        return n if type(n) is int and n >= 0 else None

    if not isinstance(shape, tuple):
        raise TypeError
    return tuple(map(axis, shape))


def _broadcast(shapes: list[Any]) -> Shape:
    found = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        lengths = set(column) - {1, *(f"<={n}" for n in column)} or {1}
        fixed = [n for n in lengths if isinstance(n, int)]
        found.append(fixed[0] if fixed else lengths.pop() if len(lengths) == 1 else None)
    return tuple(reversed(found))


def _agreed(shapes: list[Any]) -> Shape:
    """Where arrays must be equally long, one length that is known stands for all."""
    columns = zip(*shapes, strict=True)
    return tuple([next((n for n in column if n is not None), None) for column in columns])


def _indexed(shape: list[Any], key: tuple[Any, ...]) -> Shape:
    found, spanned = list[Any](), len(shape) - sum(x is not None and x is not ... for x in key)
    for x in key:
        if x is None:
            found.append(1)
        elif x is ...:
            found, shape = found + shape[:spanned], shape[spanned:]
        elif isinstance(x, slice):
            length = shape.pop(0)
            (stop,) = _written((x.stop,))
            bounded = isinstance(stop, str) and type(length) is int and length > 0
            bound = f"<={stop}" if bounded and x == slice(x.stop) else None
            found.append(length if x == slice(None) else bound)
        elif type(x) is int:
            del shape[0]
        else:
            raise TypeError
    return (*found, *shape)


def common_shape(variables: list[Variable]) -> Shape | None:
    """What holds for each of `variables`."""
    shapes: list[Any] = [x.shape for x in variables]
    if None in shapes or len(set(map(len, shapes))) > 1:
        return None
    return tuple([x[0] if len(set(x)) == 1 else None for x in zip(*shapes, strict=True)])
