"""Arrays that a framework spreads over several devices or processes, seen as blocks of values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend._arrays import Array
from agnostic.backend._stepper import Leaf, LeavesFunction
from agnostic.errors import BackendError

Block = tuple[tuple[int, int], ...]
"""A part of an array: its start and stop along each axis."""
Agreement = Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]
"""From the defaults of a step's keywords and those that this process gives, to those to use."""


class Shard(NamedTuple):
    """A block of a sharded array that this process holds. It may be empty."""

    block: Block
    data: Array
    """An ordinary array on one device, which shares the block's memory."""
    replica: int
    """Its number among the copies of this block in the job. Those numbered 0 tile the array."""


def slices_of(block: Block) -> tuple[slice, ...]:
    return tuple([slice(*bounds) for bounds in block])


class MeshSupport:
    """The part of `Backend` for sharded arrays. Only a framework that has them overrides any."""

    def _sharding(self, x: Array) -> Any:
        """How `x` is spread over a mesh, as a value to compare. `None` for an ordinary array."""
        return None

    def _shards(self, x: Array) -> list[Shard]:
        """The blocks of a sharded array that this process holds."""
        raise NotImplementedError

    def _assembled(self, like: Array, read: Callable[[Block], np.ndarray]) -> Array:
        """An array sharded as `like` is. `read` donates the values of this process's blocks."""
        raise NotImplementedError

    def _gathered(self, x: Array) -> Array:
        """All of a sharded array, as an ordinary one. Every process must make this call."""
        raise NotImplementedError

    def _blocks(self, like: Array) -> list[Block]:
        """The blocks that `_assembled` will read. `like` need not have values."""
        raise NotImplementedError

    def _communicator(self, x: Array) -> Any:
        """That of the job, if the sharded array `x` spans several processes, or else `None`."""
        raise NotImplementedError

    def _is_abstract(self, x: Any) -> bool:
        """Whether `x` is this framework's stand-in for an array: a shape, dtype and placement."""
        return False

    def _mesh(self, arrays: Mapping[str, Array]) -> Any:
        """The mesh of these sharded arrays, by path, if a compiled step spans it. Else `None`."""
        return None

    def _resharded(self, x: Array, like: Array) -> Array:
        """`x`, an array of this backend, sharded as `like` is. It may share memory with `x`."""
        if self._sharding(x) != self._sharding(like):
            raise BackendError(f"The {self!r} cannot give an array another sharding.")
        return x

    def _slot_like(self, p: Array, shape: tuple[int, ...]) -> Array | None:
        """A `like` for state of `shape` beside the sharded `p`; `None` for an ordinary array."""
        return p if shape == tuple(p.shape) else None

    def _agreement(self, params: Sequence[Array]) -> Agreement | None:
        """That of the processes which each step their own part of `params`, if there are such."""
        return None

    def _keeping_shardings(
        self, fn: LeavesFunction, leaves: list[Leaf], *, compile: bool = False
    ) -> LeavesFunction:
        """`fn` for leaves that are placed like these, with its results placed alike.

        It is `fn` itself if none is sharded, and else may be compiled if `compile` allows it.
        A parameter that `fn` gives as `None` stays so.
        """
        return fn
