"""A model takes a checkpoint's arrays over, and makes no second set of them."""

import weakref

import numpy as np
import pytest

import agnostic as ag
from agnostic.train._model import ModelState
from agnostic.train._train_step import TrainState
from agnostic.tree._structure import flatten
from optim_support import draw

SHAPES = {"frozen": (3,), "w": (70, 70)}
RULE = ag.optim.Groups(ag.optim.AdamW(), {"frozen": "frozen"})
KINDS = pytest.mark.parametrize("custom", [False, True], ids=["bound", "pure"])


def checkpoint(model):
    """Other values for all that `model` holds."""
    held = ag.convert(model.state(), "numpy")
    return ag.tree.map(lambda x: None if x is None else np.asarray(x + 1), held)


def assert_holds(model, held):
    np.testing.assert_equal(tuple(ag.convert(model.state(), "numpy")), tuple(held))


@KINDS
def test_the_state_is_the_very_arrays_that_were_adopted_but_a_copy_of_those_loaded(custom):
    model = ModelState(draw(SHAPES, 0), RULE, custom=custom)
    for take, shares in [(model.load, False), (lambda held: model.adopt(*flatten(held)), True)]:
        saved = checkpoint(model)
        take(saved)
        assert_holds(model, saved)
        ours, theirs = (held.opt_state["leaves"]["w"]["m"] for held in (model.state(), saved))
        assert np.shares_memory(ours, theirs) == shares
        assert shares or not np.shares_memory(model.state().params["w"], saved.params["w"])


@KINDS
def test_an_array_that_is_converted_is_let_go_before_the_next(be, custom, monkeypatch):
    model = ModelState(ag.convert(draw(SHAPES, 0), be), RULE, custom=custom)
    expected, (leaves, structure) = checkpoint(model), flatten(checkpoint(model))
    refs, alive = [weakref.ref(x) for x in leaves if x is not None], []
    asarray = be.asarray

    def copying(x, *args, **options):
        if any(x is ref() for ref in refs):
            alive.append(sum(ref() is not None for ref in refs))
            x = x.copy()
        return asarray(x, *args, **options)

    monkeypatch.setattr(be, "asarray", copying)
    model.adopt(leaves, structure)
    assert alive == list(range(len(refs), 0, -1))
    assert_holds(model, expected)


@KINDS
@pytest.mark.parametrize("part", ["params", "buffers", "state"])
def test_a_checkpoint_that_does_not_fit_changes_nothing(be, custom, part):
    params, buffers = ag.convert([draw(SHAPES, 0), draw({"w": (2,)}, 1)], be)
    model = ModelState(params, RULE, buffers=buffers, custom=custom, donate=True)
    before, saved = ag.convert(model.state(), "numpy"), checkpoint(model)
    holder, name = (saved.opt_state["leaves"]["w"], "v") if part == "state" else (None, "w")
    (holder or getattr(saved, part))[name] = np.zeros(5, "float32")
    with pytest.raises(ag.AgnosticError, match=r"float32\[5\]"):
        model.adopt(*flatten(saved))
    assert_holds(model, before)


def test_slots_that_were_saved_as_one_array_get_memory_of_their_own():
    model = ModelState(draw(SHAPES, 0), RULE)
    saved = checkpoint(model)
    slots = saved.opt_state["leaves"]["w"]
    slots["v"] = slots["m"]
    model.adopt(*flatten(saved))
    assert model.execution == "fused"


def test_a_frozen_array_stays_if_the_saved_one_has_the_same_bits():
    params = {**draw(SHAPES, 0), "frozen": np.array([np.nan, 0.0], "float32")}
    model = ModelState(params, RULE, donate=True)
    for saved, stays in [([np.nan, 0.0], True), ([np.nan, -0.0], False)]:
        held = checkpoint(model)
        held = TrainState({**held.params, "frozen": np.array(saved, "float32")}, *held[1:])
        model.adopt(*flatten(held))
        assert np.shares_memory(model.state().params["frozen"], params["frozen"]) == stays


def test_a_bound_optimizer_reuses_or_frees_the_parameters_that_it_was_donated(be):
    params = ag.convert(draw({"w": (3,)}, 0), be)
    opt, other = ag.optim.Adam().bind(params, donate=True), ag.optim.Adam().bind(draw({"w": 3}, 1))
    other.step(draw({"w": 3}, 2))
    other.clear_momentum()  # a state with other slots needs another stepper
    opt._binding.take_over(*ag.convert([other.params, other.state], be))
    np.testing.assert_equal(
        ag.convert([opt.params, opt.state], "numpy"), [other.params, other.state]
    )
    if be.name == "jax":
        assert params["w"].is_deleted()
    elif be.name != "tensorflow":  # whose tensors never change
        np.testing.assert_equal(be.to_numpy(params["w"]), other.params["w"])


def test_the_first_state_is_freed_before_a_saved_one_is_converted(monkeypatch):
    model, be = ModelState(draw(SHAPES, 0), RULE), ag.get_backend("numpy")
    saved, slot = checkpoint(model), model.state().opt_state["leaves"]["w"]["m"]
    first, alive = weakref.ref(slot if slot.base is None else slot.base), []
    del slot
    monkeypatch.setattr(be, "wait", lambda x: alive.append(first() is not None))
    model.adopt(*flatten(saved))
    assert set(alive) == {False}
    assert_holds(model, saved)


@pytest.mark.parametrize("start", ["first", "loaded", "trained"])
def test_running_out_of_memory_while_converting_changes_nothing(be, start, monkeypatch):
    def loss(params, batch, ctx):
        return sum(be.xp.sum(w * w) for w in params.values())

    def exhausted(x):
        raise MemoryError

    params = ag.convert(draw({"w": (1025, 1024)}, 0), be)
    rule = ag.optim.Lookahead(ag.optim.AdamW())
    learners = [ag.train.Learner(loss, params, rule) for _ in range(2)]
    data = [np.ones((2, 1), "float32")]
    for learner in learners:
        if start == "loaded":
            learner._model.load(checkpoint(learner._model))
        elif start == "trained":
            learner.fit(data, 1, renderer="silent")
    failing, intact = (learner._model for learner in learners)
    saved = checkpoint(failing)
    with monkeypatch.context() as patch:
        patch.setattr(be, "wait", exhausted)
        with pytest.raises(MemoryError):
            failing.adopt(*flatten(saved))
    for learner in learners:
        learner.fit(data, 3, renderer="silent")
    assert_holds(failing, ag.convert(intact.state(), "numpy"))
    assert failing.execution == "fused"
