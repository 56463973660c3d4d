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

Source = tuple[int, int]
"""The position of a logged call, and that of one of its results."""


class _View(NamedTuple):
    """A tensor in the memory of one result of a logged call."""

    source: Source
    dtype: torch.dtype
    layout: tuple[Any, ...]

    def of(self, results: dict[Source, Tensor]) -> Tensor:
        base = results[self.source]
        return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), *self.layout)


class _Original(NamedTuple):
    """A tensor that cannot be computed again: one from outside, or a random draw."""

    tensor: Tensor
    version: int

    def of(self, results: Any) -> Tensor:
        if version_of(self.tensor) != self.version:
            raise BackendError(
                "A tensor that a checkpointed function used was changed in place before the "
                "gradient was taken. Make a new tensor instead."
            )
        return self.tensor.detach()


class _Log(DispatchMode):
    """The calls that make or change a tensor, without those tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Any] = []
        self._sources: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()
        self._last_read: dict[Source, int] = {}
        self._last_written: dict[Source, int] = {}
        self._end = 0
        self._ready: dict[int, Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, at = kwargs or {}, len(self._calls)
        written = written_by(op, args, kwargs)
        changed = list(map(self._source, written))
        if op.is_view or None in changed or draws(op, args, kwargs):
            for x in filter(_is_plain, written):  # from here on it is kept
                self._sources.pop(x.untyped_storage(), None)
            return op(*args, **kwargs)
        # Some kernels make what their gradient needs only while gradients are on.
        self._calls.append(
            (op, *_each(self._refer, Tensor, (args, kwargs)), torch.is_grad_enabled())
        )
        self._last_written |= dict.fromkeys(filter(None, changed), at)
        given = {id(x.untyped_storage()) for x in tensors_in((args, kwargs)) if _is_plain(x)}
        result = op(*args, **kwargs)
        for number, x in enumerate(tensors_in(result)):
            if _is_plain(x) and id(x.untyped_storage()) not in given:
                self._sources[x.untyped_storage()] = at, number
        return result

    def _source(self, x: Tensor) -> Source | None:
        return self._sources.get(x.untyped_storage()) if _is_plain(x) else None

    def _refer(self, x: Tensor) -> _View | _Original:
        if (source := self._source(x)) is None:
            return _Original(x, version_of(x))
        self._last_read[source] = len(self._calls)
        return _View(source, x.dtype, (x.storage_offset(), x.shape, x.stride()))

    def pack(self, x: Tensor) -> Any:
        with no_function_modes():
            found = self._refer(x)
        if isinstance(found, _Original):
            return found._replace(tensor=x.detach())  # a result would hold its own graph
        self._calls.append(found)
        self._end = len(self._calls)
        return self._end - 1

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, _Original):
            return packed.of({})
        if packed not in self._ready:
            with no_function_modes(), no_dispatch_modes(), no_autocast():
                self._replay()
        return self._ready.pop(packed)

    def _replay(self) -> None:
        """Compute every tensor that autograd saved. The log holds the casts of autocast."""
        results: dict[Source, Tensor] = {}
        for at, call in enumerate(self._calls[: self._end]):
            found = _each(lambda x: x.of(results), (_View, _Original), call)
            if isinstance(call, _View):
                overwritten = self._last_written.get(call.source, 0) > at
                self._ready[at] = found.clone() if overwritten else found
            else:
                op, args, kwargs, watched = found
                with torch.set_grad_enabled(watched):
                    made = tensors_in(op(*args, **kwargs))
                results.update({(at, number): x for number, x in enumerate(made)})
            for source in [x for x in results if self._last_read.get(x, 0) <= at]:
                del results[source]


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
