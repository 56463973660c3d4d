"""What `SAM`, `Sophia` and `LossScale` ask of the loss, beyond one gradient.

The learner has the loss, so it does that part for them. What is left of the rule takes only
gradients, and is fused as any other.
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agnostic import random
from agnostic.backend import Backend
from agnostic.backend._internal import Array, Slots, compute_dtype
from agnostic.errors import OptimError
from agnostic.optim import SAM, LossScale, Rule, Sophia
from agnostic.optim._internal import LEAST_SCALE, Parameters, cores, with_values
from agnostic.train._effects import Effects
from agnostic.train._steps import Context, TrainOutput, TrainStep, checked_output
from agnostic.tree._internal import Tree


class SharedContext(namedtuple("SharedContext", "key train step buffers shared"), Context):  # type: ignore[misc]
    """A `Context` that also has the optimizer's shared slots which the passes read."""

    __slots__ = ()


@dataclass(frozen=True)
class MorePasses:
    """The parts of a rule that the learner has taken over."""

    sam: SAM | None = None
    sophia: Sophia | None = None
    reads: tuple[str, ...] = ()
    """The shared slots that the passes need."""
    hessian_step: TrainStep | None = None
    """That of the loss on sampled labels, for Sophia-G."""


def taken_over(rule: Rule, hessian_step: TrainStep | None) -> tuple[Rule, MorePasses]:
    """`rule` without what would call the loss, and that."""
    sams = [x for x in rule._walk() if isinstance(x, SAM) and not x.alternate]
    sophias = [x for x in rule._walk() if isinstance(x, Sophia)]
    kinds = {(x.estimator, x.update_period, x.batch_size, x.seed) for x in sophias}
    sophia = next((x for x in sophias if x._calls_loss), None)
    if "manual" in [x.estimator for x in sophias] or (sophia and len(kinds) > 1):
        raise OptimError(
            "The learner estimates the Hessian for Sophia, and in one way for all parameters. Give "
            "every Sophia the same estimator, update_period, batch_size and seed, and not 'manual'."
        )
    if (hessian_step is None) == (sophia is not None and sophia.estimator == "gnb"):
        raise OptimError(
            "Sophia(estimator='gnb') and the learner's hessian_loss= go together. That is a loss "
            "function like the other, on labels that it samples from the model with ctx.key."
        )
    rule = _stripped(rule) if sams or sophia else rule
    if True in [isinstance(x, LossScale) for x in rule._walk()[1:]]:
        raise OptimError(
            "The learner needs LossScale outside the other wrappers, so that they see unscaled "
            "gradients: LossScale(Clip(rule, ...))."
        )
    reads = ["loss_scale"] if isinstance(rule, LossScale) else []
    reads += [rule._count_slot()] if sams and callable(sams[0].rho) else []
    return rule, MorePasses(sams[0] if sams else None, sophia, tuple(reads), hessian_step)


def _stripped(rule: Any) -> Rule:
    if isinstance(rule, SAM) and not rule.alternate:
        return _stripped(rule.rule)
    if isinstance(rule, Sophia):
        return with_values(rule, estimator="manual") if rule._calls_loss else rule
    return rule._with_parts(tuple(map(_stripped, rule._parts())))


def lowers_scale(rule: Rule, shared: Callable[[str], Array]) -> bool:
    """Whether an overflow still lowers the loss scale, and so is no sign that the run diverges."""
    if not isinstance(rule, LossScale) or rule.backoff_factor == 1:
        return False
    return float(shared("loss_scale")) > LEAST_SCALE


def uphill(sam: SAM, rule: Rule, params: Tree, grads: list[Array | None], ctx: Context) -> Tree:
    """Where `sam` takes its second gradient, given the first."""
    tree = Parameters(rule, params)
    xp, count = tree.backend.xp, getattr(ctx, "shared", {}).get(rule._count_slot(), ctx.step)
    pairs = zip(tree.arrays, grads, strict=True)
    given = {at: (p, g) for at, (p, g) in enumerate(pairs) if g is not None}
    moved = dict(zip(given, sam._uphill(xp, count, list(given.values())), strict=True))
    return tree.rebuild([moved.get(at, p) for at, p in enumerate(tree.arrays)])


@dataclass(frozen=True, eq=False)
class HessianPass(TrainStep):
    """A step whose gradients are Hutchinson's estimate, or Sophia-G's before squaring."""

    inner: TrainStep
    sophia: Sophia
    rule: Rule

    def step(self, params: Tree, batch: Tree, ctx: Context) -> TrainOutput:
        tree = Parameters(self.rule, params)
        xp, key = tree.backend.xp, random.fold(ctx.key, "hessian", self.sophia.seed)

        def gradients(arrays: list[Array]) -> list[Array | None]:
            moved = tree.rebuild(arrays)
            with Effects(moved).collecting():  # what a model does on the side is dropped
                output = checked_output(self.inner, self.inner.step(moved, batch, ctx))
            return tree.gradients(output.grads)

        if self.sophia.estimator == "gnb":
            return TrainOutput(tree.rebuild(gradients(tree.arrays)), {})
        probes = [Sophia._probe(xp, key, *x) for x in zip(tree.paths, tree.arrays, strict=True)]

        def slope(arrays: list[Array]) -> Array:
            pairs = zip(gradients(arrays), probes, strict=True)
            return sum(xp.sum(g * u) for g, u in pairs if g is not None)

        products = tree.backend.value_and_grad(slope)(tree.arrays)[1]
        return TrainOutput(tree.rebuild([u * x for u, x in zip(probes, products, strict=True)]), {})


def with_hessian(
    backend: Backend, step: HessianPass, found: list[Array | None], state: Tree
) -> Tree:
    """The optimizer's `state` after the gradients that `step` has found."""
    xp, shared = backend.xp, state["shared"]
    estimates: dict[int, tuple[Sophia, Slots]] = {}
    for path, x in zip(sorted(state["leaves"]), found, strict=True):
        for core in cores(step.rule, path):
            if x is not None and isinstance(core, Sophia):
                wide = xp.astype(backend.wrap(x), getattr(xp, compute_dtype([x])))
                if "loss_scale" in shared:
                    wide = wide / backend.wrap(shared["loss_scale"])
                estimate = core._squared(wide) if step.sophia.estimator == "gnb" else wide
                estimates.setdefault(id(core), (core, {}))[1][path] = estimate
    for core, estimate in estimates.values():
        state = core.update_hessian(state, estimate)
    return state
