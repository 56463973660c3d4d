"""`compile` over trees: one trace for each signature, and a short way to the latest."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic.backend._arrays import Array
from agnostic.backend._split import GAP, Split
from agnostic.errors import BackendError
from agnostic.tree._structure import Tree
from agnostic.tree._unrolled import filler, flattener

if TYPE_CHECKING:
    from agnostic.backend._protocol import Backend

MAX_TRACES = 64
"""Traces kept for one compiled function; beyond it the oldest is dropped."""


def _fixed(x: Any) -> Any:
    # 1 == 1.0 == True and 0.0 == -0.0, but they compute different things. And NaN != NaN.
    return repr(x) if isinstance(x, (float, complex, np.inexact)) else x


class _Trace:
    """One function, traced for one signature."""

    fill: Callable[[list[Array]], Tree]

    def __init__(self, backend: Backend, fn: Callable[..., Any], inputs: Split) -> None:
        trace = weakref.proxy(self)  # or `fn` and all that it holds would be in a cycle

        def flat(arrays: list[Array]) -> list[Array]:
            call = inputs.fill(arrays)
            outputs = Split(backend, fn(*call["args"], **call["kwargs"]), "the result")
            # An adapter that cannot replay runs this at every call: generate code only at first.
            first = not hasattr(trace, "fill")
            trace.fill = filler(outputs.structure, outputs.frame, GAP) if first else outputs.fill
            return outputs.release()

        self.backend, self.inputs = backend, inputs
        self.flatten = flattener(inputs.structure)
        self.types = list(map(type, inputs.leaves))
        self.is_array = [x is GAP for x in inputs.frame]
        self.fixed = [(at, _fixed(x)) for at, x in enumerate(inputs.frame) if x is not GAP]
        self.signatures = list(map(backend.signature, inputs.arrays))
        self.run = backend.trace(flat, inputs.release())

    def match(self, call: Tree) -> list[Array] | None:
        """The arrays of `call`, if it has this trace's signature."""
        leaves = self.flatten(call)
        if leaves is None or list(map(type, leaves)) != self.types:
            return None
        for at, value in self.fixed:
            if leaves[at] is not value and (_fixed(leaves[at]) == value) is not True:
                return None
        given = compress(leaves, self.is_array) if self.fixed else leaves
        arrays = list(map(self.backend.wrap, given) if self.backend._wraps else given)
        return arrays if list(map(self.backend.signature, arrays)) == self.signatures else None


def compile(backend: Backend, fn: Callable[..., Any]) -> Callable[..., Any]:
    traces: dict[Any, _Trace] = {}
    latest: _Trace | None = None
    lock = threading.Lock()

    @functools.wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        call, trace = {"args": args, "kwargs": kwargs}, latest
        if trace is None or (arrays := trace.match(call)) is None:
            return search(Split(backend, call, "a compiled call"))
        results = trace.run(arrays)
        return trace.fill(trace.inputs.returned(backend, results) if backend._wraps else results)

    def search(inputs: Split) -> Any:
        nonlocal latest
        arrays, fixed = inputs.arrays, [(type(x), _fixed(x)) for x in inputs.frame]
        key = (inputs.structure, *fixed, *map(backend.signature, arrays))
        try:
            trace = traces.get(key)
        except TypeError as error:
            raise BackendError(
                f"Arguments of a compiled function must be arrays or hashable ({error}). "
                "Convert the value to an array, or close over it."
            ) from None
        trace = trace or _Trace(backend, fn, inputs)
        results = inputs.returned(backend, trace.run(arrays))
        with lock:
            latest = traces[key] = trace
            if len(traces) > MAX_TRACES:
                del traces[next(iter(traces))]
        return trace.fill(results)

    return compiled
