"""Steps that say what their loss is a mean over, against the same sums in NumPy."""

import pickle

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Aux, InferenceStep, Learner, TrainOutput, TrainStep

Y = np.random.default_rng(0).normal(2, 1, (6, 9)).astype("float32")
MASK = (np.arange(9) < np.array([1, 9, 4, 2, 7, 0])[:, None]).astype("float32")
SPANS = [slice(0, 1), slice(1, 3), slice(3, 5), slice(5, 6)]  # the last has no tokens
BATCHES = [(Y[rows], MASK[rows]) for rows in SPANS]
MEAN = (Y * MASK).sum() / MASK.sum()


def token_loss(w, batch, ctx):
    xp, (y, mask) = ag.array_namespace(ctx.key), batch
    tokens = xp.sum(mask)
    metrics = {"length": xp.sum(mask, axis=1), "y": xp.sum(y * mask) / tokens}
    loss = xp.sum(0.5 * mask * (w - y) ** 2) / tokens
    return loss, Aux(metrics=metrics, weight=xp.astype(tokens, xp.int32))


def loss_at(w):
    return (0.5 * MASK * (w - Y) ** 2).sum() / MASK.sum()


def learner_of(step, be, **options):
    return Learner(step, be.asarray(0.0), ag.optim.SGD(lr=1.0), **options)


@pytest.mark.parametrize("compile", [True, False])
def test_accumulation_and_metrics_weigh_by_tokens(be, compile):
    learner = learner_of(token_loss, be, accumulate=4, compile=compile)
    result = learner.fit(BATCHES, valid=BATCHES, renderer="silent")
    assert float(be.to_numpy(result.model)) == pytest.approx(MEAN)
    metrics = {"y": MEAN, "length": MASK.sum() / len(MASK)}
    valid = {f"valid_{name}": x for name, x in {"loss": loss_at(MEAN), **metrics}.items()}
    expected = {"epoch": 1, "step": 4, "loss": loss_at(0), **metrics, **valid, "skipped": 0}
    assert result.history == [pytest.approx(expected, rel=1e-5)]


def test_steps_of_both_kinds_may_have_a_weight():
    be = ag.get_backend("numpy")

    class Train(TrainStep):
        def step(self, w, batch, ctx):
            (loss, aux), g = be.value_and_grad(token_loss, has_aux=True)(w, batch, ctx)
            return TrainOutput(g, {"loss": loss, "mask": batch[1]}, weight=aux.weight)

        def optimize(self, optimizer, lr, grads):
            super().optimize(optimizer, lr / 2, grads)

    class Infer(InferenceStep):
        def step(self, w, batch, ctx):
            loss, aux = token_loss(w, batch, ctx)
            return TrainOutput(None, {"loss": loss, "mask": batch[1]}, weight=aux.weight)

    metrics = {"length": lambda item: be.xp.sum(item["mask"], axis=1)}
    learner = learner_of(Train(), be, accumulate=3, inference=Infer(), metrics=metrics)
    assert learner.fit(BATCHES[:3], renderer="silent").model == pytest.approx(MEAN / 2)
    expected = {"loss": loss_at(MEAN / 2), "length": MASK.sum() / len(MASK)}
    assert learner.evaluate(BATCHES) == pytest.approx(expected, rel=1e-5)


def test_a_weighted_group_resumes(tmp_path):
    be, repository = ag.get_backend("numpy"), ag.snapshot.Repository(tmp_path)

    def fit():
        learner = learner_of(token_loss, be, accumulate=4, directory=repository, save_every_steps=2)
        return learner.fit(BATCHES, resume=True, renderer="silent")

    expected = fit()
    repository.path(4).unlink()
    resumed = fit()
    assert (resumed.model, resumed.history) == (expected.model, expected.history)


def fit_with(weight, be):
    def loss(w, batch, ctx):
        return (w - 1) ** 2, Aux(weight=weight(batch))

    return learner_of(loss, be, accumulate=2).fit([Y, Y], renderer="silent")


def test_bad_weights(be):
    with pytest.raises(ag.DataError, match="must not be negative, but it was -2"):
        fit_with(lambda batch: -2, be)
    with pytest.raises(ag.DataError, match=r"one real number, but it is float32\[6, 9\]"):
        fit_with(lambda batch: batch, be)
    result = fit_with(lambda batch: batch[0, 0] / 0, be)
    assert (result.history[0]["skipped"], be.to_numpy(result.model)) == (2, 0)


def test_without_a_weight_the_outputs_unpack_as_in_released_programs():
    buffers, metrics = Aux(1, {"m": 2})
    grads, item, kept = TrainOutput(3, 4, buffers)
    assert (metrics, grads, item, kept) == ({"m": 2}, 3, 4, 1)
    assert ag.tree.map(lambda x: x + 1, Aux._make([1, 2])) == (2, 3)
    assert (Aux().weight, TrainOutput(3, 4).weight) == (None, None)


@pytest.mark.parametrize("plain", [Aux(1, 2), TrainOutput(1, 2, 3)], ids=["aux", "output"])
def test_a_weight_survives_rebuilding(plain, be):
    given = plain._replace(weight=7)
    compiled = be.compile(lambda x: x)(ag.tree.map(be.asarray, given))
    for x in (compiled, given._replace(buffers=5), pickle.loads(pickle.dumps(given))):
        assert isinstance(x, type(plain))
        assert int(x.weight) == 7
