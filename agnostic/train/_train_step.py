"""One training step, as a pure function from a state and a batch to a state and metrics.

`train_step` is `gradients` and then `apply_gradients`. An engine compiles it whole, or runs the
first half by itself, so that a reduction over devices or the fused optimizer can follow. All
arrays here are wrapped.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from agnostic import random
from agnostic.backend import Backend
from agnostic.backend._internal import Array, Slots, describe_array, device_near
from agnostic.errors import DataError, OptimError
from agnostic.optim import Accumulate, Clip
from agnostic.optim._internal import LIMIT, Parameters, step_inputs
from agnostic.train._compiling import Compiled, Fallback, TreeLayout
from agnostic.train._effects import Constraint, Effects
from agnostic.train._metrics import LOG_LENGTH, WEIGHT, MetricFunctions, measure
from agnostic.train._more_passes import HessianPass, MorePasses, SharedContext, uphill
from agnostic.train._source import Place
from agnostic.train._statistics import statistics
from agnostic.train._steps import (
    Context,
    StepOptimizer,
    TrainOutput,
    TrainStep,
    checked_output,
    customizes_update,
)
from agnostic.tree import flatten, to_paths
from agnostic.tree import map as tree_map
from agnostic.tree._internal import Tree, align, describe, describe_mismatch

Metrics = dict[str, Array]
"""Scalars by name, with the step's weight under `WEIGHT` if it states one."""
Writes = dict[int, Array]
"""New values for some leaves of a tree, by position."""


class TrainState(NamedTuple):
    """All that training changes on the device."""

    params: Tree
    buffers: Tree
    opt_state: Tree


class Gradients(NamedTuple):
    """The result of a forward and backward pass."""

    grads: list[Array | None]
    """One for each trained parameter, sorted by path."""
    inputs: dict[str, Any]
    """What the pass tells the optimizer: whether the loss is `finite`, and what it asks for."""
    metrics: Metrics
    buffers: Writes
    params: Writes
    """What a framework's model wrote to its own parameters."""
    per_device: list[list[Array | None]] | None = None
    """For `TrainStep.optimize_multi`: gradients like `grads`, which are their mean."""


@dataclass(frozen=True)
class Setup:
    """What stays the same throughout a run."""

    place: Place
    rule: Clip
    """The user's rule, behind the guard against steps that are not finite."""
    metrics: MetricFunctions
    compile: bool
    log_dtype: str
    more: MorePasses = field(default_factory=MorePasses)
    fallback: Fallback = field(default_factory=Fallback)
    constraints: list[Constraint] = field(default_factory=list)
    """Those of the models in the step, which are known once it has run."""
    unsaved: set[str] = field(default_factory=set)
    reviews: list[Callable[[], None]] = field(default_factory=list)
    """Both as in `Effects`."""

    @cached_property
    def backend(self) -> Backend:
        return self.place.backend

    @cached_property
    def inputs(self) -> frozenset[str]:
        """What the rule asks of a step. Batches give `weight` and `last`, and a pass `loss`."""
        names = frozenset(step_inputs(self.rule, {}))
        if "loss" in names and {"last", "predicted"} & names:
            raise OptimError(
                "A rule that takes the loss needs one loss for each update, which gradient "
                "accumulation and phase training do not give. Train it without them."
            )
        return names

    @cached_property
    def batches_per_update(self) -> int:
        return math.prod(x.every for x in self.rule._walk() if isinstance(x, Accumulate))

    def compiled(self, fn: Callable[..., Any], fallback: Fallback | None = None) -> Compiled:
        """`fn(setup, step, arrays, *static)`. With a `fallback` it may run the user's model."""
        return Compiled(self.backend, partial(fn, self), compile=self.compile, fallback=fallback)

    def compiled_on_trees(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn(setup, *trees)`, for what is not part of every step."""
        return self.backend.compile(partial(fn, self)) if self.compile else partial(fn, self)

    def new_log(self) -> Array:
        return self.place.put(np.zeros(LOG_LENGTH, self.log_dtype), "the log")

    def new_clock(self, step: int, index: int, key: np.ndarray) -> Array:
        """Four integers: the run's step, the batch's number in its pass, and the pass's key."""
        counts = min(step, LIMIT), min(index, LIMIT)
        return self.place.put(np.array([*counts, *key], np.int32), "the clock")


def train_step(
    setup: Setup,
    step: TrainStep,
    state: TrainState,
    batch: Tree,
    clock: Array,
    *,
    watched: bool = False,
    **inputs: Any,
) -> tuple[TrainState, Metrics, Array]:
    """The state after `batch`, its metrics, and whether the loss and the gradients were finite.

    If they were not, the new state differs from the old only in the optimizer's count of skips.
    """
    shared = {name: state.opt_state["shared"][name] for name in setup.more.reads}
    ctx = context(clock, state.buffers, shared, train=True)
    found = gradients(setup, step, state.params, batch, ctx)
    seen = statistics(setup, found.grads, state.opt_state, inputs | found.inputs) if watched else {}
    state, finite = apply_gradients(setup, step, state, found, **inputs)
    return state, seen | found.metrics, finite


# The first half: gradients


def context(clock: Array, buffers: Tree, shared: Slots | None = None, *, train: bool) -> Context:
    """What a step is told at `clock`. `shared` holds the slots in `MorePasses.reads`."""
    told = random.fold(clock[2:], clock[1]), train, clock[0], buffers
    return SharedContext(*told, shared) if shared else Context(*told)


def unpacked(
    setup: Setup, arrays: list[Array], model: TreeLayout, data: TreeLayout, *, train: bool = True
) -> tuple[Tree, Tree, Context]:
    """A step's arguments, from the clock and then the arrays of the model and a batch.

    The model is `(params, buffers)`, and then the shared slots that the passes read, if any.
    """
    clock, (params, *rest) = arrays[0], model.fill(arrays[1:])
    batch = data.batch(setup.backend, arrays[1 + model.count :], clock[1])
    return params, batch, context(clock, *rest, train=train)


def gradients(setup: Setup, step: TrainStep, params: Tree, batch: Tree, ctx: Context) -> Gradients:
    """Run `step` and check what it gives. For `SAM` it runs twice, on the same random key."""
    if isinstance(step, HessianPass):
        grads = Parameters(setup.rule, params).gradients(step.step(params, batch, ctx).grads)
        return Gradients(grads, {}, {}, {}, {})
    found = _one_pass(setup, step, params, batch, ctx)
    if setup.more.sam is None:
        return found
    # All but the gradients, such as running statistics, stays that of the first pass.
    moved = uphill(setup.more.sam, setup.rule, params, found.grads, ctx)
    return found._replace(grads=_one_pass(setup, step, moved, batch, ctx).grads)


def _one_pass(setup: Setup, step: TrainStep, params: Tree, batch: Tree, ctx: Context) -> Gradients:
    backend, effects = setup.backend, Effects(params, setup.reviews)
    with effects.collecting():
        output = checked_output(step, step.step(params, batch, ctx))
    setup.constraints[:] = effects.constraints
    setup.unsaved.update(effects.unsaved)
    tree = output.grads
    if effects.skips_unused:
        tree = tree_map(lambda g: None if g is None or backend._unreached(g) else g, tree)
    metrics = measured(setup, output, ctx)
    grads = Parameters(setup.rule, params).gradients(tree)
    if "weight" in setup.inputs and WEIGHT in metrics:  # a mean over nothing is NaN
        grads = [
            None if g is None else backend.xp.where(metrics[WEIGHT] == 0, 0.0, g) for g in grads
        ]
    inputs = optimizer_inputs(setup, metrics)
    return Gradients(grads, inputs, metrics, *writes(setup, ctx, output, effects))


def measured(setup: Setup, output: TrainOutput, ctx: Context) -> Metrics:
    """The metrics of one batch, ready for the log."""
    xp = setup.backend.xp
    zero = xp.zeros_like(ctx.step, dtype=getattr(xp, setup.log_dtype))
    return measure(setup.backend, output.item, output.weight, setup.metrics, zero)


def optimizer_inputs(setup: Setup, metrics: Metrics) -> dict[str, Any]:
    """See `Gradients.inputs`. The optimizer looks at the gradients itself, as it reads them."""
    xp, loss, weight = setup.backend.xp, metrics.get("loss"), metrics.get(WEIGHT)
    if loss is None and "loss" in setup.inputs:
        raise OptimError("The rule takes the loss, but the step's item has none. Return one in it.")
    inputs = {"loss": loss} if "loss" in setup.inputs else {}
    if weight is None:
        return {} if loss is None else {**inputs, "finite": xp.abs(loss) < math.inf}
    finite = usable = (weight >= 0) & (weight < math.inf)
    if loss is not None:
        finite = usable & xp.isfinite(loss)
    if "weight" not in setup.inputs:
        return {**inputs, "finite": finite}
    return {**inputs, "finite": finite | (weight == 0), "weight": xp.where(usable, weight, 0.0)}


def writes(
    setup: Setup, ctx: Context, output: TrainOutput, effects: Effects
) -> tuple[Writes, Writes]:
    """What a pass changed in the buffers, and in the parameters."""
    backend, buffers = setup.backend, {}

    def copied(x: Array) -> Array:
        """A step's result may be a parameter, which is about to be written to."""
        x = backend.stop_gradient(backend.wrap(x))
        return backend.xp.astype(x, x.dtype, copy=True)

    if output.buffers is not None:
        before, after = (
            {} if ctx.buffers is None else to_paths(ctx.buffers),
            to_paths(output.buffers),
        )
        if mismatch := describe_mismatch(before, after):
            raise DataError(
                f"A step must return buffers with the paths of ctx.buffers: {mismatch}. Give the "
                "learner the first value of each as buffers=."
            )
        for at, (path, x) in enumerate(before.items()):
            if (y := after[path]) is x:
                continue
            if not backend.owns(y) or describe_array(y) != describe_array(x):
                raise DataError(
                    f"The buffer at {describe(path)} must stay {describe_array(x)}, but the step "
                    f"returned {describe_array(y)}. Keep its shape, and cast it with xp.astype."
                )
            buffers[at] = copied(y)
    return buffers, {at: copied(x) for at, x in effects.overwritten.items()}


# The second half: the update


def apply_gradients(
    setup: Setup, step: TrainStep, state: TrainState, found: Gradients, **inputs: Any
) -> tuple[TrainState, Array]:
    """The state after the update, and whether that was finite, and so took place."""
    params, inputs = with_writes(state.params, found.params), inputs | found.inputs
    tree = Parameters(setup.rule, params)
    old, tree.frame = tree.frame, [None] * len(tree.frame)
    if not customizes_update(step):
        grads = tree.rebuild(found.grads)
        params, opt_state = setup.rule.update(params, grads, state.opt_state, **inputs)
        finite = setup.rule._applied(opt_state["shared"])
    else:
        optimizer = StepOptimizer(setup.rule, params, state.opt_state, inputs)
        if found.per_device is None:
            step.optimize(optimizer, optimizer.lr, tree.rebuild(found.grads))
        else:
            step.optimize_multi(optimizer, optimizer.lr, [*map(tree.rebuild, found.per_device)])
        opt_state, new = optimizer._state, align(tree.structure, optimizer.params)
        finite = setup.rule._applied(opt_state["shared"])
        if "finite" in inputs:  # `optimize` need not have called the rule
            finite = finite & inputs["finite"]
        for path, before, after in zip(tree.all_paths, old, new, strict=True):
            if describe_array(after) != describe_array(before):
                raise OptimError(
                    f"{type(step).__name__}.optimize must leave {describe(path)} as "
                    f"{describe_array(before)}, but made it {describe_array(after)}."
                )
        changed = {at: x for at, x in enumerate(new) if x is not old[at]}
        params = with_writes(params, if_finite(setup, finite, changed, old))
    unwritten = flatten(state.params)[0]
    params = constrained(setup, finite, params, {at: unwritten[at] for at in found.params})
    sound = inputs["finite"] if step._overflows else finite
    buffers = if_finite(setup, sound, found.buffers, flatten(state.buffers)[0])
    return TrainState(params, with_writes(state.buffers, buffers), opt_state), finite


def constrained(setup: Setup, finite: Array, params: Tree, unwritten: Writes) -> Tree:
    """Updated `params` under their constraints. A skipped step puts the `unwritten` ones back."""
    backend, (leaves, structure) = setup.backend, flatten(params)
    for fn, own, positions in setup.constraints:
        given = [backend.wrap(leaves[at]) for at in positions]
        for at, x, y in zip(positions, given, align(own, fn(own.unflatten(given))), strict=True):
            if y is not x:
                leaves[at] = backend.xp.where(finite, backend.wrap(y), x)
    written = {at: leaves[at] for at in unwritten}
    return with_writes(structure.unflatten(leaves), if_finite(setup, finite, written, unwritten))


def if_finite(setup: Setup, finite: Array, new: Writes, old: Any) -> Writes:
    """`new`, or after a skipped step the values at the same positions in `old`."""
    backend = setup.backend
    return {at: backend.xp.where(finite, backend.wrap(x), old[at]) for at, x in new.items()}


def with_writes(tree: Tree, new: Writes) -> Tree:
    leaves, structure = flatten(tree)
    return structure.unflatten([new.get(at, x) for at, x in enumerate(leaves)])


def ticked(setup: Setup, clock: Array, *, train: bool = True) -> Array:
    """The clock of the next batch. Its counts stop at the largest int32."""
    xp = setup.backend.xp  # a list of ticks would be a copy to the device, which waits for it
    places = xp.arange(4, dtype=xp.int32, device=device_near(clock))
    ticks = xp.astype(places < 2 if train else places == 1, xp.int32)
    return xp.minimum(clock, LIMIT - ticks) + ticks


def logged(setup: Setup, log: Array, metrics: Metrics, finite: Array) -> Array:
    """The log with a batch's flag and metrics at its end, and as many numbers less at its start."""
    xp = setup.backend.xp
    row = xp.stack([xp.astype(finite, log.dtype), *metrics.values()])
    return xp.concat([log[1 + len(metrics) :], row])
