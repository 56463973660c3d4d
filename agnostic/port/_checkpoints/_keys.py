"""How the tensors of a checkpoint follow from those of its model.

`transformers` 5 renames, fuses and transposes tensors as it loads them, and undoes that as it
saves. The exporter observes the undoing, which is kept as data and replayed in either direction.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from agnostic.port._model import Shape, Spec

Source = str | int
"""The name of a tensor of the model, or the number of a copy."""
_DEEPEST = 16


class StridedView(NamedTuple):
    """Entries of a contiguous array, as in `torch.as_strided`."""

    source: Source
    shape: Shape
    strides: Shape
    offset: int

    def of(self, array: np.ndarray) -> np.ndarray:
        width = array.itemsize
        strides = [x * width for x in self.strides]
        data = array.reshape(-1).view(np.uint8).data
        return np.ndarray(self.shape, array.dtype, data, self.offset * width, strides)


class KeyMap:
    """`keys` are views of the model's `tensors` or of `copies`, which join views along an axis.

    The arguments may come from a file. What is wrong with them raises one of Python's own errors.
    """

    def __init__(
        self, tensors: Mapping[str, Any], copies: list[Any], keys: Mapping[str, Any]
    ) -> None:
        self.tensors = {
            name: Spec(_sizes(shape), dtype) for name, (shape, dtype) in tensors.items()
        }
        self._specs: dict[Source, Spec] = dict(self.tensors.items())
        total = sum(math.prod(x.shape) for x in self.tensors.values())
        self._copies: list[tuple[int, list[StridedView]]] = []
        depths: dict[Source, int] = {}
        for number, (axis, given) in enumerate(copies):
            parts = [self._view(*x) for x in given]
            self._specs[number] = self._joined(parts, axis)
            self._copies.append((axis, parts))
            depths[number] = 1 + max(depths.get(x.source, 0) for x in parts)
            if math.prod(self._specs[number].shape) > total or depths[number] > _DEEPEST:
                raise ValueError("a copy is larger than the model, or takes too many steps")
        self._views = {key: self._view(*x) for key, x in keys.items()}
        self.keys = {k: Spec(x.shape, self._specs[x.source].dtype) for k, x in self._views.items()}
        views = [*self._views.values(), *[x for _, parts in self._copies for x in parts]]
        unused = self._specs.keys() - {x.source for x in views}
        if unused or sum(math.prod(x.shape) for x in self.keys.values()) != total:
            raise ValueError("the checkpoint and the model have different numbers of weights")

    def _joined(self, parts: list[StridedView], axis: int) -> Spec:
        shape = list(parts[0].shape)
        shape[axis] = sum(x.shape[axis] for x in parts)
        kinds = {(self._specs[x.source].dtype, *np.delete(x.shape, axis)) for x in parts}
        if len(kinds) > 1:
            raise ValueError("parts of different shapes or dtypes are joined")
        return Spec(tuple(shape), self._specs[parts[0].source].dtype)

    def _view(self, source: Source, shape: Any, strides: Any, offset: int) -> StridedView:
        view = StridedView(source, _sizes(shape), _sizes(strides), *_sizes([offset]))
        last = offset + sum((n - 1) * x for n, x in zip(view.shape, view.strides, strict=True))
        if all(view.shape) and last >= math.prod(self._specs[source].shape):
            raise ValueError(f"a part of {source!r} lies outside it")
        return view

    def reader(self, read: Callable[[str], np.ndarray]) -> Callable[[str], np.ndarray]:
        """A function from a key to its tensor, given one from a name to the model's."""

        @functools.lru_cache(maxsize=2)  # the keys that are cut from one tensor come in turn
        def whole(source: Source) -> np.ndarray:
            if isinstance(source, str):
                return np.ascontiguousarray(read(source))
            axis, parts = self._copies[source]
            return np.ascontiguousarray(
                np.concatenate([x.of(whole(x.source)) for x in parts], axis)
            )

        return lambda key: self._views[key].of(whole(self._views[key].source))

    def assembled(self, checkpoint: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The model's tensors, from a checkpoint with the names, shapes and dtypes of `keys`."""
        found: dict[Source, np.ndarray] = {}

        def put(view: StridedView, value: np.ndarray) -> None:
            if view.source not in found:
                found[view.source] = np.zeros(self._specs[view.source].shape, value.dtype)
            view.of(found[view.source])[...] = value

        for key, view in self._views.items():
            put(view, checkpoint[key])
        for number, (axis, parts) in reversed(list(enumerate(self._copies))):
            ends = np.cumsum([x.shape[axis] for x in parts[:-1]], dtype=int)
            for view, value in zip(parts, np.split(found.pop(number), ends, axis), strict=True):
                put(view, value)
        return {name: found[name] for name in self.tensors}


def _sizes(given: Any) -> Shape:
    if not all(type(x) is int and x >= 0 for x in given):
        raise ValueError(f"{given!r} are not sizes")
    return tuple(given)
