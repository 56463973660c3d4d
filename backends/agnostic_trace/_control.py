"""`cond`, `checkpoint` and custom gradients, each as one operation on a tape.

A function is first recorded apart, into a `Program` whose inputs are the recorded arrays that it
used. The gradient replays that, and never calls the function again: by then, the variables that it
closes over may hold something else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from agnostic.backend._internal import Mismatch, ValueWasRead, cannot_trace
from agnostic_trace._array import Tracer
from agnostic_trace._buffer import unboxed
from agnostic_trace._gradients import gradients
from agnostic_trace._program import CALL, Program
from agnostic_trace._tape import Op, Recorded, Stage, Tape, apply, concrete, items

Arrays = list[Any]


def _staged(backend: Any, fn: Callable[[], Arrays]) -> tuple[Program, Arrays, Arrays]:
    """`fn` as a program, the recorded arrays that are its inputs, and the values of its results."""
    with Stage(backend, Tracer) as stage:
        outputs = [stage.lift(x) for x in unboxed(fn())]
        program = Program(stage, [inner for _, inner in stage.lifted.values()], outputs)
        return program, [x for x, _ in stage.lifted.values()], list(map(concrete, outputs))


def _pull(
    backend: Any, fn: Callable[[Arrays], Arrays], wanted: Sequence[bool], g: Arrays, args: Arrays
) -> Arrays:
    """The gradients of the `wanted` arguments of `fn`, which is run again for them."""
    with Tape(backend, Tracer, readable=True) as tape:
        given = [tape.input(x) if want else x for x, want in zip(args, wanted, strict=True)]
        seeds = list(zip(fn(given), g, strict=True))
        return gradients(tape, seeds, [x for x in given if tape.holds(x)])


def _spread(grads: Arrays, wanted: Sequence[bool]) -> Arrays:
    source = iter(grads)
    return [next(source) if want else None for want in wanted]


def checkpoint(backend: Any, fn: Callable[[], Arrays]) -> Arrays:
    program, args, values = _staged(backend, fn)
    ready = [values]

    def run(*args: Any) -> tuple[Any, ...]:
        return tuple(ready.pop() if ready else program(args))

    def rule(xp: Any, wanted: Sequence[bool], g: Arrays, y: Any, *args: Any) -> Arrays:
        pull = partial(_pull, backend, program, wanted, g, list(args))
        # A tape further out would keep all that is computed again.
        nested = any(isinstance(x, Recorded) for x in (*args, *g))
        return _spread(checkpoint(backend, pull) if nested else pull(), wanted)

    return list(items(apply(Op(CALL, run, rule=rule), *args)))


def cond(backend: Any, pred: Any, branches: Sequence[Callable[[], Arrays]]) -> Arrays:
    def record(fn: Callable[[], Arrays], taken: bool) -> tuple[Program, Arrays]:
        try:
            with np.errstate(all="ignore"):
                return _staged(backend, fn)[:2]
        except Exception as error:  # it runs on real values, which may be why it is not taken
            if taken or isinstance(error, (Mismatch, ValueWasRead)):
                raise
            raise cannot_trace(backend, "a branch that fails where it is not taken") from error

    taken = bool(concrete(pred))
    (first, some), (second, others) = record(branches[0], taken), record(branches[1], not taken)
    split = len(some)
    programs = (lambda args: first(args[:split])), (lambda args: second(args[split:]))

    def run(pred: Any, *args: Any) -> tuple[Any, ...]:
        return tuple(programs[0 if pred else 1](args))

    def rule(xp: Any, wanted: Sequence[bool], g: Arrays, y: Any, pred: Any, *args: Any) -> Arrays:
        pulls = [partial(_pull, backend, fn, wanted[1:], g) for fn in programs]
        return _spread(backend.cond(pred, *pulls, list(args)), wanted)

    return list(items(apply(Op(CALL, run, rule=rule), pred, *some, *others)))


def attach_vjp(
    outputs: Arrays, inputs: Arrays, residuals: Arrays, backward: Callable[..., Arrays]
) -> Arrays:
    count, start = len(outputs), len(outputs) + len(inputs)

    def rule(xp: Any, wanted: Sequence[bool], g: Arrays, y: Any, *args: Any) -> Arrays:
        dense = [xp.zeros_like(x) if part is None else part for x, part in zip(y, g, strict=True)]
        return [
            *[None] * count,
            *backward(list(args[start:]), dense),
            *[None] * (len(args) - start),
        ]

    op = Op(CALL, lambda *args: args[:count], rule=rule)
    return list(items(apply(op, *outputs, *inputs, *residuals)))
