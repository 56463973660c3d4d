"""Ctrl-C at any moment, and readers in other threads and in handlers, meet whole steps only."""

import copy
import gc
import itertools
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import agnostic as ag
from agnostic import optim
from agnostic.hardware import HardwareOptimizer
from agnostic.snapshot._io import loads
from agnostic_trace.fusion import _host
from interrupting import RULE, at_moment, check_steps, ctrl_c, interrupted, steps_in, tree
from support import BACKENDS

pytestmark = pytest.mark.usefixtures("default_handler")


@pytest.mark.parametrize("options", [{"donate": True}, {"compile": False}], ids=["fused", "plain"])
def test_an_interrupted_step_is_taken_whole_or_not_at_all(be, options):
    assert (check_steps(be, **options).execution == "fused") == ("donate" in options)


def test_a_step_that_threads_share_is_taken_whole(monkeypatch):
    monkeypatch.setenv("AGNOSTIC_NUM_THREADS", "3")
    monkeypatch.setattr(_host, "ELEMENTS_PER_THREAD", 16)
    monkeypatch.setattr(_host, "CHUNK", 8)
    check_steps(ag.get_backend("numpy"), size=64)
    assert _host._helpers()._count >= 2


if "torch" in BACKENDS:

    def test_a_step_of_foreach_calls_is_taken_whole(monkeypatch):
        import torch

        from agnostic_torch import _foreach, _stepper

        monkeypatch.setattr(_stepper, "make_stepper", _stepper.foreach_stepper)
        monkeypatch.setattr(_foreach, "GROUP", 3)
        assert check_steps(ag.get_backend("torch")).execution.engine == "foreach"
        assert torch.is_grad_enabled()


if "jax" in BACKENDS:

    def test_jax_keeps_the_parameters_when_its_first_call_of_a_program_is_interrupted():
        """That call is made in JAX's Python code, which goes on after the arrays were donated."""
        be = ag.get_backend("jax")
        opt = RULE.bind(tree(be, 0))

        def once_donated(frame, event, arg):
            if donated.is_deleted():
                sys.setprofile(None)
                ctrl_c()

        for steps, grads in enumerate([tree(be, -1), {"a": be.xp.full(3, -1.0)}], 1):
            donated = opt.params["a"]
            sys.setprofile(once_donated)
            with pytest.raises(KeyboardInterrupt):
                opt.step({**tree(be, -1), **grads})
            assert steps_in(opt.params, opt.state) == steps


def test_a_second_interrupt_does_not_spoil_what_the_first_left_to_do(monkeypatch):
    be = ag.get_backend("numpy")
    opt, work, errors = RULE.bind(tree(be, 0)), _host._work, [KeyboardInterrupt, TimeoutError, None]

    def flaky(launches):
        if errors and (error := errors.pop()):
            raise error
        work(launches)

    monkeypatch.setattr(_host, "_work", flaky)
    with pytest.raises(TimeoutError):
        opt.step(tree(be, -1))
    assert (steps_in(opt.params, opt.state), errors) == (1, [])


CHANGES = {
    "load": lambda opt, other: opt.load_state_dict(other.state),
    "params": lambda opt, other: setattr(opt, "params", other.params),
    "setting": lambda opt, other: setattr(opt.base_optimizer, "momentum_coeff", 0.25),
    "slots": lambda opt, other: setattr(opt.base_optimizer, "momentum_coeff", 0.0),
    "edit": lambda opt, other: opt.apply_meta_strategy(),
}


@pytest.mark.parametrize(("change", "compile"), [*((x, True) for x in CHANGES), ("params", False)])
def test_an_interrupted_change_is_made_whole_or_not_at_all(change, compile):
    be = ag.get_backend("numpy")
    rule = optim.Groups(optim.SGD(lr=1.0, momentum=0.5), {"b": "frozen"})
    rule, grads = optim.Average(rule, decay=0.5), {**tree(be, -1), "c": np.ones(2, "float32")}

    def started(steps):
        opt = rule.bind(ag.tree.map(lambda x: steps * x, grads), compile=compile)
        for _ in range(steps):
            opt.step(grads)
        return opt

    def future(opt):
        opt.step(grads)
        return opt.serialize()

    def apply():
        inner = opt if change in ("load", "params", "edit") else opt.base_optimizer
        CHANGES[change](inner, other)

    other, opt = started(1), started(2)
    apply()
    allowed, outcomes, opt = {future(opt), future(started(2))}, set(), started(2)
    for _ in interrupted(apply, files=("_binding.py", "_bound_state.py", "_execution.py")):
        outcomes.add(future(opt))
        opt = started(2)
    assert outcomes == allowed
    assert len(allowed) == 2


def test_an_interrupted_load_keeps_the_state_together(be):
    opt, other = RULE.bind(tree(be, 0)), RULE.bind(tree(be, 0))
    other.step(tree(be, -1))
    states, outcomes = [opt.state_dict(), other.state_dict()], set()
    for _ in interrupted(lambda: opt.load_state_dict(states[1]), files=("_stepper.py",)):
        outcomes.add(steps_in([], opt.state))
        opt.load_state_dict(states[0])
    assert outcomes <= {0, 1}
    assert steps_in([], opt.state) == 1


@pytest.mark.parametrize("compile", [True, False], ids=["fused", "plain"])
def test_a_handler_that_saves_within_a_step_sees_a_whole_one(compile):
    be = ag.get_backend("numpy")
    opt, grads, seen = RULE.bind(tree(be, 0), compile=compile), tree(be, -1), set()
    opt.step(grads)
    for steps in itertools.count(1):

        def save(before=steps):
            saved = loads(opt.serialize())
            seen.add(steps_in(saved["params"], saved["state"]) - before)

        if not at_moment(steps - 1, save, lambda: opt.step(grads)):
            break
        assert steps_in(opt.params, opt.state) == steps + 1
    assert seen == {0, 1}


READERS = {
    "state_dict": lambda opt: ([], opt.state_dict()),
    "inner": lambda opt: ([], opt.base_optimizer.state_dict()),
    "serialize": lambda opt: ((x := type(opt).deserialize(opt.serialize())).params, x.state),
    "pickle": lambda opt: ((x := pickle.loads(pickle.dumps(opt))).params, x.state),
    "deepcopy": lambda opt: ((x := copy.deepcopy(opt)).params, x.state),
    "eval_params": lambda opt: (opt.eval_params, {"leaves": [], "shared": {"count": np.ones(())}}),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("bind", [optim.Rule.bind, HardwareOptimizer], ids=["bound", "hardware"])
def test_no_step_of_another_thread_falls_within_a_copy(reader, bind):
    """Another thread steps whenever an array is about to be copied, if the optimizer lets it."""
    be = ag.get_backend("numpy")
    opt, grads, refused = bind(RULE, tree(be, 0)), tree(be, -1), []
    opt.step(grads)

    def try_to_step():
        if opt._binding.lock.acquire(blocking=False):
            opt.step(grads)
            opt._binding.lock.release()
        else:
            refused.append(True)

    def before_each_call(frame, event, arg):
        name = frame.f_code.co_name
        if event == "call" and name in ("state_tree", "place", "to_host", "_evaluated"):
            thread = threading.Thread(target=try_to_step)
            thread.start()
            thread.join()

    sys.setprofile(before_each_call)
    try:
        params, state = READERS[reader](opt)
    finally:
        sys.setprofile(None)
    assert refused
    assert steps_in(params, state) == 1


@pytest.mark.parametrize("compile", [True, False], ids=["fused", "plain"])
def test_a_dropped_optimizer_frees_its_arrays_without_the_cycle_collector(be, compile):
    opt = RULE.bind(tree(be, 0), compile=compile)
    opt.step(tree(be, -1))
    held = [weakref.ref(x) for x in [opt._binding._stepper, opt.params["a"]]]
    gc.disable()
    try:
        del opt
        assert [x() for x in held] == [None, None]
    finally:
        gc.enable()
