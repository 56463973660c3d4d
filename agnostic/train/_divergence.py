"""Telling a run that has diverged from one that merely holds a NaN or an infinity somewhere.

A run has diverged if its parameters have turned non-finite, or if it skips step after step. Masks,
observers, a best loss of inf and an overflow in the optimizer's state are no reason to go back.
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterable
from functools import cache
from time import monotonic

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import FLOATING, Array, dtype_name, is_sharded
from agnostic.distributed import Communicator
from agnostic.errors import SnapshotError
from agnostic.snapshot import Repository
from agnostic.snapshot._internal import (
    DamagedError,
    FilePlan,
    NonFinite,
    diverged,
    merged,
    non_finite_leaves,
)
from agnostic.tree import flatten
from agnostic.tree._internal import Tree, describe_all

_PART = re.compile(r"(params|buffers|optimizer)\b")
_LEAST_SECONDS, _SHARE = 10.0, 200
"""The state is looked at no more often than this, and for at most one in `_SHARE` of the time."""


class Suspicion:
    """Picks the non-finite leaves that count against a checkpoint as it is saved.

    One of the buffers or the optimizer counts only in the first checkpoint that has it. The next
    step may be the run's last good one, but by the next checkpoint that would have shown.
    """

    def __init__(self) -> None:
        self._seen: set[NonFinite] | None = None

    def start_from(self, checkpoint: Tree, world: Communicator | None = None) -> None:
        """With a `world`, each of its ranks calls this, and has its own shards."""
        seen = _non_finite({part: checkpoint[part] for part in ("buffers", "optimizer")})
        if world is not None:
            found = world.all_gather([tuple(x) for x in seen])
            seen = set(merged(NonFinite(*x) for each in found for x in each))
        self._seen = seen

    def __call__(self, leaves: Iterable[NonFinite]) -> list[NonFinite]:
        parts = {x: part[1] for x in leaves if (part := _PART.match(x.path))}
        seen = set(parts) if self._seen is None else self._seen
        self._seen = seen | set(parts)
        return [x for x, part in parts.items() if part == "params" or x not in seen]


def diverged_steps(repository: Repository) -> set[int]:
    """The checkpoints not to resume from.

    The repository suspects those with more non-finite values than an earlier one. One with sound
    parameters is cleared if it is the latest and was not skipping, or if training went on from it.
    """
    notes = repository._notes()
    suspects, latest, trained = diverged(notes), True, -1
    order = sorted(notes, key=lambda step: (notes[step].rewinds, step), reverse=True)

    @cache
    def spoilt(step: int) -> set[NonFinite]:
        found: set[NonFinite] = set()  # and no tensor is kept
        repository.load(step, subtree="params", keep=lambda k, x: found.update(_non_finite({k: x})))
        return found

    def is_sound(step: int) -> bool:
        # Parameters may hold a constant -inf, which a step above suspicion then has too.
        return not spoilt(step) or spoilt(step) <= spoilt(
            next(x for x in order if x not in suspects)
        )

    for step in order:
        if step not in suspects:
            break
        note = notes[step]
        try:
            last_good = step - repository.load(step, subtree="position.skipped_in_a_row")
            went_on = step < trained or (latest and all(map(math.isfinite, note.metrics.values())))
            if (went_on or last_good > trained) and is_sound(step):
                if went_on:
                    alike = [x for x in notes.values() if x.rewinds == note.rewinds]
                    return suspects - {
                        x.step for x in alike if x.step <= step and x.as_sound_as(note)
                    }
                trained = last_good
        except DamagedError:
            continue
        except (SnapshotError, StopIteration):  # it is no checkpoint, or there is none to go by
            break
        latest = False
    return suspects


def _non_finite(tree: Tree) -> set[NonFinite]:
    return set(non_finite_leaves(FilePlan(tree, sharded=True)))


class StateWatch:
    """Warns, once for each parameter, when the optimizer's state for it is no longer finite."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._named: set[str] = set()
        self.due = monotonic() + _LEAST_SECONDS

    def look(self, state: Tree, step: int) -> None:
        started = monotonic()
        found = [
            path
            for path, slots in state["leaves"].items()
            if path not in self._named and not all(map(self._is_finite, flatten(slots)[0]))
        ]
        self._named.update(found)
        self.due = monotonic() + max(_LEAST_SECONDS, _SHARE * (monotonic() - started))
        if found:
            message = (
                f"By step {step}, the optimizer's state holds NaN or infinity for "
                f"{describe_all(found)}, as happens when a huge gradient overflows. The weights "
                "concerned will not train any further. Clip the gradients (ag.optim.Clip) and "
                "check the data, then start again, or from a checkpoint before the overflow."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _is_finite(self, x: object) -> bool:
        if not self._backend.owns(x) or dtype_name(x.dtype) not in FLOATING:  # type: ignore[attr-defined]
            return True
        # Each rank looks at its own part, and by its own clock.
        parts = [shard.data for shard in self._backend._shards(x)] if is_sharded(x) else [x]
        return all(map(self._has_only_finite, parts))

    def _has_only_finite(self, x: Array) -> bool:
        """NumPy compiles nothing, but a copy from a GPU takes as long as many steps."""
        backend = self._backend
        if backend.device_of(x).startswith("cpu"):
            return bool(np.isfinite(backend.to_host(x)).all())
        return bool(backend.xp.all(backend.xp.isfinite(backend.wrap(x))))
