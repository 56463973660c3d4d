"""Gradient checkpointing: autograd keeps how to compute a tensor again, in place of the tensor.

`torch.utils.checkpoint` calls the function a second time, when the variables that it closes over
may hold something else, and imports the compiler stack. This replays the operations that ran.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from agnostic.errors import BackendError
from agnostic.extend import FlatFunction
from agnostic_torch._internals import no_autocast, no_dispatch_modes, no_function_modes, version_of
from agnostic_torch._recording import DispatchMode, draws, is_subclass, tensors_in, written_by


class _View(NamedTuple):
    """A tensor in the memory of one result of a logged call."""

    source: tuple[int, int]
    dtype: torch.dtype
    layout: tuple[Any, ...]

    def of(self, results: dict[tuple[int, int], Tensor]) -> Tensor:
        base = results[self.source]
        return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), *self.layout)


class _Kept(NamedTuple):
    """A tensor that cannot be computed again: an argument, a random draw, or one written to."""

    tensor: Tensor
    version: int

    def of(self, results: Any) -> Tensor:
        if version_of(self.tensor) != self.version:
            raise BackendError(
                "A tensor that a checkpointed function used was changed in place before the "
                "gradient was taken. Make a new tensor instead."
            )
        return self.tensor


class _Log(DispatchMode):
    """The calls that allocate a tensor, without those tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Any] = []
        self._sources: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()
        self._saved: list[_View] = []
        self._ready: dict[int, Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, written = op(*args, **kwargs), written_by(op, args, kwargs)
        for x in filter(_is_plain, written):
            self._sources.pop(x.untyped_storage(), None)
        if written or op.is_view or draws(op, args, kwargs):
            return result
        given = {id(x.untyped_storage()) for x in tensors_in((args, kwargs)) if _is_plain(x)}
        call = op, _each(self._refer, Tensor, args), _each(self._refer, Tensor, kwargs)
        for at, x in enumerate(tensors_in(result)):
            if _is_plain(x) and id(x.untyped_storage()) not in given:
                self._sources[x.untyped_storage()] = len(self._calls), at
        self._calls.append(call)
        return result

    def _refer(self, x: Tensor) -> _View | _Kept:
        source = self._sources.get(x.untyped_storage()) if _is_plain(x) else None
        if source is None:
            return _Kept(x, version_of(x))
        return _View(source, x.dtype, (x.storage_offset(), x.shape, x.stride()))

    def pack(self, x: Tensor) -> Any:
        with no_function_modes():
            found = self._refer(x)
        if isinstance(found, _Kept):
            return found._replace(tensor=x.detach())  # a result would hold its own graph
        self._saved.append(found)
        return len(self._saved) - 1

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, _Kept):
            return packed.of({})
        if packed not in self._ready:
            self._replay()
        return self._ready.pop(packed)

    def _replay(self) -> None:
        """Run the calls that lead to a saved tensor, as autocast left them."""
        needed, last_use = {view.source[0] for view in self._saved}, {}
        for at in reversed(range(len(self._calls))):
            if at in needed:
                views: list[_View] = []
                _each(views.append, _View, self._calls[at][1:])
                needed.update(view.source[0] for view in views)
                last_use = {view.source: at for view in views} | last_use
        for view in self._saved:
            last_use.pop(view.source, None)
        results: dict[tuple[int, int], Tensor] = {}
        with torch.no_grad(), no_function_modes(), no_dispatch_modes(), no_autocast():
            for at in sorted(needed):
                op, args, kwargs = _each(lambda x: x.of(results), (_View, _Kept), self._calls[at])
                results |= {(at, n): x for n, x in enumerate(tensors_in(op(*args, **kwargs)))}
                results = {key: x for key, x in results.items() if last_use.get(key) != at}
            self._ready = {at: view.of(results) for at, view in enumerate(self._saved)}


def _is_plain(x: Tensor) -> bool:
    dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized or is_subclass(x))
    return dense and not (x.is_conj() or x.is_neg())


def _each(fn: Any, kind: Any, value: Any) -> Any:
    """`value` with `fn` applied to each `kind` in it."""
    if isinstance(value, kind):
        return fn(value)
    if type(value) is dict:
        return {name: _each(fn, kind, x) for name, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_each(fn, kind, x) for x in value])
    return value


def checkpoint(fn: FlatFunction, arrays: list[Tensor]) -> list[Tensor]:
    log = _Log()
    with torch.autograd.graph.saved_tensors_hooks(log.pack, log.unpack), log:
        return fn(arrays)
