"""Pressing Ctrl-C at every moment of an optimizer's step."""

import itertools
import linecache
import signal
import sys
from pathlib import Path

import numpy as np

import agnostic as ag
from agnostic import optim

ROOT = str(Path(ag.__file__).parents[1])
STEPPING = (
    "_binding",
    "_bound_state",
    "_execution",
    "_interrupts",
    "_stepper",
    "_in_place",
    "_plan",
    "_replay",
)
WRITERS = tuple(f"{x}.py" for x in (*STEPPING, "_host", "_foreach", "_driver"))


def at_moment(moment, action, call, files=WRITERS):
    """Runs `action` before the `moment`-th line of `files` within `call`, or as one returns.

    Returns False if `call` has fewer. Each line counts twice at most, so that loops stay short.
    """
    count, seen = itertools.count(), {}

    def trace(frame, event, arg):
        name = frame.f_code.co_filename
        if not (name.endswith(files) and (name.startswith(ROOT) or files != WRITERS)):
            return None
        place = frame.f_code, frame.f_lineno, event
        seen[place] = seen.get(place, 0) + 1
        # CPython runs no handler between the end of a `with` block and the release of a lock.
        leaving = event == "line" and seen[place] > 1 and is_with(frame)
        if not leaving and seen[place] <= 2 and next(count) == moment:
            action()
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return next(count) > moment


def is_with(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupted(call, **options):
    """Yields after each run of `call` that Ctrl-C has cut short, at one moment after another."""
    for moment in itertools.count():
        try:
            assert not at_moment(moment, ctrl_c, call, **options), "the interrupt was lost"
        except KeyboardInterrupt:
            yield moment
        else:
            return


RULE = optim.Average(optim.Clip(optim.SGD(lr=1.0)), decay=0.0)


def tree(be, value, size=3, device=None):
    return {name: be.asarray(np.full(size, value, "float32"), device=device) for name in "ab"}


def steps_in(params, state):
    """How many steps of `RULE` with gradients of -1 these show, once they all agree on it."""
    shown = [params, state["leaves"], state["shared"]["count"]]
    (steps,) = {x for a in ag.tree.leaves(ag.convert(shown, "numpy")) for x in np.unique(a)}
    return int(steps)


def check_steps(be, size=3, device=None, **options):
    opt, outcomes = RULE.bind(tree(be, 0, size, device), **options), set()
    # Gradients at two addresses in turn, so that an interrupted step may leave stale ones behind.
    grads = [tree(be, -1, size, device), tree(be, -1, size, device)]
    opt.step(grads[0])
    before = 1
    for _ in interrupted(lambda: opt.step(grads[1])):
        now = steps_in(opt.params, opt.state)
        outcomes.add(now - before)
        grads[1], spoiled = tree(be, -1, size, device), grads[1]
        if be.name in ("numpy", "torch"):
            spoiled["a"][...] = 7
        opt.step(grads[0])
        before = now + 1
    assert outcomes == {0, 1}
    return opt
