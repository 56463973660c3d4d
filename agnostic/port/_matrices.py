"""Muon and Adafactor, whose steps and state depend on how a tensor is cut into rows and columns."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from agnostic.optim import Adafactor, Muon, Rule
from agnostic.optim._internal import Wrapper, innermost
from agnostic.port._model import Shape

FACTORS = ("v_row", "v_col")
"""The slots of Adafactor that a run holds in the layout of its source."""
ROUGH_MUON = "orthogonalizes in bfloat16, so that Muon's steps differ by its rounding"


def takes_matrices(rule: Rule) -> bool:
    """Whether the rule inside all wrappers is Muon or Adafactor."""
    return type(innermost(rule)) in (Muon, Adafactor)


def matrix_axes(rule: Rule, shape: Shape) -> tuple[int, ...]:
    """The axes along which rows and columns lie, if `rule` takes the tensor for matrices."""
    core = innermost(rule)
    if type(core) is Muon:
        return (1, 0) if len(shape) == 2 and all(shape) else ()
    return (core._axes(_blank(shape)) or ())[::-1] if type(core) is Adafactor else ()


def slot_shapes(rule: Rule, shape: Shape) -> dict[str, Shape | None]:
    """The slots that `rule` does not keep for each entry. None stands for one that is not used."""
    core, axes = innermost(rule), matrix_axes(rule, shape)
    if type(core) is not Adafactor:
        return {"v": None} if axes else {}
    if not axes:
        return dict.fromkeys(FACTORS)
    kept = [(*shape[:axis], 1, *shape[axis + 1 :]) for axis in axes]
    return {"v": None, **dict(zip(FACTORS, kept, strict=True))}


def expanded(state: dict[str, np.ndarray], axes: tuple[int, ...]) -> np.ndarray:
    """Adafactor's estimate of the second moment of each entry."""
    row, column = (
        state[name].astype(np.promote_types(state[name].dtype, "f4")) for name in FACTORS
    )
    mean = row.mean(axis=axes[1], keepdims=True, dtype=np.float64).astype(row.dtype)
    return row / np.where(mean > 0, mean, 1) * column


def factored(v: np.ndarray, axes: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The inverse of `expanded`, for a tensor in any layout."""
    means = [v.mean(axis=axis, keepdims=True, dtype=np.float64).astype(v.dtype) for axis in axes]
    return dict(zip(FACTORS, means, strict=True))


def line_numbers(shape: Shape, axis: int) -> np.ndarray:
    """For each entry, the number of the line along `axis` that it lies on."""
    lines = (*shape[:axis], 1, *shape[axis + 1 :])
    return np.broadcast_to(np.arange(math.prod(lines), dtype=np.int32).reshape(lines), shape)


def lies_along(numbers: np.ndarray, axis: int) -> bool:
    """Whether the entries that share a number are just the lines along `axis`."""
    first = numbers.take([0], axis)
    return bool((numbers == first).all()) and len(np.unique(first)) == first.size


def muon_ratio(ours: Rule, source: Shape, theirs: Rule, target: Shape) -> float:
    """How much longer the steps of one Muon are than another's at one rate, for their shapes."""
    a, b = innermost(ours), innermost(theirs)
    if not (type(a) is type(b) is Muon and len(source) == len(target) == 2):
        return 1.0
    return float(a._scale(_blank(source)) / b._scale(_blank(target)))


def muons_adam(rule: Any) -> Rule:
    """`rule` with the Adam that its Muon has for vectors, without the ratio of their rates."""
    if isinstance(rule, Wrapper):
        return dataclasses.replace(rule, rule=muons_adam(rule.rule))
    return dataclasses.replace(rule.replace(lr=1.0, adam_lr_ratio=1.0)._adam(), lr=rule.lr)


def _blank(shape: Shape) -> np.ndarray:
    return np.broadcast_to(np.int8(0), shape)
