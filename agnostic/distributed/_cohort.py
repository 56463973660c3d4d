"""The clients of one round: checking what they sent, and combining it. All is on the host."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend._internal import FLOATING, backend_of, describe_array, dtype_name, is_array
from agnostic.distributed._buckets import Layout
from agnostic.errors import DataError
from agnostic.optim._internal import Check, required, settle
from agnostic.tree import to_paths
from agnostic.tree._internal import Tree, describe, describe_mismatch

Id = str | int
_ID = Check("a string or an integer", lambda x: type(x) is int or isinstance(x, str))
_EXAMPLES = Check("an integer from 0 to 2**53", lambda x: type(x) is int and 0 <= x <= 2**53)


@dataclass(frozen=True)
class ClientInfo:
    """A client's name or number, and how many examples it trained on."""

    id: Id = required(_ID)
    examples: int = required(_EXAMPLES)

    def __post_init__(self) -> None:
        settle(self)


class Contribution(NamedTuple):
    """What one client sent, or why it is left out."""

    id: Id
    examples: int
    update: list[np.ndarray | None]
    buffers: list[np.ndarray | None]
    fault: str | None


class Expected(NamedTuple):
    """What a client's tree has to look like."""

    what: str
    all_paths: list[str]
    paths: list[str]
    """Those that are read."""
    layout: Layout

    def read(self, tree: Tree) -> list[np.ndarray | None]:
        """The arrays at `paths`, from any backend. Raises a `DataError` that says what is wrong."""
        by_path = to_paths(tree)
        if isinstance(tree, Mapping) and set(tree) == set(self.all_paths):
            by_path = dict(tree)
        if mismatch := describe_mismatch(self.all_paths, by_path):
            raise DataError(f"its {self.what} has other paths: {mismatch}")
        return [
            None if by_path[path] is None else self._array(path, by_path[path], *kind)
            for path, kind in zip(self.paths, self.layout, strict=True)
        ]

    def _array(self, path: str, x: Any, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        where = f"its {self.what} at {describe(path)}"
        fits = is_array(x) and tuple(x.shape) == shape
        if not fits or dtype_name(x.dtype) not in (FLOATING if dtype in FLOATING else (dtype,)):
            raise DataError(f"{where} is {describe_array(x)}, not {dtype}{list(shape)}")
        host = np.asarray(backend_of(x).to_host(x))
        with np.errstate(over="ignore"):
            # A float64 value may be finite and still too large for the parameter.
            if not np.isfinite(host.astype(np.dtype(dtype), copy=False)).all():
                raise DataError(f"{where} is not finite")
        return host


def check_round(updates: Any, clients: Any, buffers: Any) -> None:
    """Refuse arguments that are the server's own mistake, and no client's."""
    if not isinstance(clients, Sequence) or not all(isinstance(x, ClientInfo) for x in clients):
        raise DataError(
            f"clients must be a list of ag.distributed.ClientInfo, but got {_held(clients)}."
        )
    for name, given in {
        "updates": updates,
        "buffers": clients if buffers is None else buffers,
    }.items():
        if not isinstance(given, (list, tuple)) or len(given) != len(clients):
            raise DataError(
                f"{name} must be a list with one tree for each of the {len(clients)} clients, but "
                f"got {_held(given)}."
            )


def candidates(available: Any) -> tuple[list[Any], list[Id]]:
    """The clients and their ids, sorted, so that no choice depends on when each came online."""
    given = available.tolist() if isinstance(available, np.ndarray) else available
    if not isinstance(given, Iterable) or isinstance(given, (str, bytes)):
        raise DataError(f"available must be a list of clients, not {describe_array(available)}.")
    clients = [x.item() if isinstance(x, np.generic) else x for x in given]
    ids = [x.id if isinstance(x, ClientInfo) else x for x in clients]
    check_distinct(ids)
    order = sorted(range(len(ids)), key=lambda at: (isinstance(ids[at], str), ids[at]))
    return [clients[at] for at in order], [ids[at] for at in order]


def check_distinct(ids: Sequence[Any]) -> None:
    seen = set()
    for client in ids:
        if not _ID.holds(client):
            raise DataError(
                f"A client must be a ClientInfo or an id, {_ID.expected}, not {client!r}."
            )
        if client in seen:
            raise DataError(f"The client {client!r} is listed twice. List each once a round.")
        seen.add(client)


def _held(x: Any) -> str:
    if isinstance(x, (list, tuple)):
        return f"{len(x)} items" + (f", the first {describe_array(x[0])}" if x else "")
    return describe_array(x)


def weighted_sum(
    arrays: Sequence[np.ndarray | None], weights: Sequence[float], shape: tuple[int, ...]
) -> np.ndarray:
    """In float64, with `None` as zero."""
    total = np.zeros(shape)
    for x, weight in zip(arrays, weights, strict=True):
        if x is not None:
            total += np.multiply(x, weight, dtype=np.float64)
    return total


def combined(
    arrays: Sequence[np.ndarray], examples: Sequence[int], aggregation: str, trim: float
) -> np.ndarray:
    """The weighted mean, or a robust one. That ignores `examples`, which a client could inflate."""
    if aggregation == "mean":
        total = sum(examples)
        return weighted_sum(arrays, [count / total for count in examples], arrays[0].shape)
    count = len(arrays)
    # A product such as 0.29 * 100 comes out just below the whole number.
    cut = min(count if aggregation == "median" else int(trim * count + 1e-9), (count - 1) // 2)
    kept = np.sort(np.array(arrays, np.float64), axis=0)[cut : count - cut]
    return np.asarray(np.sum(kept / len(kept), axis=0))


def joint_update(
    used: Sequence[Contribution], layout: Layout, aggregation: str, trim: float
) -> list[np.ndarray | None]:
    """The `combined` update of each tensor. `None` counts as zero, unless every client gave it."""
    joint: list[np.ndarray | None] = []
    for at, (shape, dtype) in enumerate(layout):
        given = [x.update[at] for x in used]
        if all(x is None for x in given):
            joint.append(None)
            continue
        arrays = [np.broadcast_to(0.0, shape) if x is None else x for x in given]
        joint.append(combined(arrays, [x.examples for x in used], aggregation, trim).astype(dtype))
    return joint
