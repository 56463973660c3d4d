"""Custom gradients for an adapter that has no `attach_vjp` of its own.

No chain of ordinary operations has a nonlinear gradient, as clipping does. So `value_and_grad`
differentiates once more for each use of a custom gradient, from the last to the first. Zeros added
to that use's results reveal their cotangent, and a linear term in the loss then hands what the
backward function makes of it to the arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice

from agnostic.backend._arrays import AnyBackend, Array, Arrays, FlatFunction
from agnostic.backend._tracing import TRACED_BY, cannot_trace, setting


@dataclass
class _Use:
    outputs: Arrays
    inputs: Arrays
    residuals: Arrays
    backward: Callable[[Arrays, Arrays], Arrays]


@dataclass
class _Pass:
    """One run of a function that is being differentiated."""

    backend: AnyBackend
    probed: int | None
    probes: Arrays = field(default_factory=list)
    uses: list[_Use] = field(default_factory=list)
    position: int = 0


_PASSES: ContextVar[tuple[_Pass, ...]] = ContextVar("passes", default=())


def attach_vjp(backend: AnyBackend, *parts: Array) -> Arrays:
    if TRACED_BY.get() is backend:  # a trace could be differentiated later, out of sight
        raise cannot_trace(backend, "custom_vjp")
    use, xp = _Use(*parts), backend.xp
    outputs, passes = list(map(backend.stop_gradient, use.outputs)), _open(backend)
    for run in passes:
        if run.position == run.probed:
            outputs = [x + zeros for x, zeros in zip(outputs, run.probes, strict=True)]
        run.uses[run.position : run.position + 1] = [use]
        run.position += 1
    if passes:
        return outputs
    # The framework's own autodiff would miss the rule: it gets NaN, and not a wrong number.
    poison = sum(xp.sum(x) for x in use.inputs) * math.nan
    return [xp.where(xp.asarray(False), xp.astype(poison, x.dtype), x) for x in outputs]


def differentiate(backend: AnyBackend, fn: FlatFunction, arrays: Arrays) -> tuple[Arrays, Arrays]:
    """`backend.differentiate`, with the custom gradients in `fn`."""
    xp, count = backend.xp, len(arrays)
    starts = [(outer, outer.position) for outer in _open(backend)]
    pulled: dict[int, Arrays] = {}

    def once(probed: int | None, zeros: Arrays) -> tuple[Arrays, Arrays, list[_Use]]:
        run = _Pass(backend, probed)

        def flat(given: Arrays) -> Arrays:
            run.probes = given[count:]
            with setting(_PASSES, (*_PASSES.get(), run)):
                outputs = fn(given[:count])
            loss = outputs[0]
            for at, grads in pulled.items():
                for x, grad in zip(run.uses[at].inputs, grads, strict=True):
                    loss = loss + xp.astype(xp.sum(x * grad), loss.dtype)
            held = [x for use in run.uses for x in (*use.outputs, *use.inputs, *use.residuals)]
            return [loss, *held, *outputs]

        for outer, start in starts:  # to a gradient outside, every pass makes the same uses
            outer.position = start
        values, grads = backend.differentiate(flat, arrays + zeros)
        for outer, _ in starts:
            outer.position = len(outer.uses)
        source = iter(values[1:])
        for use in run.uses:  # in place, since the passes outside hold them too
            parts = use.outputs, use.inputs, use.residuals
            use.outputs, use.inputs, use.residuals = [list(islice(source, len(x))) for x in parts]
        return list(source), grads, run.uses

    values, grads, uses = once(None, [])
    for at in reversed(range(len(uses))):
        _, grads, uses = once(at, [xp.zeros_like(x) for x in uses[at].outputs])
        pulled[at] = uses[at].backward(uses[at].residuals, grads[count:])
    return once(None, [])[:2] if uses else (values, grads)


def _open(backend: AnyBackend) -> list[_Pass]:
    return [run for run in _PASSES.get() if run.backend is backend]
