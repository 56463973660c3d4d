"""A case, the context in which it runs once, and seeded inputs for it.

Cases share the shapes [3, 4] and [4] where they can, since eager JAX compiles each call anew for
each shape.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import agnostic as ag
from agnostic.backend import Backend
from agnostic.extend import Tree

DTYPES = ("float32", "float64")
MODES = ("eager", "compiled", "bound")
"""Call by call; through `Backend.compile`; and for a rule, through `bind`, which fuses it."""


class Skip(Exception):
    """Raised, with the reason, by a case that cannot run here."""


class Broken(Exception):
    """Raised by a case that finds a promise broken which is not a matter of values."""


@dataclass(frozen=True)
class CaseContext:
    """Where and how a case runs."""

    backend: Backend
    device: str
    dtype: str
    mode: str

    def place(self, tree: Tree) -> Tree:
        """`tree` on this backend and device, with its floating-point arrays in this dtype."""
        return ag.convert(tree, self.backend, dtype=self.dtype, device=self.device)

    def function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` as this mode runs it. In every mode it receives the namespace's own arrays."""
        if self.mode != "eager":
            return self.backend.compile(fn)
        return lambda *args: fn(*wrapped(self.backend, args))


@dataclass(frozen=True, eq=False)
class Case:
    """One computation, whose results are held to a stored trace."""

    name: str
    """``AREA/NAME``."""
    compute: Callable[..., list[Tree]] = field(repr=False)
    """`compute(context, **given)` gives one tree of results for each step."""
    given: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The inputs, as plain data, since the case's oracle gets them too."""
    tolerance: float = 1e-5
    """For float32; 0 asks for identical values in both dtypes. Runs read the stored copy."""
    dtypes: tuple[str, ...] = DTYPES
    modes: tuple[str, ...] = ("eager", "compiled")
    quick: bool = False

    @property
    def area(self) -> str:
        return self.name.partition("/")[0]


def wrapped(backend: Backend, tree: Tree) -> Tree:
    """`tree` with the arrays of `backend` as its namespace takes them."""
    return ag.tree.map(lambda x: backend.wrap(x) if backend.owns(x) else x, tree)


def generator(seed: int) -> np.random.RandomState:
    """NumPy's legacy generator, the one whose stream NumPy has promised never to change."""
    return np.random.RandomState(seed)


def rounded(values: np.typing.ArrayLike) -> np.ndarray:
    """`values` as float64 numbers that float32 holds exactly, so that both dtypes start alike."""
    return np.asarray(values, np.float32).astype(np.float64)


def normal(seed: int, *shape: int) -> np.ndarray:
    return rounded(generator(seed).standard_normal(shape))


def uniform(seed: int, low: float, high: float, *shape: int) -> np.ndarray:
    return rounded(generator(seed).uniform(low, high, shape))
