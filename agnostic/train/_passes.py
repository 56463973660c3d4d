"""The pure parts of a step, which each engine compiles in its own way. Arrays are wrapped."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from agnostic import random
from agnostic.backend._arrays import Array, describe_array
from agnostic.backend._primitives import device_near
from agnostic.errors import DataError
from agnostic.optim import Clip
from agnostic.optim._counts import LIMIT
from agnostic.optim._parameters import Parameters
from agnostic.optim._pure import step_inputs
from agnostic.train._effects import Constraint, Effects
from agnostic.train._fallback import Fallback
from agnostic.train._metrics import LOG_LENGTH, WEIGHT, MetricFunctions, measure
from agnostic.train._source import Place
from agnostic.train._steps import Context, TrainOutput, TrainStep, checked_output
from agnostic.tree._path import describe, describe_mismatch
from agnostic.tree._structure import Tree, align, flatten, to_paths
from agnostic.tree._structure import map as tree_map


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
    """What the pass changed, by position among the buffers' leaves and then the parameters'."""
    metrics: dict[str, Array]
    """With the step's weight under `WEIGHT`, if it states one."""


@dataclass(frozen=True)
class Setup:
    """What stays the same throughout a run."""

    place: Place
    rule: Clip
    """The user's rule, behind the guard against steps that are not finite."""
    metrics: MetricFunctions
    compile: bool
    log_dtype: str
    fallback: Fallback = field(default_factory=Fallback)
    constraints: list[Constraint] = field(default_factory=list)
    """Those of the models in the step, which are known once it has run."""
    unsaved: set[str] = field(default_factory=set)
    reviews: list[Callable[[], None]] = field(default_factory=list)
    """Both as in `Effects`."""

    def compiled(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self.place.backend.compile(_weak(fn)) if self.compile else _weak(fn)

    def new_log(self) -> Array:
        return self.place.put(np.zeros(LOG_LENGTH, self.log_dtype), "the log")

    def new_clock(self, step: int, index: int, key: np.ndarray) -> Array:
        """Four integers: the run's step, the batch's number in its pass, and the pass's key."""
        counts = min(step, LIMIT), min(index, LIMIT)
        return self.place.put(np.array([*counts, *key], np.int32), "the clock")

    def ticked(self, clock: Array, *, train: bool = True) -> Array:
        """The clock of the next batch. Its counts stop at the largest int32."""
        xp, ticks = self.place.backend.xp, [int(train), 1, 0, 0]
        array = partial(xp.asarray, dtype=xp.int32, device=device_near(clock))
        return xp.minimum(clock, array([LIMIT - tick for tick in ticks])) + array(ticks)

    @cached_property
    def counter(self) -> str:
        """The slot of the optimizer's shared state that is above 0 after a skipped step."""
        return self.rule._name("skipped_in_a_row")

    @cached_property
    def accumulates(self) -> bool:
        """Whether the rule takes each batch's `weight`, and whether it is the `last`."""
        return "weight" in step_inputs(self.rule, {})

    def measure(self, output: TrainOutput, ctx: Context) -> dict[str, Array]:
        """The metrics of one batch, ready for the log."""
        xp = self.place.backend.xp
        zero = xp.zeros_like(ctx.step, dtype=getattr(xp, self.log_dtype))
        return measure(self.place.backend, output.item, output.weight, self.metrics, zero)

    def outcome(self, step: TrainStep, params: Tree, batch: Tree, ctx: Context) -> Outcome:
        """Run `step` and check what it gives."""
        backend, effects = self.place.backend, Effects(params, self.reviews)
        with effects.collecting():
            output = checked_output(step, step.step(params, batch, ctx))
        self.constraints[:] = effects.constraints
        grads = output.grads
        if effects.skips_unused:
            grads = tree_map(lambda g: None if g is None or backend._unreached(g) else g, grads)
        metrics = self.measure(output, ctx)
        grads = self._flagged(Parameters(self.rule, params).gradients(grads), metrics)
        self.unsaved.update(effects.unsaved)
        return Outcome(grads, self.changes(ctx, output, effects), metrics)

    def changes(self, ctx: Context, output: TrainOutput, effects: Effects) -> dict[int, Array]:
        """What a pass changed, as in `Outcome`."""
        changes, first = self._changes(ctx.buffers, output.buffers), len(flatten(ctx.buffers)[0])
        return changes | {first + at: self._copy(x) for at, x in effects.overwritten.items()}

    def _flagged(self, grads: list[Array | None], metrics: dict[str, Array]) -> list[Array | None]:
        """The guard looks at gradients, so a bad loss or weight puts NaN in the smallest."""
        xp, loss, weight = self.place.backend.xp, metrics.get("loss"), metrics.get(WEIGHT)
        flag = None if loss is None else loss - loss
        if weight is not None:
            flag = xp.where(weight >= 0, weight - weight, xp.nan) + (0.0 if flag is None else flag)
            if self.accumulates:  # a mean over nothing is NaN, and must not hold up its group
                grads = [None if g is None else xp.where(weight == 0, 0.0, g) for g in grads]
                flag = xp.where(weight == 0, 0.0, flag)
        given = {at: g for at, g in enumerate(grads) if g is not None and 0 not in g.shape}
        if given and flag is not None:
            at = min(given, key=lambda at: math.prod(given[at].shape))
            grads[at] = given[at] + xp.astype(flag, given[at].dtype, copy=False)
        return grads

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
            changes[at] = self._copy(y)
        return changes

    def _copy(self, x: Array) -> Array:
        """A step's result may be a parameter, which is about to be written to."""
        backend = self.place.backend
        x = backend.stop_gradient(backend.wrap(x))
        return backend.xp.astype(x, x.dtype, copy=True)

    def settled(self, skipped: Array, params: Tree, before: dict[int, Array]) -> Tree:
        """Updated `params` under their constraints. A skipped step puts back those in `before`."""
        backend, (leaves, structure) = self.place.backend, flatten(params)
        for fn, own, positions in self.constraints:
            given = [backend.wrap(leaves[at]) for at in positions]
            results = align(own, fn(own.unflatten(given)))
            for at, x, y in zip(positions, given, results, strict=True):
                if y is not x:
                    leaves[at] = backend.xp.where(skipped, x, backend.wrap(y))
        for at, x in before.items():
            leaves[at] = backend.xp.where(skipped, x, backend.wrap(leaves[at]))
        return structure.unflatten(leaves)

    def unless_skipped(self, skipped: Array, new: dict[int, Array], old: Any) -> dict[int, Array]:
        """The changed buffers, or their old values, found by position in `old`."""
        return {at: self.place.backend.xp.where(skipped, old[at], x) for at, x in new.items()}


class PerStep:
    """`fn(step, ...)`, compiled for each step. A step may be a dataclass, or have no hash."""

    def __init__(
        self, setup: Setup, fn: Callable[..., Any], fallback: Fallback | None = None
    ) -> None:
        self._setup, self._fn, self._fallback = setup, _weak(fn), fallback or setup.fallback
        self._known: dict[int, tuple[Any, Callable[..., Any]]] = {}

    def __getitem__(self, step: Any) -> Callable[..., Any]:
        if id(step) not in self._known:
            run: Callable[..., Any] = partial(self._fn, step)
            if self._setup.compile:
                run = self._fallback.either(self._setup.compiled(self._fallback.traced(run)), run)
            self._known[id(step)] = step, run
        return self._known[id(step)][1]


def _weak(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, in a form that its own object can keep, and still be freed as soon as it is dropped."""
    if not isinstance(fn, MethodType):
        return fn
    return partial(fn.__func__, weakref.proxy(fn.__self__))


def split_changes(changes: dict[int, Array], buffers: int) -> tuple[dict[int, Array], ...]:
    """The changes of an `Outcome` to that many buffers, and those to the parameters."""
    return (
        {at: x for at, x in changes.items() if at < buffers},
        {at - buffers: x for at, x in changes.items() if at >= buffers},
    )


def context(clock: Array, buffers: Tree, *, train: bool) -> Context:
    """What a step is told at `clock`."""
    return Context(random.fold(clock[2:], clock[1]), train, clock[0], buffers)


def with_changes(tree: Tree, changes: dict[int, Array]) -> Tree:
    """`tree` with the leaves at some positions replaced."""
    leaves, structure = flatten(tree)
    return structure.unflatten([changes.get(at, x) for at, x in enumerate(leaves)])
