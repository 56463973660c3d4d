"""`Communicator`: the few calls that the optimizers need of an engine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from agnostic.backend._internal import (
    HALF,
    Array,
    backend_of,
    describe_array,
    dtype_name,
    is_array,
    is_whole,
    widened,
)
from agnostic.errors import AgnosticError, BackendError, DataError
from agnostic.snapshot._internal import dumps, loads
from agnostic.tree._internal import Tree

PIECE = 2**30
"""The most bytes that are handed to an engine in one call, since some count in 32 bits."""
_SUMMED = (*HALF, "float32", "float64", "int32", "int64")


class Communicator:
    """The processes of a job. This class itself is a single process, which talks to nobody.

    All ranks must make the same collective calls in the same order. Trees travel as snapshots,
    never as pickles, and arrive with NumPy arrays. An engine overrides the methods whose names end
    in ``_buffer``, which work in place on flat NumPy arrays.

    >>> Communicator().all_gather({"rows": 3})
    [{'rows': 3}]
    """

    engine: str = "single"
    rank: int = 0
    world_size: int = 1
    timeout: float | None = None
    """Seconds after which waiting for another rank is an error."""
    bytes_sent: int = 0
    """What this rank has handed to the engine, lengths and padding included."""
    _failure: str | None = None

    def __repr__(self) -> str:
        return f"<{self.engine} communicator: rank {self.rank} of {self.world_size}>"

    def all_reduce(self, x: Array) -> Array:
        """The sum of `x` over the ranks, on its own backend and device."""
        if not is_array(x) or (dtype := dtype_name(x.dtype)) not in _SUMMED:
            raise DataError(
                f"all_reduce sums arrays of {', '.join(_SUMMED)}, but got {describe_array(x)}."
            )
        backend = backend_of(x)
        total = np.array(backend.to_host(x), widened(dtype), order="C")
        self._sum(total.reshape(-1))
        return backend.asarray(total, dtype, backend.device_of(x), copy=False)

    def all_gather(self, tree: Tree) -> list[Tree]:
        """Every rank's tree, in the order of the ranks. They may differ in any way."""
        return [loads(part.tobytes()) for part in self._gather_bytes(dumps(tree))]

    def broadcast(self, tree: Tree = None, root: int = 0) -> Tree:
        """The tree of rank `root`."""
        own = self.rank == self._checked_rank(root)
        data = np.frombuffer(bytearray(dumps(tree) if own else b""), np.uint8)
        length = np.array([data.size], np.int64)
        self._broadcast(length.view(np.uint8), root)
        data = data if own else np.empty(length[0], np.uint8)
        self._broadcast(data, root)
        return loads(data.tobytes())

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self._sum(np.zeros(1, np.int32))

    def send(self, tree: Tree, to: int) -> None:
        """Hand `tree` to another rank, waiting if need be until that one receives it."""
        data = np.frombuffer(bytearray(dumps(tree)), np.uint8)
        self._checked_rank(to, other=True)
        with self._calling("send", data.nbytes + 8):
            for piece in [np.array([data.size], np.int64).view(np.uint8), *_pieces(data)]:
                self.send_buffer(piece, to)

    def receive(self, source: int | None = None) -> tuple[int, Tree]:
        """The sender and the next tree from `source`, or from whichever rank is first."""
        if source is not None:
            self._checked_rank(source, other=True)
        length = np.zeros(1, np.int64)
        with self._calling("receive", 0):
            source = self.receive_buffer(length.view(np.uint8), source)
            data = np.empty(length[0], np.uint8)
            for piece in _pieces(data):
                self.receive_buffer(piece, source)
        return source, loads(data.tobytes())

    # What an engine supplies

    def sum_buffer(self, buffer: Array) -> None:
        """Replace `buffer` by its sum over the ranks, with the same bits on each."""

    def gather_buffer(self, own: np.ndarray, everyone: np.ndarray) -> None:
        """Fill `everyone[rank]` with each rank's bytes `own`."""
        everyone[0] = own

    def broadcast_buffer(self, buffer: np.ndarray, root: int) -> None:
        """Fill `buffer` with the bytes that it holds on `root`."""

    def send_buffer(self, buffer: np.ndarray, to: int) -> None:
        """Send bytes to one rank."""
        raise self._collectives_only()

    def receive_buffer(self, buffer: np.ndarray, source: int | None) -> int:
        """Fill `buffer` from `source`, or from any rank, and return the sender."""
        raise self._collectives_only()

    def sums_on_device(self, x: Array) -> bool:
        """Whether `sum_buffer` takes arrays like `x` as they are, without a copy to the host."""
        return False

    # What the optimizers call

    def _sum(self, buffer: Array) -> None:
        with self._calling("all-reduce", buffer.nbytes):
            for piece in _pieces(buffer):
                self.sum_buffer(piece)

    def _broadcast(self, buffer: np.ndarray, root: int) -> None:
        with self._calling("broadcast", buffer.nbytes if self.rank == root else 0):
            for piece in _pieces(buffer):
                self.broadcast_buffer(piece, root)

    def _gather(self, own: np.ndarray) -> np.ndarray:
        """Each rank's bytes as a row. They are equally long."""
        with self._calling("all-gather", own.nbytes):
            parts = []
            for piece in _pieces(own, self.world_size):
                parts.append(np.empty((self.world_size, piece.size), np.uint8))
                self.gather_buffer(piece, parts[-1])
        empty = np.empty((self.world_size, 0), np.uint8)
        return parts[0] if len(parts) == 1 else np.concatenate([empty, *parts], axis=1)

    def _gather_bytes(self, data: bytes) -> list[np.ndarray]:
        lengths = self._gather(np.array([len(data)], np.int64).view(np.uint8)).view(np.int64)[:, 0]
        padded = np.zeros(lengths.max(), np.uint8)
        padded[: len(data)] = np.frombuffer(data, np.uint8)
        return [row[:length] for row, length in zip(self._gather(padded), lengths, strict=True)]

    @contextmanager
    def _calling(self, what: str, sent: int) -> Iterator[None]:
        # After a call that did not finish, the next could be matched with another rank's old one.
        if self._failure is not None:
            raise BackendError(self._failure)
        try:
            yield
        except AgnosticError:
            raise
        except (RuntimeError, ValueError, OSError) as error:
            self._failure = (
                f"The {what} failed on rank {self.rank} of {self.world_size} ({self.engine}): "
                f"{str(error).strip().partition(chr(10))[0][:300]} Another rank has died, is "
                f"making other calls, or took more than {self.timeout} s. Restart the job and "
                "resume it; if that rank is only slow, raise AGNOSTIC_DISTRIBUTED_TIMEOUT."
            )
            raise BackendError(self._failure) from error
        self.bytes_sent += sent

    def _checked_rank(self, rank: int, *, other: bool = False) -> int:
        if not is_whole(rank) or not 0 <= rank < self.world_size or (other and rank == self.rank):
            besides = f" other than this one, {self.rank}" if other else ""
            raise DataError(
                f"Expected a rank from 0 to {self.world_size - 1}{besides}, but got {rank!r}."
            )
        return rank

    def _collectives_only(self) -> BackendError:
        return BackendError(
            f"The {self.engine} engine has no send and receive. Start the job with mpiexec or "
            "torchrun."
        )


def _pieces(buffer: Array, copies: int = 1) -> list[Array]:
    length = max(PIECE // (buffer.itemsize * copies), 1)
    return [buffer[start : start + length] for start in range(0, buffer.shape[0], length)]
