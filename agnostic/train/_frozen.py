"""What checkpoints need to know of a model's arrays: which are frozen, and where each one lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from agnostic._internal import digest
from agnostic.backend._internal import Array, backend_of, describe_array, is_array, is_sharded
from agnostic.train._train_step import Setup, TrainState
from agnostic.tree import leaves, parse_path, to_paths
from agnostic.tree._internal import Key, Tree

_LEAST_EACH, _LEAST_IN_ALL, _SHARE = 2**8, 2**14, 64
"""Frozen arrays are stored apart from these numbers of values, and one in `_SHARE` of the state."""


class HasState(Protocol):
    """A `ModelState`."""

    setup: Setup
    sharded: bool

    def state(self) -> TrainState: ...


class ModelArrays:
    """Relates the leaves of a checkpoint to those of `model`, by path."""

    def __init__(self, model: HasState) -> None:
        self._model, self.sharded, state = model, model.sharded, model.state()
        # Any buffer may be a frozen weight. The repository finds out which do stay the same.
        pairs = zip(to_paths({"params": state.params}).items(), to_paths(state.params), strict=True)
        held = {path: x for (path, x), name in pairs if not model.setup.rule._trains(name)}
        held |= to_paths({"buffers": state.buffers})
        sizes = {path: _size(x) for path, x in held.items() if _size(x) >= _LEAST_EACH}
        least = max(_LEAST_IN_ALL, sum(map(_size, leaves(state))) // _SHARE)
        self._frozen = list(sizes) if sum(sizes.values()) >= least else []

    def frozen(self, extras: Tree) -> list[str]:
        """The paths of the leaves to store once for the run, with their copies among `extras`."""
        if not self._frozen:
            return []
        original = _originals(dict.fromkeys(self._frozen, True))
        found = to_paths({"extras": extras})
        return self._frozen + [path for path, x in found.items() if is_array(x) and original(path)]

    def placer(self) -> Callable[[str, Any], Array | None]:
        """Gives the sharded array that a stored tensor is to lie like, if there is one."""
        state = self._model.state()
        model = _by_path(state)
        own, original = model | to_paths({"optimizer": state.opt_state}), _originals(model)

        def place(path: str, stored: Any) -> Array | None:
            like: Array = original(path) if path.startswith("extras") else own.get(path)
            return like if is_sharded(like) and tuple(like.shape) == stored.shape else None

        return place

    def keeper(self) -> Callable[[str, Array], Array]:
        """Gives the model's own array for a frozen one that was read, if they are the same."""
        model = _by_path(self._model.state())
        own = {path: model[path] for path in self._frozen}
        return lambda path, x: own[path] if path in own and same_bits(own[path], x) else x


def _by_path(state: TrainState) -> dict[str, Any]:
    return to_paths({"params": state.params, "buffers": state.buffers})


def _originals(model: Mapping[str, Any]) -> Callable[[str], Any]:
    """Finds the entry of `model` for a leaf of a callback's `run.params` or `run.buffers`.

    Its path ends as that of the original does.
    """
    whole = {tuple(parse_path(path)): x for path, x in model.items()}
    endings: dict[tuple[Key, ...], Any] = {keys[1:]: x for keys, x in whole.items()} | whole

    def original(path: str) -> Any:
        keys = tuple(parse_path(path))
        return next((endings[keys[at:]] for at in range(len(keys)) if keys[at:] in endings), None)

    return original


def _size(x: Any) -> int:
    return math.prod(x.shape) if is_array(x) else 0


def same_bits(a: Array, b: Array) -> bool:
    """Whether two arrays lie alike, and this process's parts of them hold the same bits."""
    return a is b or (describe_array(a) == describe_array(b) and _digests(a) == _digests(b))


def _digests(x: Array) -> dict[Any, str]:
    backend = backend_of(x)
    parts = {s.block: s.data for s in backend._shards(x)} if is_sharded(x) else {None: x}
    return {block: digest(backend.to_host(part)) for block, part in parts.items()}
