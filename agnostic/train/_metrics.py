"""Metrics: from a step's item to numbers on the device, and from those to the host's record."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array, backend_of, describe_array, dtype_name, is_array
from agnostic.errors import DataError
from agnostic.tree._internal import children_of

MAX_METRICS = MAX_RATES = 127
LOG_LENGTH = 512
"""How many numbers the log on the device holds. A step appends its finite flag and metrics."""
VALID = "valid_"
WEIGHT = "\0weight"
"""A step's weight, among its metrics. It weighs those before it, and rows weigh those after."""
_RESERVED = ("epoch", "step", "skipped")

MetricFunctions = Mapping[str, Callable[[Any], Any]]
Names = tuple[str, ...]


class PerRow(NamedTuple):
    """The mean of a metric with one value for each row, in a step that has a weight."""

    mean: Array


def accuracy(scores: Array, labels: Array) -> Array:
    """The share of `labels` that are the highest of their `scores`, whose last axis is the class.

    >>> import numpy as np
    >>> float(accuracy(np.array([[2.0, 1.0], [0.0, 3.0]]), np.array([0, 0])))
    0.5
    """
    fits = is_array(scores) and is_array(labels) and len(scores.shape) > 0
    if not fits or tuple(scores.shape)[:-1] != tuple(labels.shape):
        raise DataError(
            "accuracy needs scores[..., classes] and one class number for each, but got "
            f"{describe_array(scores)} and {describe_array(labels)}. For one-hot labels, pass "
            "xp.argmax(labels, axis=-1)."
        )
    backend = backend_of(scores)
    xp, wanted = backend.xp, backend.wrap(labels)
    hits = xp.astype(xp.argmax(backend.wrap(scores), axis=-1), wanted.dtype) == wanted
    share = xp.mean(xp.astype(hits, xp.float32))
    return share if backend.is_wrapped(scores) else backend.unwrap(share)


def mean_over_rows(name: str, value: Any) -> Any:
    """A metric as one number."""
    if isinstance(value, (int, float)):
        return value
    if not is_array(value) or len(value.shape) > 1 or "complex" in dtype_name(value.dtype):
        raise DataError(
            f"The metric {name!r} must be a real scalar, or one value for each row, but it is "
            f"{describe_array(value)}. Reduce it with xp.mean."
        )
    if len(value.shape) == 0:
        return value
    backend = backend_of(value)
    xp, wide = backend.xp, dtype_name(value.dtype) == "float64"
    return xp.mean(xp.astype(backend.wrap(value), xp.float64 if wide else xp.float32))


def measure(
    backend: Backend, item: Any, weight: Any, functions: MetricFunctions, zero: Array
) -> dict[str, Array]:
    """The metrics of one batch, as scalars like `zero`: the item's own, then the functions'."""
    per_row = [k for k, x in item.items() if isinstance(x, PerRow)] if type(item) is dict else []
    if per_row:
        item = {**item, **{name: item[name].mean for name in per_row}}
    parts = children_of(item)
    entries = {"loss": item} if parts is None else dict(zip(*parts, strict=True))
    if "loss" in entries and not _is_scalar(entries["loss"]):
        raise DataError(
            f"The loss in a step's item must be a scalar, but it is "
            f"{describe_array(entries['loss'])}. Give its mean over the batch's rows."
        )
    found = {k: x for k, x in entries.items() if isinstance(k, str) and _is_scalar(x)}
    computed = {name: fn(item) for name, fn in functions.items()}
    found.update({name: mean_over_rows(name, x) for name, x in computed.items()})
    if weight is not None:
        per_row = [name for name in per_row if name not in computed]
        per_row += [name for name, x in computed.items() if not _is_scalar(x)]
        by_rows = {name: found.pop(name) for name in per_row}
        found |= {WEIGHT: _checked_weight(weight), **by_rows}
    _check_names(list(found))
    xp = backend.xp
    # Copies, since a metric may be a view of a parameter that is about to be written to.
    return {
        name: xp.astype(backend.stop_gradient(backend.wrap(x)), zero.dtype, copy=True)
        if backend.owns(x)
        else zero + float(x)
        for name, x in found.items()
    }


def _is_scalar(x: Any) -> bool:
    return isinstance(x, (int, float)) or (is_array(x) and len(x.shape) == 0)


def _checked_weight(weight: Any) -> Any:
    if not _is_scalar(weight) or (is_array(weight) and "complex" in dtype_name(weight.dtype)):
        raise DataError(
            f"A step's weight must be one real number, but it is {describe_array(weight)}. Give "
            "the count that the loss is a mean over, such as xp.sum(mask)."
        )
    return weight


def _check_names(names: list[str]) -> None:
    if len(names) > MAX_METRICS:
        raise DataError(f"A step may report at most {MAX_METRICS} metrics, not {len(names)}.")
    for name in names:
        if name in _RESERVED or name.startswith(VALID):
            raise DataError(
                f"The history keeps {', '.join(map(repr, _RESERVED))} and names that start with "
                f"{VALID!r} for itself. Give the metric {name!r} another name."
            )


def negative_weight(weight: float) -> DataError:
    return DataError(
        f"A step's weight must not be negative, but it was {weight:g}. Give the count that the "
        "loss is a mean over."
    )


class Unread:
    """The steps that are in the log and not yet in any sum."""

    def __init__(self) -> None:
        self._steps: list[tuple[Names, int]] = []
        self._length = 0

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def room(self) -> int:
        """How many more numbers the log can take."""
        return LOG_LENGTH - self._length

    def add(self, names: Names, rows: int, times: int = 1) -> bool:
        """Note more steps. Returns whether the log has to be read before the next."""
        self._steps += [(names, rows)] * times
        self._length += (1 + len(names)) * times
        return self._length + len(names) >= LOG_LENGTH - MAX_METRICS

    def read(self, log: np.ndarray) -> Iterator[tuple[bool, Names, list[float], int]]:
        """For each step: whether it was finite, its metrics' names and values, and its rows."""
        numbers, steps = log[LOG_LENGTH - self._length :].tolist(), self._steps
        self._steps, self._length, at = [], 0, 0
        for names, rows in steps:
            end = at + 1 + len(names)
            if WEIGHT in names and (weight := numbers[at + 1 + names.index(WEIGHT)]) < 0:
                raise negative_weight(weight)
            yield bool(numbers[at]), names, numbers[at + 1 : end], rows
            at = end


@dataclass
class Totals:
    """Sums in float64, taken step by step, so they do not depend on when the log was read."""

    sums: dict[str, float] = field(default_factory=dict)
    """Each metric times its batch's rows, or its step's weight."""
    rows: dict[str, float] = field(default_factory=dict)
    """The rows or the weight behind each sum."""

    def add(self, names: Names, values: Sequence[float], rows: int) -> None:
        weight = values[names.index(WEIGHT)] if WEIGHT in names else rows
        for name, value in zip(names, values, strict=True):
            if name == WEIGHT:
                weight = rows
            elif not name.startswith("\0"):  # as a step's statistics do
                # A mean over nothing is NaN.
                self.sums[name] = self.sums.get(name, 0.0) + (value * weight if weight else 0.0)
                self.rows[name] = self.rows.get(name, 0) + weight


def means(totals: Sequence[Totals]) -> dict[str, float]:
    """Each metric's weighted mean; NaN if every step that reported it was skipped."""
    found = {}
    for name in dict.fromkeys(name for part in totals for name in part.sums):
        rows = sum(part.rows.get(name, 0) for part in totals)
        found[name] = sum(part.sums.get(name, 0.0) for part in totals) / rows if rows else math.nan
    return found


Record = dict[str, Any]


@dataclass
class Position:
    """Checkpoints hold every field, under these names."""

    step: int = 0
    """Batches trained on."""
    epoch: int = 0
    """Epochs finished."""
    level: int = 0
    """Levels finished in this epoch."""
    batch: int = 0
    """Batches used in this pass."""
    rows: int = 0
    """The rows in those batches."""
    skipped: int = 0
    """Steps since the last record that were not finite."""
    skipped_in_a_row: int = 0
    totals: list[Totals] = field(default_factory=list)
    """Since the last record, for each level that has begun."""
    history: list[Record] = field(default_factory=list)

    @property
    def within_epoch(self) -> bool:
        return self.level > 0 or self.batch > 0

    @property
    def at_record(self) -> bool:
        """Whether the history has a record of the latest step."""
        return bool(self.history) and self.history[-1]["step"] == self.step

    @property
    def ended_epoch(self) -> bool:
        """Whether the latest step was the last of its data, and is recorded as that."""
        return self.at_record and not self.within_epoch and self.history[-1]["epoch"] == self.epoch

    def count(
        self,
        steps: Iterable[tuple[bool, Names, list[float], int]],
        losses: list[float],
        *,
        rescaling: bool,
    ) -> int:
        """Add steps of the current pass to the sums. Returns the longest run of skipped ones.

        While the loss scale can still be lowered, a step whose loss is finite adds to no such run.
        """
        totals, longest = self.totals[-1], 0
        for finite, names, values, rows in steps:
            if not finite:
                self.skipped += 1
                if not (rescaling and math.isfinite(values[names.index("loss")])):
                    self.skipped_in_a_row += 1
                longest = max(longest, self.skipped_in_a_row)
                totals.add(names, [0.0] * len(names), 0)
            else:
                self.skipped_in_a_row = 0
                totals.add(names, values, rows)
                if "loss" in names:
                    losses.append(values[names.index("loss")])
        return longest

    def next_level(self) -> None:
        self.level, self.batch, self.rows = self.level + 1, 0, 0

    def next_epoch(self) -> None:
        self.epoch, self.level, self.batch, self.rows = self.epoch + 1, 0, 0, 0

    def record(self, metrics: dict[str, float]) -> Record:
        """Enter the steps since the last record in the history."""
        record = {"epoch": self.epoch, "step": self.step, **metrics, "skipped": self.skipped}
        self.history.append(record)
        self.skipped, self.totals = 0, [Totals()] if self.within_epoch else []
        return record
