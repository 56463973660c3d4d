"""Rows grouped by their label."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MOST_GROUPS = 200


class LabelGroup(NamedTuple):
    """The rows that share a label."""

    name: str
    proportions: np.ndarray
    mean: np.ndarray


def grouped(proportions: np.ndarray, labels: Sequence[str] | None) -> list[LabelGroup]:
    """The groups in natural order. Beyond `MOST_GROUPS`, the smallest are pooled in a last one."""
    if labels is None:
        return [_group("All rows", proportions)]
    rows: dict[str, list[int]] = defaultdict(list)
    for row, label in enumerate(labels):
        rows[label].append(row)
    names = sorted(rows, key=lambda name: -len(rows[name]))
    kept = len(names) if len(names) <= MOST_GROUPS else MOST_GROUPS - 1
    groups = [_group(name, proportions[rows[name]]) for name in sorted(names[:kept], key=_natural)]
    if pooled := [row for name in names[kept:] for row in rows[name]]:
        groups.append(_group(f"{len(names) - kept:,} other labels", proportions[pooled]))
    return groups


def _group(name: str, proportions: np.ndarray) -> LabelGroup:
    return LabelGroup(name, proportions, proportions.mean(axis=0, dtype=np.float64))


def _natural(name: str) -> tuple[float, list[str]]:
    """Sorts names that start with a number by it, and "day 2" before "day 10"."""
    number = re.match(r"-?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?", name)
    parts = re.split("([0-9]+)", name.casefold())
    padded = [part.zfill(20) if index % 2 else part for index, part in enumerate(parts)]
    return float(number[0]) if number else np.inf, padded
