"""array-api-compat's namespace for PyTorch, with the gaps mended that portable code runs into."""

from __future__ import annotations

from typing import Any

import array_api_compat.torch as _compat
import numpy as _np
import torch as _torch
from array_api_compat.common._aliases import UniqueAllResult
from array_api_compat.torch import *  # noqa: F403

from agnostic.backend._internal import autocast_dtype as _autocast_dtype
from agnostic.backend._internal import product_dtype as _product_dtype
from agnostic_torch import _host, _mesh_axes, _shards

agnostic_on_whole, agnostic_total = _shards.on_whole, _mesh_axes.total


def asarray(
    obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> _torch.Tensor:
    """Leaves a tensor's flags and graph alone, and takes NumPy arrays of any layout."""
    from_host = isinstance(obj, (_np.ndarray, _np.generic)) and not _torch.compiler.is_compiling()
    if from_host and copy is not False:
        obj = _host.from_numpy(_np.asarray(obj), copy=False)
    if isinstance(obj, (list, tuple)) and copy is not False and (held := _tensors_in(obj)):
        # PyTorch would read them as numbers, and drop their gradients.
        dtype = _compat.result_type(*_leaves(obj)) if dtype is None else dtype
        device = held[0].device if device is None else device
        return _torch.stack([asarray(item, dtype=dtype, device=device) for item in obj])
    if not isinstance(obj, _torch.Tensor):
        return _torch.asarray(obj, dtype=dtype, device=device, copy=copy)
    result = obj.to(device=device, dtype=dtype, copy=copy is True)
    if copy is False and result is not obj:
        raise ValueError("A change of dtype or device needs a copy, but copy=False was given.")
    return result


def _tensors_in(items: Any) -> list[_torch.Tensor]:
    if {type(x) for x in items} <= {int, float}:
        return []
    nested = [x for item in items if isinstance(item, (list, tuple)) for x in _tensors_in(item)]
    return [x for x in items if isinstance(x, _torch.Tensor)] + nested


def _leaves(x: Any) -> list[Any]:
    if isinstance(x, (list, tuple)):
        return [leaf for item in x for leaf in _leaves(item)]
    return [asarray(x) if isinstance(x, (_np.ndarray, _np.generic)) else x]


def linspace(start: Any, stop: Any, /, num: int, **options: Any) -> _torch.Tensor:
    """Keeps the gradients of ends that are tensors, which `torch.linspace` drops."""
    if not (getattr(start, "requires_grad", False) or getattr(stop, "requires_grad", False)):
        return _compat.linspace(start, stop, num, **options)
    fractions = _compat.linspace(0, 1, num, **options)
    ends = asarray([start, stop], dtype=fractions.dtype, device=options.get("device"))
    return _torch.lerp(*ends, fractions.to(ends.device))


def matmul(x1: _torch.Tensor, x2: _torch.Tensor, /, **options: Any) -> _torch.Tensor:
    """In mixed precision, does not widen an operand that is about to be rounded again."""
    rounded = x1.dtype != x2.dtype and _autocast_dtype() and _product_dtype((x1, x2))
    return (_torch.matmul if rounded else _compat.matmul)(x1, x2, **options)


def sign(x: _torch.Tensor, /) -> _torch.Tensor:
    """Keeps NaN without assigning through a mask, for which some devices wait."""
    return (
        _torch.where(x.isnan(), x.detach(), x.sign()) if x.is_floating_point() else _compat.sign(x)
    )


def take(x: _torch.Tensor, indices: _torch.Tensor, /, **options: Any) -> _torch.Tensor:
    """From a vector in two operations, where mending negative indices first would take four."""
    plain = x.ndim == indices.ndim == 1 and indices.dtype in (_torch.int32, _torch.int64)
    plain = plain and options.get("axis") in (None, 0) and not x.requires_grad
    return _torch.take(x, indices.long()) if plain else _compat.take(x, indices, **options)


def take_along_axis(
    x: _torch.Tensor, indices: _torch.Tensor, /, *, axis: int = -1
) -> _torch.Tensor:
    """Takes indices of any integer dtype."""
    return _compat.take_along_axis(x, indices.to(_torch.int64), axis=axis)


def unique_all(x: _torch.Tensor, /) -> UniqueAllResult:
    """Adds the first position of each value, which `torch.unique` does not give."""
    values, inverse, counts = _torch.unique(x, return_inverse=True, return_counts=True)
    first = _torch.argsort(inverse.reshape(-1), stable=True)[counts.cumsum(0) - counts]
    return UniqueAllResult(values, first, inverse, counts)


def searchsorted(x1: _torch.Tensor, x2: Any, /, **options: Any) -> _torch.Tensor:
    """Takes strided views without a warning."""
    values = x2.contiguous() if isinstance(x2, _torch.Tensor) else x2
    return _torch.searchsorted(x1.contiguous(), values, **options)
