"""A batch that is shared among ranks or devices gives the numbers of one process, or a warning."""

from functools import partial

import numpy as np
import pytest

import agnostic as ag
from agnostic.random import normal, permutation, uniform
from agnostic.train import Aux, Batches, Learner
from distributed import share_cases
from distributed.jobs import succeed
from distributed.problem import assert_close
from distributed.share_cases import CASES, W, X, assert_shared_alike, noise, trained
from support import BACKENDS

NUMPY = ag.get_backend("numpy")
TWO = {"devices": ["cpu", "cpu"]}


@pytest.mark.parametrize("backend", [x for x in ("numpy", "torch") if x in BACKENDS])
def test_ranks(backend):
    succeed("mpi", 2, share_cases.__file__, backend)


@pytest.mark.parametrize("case", CASES)
def test_three_devices(case):
    assert_shared_alike(partial(CASES[case], NUMPY), {"devices": ["cpu"] * 3})


def test_two_devices_of_each_backend(be):
    def loss(w, x, ctx):
        xp = ag.array_namespace(w)
        x = x * uniform(ctx.key, (4, x.shape[0])).T
        tokens = xp.sum(xp.astype(x > 0, x.dtype))
        return xp.sum((x @ (w + uniform(ctx.key, (4, 4)))) ** 2) / tokens, Aux(weight=tokens)

    batches = Batches(X[:8, 0], 8)
    expected = trained(loss, W, batches)
    assert_close(trained(loss, be.asarray(W), batches, **TWO), expected, 2e-5)


def test_a_step_without_draws_is_run_once_for_each_share():
    seen = []
    noise(NUMPY, lambda w, x, ctx: seen.append(x.shape[0]) or w[0, 0], compile=False, **TWO)
    assert seen == [4, 4, 4, 4, 1, 2] * 2


def test_noise_of_a_fixed_shape_that_is_dealt_out_to_rows_is_warned_of():
    def loss(w, x, ctx):
        return ag.array_namespace(w).mean(((x + normal(ctx.key, (64, 4))[: x.shape[0]]) @ w) ** 2)

    with pytest.warns(UserWarning, match="depends on its position"):
        trained(loss, W, Batches(X[:8, 0], 8), **TWO)


def only_halves(key, rows):
    assert rows in (5, 10)
    return normal(key, rows)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (permutation, r"a permutation of shape \(2,\) for 2 rows"),
        (lambda key, rows: normal(key, (rows, rows)), r"shape \(2, 2\) for 2 rows and \(3, 3\)"),
        (lambda key, rows: normal(key, rows + 1), "cannot be divided by rows"),
        (lambda key, rows: normal(key, rows // 4 + 1), "not in proportion"),
        (lambda key, rows: np.stack([normal(key) for _ in range(rows)]), "not in proportion"),
        (lambda key, rows: normal(key, 2 * rows)[1:], "which are whose"),
        (only_halves, "fails on other numbers of rows .AssertionError"),
    ],
)
def test_draws_that_cannot_be_divided_are_independent_and_give_one_warning(draw, message):
    seen = []

    def loss(w, x, ctx):
        xp, drawn = ag.array_namespace(w), draw(ctx.key, x.shape[0]).ravel().astype("f4")
        seen.extend([tuple(drawn)] if x.shape[0] == 5 else [])
        return xp.mean(x * np.resize(drawn, x.shape[0]) * w)

    with pytest.warns(UserWarning, match=message) as caught:
        trained(loss, np.ones(1, "f4"), Batches(X[:10, 0, 0], 10), compile=False, **TWO)
    assert len(caught) == 1
    assert len(seen) == len(set(seen)) == 4


if "jax" in BACKENDS:

    def test_draws_in_a_function_that_the_step_compiles_give_a_warning():
        be = ag.get_backend("jax")
        noisy = be.compile(lambda key, x: x * uniform(key, x.shape))
        with pytest.warns(UserWarning, match="that the step compiles by itself"):
            noise(be, lambda w, x, ctx: be.xp.mean(noisy(ctx.key, x) @ w), 8, **TWO)


def test_noise_whose_order_shows_only_much_later_gives_a_warning():
    def loss(w, x, ctx):
        late = ctx._replace(step=np.maximum(ctx.step - 20, 0))
        return share_cases.noise_that_starts_late(w, x, late)

    with pytest.warns(UserWarning, match="had no effect at first"):
        trained(loss, W, Batches(np.tile(X[:8], (17, 1, 1)), 8), **TWO)


def test_a_time_major_batch_gives_a_warning():
    def recurrent(w, x, ctx, axis=0):
        xp, state = ag.array_namespace(w), 0.0
        for token in xp.unstack(x, axis=axis):
            state = xp.tanh((state + token) @ w)
        return xp.mean(state)

    with pytest.warns(UserWarning, match="depends on the order along that axis"):
        trained(recurrent, W, [X[:4]], **TWO)
    assert_shared_alike(partial(trained, partial(recurrent, axis=1), W, [X[:4]]), TWO)


def test_a_negative_weight_on_one_device():
    learner = Learner(lambda w, x, ctx: (w[0], Aux(weight=x[0])), W[0], ag.optim.SGD(), **TWO)
    with pytest.raises(ag.DataError, match="must not be negative"):
        learner.fit([np.float32([5, -1])], renderer="silent")
