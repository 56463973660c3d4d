"""The pure parts of a step, which each engine compiles in its own way. Arrays are wrapped."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from agnostic import random
from agnostic.backend._arrays import Array, describe_array
from agnostic.backend._primitives import device_near
from agnostic.errors import DataError
from agnostic.optim import Clip
from agnostic.optim._parameters import Parameters
from agnostic.train._metrics import LOG_LENGTH, MetricFunctions, measure
from agnostic.train._source import Place
from agnostic.train._steps import Context, TrainStep, checked_output
from agnostic.tree._path import describe, describe_mismatch
from agnostic.tree._structure import Tree, flatten, to_paths


class Held(NamedTuple):
    """All that training changes on the device."""

    params: Tree
    buffers: Tree
    state: Tree
    """The optimizer's, or `None` before its first step."""


class Outcome(NamedTuple):
    """A forward and backward pass."""

    grads: list[Array | None]
    """One for each trained parameter, sorted by path."""
    buffers: dict[int, Array]
    """Those that change, by their position among the buffers' leaves."""
    metrics: dict[str, Array]


@dataclass(frozen=True)
class Setup:
    """What stays the same throughout a run."""

    place: Place
    rule: Clip
    """The user's rule, behind the guard against steps that are not finite."""
    metrics: MetricFunctions
    compile: bool
    log_dtype: str

    def compiled(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self.place.backend.compile(fn) if self.compile else fn

    def new_log(self) -> Array:
        return self.place.put(np.zeros(LOG_LENGTH, self.log_dtype), "the log")

    def new_clock(self, step: int, index: int, key: np.ndarray) -> Array:
        """Four integers: the run's step, the batch's number in its pass, and the pass's key."""
        return self.place.put(np.array([step, index, *key], np.int32), "the clock")

    def ticked(self, clock: Array, *, train: bool = True) -> Array:
        """The clock of the next batch."""
        xp = self.place.backend.xp
        return clock + xp.asarray([int(train), 1, 0, 0], dtype=xp.int32, device=device_near(clock))

    @cached_property
    def counter(self) -> str:
        """The slot of the optimizer's shared state that is above 0 after a skipped step."""
        return self.rule._name("skipped_in_a_row")

    def measure(self, item: Any, ctx: Context) -> dict[str, Array]:
        """The metrics of one batch, ready for the log."""
        xp = self.place.backend.xp
        zero = xp.zeros_like(ctx.step, dtype=getattr(xp, self.log_dtype))
        return measure(self.place.backend, item, self.metrics, zero)

    def outcome(self, step: TrainStep, params: Tree, batch: Tree, ctx: Context) -> Outcome:
        """Run `step` and check what it gives."""
        backend = self.place.backend
        output = checked_output(step, step.step(params, batch, ctx))
        grads = Parameters(self.rule, params).gradients(output.grads)
        metrics = self.measure(output.item, ctx)
        given = {at: g for at, g in enumerate(grads) if g is not None and 0 not in g.shape}
        if given and "loss" in metrics:
            # The guard looks at gradients, so a loss that is not finite puts NaN in the smallest.
            at, loss = min(given, key=lambda at: math.prod(given[at].shape)), metrics["loss"]
            grads[at] = given[at] + backend.xp.astype(loss - loss, given[at].dtype, copy=False)
        return Outcome(grads, self._changes(ctx.buffers, output.buffers), metrics)

    def _changes(self, old: Tree, new: Tree) -> dict[int, Array]:
        if new is None:
            return {}
        backend, before, after = self.place.backend, to_paths(old), to_paths(new)
        if mismatch := describe_mismatch({} if old is None else before, after):
            raise DataError(
                f"A step must return buffers with the paths of ctx.buffers: {mismatch}. Give the "
                "learner the first value of each as buffers=."
            )
        changes = {}
        for at, (path, x) in enumerate(before.items()):
            y = after[path] if old is not None else x
            if y is x:
                continue
            if not backend.owns(y) or describe_array(y) != describe_array(x):
                raise DataError(
                    f"The buffer at {describe(path)} must stay {describe_array(x)}, but the step "
                    f"returned {describe_array(y)}. Keep its shape, and cast it with xp.astype."
                )
            # A copy, since it may be a parameter that is about to be written to.
            changes[at] = backend.xp.astype(
                backend.stop_gradient(backend.wrap(y)), x.dtype, copy=True
            )
        return changes

    def unless_skipped(self, skipped: Array, new: dict[int, Array], old: Any) -> dict[int, Array]:
        """The changed buffers, or their old values, found by position in `old`."""
        return {at: self.place.backend.xp.where(skipped, old[at], x) for at, x in new.items()}


class PerStep:
    """`fn(step, ...)`, compiled for each step. A step may be a dataclass, or have no hash."""

    def __init__(self, setup: Setup, fn: Callable[..., Any]) -> None:
        self._setup, self._fn = setup, fn
        self._known: dict[int, tuple[Any, Callable[..., Any]]] = {}

    def __getitem__(self, step: Any) -> Callable[..., Any]:
        if id(step) not in self._known:
            self._known[id(step)] = step, self._setup.compiled(partial(self._fn, step))
        return self._known[id(step)][1]


def context(clock: Array, buffers: Tree, *, train: bool) -> Context:
    """What a step is told at `clock`."""
    return Context(random.fold(clock[2:], clock[1]), train, clock[0], buffers)


def with_changes(tree: Tree, changes: dict[int, Array]) -> Tree:
    """`tree` with the leaves at some positions replaced."""
    leaves, structure = flatten(tree)
    return structure.unflatten([changes.get(at, x) for at, x in enumerate(leaves)])
