import re
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic.distributed import AsyncOptimizer, StalenessCompensation
from distributed.jobs import succeed


def make(params, **options):
    return AsyncOptimizer(ag.optim.SGD(lr=1.0), params, compile=False, **options)


@pytest.mark.parametrize(
    ("compensation", "factor"),
    [
        ("none", 1),
        ("linear", 1 / 4),
        ("exponential", 0.729),
        (StalenessCompensation("exponential", decay=0.5), 1 / 8),
        (StalenessCompensation("polynomial", degree=0.5), 1 / 2),
        (StalenessCompensation("polynomial", degree=3), 1 / 64),
    ],
)
def test_a_gradient_is_scaled_by_its_age(be, compensation, factor):
    opt = make({"w": be.asarray([0.0]), "idle": be.asarray([0.0])})
    opt.set_staleness_compensation(compensation)
    for staleness in (3, 0):
        assert opt.apply_delayed_gradients({"w": be.asarray([2.0]), "idle": None}, staleness)
    np.testing.assert_allclose(be.to_numpy(opt.params["w"]), -2 * factor - 2, rtol=1e-6)


def test_a_small_half_precision_gradient_survives_its_factor():
    opt = AsyncOptimizer(ag.optim.SGD(lr=2.0**20), np.zeros(1, "f2"), compile=False)
    opt.apply_delayed_gradients(np.full(1, 2.0**-20, "f2"), 255)
    assert opt.params.tolist() == [-(2.0**-8)]


def test_a_step_without_rows_is_no_update():
    opt = make(np.zeros(1))
    for rows in (0, 2):
        opt.step(np.ones(1), rows=rows)
    assert (opt.params.tolist(), opt.updates) == ([-1], 1)


def test_an_age_may_be_a_numpy_integer():
    assert StalenessCompensation("linear").factor(np.int64(3)) == 0.25


def test_what_is_too_old_is_refused_counted_and_saved():
    opt = make(np.zeros(1), max_staleness=2, compensation="none")
    assert [opt.apply_delayed_gradients(np.ones(1), age) for age in (2, 3)] == [True, False]
    opt.step(np.ones(1))
    resumed = make(opt.params)
    resumed.load_state_dict(opt.state_dict())
    assert not resumed.apply_delayed_gradients(np.ones(1), 3)
    resumed.max_staleness = None
    assert resumed.apply_delayed_gradients(np.ones(1), np.int64(10**9))
    assert (resumed.params.tolist(), resumed.updates, resumed.refused) == ([-3], 3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda opt: opt.apply_delayed_gradients(np.ones(1), -1), "staleness"),
        (lambda opt: opt.apply_delayed_gradients(np.ones(1), 1.5), "staleness"),
        (lambda opt: opt.apply_delayed_gradients(np.ones(2), 9), r"float64\[2\]"),
        (lambda opt: opt.set_staleness_compensation("quadratic"), "'polynomial'"),
        (lambda opt: opt.set_staleness_compensation(0.9), "name of one"),
        (lambda opt: setattr(opt, "max_staleness", -1), "max_staleness"),
        (lambda opt: StalenessCompensation(decay=1.5), "decay"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(call, message):
    opt = make(np.zeros(1), max_staleness=2)
    with pytest.raises(ag.OptimError, match=message):
        call(opt)
    assert (opt.params.tolist(), opt.updates, opt.refused) == ([0], 0, 0)


def test_the_example_trains_with_workers_of_uneven_speed():
    example = Path(__file__).parents[2] / "docs" / "examples" / "async_mpi.py"
    output = succeed("mpi", 4, example)
    workers = re.findall(r"worker \d: (\d+) gradients, mean staleness ([\d.]+)", output)
    (fast, fresh), _, (slow, stale) = [map(float, x) for x in workers]
    assert fast > slow > 0
    assert fresh < stale
    assert float(re.search(r"300 updates, \d+ refused, loss ([\d.]+)", output)[1]) < 0.02
