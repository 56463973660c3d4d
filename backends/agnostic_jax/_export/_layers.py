"""Knowing which layer is running while a model is traced.

Each call of a layer runs in a `jax.named_scope`, which a jaxpr keeps through every transform.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from agnostic.port._internal import Frame, Remarks, patched
from agnostic.tree import format_path
from agnostic.tree._internal import extend

CONTROL_FLOW = "control flow that depends on values"
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_MARK = "::"
_MOST_BRANCHES = 1000


def frames_of(eqn: Any) -> list[Frame]:
    """The layers that were entered between the start of its jaxpr and an equation."""
    names = [x.name for x in eqn.source_info.name_stack.stack if _MARK in x.name]
    return [Frame(*name.rsplit(_MARK, 1)) for name in names]


class LayerWatch:
    """Follows one trace."""

    def __init__(self) -> None:
        self.linen: dict[str, str] = {}
        """The class of each Linen module that has a mode of its own, by path."""
        self.branches = Remarks()
        self._running: list[Frame] = []
        self._count, self._stopped = 0, False

    @contextlib.contextmanager
    def watching(self, layers: Mapping[str, Any]) -> Iterator[None]:
        """NNX and Equinox have no hooks, so the classes of `layers` get another `__call__`."""
        calls = {type(x): type(x).__call__ for x in layers.values() if callable(x)}
        with contextlib.ExitStack() as stack:
            for cls, call in calls.items():
                paths = {id(x): path for path, x in reversed([*layers.items()]) if type(x) is cls}
                stack.enter_context(patched(cls, "__call__", self._spy(cls, call, paths)))
            if linen := sys.modules.get("flax.linen"):
                stack.enter_context(linen.intercept_methods(self._intercept))
            yield

    @contextlib.contextmanager
    def branching(self) -> Iterator[None]:
        """Note each `if` on an array and go on as if it were false, so as to find them all."""
        native = jax.core.Tracer.__bool__

        def decide(x: Any) -> bool:
            try:
                return native(x)
            except jax.errors.TracerBoolConversionError:
                self._count += 1
                if self._count > _MOST_BRANCHES:
                    raise
                self._note(f"{CONTROL_FLOW}, in Python")
                return False

        try:
            with patched(jax.core.Tracer, "__bool__", decide):
                yield
        finally:
            jax.clear_caches()  # a jitted function would keep the branch that was made up

    def stopped_by(self, error: Exception) -> None:
        """Note where Python asked for the value of an array, unless an inner layer has."""
        if isinstance(error, NEEDS_VALUES) and not self._stopped:
            self._stopped = True
            self._note(f"{CONTROL_FLOW}, in Python ({type(error).__name__})")

    def _note(self, text: str) -> None:
        path, kind = self._running[-1] if self._running else ("", "the model")
        self.branches.add(text, path or kind)

    def _spy(self, cls: type, call: Callable[..., Any], paths: dict[int, str]) -> Any:
        @functools.wraps(call)
        def watched(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(layer) is not cls:
                return call(layer, *args, **kwargs)
            path = paths.get(id(layer))
            if path is None:  # a transform such as `nnx.scan` calls a copy of the layer
                outer = self._running[-1].path if self._running else ""
                inside = [
                    x
                    for x in paths.values()
                    if x.startswith((f"{outer}.", f"{outer}[") if outer else "")
                ]
                path = inside[0] if len(inside) == 1 else extend(outer, cls.__name__)
            with self._inside(Frame(path, cls.__name__)):
                return call(layer, *args, **kwargs)

        return watched

    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None or context.method_name == "setup":
            return method(*args, **kwargs)
        frame = Frame(format_path(module.path), type(module).__name__)
        rate = getattr(module, "rate", getattr(module, "dropout_rate", 0))
        if hasattr(module, "use_running_average") or (hasattr(module, "deterministic") and rate):
            self.linen[frame.path] = frame.kind
        if self._running[-1:] == [frame]:
            return method(*args, **kwargs)
        with self._inside(frame):
            return method(*args, **kwargs)

    @contextlib.contextmanager
    def _inside(self, frame: Frame) -> Iterator[None]:
        self._running.append(frame)
        try:
            with jax.named_scope(_MARK.join(frame)):
                yield
        except Exception as error:
            self.stopped_by(error)
            raise
        finally:
            self._running.pop()
