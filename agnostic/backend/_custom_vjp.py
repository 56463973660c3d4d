"""`custom_vjp` over trees.

The forward function runs on arguments whose gradients are stopped, so that what it closes over is
differentiated as usual. The adapter's `attach_vjp` then ties its results to the real arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import compress
from typing import Any

from agnostic.backend._arrays import (
    FLOATING,
    AnyBackend,
    Array,
    Arrays,
    Namespace,
    describe_array,
    device_near,
    dtype_name,
)
from agnostic.backend._operands import FlatTree, named_like, pair, returned
from agnostic.backend._tracing import MAPPED, truth
from agnostic.errors import BackendError, DataError

FlatBackward = Callable[[Arrays, Arrays], Arrays]


def custom_vjp(
    backend: AnyBackend, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    @named_like(forward)
    def with_vjp(*args: Any) -> Any:
        inputs = FlatTree(backend, args, "args", numbers=False)

        def run(arrays: Arrays) -> tuple[FlatTree, FlatTree]:
            out, residuals = pair(forward(*inputs.fill(arrays)), "forward", "(output, residuals)")
            saved = FlatTree(backend, residuals, "residuals", numbers=False)
            return FlatTree(backend, out, "output", device=inputs.device), saved

        live = inputs.release()
        stopped = [backend.stop_gradient(x) if _is_real(x) else x for x in live]
        outputs, saved = run(stopped)
        values, kept = outputs.release(), saved.release()
        rule = _Rule(backward, inputs, outputs, saved)
        sources, targets = _real(live), _real(values)
        if sources and targets:
            # A second derivative goes through the residuals, so they must follow the arguments.
            originals = {id(x): given for x, given in zip(stopped, live, strict=True)}
            known = originals.keys() | map(id, targets) if len(originals) == len(live) else set()
            if not known.issuperset(map(id, _real(kept))) and set(map(id, live)) != set(originals):
                kept, originals = run(live)[1].arrays, {}
            results = iter(rule.attach(targets, sources, [originals.get(id(x), x) for x in kept]))
            values = [next(results) if _is_real(x) else x for x in values]
        return outputs.fill(returned(backend, values, inputs))

    return with_vjp


class _Rule:
    """The user's backward function, on the flat lists of one call."""

    def __init__(
        self, backward: Callable[..., Any], inputs: FlatTree, outputs: FlatTree, saved: FlatTree
    ) -> None:
        self.backward, self.inputs, self.outputs, self.saved = backward, inputs, outputs, saved
        self.backend = inputs.backend

    def attach(self, targets: Arrays, sources: Arrays, kept: Arrays) -> Arrays:
        backend, xp = self.backend, self.backend.xp
        places = {id(x): at for at, x in enumerate(targets)}
        among = [places.get(id(x)) for x in kept]
        # As in a loop, each example of a `vmap` has its own gradient, also for a shared value.
        for mapped in filter(backend.owns, MAPPED.get()):
            never = xp.any(xp.astype(xp.reshape(mapped, (-1,))[:0], xp.bool))
            targets = [xp.where(never, backend.stop_gradient(x), x) for x in targets]
        first, last = len(targets), len(targets) + len(sources)

        def pull(held: Arrays, g: Arrays) -> Arrays:
            residuals = held[last:]
            if any(at is not None for at in among):  # an output has this rule for its derivative
                again = backend.attach_vjp(held[:first], held[:last], held, pull)
                rows = zip(among, residuals, strict=True)
                residuals = [x if at is None else again[at] for at, x in rows]
            given = held[first:last]
            return _first_order(backend, g, given) + self.pull(residuals, g, given)

        return backend.attach_vjp(targets, targets + sources, targets + sources + kept, pull)

    def pull(self, residuals: Arrays, cotangents: Arrays, sources: Arrays) -> Arrays:
        xp, given = self.backend.xp, iter(cotangents)
        g = [
            next(given) if dtype_name(dtype) in FLOATING else _zeros(xp, shape, dtype, sources[0])
            for shape, dtype in self.outputs.layouts
        ]
        result = self.backward(self.saved.fill(residuals), self.outputs.fill(g))
        if len(self.inputs.structure.keys) == 1 and type(result) is not tuple:
            result = (result,)
        what = "the gradients from backward, a tuple with a tree or None for each argument,"
        grads = self.inputs.spread(result, what, covers=lambda x: x is None)
        rows = zip(self.inputs.paths(), self.inputs.layouts, grads, strict=True)
        wanted = [dtype_name(dtype) in FLOATING for _, dtype in self.inputs.layouts]
        return [
            xp.zeros_like(source) if x is None else self._checked(x, path, *layout)
            for (path, layout, x), source in zip(compress(rows, wanted), sources, strict=True)
        ]

    def _checked(self, grad: Any, path: str, shape: tuple[int, ...], dtype: Any) -> Array:
        backend = self.backend
        if not backend.owns(grad) or tuple(grad.shape) != shape:
            raise DataError(
                f"Expected backward to return a gradient like {path}, {dtype_name(dtype)}"
                f"{list(shape)}, but got {describe_array(grad)}. Sum over axes that were broadcast."
            )
        grad = backend.wrap(grad)
        return grad if grad.dtype == dtype else backend.xp.astype(grad, dtype)


def _first_order(backend: AnyBackend, g: Arrays, sources: Arrays) -> Arrays:
    """`g` on its way to what `forward` closes over. How that varies with `sources` is unknown."""
    xp, layouts = backend.xp, [(x.shape, x.dtype) for x in sources]

    def refuse(_: Arrays, cotangents: Arrays) -> Arrays:
        asked = xp.any(xp.stack([xp.any(x != 0) for x in cotangents]))
        if truth(asked):
            raise BackendError(
                "A custom_vjp has no second derivative in a value that its forward function closes "
                "over. Pass that value as an argument."
            )
        zeros = [_zeros(xp, shape, dtype, asked) for shape, dtype in layouts]
        return cotangents + [xp.where(asked, math.nan, x) for x in zeros]

    return backend.attach_vjp(g, g + sources, [], refuse)


def _zeros(xp: Namespace, shape: tuple[int, ...], dtype: Any, near: Array) -> Array:
    return xp.zeros(shape, dtype=dtype, device=device_near(near))


def _is_real(x: Array) -> bool:
    return dtype_name(x.dtype) in FLOATING


def _real(arrays: Arrays) -> Arrays:
    return list(filter(_is_real, arrays))
