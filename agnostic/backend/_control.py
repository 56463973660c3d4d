"""`scan`, `cond` and `checkpoint` over trees, and the flat forms that an adapter gets by default."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic.backend._arrays import describe_array
from agnostic.backend._operands import (
    Arrays,
    Mismatch,
    Operands,
    Results,
    common_length,
    pair,
    returned,
)
from agnostic.backend._primitives import device_near, is_whole
from agnostic.backend._tracing import ValueWasRead, cannot_trace, truth
from agnostic.errors import DataError
from agnostic.tree._internal import Tree

if TYPE_CHECKING:
    from agnostic.backend._protocol import Backend, FlatFunction

FlatStep = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]

_CARRY = (
    "The carry of a scan must keep its structure, shapes and dtypes, but {path} went in as "
    "{expected} and came out as {found}. Start from a carry like the one that the function returns."
)
_OUTPUT = "Every step of a scan must return alike, but {path} was {expected} and then {found}."
_BRANCH = "The branches of a cond must return alike, but {path} is {expected} in one and {found} in the other."
_AGAIN = "A checkpointed function must return alike, but {path} was {expected} and then {found}."


def scan(
    backend: Backend, fn: Callable[..., Any], carry: Tree, xs: Tree, length: Any, reverse: bool
) -> tuple[Tree, Tree]:
    state, inputs = Operands(backend, carry, "carry"), Operands(backend, xs, "xs")
    length, outputs = _steps(inputs, length), Results(backend, "y", _OUTPUT)

    def step(carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        last, y = pair(
            fn(state.fill(carry), inputs.fill(x)), "the function of a scan", "(carry, y)"
        )
        return state.match(last, _CARRY), outputs(y)

    if length:
        loop = step, state.arrays, inputs.arrays, length, bool(reverse)
        last, ys = or_call_by_call(
            backend.flat_scan, functools.partial(python_loop, backend), *loop
        )
    else:
        last, ys = state.arrays, no_rows(backend, lambda x: step(state.arrays, x)[1], inputs.arrays)
    return state.fill(returned(backend, last, state, inputs)), outputs.fill(ys, state, inputs)


def or_call_by_call(native: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    """A function may read values in eager code, also where the adapter would trace it."""
    try:
        return native(*args)
    except ValueWasRead:
        pass
    return plain(*args)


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


def cond(
    backend: Backend,
    pred: Any,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    operands: tuple[Tree, ...],
) -> Tree:
    test = Operands(backend, pred, "pred")
    if test.structure.kind is not None or not test.arrays or test.arrays[0].ndim:
        raise DataError(
            f"Expected pred to be a scalar, but got {describe_array(pred)}. Reduce it with xp.any "
            "or xp.all, or choose by element with xp.where."
        )
    flag = test.arrays[0] if test.arrays[0].dtype == backend.xp.bool else test.arrays[0] != 0
    inputs = Operands(backend, operands, "operands", numbers=False)
    results = Results(backend, "result", _BRANCH)

    def flat(branch: Callable[..., Any]) -> FlatFunction:
        return lambda arrays: results(branch(*inputs.fill(arrays)))

    if (known := truth(flag) if backend.owns(pred) else bool(pred)) is None:
        arrays = backend.flat_cond(flag, flat(if_true), flat(if_false), inputs.arrays)
    else:
        arrays = flat(if_true if known else if_false)(inputs.arrays)
    return results.fill(arrays, test, inputs)


def refuse_cond(backend: Backend, branches: tuple[FlatFunction, ...], arrays: Arrays) -> Arrays:
    """Selecting from both results would let a NaN of one branch into the gradient of the other."""
    for branch in branches:
        try:
            branch(arrays)
        except Mismatch:
            raise
        except Exception:  # it may fail on values for which it is not taken
            break
    raise cannot_trace(backend, "cond")


def checkpoint(backend: Backend, fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        inputs = Operands(backend, (args, kwargs), "the arguments", numbers=False)
        results = Results(backend, "result", _AGAIN)

        def flat(arrays: Arrays) -> Arrays:
            args, kwargs = inputs.fill(arrays)
            return results(fn(*args, **kwargs))

        arrays = or_call_by_call(backend.flat_checkpoint, operator.call, flat, inputs.release())
        return results.fill(arrays, inputs)

    return checkpointed
