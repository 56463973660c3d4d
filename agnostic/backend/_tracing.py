"""What a traced function cannot do, and running it eagerly where only that is right."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agnostic.backend._arrays import AnyBackend, Array, FlatFunction
from agnostic.errors import BackendError

TRACED_BY: ContextVar[AnyBackend | None] = ContextVar("traced_by", default=None)
"""The backend whose `trace` is running a function."""
MAPPED: ContextVar[tuple[Array, ...]] = ContextVar("mapped", default=())
"""A mapped array of each `vmap` that is running."""


class ValueWasRead(BackendError):
    """Python asked for the value of a traced array."""


class CannotTrace(ValueWasRead):
    """A transform needs values on this backend. `compile` then runs its function eagerly."""


def branch_error() -> BackendError:
    """The error for reading a traced value, worded the same on every backend."""
    return ValueWasRead(
        "A compiled function cannot branch on an array's value or read it as a Python number, "
        "because the result would be frozen at the first call. Use xp.where or backend.cond, "
        "return the value, or run without compiling (compile=False)."
    )


def cannot_trace(backend: AnyBackend, what: str) -> BackendError:
    """The error for `what`, which needs values. A user sees it only under a foreign compiler."""
    return CannotTrace(
        f"On the {backend.name} backend, {what} cannot be traced by the framework's own compiler "
        "or vmap. Use backend.compile and backend.vmap, which then run call by call."
    )


def truth(x: Array) -> bool | None:
    """The value of a boolean scalar, or `None` if it is traced."""
    try:
        return bool(x)
    except (RuntimeError, TypeError, ValueError):  # each framework has its own error
        return None


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def traced(
    backend: AnyBackend, fn: FlatFunction, arrays: list[Array], carried: int | None = None
) -> Callable[..., list[Array]]:
    """`backend.trace`, or `trace_repeated` if some are `carried`. Eager if `fn` has to be."""

    def marked(arrays: list[Array]) -> list[Array]:
        with setting(TRACED_BY, backend), setting(MAPPED, ()):
            return fn(arrays)

    def eager(arrays: list[Array]) -> list[Array]:
        results = fn(arrays)
        for x in results if backend.lazy else ():
            backend.wait(x)
        return results

    slow = eager if carried is None else repeated(eager, carried)
    try:
        if carried is None:
            fast: Any = backend.trace(marked, arrays)
        else:
            fast = backend.trace_repeated(marked, arrays, carried)
    except CannotTrace:
        return slow

    def run(*args: Any) -> list[Array]:
        nonlocal fast
        try:
            return fast(*args)
        except CannotTrace:  # some adapters trace in the first call
            if fast is slow:
                raise
            fast = slow
        return slow(*args)

    return run


def repeated(once: FlatFunction, carried: int) -> Callable[..., list[Array]]:
    """`run(count, arrays)`, in which the results of `once` replace the first `carried` arrays."""

    def run(count: int, arrays: list[Array]) -> list[Array]:
        results = once(arrays)
        for _ in range(count - 1):
            results = once(results + arrays[carried:])
        return results

    return run
