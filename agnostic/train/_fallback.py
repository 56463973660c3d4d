"""Compiling a step, and running it eagerly instead if the model in it cannot be compiled."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from agnostic.backend._arrays import is_array
from agnostic.backend._compile import MAX_TRACES
from agnostic.tree._structure import leaves

Function = Callable[..., Any]
_TRACING: ContextVar[Fallback | None] = ContextVar("fallback", default=None)


class Fallback:
    """Whether a step is still compiled. Only one that runs a `Trainable` ever stops being so.

    A portable loss is written to be compiled, so what stands in the way of that is an error.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        """Why the step runs eagerly."""
        self.guards: set[Callable[[], str | None]] = set()
        """Each gives a reason, once what was traced is out of date."""
        self._traced_model = False
        self._shapes: set[Any] = set()

    def run_eagerly(self, reason: str) -> None:
        """Give up compiling, from the next call on."""
        self.reason = self.reason or reason

    def traced(self, fn: Function) -> Function:
        """`fn`, as the compiler should be given it."""

        def watched(*args: Any) -> Any:
            token = _TRACING.set(self)
            try:
                result = fn(*args)
            finally:
                _TRACING.reset(token)
            if len(self._shapes) <= MAX_TRACES:
                self._count(tuple([tuple(x.shape) for x in leaves(args) if is_array(x)]))
            return result

        return watched

    def either(self, compiled: Function, eager: Function) -> Function:
        """A function that calls `compiled`, which was made with `traced`, for as long as it can."""

        def run(*args: Any) -> Any:
            for guard in self.guards:
                self.reason = self.reason or guard()
            if self.reason is not None:
                return eager(*args)
            self._traced_model = False
            try:
                return compiled(*args)
            except Exception as error:
                if not self._traced_model:
                    raise
                summary = str(error).strip().partition("\n")[0][:200]
                failure = f"compiling it failed with {type(error).__name__}: {summary}"
            result = eager(*args)  # a fault in the model itself is raised again here
            self.run_eagerly(failure)
            return result

        return run

    def _count(self, shapes: Any) -> None:
        self._shapes.add(shapes)
        if len(self._shapes) > MAX_TRACES:
            cause = f"the batches have more than {MAX_TRACES} shapes"
            if self._traced_model:
                self.run_eagerly(cause)
            else:
                warnings.warn(
                    f"Steps are being compiled again and again, because {cause}. Pad them to "
                    "fewer shapes, or pass compile=False.",
                    stacklevel=2,
                )


def model_fallback() -> Fallback | None:
    """The fallback of the step that a model is being traced in, if it is being traced in one."""
    fallback = _TRACING.get()
    if fallback is not None:
        fallback._traced_model = True
    return fallback
