"""Compiling the parts of a step, and running them eagerly if a model in them cannot be compiled.

A part takes a flat list of arrays, and `TreeLayout`s that say what they are. So a steady call
walks no tree and, unlike `Backend.compile`, skips the arrays that are known to keep their shapes.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from agnostic.backend import Backend
from agnostic.backend._internal import MAX_TRACES, Array, FlatFunction, traced
from agnostic.errors import BackendError
from agnostic.tree import Structure, flatten
from agnostic.tree._internal import Tree, filler

_ARRAY = object()
_TRACING: ContextVar[Fallback | None] = ContextVar("fallback", default=None)


class TreeLayout:
    """A tree without its arrays. Equal layouts share one compiled step."""

    repeats = False
    """Whether one `Batch` may stand for several, because `batch` chooses rows by its index."""
    guessed_rows = False
    """Whether the batch was joined along its first axis, which nobody has said to be the rows."""

    def __init__(self, structure: Structure, frame: Sequence[Any], *fixed: Any) -> None:
        self.structure, self.frame = structure, frame
        self.is_array = [x is _ARRAY for x in frame]
        self.count = sum(self.is_array)
        self._identity = (type(self), structure, *[(type(x), x) for x in frame], *fixed)
        self._hash: int | None = None

    @staticmethod
    def of(backend: Backend, tree: Tree) -> tuple[TreeLayout, list[Array]]:
        """The layout of `tree`, which includes the shapes of its arrays, and those, wrapped."""
        leaves, structure = flatten(tree)
        arrays = [backend.wrap(x) for x in leaves if backend.owns(x)]
        frame = [_ARRAY if backend.owns(x) else x for x in leaves]
        return TreeLayout(structure, frame, *map(backend.signature, arrays)), arrays

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self._identity)
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TreeLayout) and self._identity == other._identity

    def fill(self, arrays: Sequence[Array]) -> Tree:
        """The tree that holds the first `count` of `arrays`."""
        source = iter(arrays)
        return self.structure.unflatten([next(source) if x is _ARRAY else x for x in self.frame])

    def batch(self, backend: Backend, arrays: Sequence[Array], index: Array) -> Tree:
        """What the step is given as batch number `index` of its pass. This is compiled."""
        return self.fill(arrays)


class Fallback:
    """Whether a step is still compiled. Only one that runs a `Trainable` ever stops being so.

    A portable loss is written to be compiled, so what stands in the way of that is an error.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        """Why the step runs eagerly."""
        self.guards: set[Callable[[], str | None]] = set()
        """Each gives a reason, once what was traced is out of date."""
        self.traced_model = False
        self._shapes: set[Any] = set()

    def run_eagerly(self, reason: str) -> None:
        """Give up compiling, from the next call on."""
        self.reason = self.reason or reason

    def count(self, arrays: list[Array]) -> None:
        """Note the shapes of one more trace."""
        if len(self._shapes) > MAX_TRACES:
            return
        self._shapes.add(tuple([tuple(x.shape) for x in arrays]))
        if len(self._shapes) > MAX_TRACES:
            cause = f"the batches have more than {MAX_TRACES} shapes"
            if self.traced_model:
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
        fallback.traced_model = True
    return fallback


class Compiled:
    """`fn(step, arrays, *static)`, traced once for each step and each value of `static`."""

    def __init__(
        self,
        backend: Backend,
        fn: Callable[..., Tree],
        *,
        compile: bool,
        fallback: Fallback | None = None,
    ) -> None:
        self._backend, self._fn, self._compile, self._fallback = backend, fn, compile, fallback
        self._traces: dict[Any, _StepTrace] = {}
        self._latest: tuple[Any, _StepTrace | None] = (None, None)

    def __call__(
        self,
        step: Any,
        arrays: list[Array],
        static: tuple[Hashable, ...],
        varying: Sequence[Array] = (),
        repeat: tuple[int, int] | None = None,
    ) -> Tree:
        """`varying` are those of `arrays` whose shapes or strides `static` does not settle.

        With `repeat=(times, carried)`, see `Backend.trace_repeated`.
        """
        fallback = self._fallback
        if fallback is not None:
            fallback.traced_model = False
            for guard in fallback.guards:
                fallback.reason = fallback.reason or guard()
        if not self._compile or (fallback is not None and fallback.reason is not None):
            return self._eagerly(step, arrays, static, repeat)
        # By identity, since a step may be a dataclass, or have no hash. Its trace keeps it alive.
        key = id(step), static, *map(self._backend.signature, varying)
        trace = self._latest[1] if key == self._latest[0] else self._known(key)
        try:
            trace = trace or _StepTrace(self, step, arrays, static, repeat and repeat[1])
            results = trace.run(arrays) if repeat is None else trace.run(repeat[0], arrays)
        except Exception as error:
            if fallback is None or not fallback.traced_model:
                raise
            summary = str(error).strip().partition("\n")[0][:200]
            failure = f"compiling it failed with {type(error).__name__}: {summary}"
        else:
            if trace is not self._latest[1]:
                self._latest, self._traces[key] = (key, trace), trace
                if len(self._traces) > MAX_TRACES:
                    del self._traces[next(iter(self._traces))]
            return trace.fill(results)
        # A fault in the model itself is raised again here.
        result = self._eagerly(step, arrays, static, repeat)
        fallback.run_eagerly(failure)
        return result

    def _traced(self, fn: FlatFunction, arrays: list[Array], carried: int | None) -> Any:
        return traced(self._backend, fn, arrays, carried)

    def _known(self, key: Any) -> _StepTrace | None:
        try:
            return self._traces.get(key)
        except TypeError as error:
            raise BackendError(
                f"The leaves of the parameters and of a batch must be arrays or hashable ({error})."
                " Convert the value to an array, or pass compile=False."
            ) from None

    def _eagerly(
        self, step: Any, arrays: list[Array], static: Any, repeat: tuple[int, int] | None
    ) -> Tree:
        times, carried = repeat or (1, 0)
        for _ in range(times - 1):
            arrays = (
                TreeLayout.of(self._backend, self._fn(step, arrays, *static))[1] + arrays[carried:]
            )
        return self._fn(step, arrays, *static)


class _StepTrace:
    """One trace, and the way from its results back to the tree that the function returned."""

    run: Callable[..., list[Array]]
    fill: Callable[[list[Array]], Tree]

    def __init__(
        self, owner: Compiled, step: Any, arrays: list[Array], static: Any, carried: int | None
    ) -> None:
        backend, fn, fallback = owner._backend, owner._fn, owner._fallback
        trace = weakref.proxy(self)  # or `fn` and all that it holds would be in a cycle
        self._layout: TreeLayout | None = None

        def flat(arrays: list[Array]) -> list[Array]:
            token = _TRACING.set(fallback)
            try:
                layout, results = TreeLayout.of(backend, fn(step, arrays, *static))
            finally:
                _TRACING.reset(token)
            if fallback is not None:
                fallback.count(arrays)
            # An adapter that cannot replay runs this at every call: generate code only at first.
            if trace._layout is None:
                trace.fill = filler(layout.structure, layout.frame, _ARRAY)
            elif layout != trace._layout:
                trace.fill = layout.fill
            trace._layout = layout
            return results

        self.run = owner._traced(flat, arrays, carried)
