"""Running a loss function on copies, to see its gradients and what its layers get and give."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from agnostic.backend._internal import describe_array
from agnostic.errors import PortError
from agnostic.port._internal import Calls, join, loss_in, patched
from agnostic_jax._internals import get_opaque_trace_state
from agnostic_jax._port._layers import _nnx_layers, is_nnx

Note = Callable[[str, Any, Any], None]
"""Takes a module's path, its arguments and its result."""
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class Watched:
    """`loss_fn` at `params` and `arguments`. Of an NNX module, the variables `wrt` are trained."""

    def __init__(self, loss_fn: Callable[..., Any], params: Any, arguments: Any, wrt: Any) -> None:
        self._loss_fn, self._graph, self._rest = loss_fn, None, None
        if is_nnx(params, "Module"):
            from flax import nnx

            parts: Any = nnx.split(params, wrt or nnx.Param, ...)
            self._graph, params, self._rest = parts
        self._params = params
        self._leaves, self._structure = jax.tree.flatten(arguments, is_leaf=_is_stateful)
        self._arrays = {i: x for i, x in enumerate(self._leaves) if _is_array(x)}
        self._linen: dict[str, Any] = {}

    @property
    def batch(self) -> list[Any]:
        """The arrays among the arguments, without keys."""
        key = jax.dtypes.prng_key
        return [x for x in self._arrays.values() if not jax.dtypes.issubdtype(x.dtype, key)]

    @property
    def linen(self) -> dict[str, Any]:
        """The Linen modules that the function calls, by path."""
        if self._graph is None:
            arguments = self._params, self._rest, self._arrays
            try:
                jax.eval_shape(functools.partial(self._loss, set(), Calls()), *arguments)
            except _NEEDS_VALUES:
                self._loss(set(), Calls(), *arguments)
        return self._linen

    def run(self, paths: set[str]) -> tuple[Any, Any, Calls]:
        """The loss, its gradients, and the calls of the modules at `paths`."""
        arguments = self._params, self._rest, self._arrays
        try:  # compiled, its rounding is nearest to that of the step
            return self._differentiated(jax.jit, paths, arguments)
        except _NEEDS_VALUES:
            return self._differentiated(lambda function: function, paths, arguments)

    def _differentiated(self, compiled: Any, paths: set[str], arguments: Any) -> Any:
        calls = Calls()
        both = jax.value_and_grad(
            functools.partial(self._loss, paths, calls), has_aux=True, allow_int=True
        )
        (loss, seen), gradients = compiled(both)(*arguments)
        calls.first = dict(zip(calls.first, seen, strict=True))
        if self._graph is not None:
            from flax import nnx

            gradients = nnx.to_pure_dict(gradients)
        real = jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, gradients)
        return loss, real, calls

    def _loss(self, paths: set[str], calls: Calls, params: Any, rest: Any, arrays: Any) -> Any:
        level = get_opaque_trace_state()

        def note(path: str, arguments: Any, result: Any) -> None:
            # What an inner transformation traces cannot leave it.
            if path in paths and get_opaque_trace_state() == level:
                calls.add(path, arguments, result, lambda x: x)

        leaves = [arrays[i] if i in arrays else _copied(x) for i, x in enumerate(self._leaves)]
        args, kwargs = self._structure.unflatten(leaves)
        if self._graph is None:
            watching = _watching_linen(note, self._linen)
        else:
            from flax import nnx

            params = nnx.merge(self._graph, params, rest, copy=True)
            watching = _watching_nnx(note, params)
        with watching:
            loss = loss_in(self._loss_fn(params, *args, **kwargs))
        if getattr(loss, "shape", None) != ():
            raise PortError(f"The loss must be one number, but got {describe_array(loss)}.")
        return loss, list(calls.first.values())


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array) or (isinstance(x, np.ndarray) and x.dtype.kind not in "OSU")


def _is_stateful(x: Any) -> bool:
    return is_nnx(x, "Pytree")


def _copied(x: Any) -> Any:
    return sys.modules["flax.nnx"].clone(x) if _is_stateful(x) else x


def _watching_linen(note: Note, seen: dict[str, Any]) -> Any:
    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        path = join(*context.module.path)
        seen.setdefault(path, context.module)
        result = method(*args, **kwargs)
        if context.method_name == "__call__":
            note(path, (*args, *kwargs.values()), result)
        return result

    linen = sys.modules.get("flax.linen")
    return linen.intercept_methods(intercept) if linen else contextlib.nullcontext()


@contextlib.contextmanager
def _watching_nnx(note: Note, model: Any) -> Iterator[None]:
    """NNX has no hooks, so the classes get another `__call__`, which heeds only these modules."""
    modules = {path: x for path, x in _nnx_layers("", model, set()) if callable(x)}
    paths = {id(x): path for path, x in modules.items()}

    def spy(cls: Any) -> Callable[..., Any]:
        call = cls.__call__

        def watch(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = call(self, *args, **kwargs)
            if type(self) is cls and id(self) in paths:
                note(paths[id(self)], (*args, *kwargs.values()), result)
            return result

        return watch

    with contextlib.ExitStack() as stack:
        for cls in {type(x) for x in modules.values()}:
            stack.enter_context(patched(cls, "__call__", spy(cls)))
        yield
