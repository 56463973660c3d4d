"""`assert_same`: a user's own function, held to the same results on every backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from numbers import Real
from typing import Any

import numpy as np

import agnostic as ag
from agnostic.backend import Backend
from agnostic.backend._arrays import FLOATING, Array, describe_array, dtype_name, is_array
from agnostic.tree._structure import Tree
from agnostic_conformance._case import wrapped
from agnostic_conformance._compare import FLOAT64_TOLERANCE, first_difference, on_host
from agnostic_conformance._inputs import uniform

_TOLERANCES = {
    "float64": FLOAT64_TOLERANCE,
    "complex128": FLOAT64_TOLERANCE,
    "float32": 1e-5,
    "complex64": 1e-5,
    "float16": 4e-3,
    "bfloat16": 3e-2,
}


def assert_same(
    fn: Callable[..., Any],
    *args: Any,
    backends: Iterable[str | Backend] | None = None,
    grad: bool = False,
    compile: bool = False,
    tolerance: float | None = None,
) -> None:
    """Raise `AssertionError` unless `fn(*args)` gives the same tree on every backend.

    Args:
        fn: Gets a copy of `args` with its arrays on each backend in turn.
        args: Trees whose arrays may be of any framework. Other leaves are passed as they are.
        backends: Those to compare with the first. The default is all that can run here.
        grad: Whether to compare gradients too: those of a fixed random weighting of the results, in
            each floating-point array of `args`.
        compile: Whether to compare `Backend.compile` of the function as well.
        tolerance: Relative. The default follows the narrowest floating-point dtype among the
            arguments and the results: 1e-9 for float64 and 1e-5 for float32.

    >>> x = np.array([0.5, 2.0], "float32")
    >>> assert_same(lambda x: x * x, x, backends=["numpy"], grad=True, compile=True)
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
        raise ag.DataError(f"tolerance must be a number from 0 to below 1, not {tolerance!r}.")
    given = on_host({"args": args})
    if not any(map(is_array, given.values())):
        raise ag.DataError(
            "assert_same needs an array among the arguments, since only arrays tell the function "
            "which backend to use. Make one with numpy.asarray."
        )
    if grad and not any(map(_is_floating, given.values())):
        raise ag.DataError("grad=True needs an array of floats among the arguments, but got none.")
    (label, expected), *others = [
        _outcome(fn, args, backend, grad=grad, compiled=compiled)
        for backend, compiled in _ways(backends, compile)
    ]
    if all(x is None for x in expected.values()):
        raise ag.DataError("The function returned nothing to compare. Return its results.")
    if tolerance is None:
        dtypes = [x.dtype.name for x in (*given.values(), *expected.values()) if is_array(x)]
        tolerance = max(_TOLERANCES.get(name, FLOAT64_TOLERANCE) for name in ["float64", *dtypes])
    faults = [
        f"{other} differs from {label}: {fault}"
        for other, found in others
        if (fault := _fault(expected, found, tolerance))
    ]
    if faults:
        raise AssertionError("\n".join(faults))


def _ways(names: Any, compile: bool) -> list[tuple[Backend, bool]]:
    if isinstance(names, (str, Backend)):
        raise ag.DataError(f"backends must be a list, such as ['numpy', 'jax'], not {names!r}.")
    backends = dict.fromkeys(
        map(ag.get_backend, ag.available_backends() if names is None else names)
    )
    ways = [(backend, compiled) for backend in backends for compiled in {False, bool(compile)}]
    if len(ways) < 2:
        raise ag.BackendError(
            f"A comparison needs two backends, but there is only {[x.name for x in backends]}. "
            "Install or name another, or pass compile=True to compare with the compiled function."
        )
    return ways


def _outcome(
    fn: Callable[..., Any], args: Tree, backend: Backend, *, grad: bool, compiled: bool
) -> tuple[str, dict[str, Any]]:
    """What to call this way of running `fn`, and its results by path."""
    label = f"{backend.name} (compiled)" if compiled else backend.name
    dtypes = {dtype_name(x.dtype) for x in ag.tree.leaves(args) if is_array(x)}
    with backend.allow_float64() if dtypes & {"float64", "complex128"} else nullcontext():
        leaves, structure = ag.tree.flatten(wrapped(backend, ag.convert(args, backend)))
        # Only arrays pass through the compiler, so that other arguments need not be hashable.
        arrays = {at: x for at, x in enumerate(leaves) if backend.owns(x)}

        def call(*parts: dict[int, Array]) -> Tree:
            merged = {at: x for part in parts for at, x in part.items()}
            return fn(*structure.unflatten([merged.get(at, x) for at, x in enumerate(leaves)]))

        def run(arrays: dict[int, Array]) -> Tree:
            if not grad:
                return {"result": call(arrays)}
            floats = {at: x for at, x in arrays.items() if _is_floating(x)}
            loss = backend.value_and_grad(
                lambda x: _weighed(backend, call(arrays, x)), has_aux=True
            )
            (_, result), grads = loss(floats)
            gradient = structure.unflatten([grads.get(at) for at in range(len(leaves))])
            return {"result": result, "gradient": gradient}

        try:
            return label, on_host((backend.compile(run) if compiled else run)(arrays))
        except Exception as error:
            error.add_note(f"assert_same was running the function on {label}.")
            raise


def _is_floating(x: Any) -> bool:
    return is_array(x) and dtype_name(x.dtype) in FLOATING


def _weighed(backend: Backend, result: Tree) -> tuple[Array, Tree]:
    """A scalar that every float of `result` moves. A plain sum would miss a softmax's gradient."""
    floats = [
        backend.wrap(x) for x in ag.tree.leaves(result) if _is_floating(x) and backend.owns(x)
    ]
    if not floats:
        raise ag.DataError(
            f"grad=True needs a result that holds floats, but it is {describe_array(result)}."
        )
    terms = []
    for seed, x in enumerate(floats):
        weights = uniform(seed, 0.5, 1.5, *x.shape) if x.ndim or seed else np.ones(())
        terms.append(backend.xp.sum(x * backend.wrap(backend.asarray(weights, x.dtype))))
    return sum(terms[1:], terms[0]), result


def _fault(expected: dict[str, Any], found: dict[str, Any], tolerance: float) -> str | None:
    for path, x in expected.items():
        y = found.get(path, x)
        if _is_floating(x) and _is_floating(y) and x.dtype != y.dtype:
            return f"{path!r}: expected {x.dtype}, found {y.dtype}"
    difference = first_difference([expected], [found], tolerance)
    return difference.where_and_what() if difference else None
