"""Gradient accumulation over micro-batches."""

from dataclasses import dataclass
from typing import ClassVar

from agnostic.backend._internal import Array, Leaf, Namespace, Slots
from agnostic.optim._settings import integer, required
from agnostic.optim._step import (
    Outcome,
    StepContext,
    scalar_beside,
    select,
    select_leaf,
    with_gradient,
    with_state,
)
from agnostic.optim._wrappers._wrapper import Wrapper


@dataclass(frozen=True)
class Accumulate(Wrapper):
    """Step `rule` once for `every` calls, with the weighted mean of their gradients.

    A step takes two keywords. `weight` is the number of rows that the gradient is a mean over, so
    that micro-batches of unequal size add up to the gradient of the whole batch. `last=True` ends
    a group early, as at the end of the data. Schedules advance once for each group.

    >>> import numpy as np
    >>> from agnostic.optim import SGD
    >>> opt = Accumulate(SGD(lr=1.0), every=2).bind(np.zeros(1))
    >>> opt.step(np.array([1.0]), weight=3)
    >>> opt.step(np.array([5.0]), weight=1)
    >>> opt.params
    array([-2.])
    """

    every: int = required(integer(1))

    slots = ("gradient_sum", "gradients_summed")
    shared_slots: ClassVar = {"micro_steps": 0, "weight_sum": 0.0}
    step_inputs: ClassVar = {"weight": 1.0, "last": False}

    def _spoils_search(self) -> str:
        return "sum over the micro-batches inside the loss function instead"

    def init_leaf(self, xp: Namespace, p: Array) -> Slots:
        return {"gradients_summed": scalar_beside(xp, p, 0, xp.int32)}

    def update_leaves(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        xp = ctx.xp
        (sum_slot, count_slot), (calls_slot, weight_slot) = self.slots, self.shared_slots
        weight = ctx.scalar(ctx.inputs["weight"])
        calls, weights = shared[calls_slot] + 1, shared[weight_slot] + weight
        ends = (calls >= self.every) | (ctx.scalar(ctx.inputs["last"]) > 0)
        applies = ends & (weights > 0)
        divisor = xp.where(weights > 0, weights, 1.0)

        def added(leaf: Leaf) -> Leaf:
            if leaf.g is None:
                return leaf
            # The mean over no rows is NaN, which a weight of 0 would not remove.
            g = xp.astype(weight, leaf.g.dtype) * xp.where(weight > 0, leaf.g, 0.0)
            count = xp.where(weight > 0, leaf.state[count_slot] + 1, leaf.state[count_slot])
            return with_state(leaf, {sum_slot: leaf.state[sum_slot] + g, count_slot: count})

        def emptied(slots: Slots, names: list[str]) -> Slots:
            return {x: xp.where(ends, xp.zeros_like(slots[x]), slots[x]) for x in names}

        leaves = [added(leaf) for leaf in leaves]
        means = [
            with_gradient(x, x.state[sum_slot] / xp.astype(divisor, x.p.dtype)) for x in leaves
        ]
        # To an `Accumulate` further in, this group is one micro-batch of their joint weight.
        stepped, new = super().update_leaves(ctx.with_inputs(weight=weights), means, shared)
        results = []
        for after, before in zip(stepped, leaves, strict=True):
            # A parameter whose gradient was None throughout the group is left alone.
            leaf = select_leaf(xp, applies & (before.state[count_slot] > 0), after, before)
            results.append(with_state(leaf, emptied(before.state, [sum_slot, count_slot])))
        pending = emptied({calls_slot: calls, weight_slot: weights}, [calls_slot, weight_slot])
        return results, {**select(xp, applies, new, shared), **pending}
