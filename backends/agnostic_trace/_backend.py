"""`TapeBackend`: reverse-mode gradients and `compile` for an array library that has neither."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.extend import Array, FlatFunction
from agnostic_trace import _control
from agnostic_trace._array import Tracer
from agnostic_trace._buffer import unboxed
from agnostic_trace._gradients import gradients
from agnostic_trace._names import PRIMITIVES
from agnostic_trace._namespace import Function, Namespace
from agnostic_trace._program import Program
from agnostic_trace._tape import OPEN, Recorded, Tape, apply, concrete


class TapeBackend(Backend):
    """A backend for NumPy or a look-alike, given its array-api-compat namespace `base`.

    `kernels` holds functions on plain arrays by name. It needs `scatter_add` and
    `to_device(x, device)`, and `polygamma(x, order)` if it has `lgamma`. It may also hold the other
    named primitives, and replacements for functions of `base`.
    A library with several devices gives `placed`, as `Namespace` takes it.
    """

    xp: Namespace
    attach_vjp = staticmethod(_control.attach_vjp)
    autocasts = True

    def __init__(
        self,
        base: Any,
        kernels: Mapping[str, Function],
        placed: Callable[[Function], Function] = lambda fn: fn,
    ) -> None:
        self.xp = Namespace(base, kernels, placed)
        self._copy = placed(base.array)
        self.primitives = {
            name: functools.partial(apply, self.xp.ops[name])
            for name in sorted(PRIMITIVES)
            if name in kernels
        }

    def owns(self, x: Any) -> bool:
        if isinstance(x, Recorded):
            return x.tape.backend is self
        return isinstance(x, self.xp.base.ndarray)

    def stop_gradient(self, x: Array) -> Array:
        return self.xp.call("stop_gradient", x)

    def differentiate(
        self, fn: FlatFunction, arrays: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        with Tape(self, Tracer, readable=True) as tape:
            inputs = [tape.input(x) for x in arrays]
            outputs = unboxed(fn(inputs))
            values = [x.value if tape.holds(x) else x for x in outputs]
            with np.errstate(all="ignore"):  # an infinite slope is a result, as on other backends
                grads = gradients(
                    tape, [(outputs[0], self.xp.ones_like(concrete(outputs[0])))], inputs
                )
        return values, self._separate(grads, [])

    def trace(self, fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
        with Tape(self, Tracer, readable=False) as tape, np.errstate(all="ignore"):
            inputs = [tape.input(concrete(x)) for x in arrays]
            program = Program(tape, inputs, unboxed(fn(inputs)))
        constants = [x for x in program.constants.values() if self.owns(x)]

        def run(arrays: list[Array]) -> list[Array]:
            with np.errstate(all="ignore"):
                return self._separate(program(arrays), [*constants, *arrays])

        return run

    def flat_cond(
        self, pred: Array, if_true: FlatFunction, if_false: FlatFunction, arrays: list[Array]
    ) -> list[Array]:
        return _control.cond(self, pred, [lambda: if_true(arrays), lambda: if_false(arrays)])

    def flat_checkpoint(self, fn: FlatFunction, arrays: list[Array]) -> list[Array]:
        return _control.checkpoint(self, lambda: fn(arrays)) if OPEN.get() else fn(arrays)

    def _separate(self, results: list[Array], others: Iterable[Array]) -> list[Array]:
        """Writable, C-ordered `results` that share no memory with each other or with `others`."""
        taken, separate = {self._owner(concrete(x)) for x in others}, []
        for x in results:
            if isinstance(x, Recorded):
                x = self.xp.asarray(x, copy=True)  # a node of its own, which shares the value
            else:
                owner, flags = self._owner(x), x.flags
                if owner in taken or not (flags.c_contiguous and getattr(flags, "writeable", True)):
                    x = self._copy(x, order="C")
                else:
                    taken.add(owner)
            separate.append(x)
        return separate

    def _owner(self, x: Array) -> int:
        while isinstance(x.base, self.xp.base.ndarray):
            x = x.base
        return id(x)
