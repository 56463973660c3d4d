"""What a forward pass may change in its module, beside the buffers."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from agnostic.port._internal import join, parts
from agnostic_torch._internals import TorchDispatchMode, memory_of
from agnostic_torch._recording import written_by

_CONTAINERS = (list, dict, set, OrderedDict)


@contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Undoes what the block assigns to the module's layers, or adds to their lists and dicts."""
    held: list[Any] = [vars(layer) for layer in module.modules()]
    held += [x for own in held for x in own.values() if type(x) in _CONTAINERS]
    copies = list(map(copy.copy, held))
    try:
        yield
    finally:
        for x, old in zip(held, copies, strict=True):
            x.clear()
            (x.extend if isinstance(x, list) else x.update)(old)


def attributes(module: nn.Module) -> dict[str, list[Any]]:
    """The numbers and tensors in each plain attribute of each layer, by its path."""
    return {
        join(path, name): [x for x in parts(value) if isinstance(x, Tensor | int | float)]
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if name not in ("_parameters", "_buffers")
    }


def same(first: Any, second: Any, tolerance: float = 0) -> bool:
    """Whether two trees hold the same values."""

    def equal(x: Any, y: Any) -> bool:
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            return type(x) is type(y) and repr(x) == repr(y)
        if x is y or (x.shape, x.dtype) != (y.shape, y.dtype):
            return x is y
        return torch.allclose(x.to_dense(), y.to_dense(), tolerance, tolerance, equal_nan=True)

    ours, theirs = list(parts(first)), list(parts(second))
    return len(ours) == len(theirs) and all(map(equal, ours, theirs))


class Unwritten(TorchDispatchMode):
    """Undoes, as it ends, every write in place to some tensors."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._watched = set(map(memory_of, tensors))
        self._before: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = written_by(op, args, kwargs or {}) if hasattr(op, "_schema") else []
        self._before += [(x, x.clone()) for x in written if memory_of(x) in self._watched]
        return op(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for x, old in reversed(self._before):
            x.data.copy_(old)
