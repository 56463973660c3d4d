"""`scan` and `cond` over trees, and the flat forms that an adapter gets by default."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic.backend._arrays import Array, describe_array
from agnostic.backend._operands import Operands, Results, common_length, returned
from agnostic.backend._primitives import device_near, is_whole
from agnostic.errors import DataError
from agnostic.tree._internal import Tree

if TYPE_CHECKING:
    from agnostic.backend._protocol import Backend

Arrays = list[Array]
FlatStep = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]

_CARRY = (
    "The carry of a scan must keep its structure, shapes and dtypes, but {path} went in as "
    "{expected} and came out as {found}. Start from a carry like the one that the function returns."
)
_OUTPUT = "Every step of a scan must return alike, but {path} was {expected} and then {found}."


def scan(
    backend: Backend, fn: Callable[..., Any], carry: Tree, xs: Tree, length: Any, reverse: bool
) -> tuple[Tree, Tree]:
    state, inputs = Operands(backend, carry, "carry"), Operands(backend, xs, "xs")
    length, outputs = _steps(inputs, length), Results(backend, "y", _OUTPUT)

    def step(carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        result = fn(state.fill(carry), inputs.fill(x))
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise DataError(
                f"The function of a scan must return (carry, y), not {describe_array(result)}. "
                "Return None for y if there is nothing to collect."
            )
        return state.match(result[0], _CARRY), outputs(result[1])

    if length:
        last, ys = backend.flat_scan(step, state.arrays, inputs.arrays, length, bool(reverse))
    else:
        last, ys = state.arrays, no_rows(backend, lambda x: step(state.arrays, x)[1], inputs.arrays)
    return state.fill(returned(backend, last, state, inputs)), outputs.fill(ys, state, inputs)


def _steps(xs: Operands, length: Any) -> int:
    if length is not None and not (is_whole(length) and length >= 0):
        raise DataError(f"Expected length to be an integer from 0 up, but got {length!r}.")
    if not xs.arrays:
        if length is None:
            raise DataError("A scan needs an array in xs, or a length.")
        return int(length)
    sizes = {path: (x, 0) for path, x in zip(xs.paths(), xs.arrays, strict=True)}
    for path, (x, _) in sizes.items():
        if not x.ndim or length not in (None, x.shape[0]):
            axis = "a first axis" if length is None else f"a first axis of length={length}"
            raise DataError(f"Expected {path} to have {axis}, but it is {describe_array(x)}.")
    return common_length(sizes, "the first axes of xs")


def no_rows(backend: Backend, fn: Callable[[Arrays], Arrays], xs: Arrays) -> Arrays:
    """The stacked results of `fn` on the rows of empty `xs`. It runs once, to show their shapes."""
    xp = backend.xp
    with np.errstate(all="ignore"):
        ys = fn([xp.zeros(x.shape[1:], dtype=x.dtype, device=device_near(x)) for x in xs])
    return [xp.zeros((0, *y.shape), dtype=y.dtype, device=device_near(y)) for y in ys]


def python_loop(
    backend: Backend, step: FlatStep, carry: Arrays, xs: Arrays, length: int, reverse: bool
) -> tuple[Arrays, Arrays]:
    # Indexing at each step would give each step a gradient as large as the whole sequence.
    columns = [backend.xp.unstack(x) for x in xs]
    rows: list[Any] = [None] * length
    for at in reversed(range(length)) if reverse else range(length):
        carry, rows[at] = step(carry, [column[at] for column in columns])
    return carry, [backend.xp.stack(column) for column in zip(*rows, strict=True)]
