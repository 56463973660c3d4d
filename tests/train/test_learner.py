"""What the learner computes, against loops written out by hand."""

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Aux, Batches, EarlyStopping, Learner
from learner_run import At, data, first_model, fit, loss_fn, make_learner

NUMPY = ag.get_backend("numpy")

LARGE = 2**20 + 1  # too many parameters for one compiled call, on every backend


def mean_loss(w, batch, ctx):
    """Its gradient is the mean of the batch."""
    return ag.array_namespace(w).mean(batch * w)


def train(learner, rows, size, epochs=1, **options):
    batches = Batches(np.asarray(rows, np.float32), size, shuffle=False)
    return learner.fit(batches, epochs, renderer="silent", **options)


def one(be=NUMPY, value=1.0):
    return be.asarray([value])


def test_it_matches_a_pytorch_loop(be):
    import torch

    (x, y), key = data(), ag.random.key(5)
    weights = torch.tensor(first_model("numpy")[0]["w1"][:, :3], requires_grad=True)

    def squares(w, batch, ctx):
        return ag.array_namespace(w).mean((batch[0] @ w - 1) ** 2)

    learner = Learner(squares, be.asarray(weights.detach()), ag.optim.AdamW(0.05), seed=5)
    result = learner.fit(Batches((x, y), 8), 3, renderer="silent")
    optimizer = torch.optim.AdamW([weights], 0.05)
    for epoch, record in enumerate(result.history):
        total = 0.0
        order = ag.random.permutation(ag.random.fold(key, "rows", 0, epoch), len(x))
        for rows in np.split(order, [8, 16]):
            optimizer.zero_grad()
            loss = ((torch.from_numpy(x[rows]) @ weights - 1) ** 2).mean()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(rows)
        wanted = {"epoch": epoch + 1, "step": 3 * epoch + 3, "loss": total / 23, "skipped": 0}
        assert record == pytest.approx(wanted, rel=1e-5)
    np.testing.assert_allclose(be.to_numpy(result.model), weights.detach(), atol=1e-6)
    assert be.owns(result.model) and not be.is_wrapped(result.model)


def test_the_context():
    seen = []

    def watch(w, batch, ctx):
        seen.append((ctx.train, int(ctx.step), ctx.key.tolist()))
        return mean_loss(w, batch, ctx)

    learner = Learner(watch, one(), ag.optim.SGD(0.1), seed=3, compile=False)
    train(learner, [1, 2], 1, 2, valid=[np.ones(1, np.float32)])
    modes = [(True, 0), (True, 1), (False, 2), (True, 2), (True, 3), (False, 4)]
    assert [entry[:2] for entry in seen] == modes
    keys = [ag.random.fold(ag.random.key(3), "noise", 0, e, b) for e in (0, 1) for b in (0, 1)]
    assert [key for training, _, key in seen if training] == [key.tolist() for key in keys]


def test_metrics_are_weighted_by_rows(be):
    def reporting(w, batch, ctx):
        metrics = {"each": batch, "large": batch > 2, "constant": 2}
        return mean_loss(w, batch, ctx), Aux(metrics=metrics)

    metrics = {"twice": lambda item: 2 * item["each"]}
    learner = Learner(reporting, one(be), ag.optim.SGD(0.0), metrics=metrics)
    valid = Batches(np.float32([4, 4, 1]), 2, drop_last=True)
    record = train(learner, [1, 1, 1, 5], 3, valid=valid).history[0]
    wanted = {"loss": 2, "each": 2, "large": 0.25, "constant": 2, "twice": 4}
    assert {name: record[name] for name in wanted} == wanted
    wanted = {"loss": 3, "each": 3, "large": 2 / 3, "constant": 2, "twice": 6}
    assert {name: record["valid_" + name] for name in wanted} == learner.evaluate(valid) == wanted


def test_sums_do_not_drift_and_nothing_is_read_at_each_step(be, monkeypatch):
    rows = np.float32([2**24, *[1] * 999])  # in float32, adding 1 to the first changes nothing
    learner, reads, to_host = Learner(mean_loss, one(be), ag.optim.SGD(0.0)), [], be.to_host
    monkeypatch.setattr(be, "to_host", lambda x: reads.append(x) or to_host(x))
    assert train(learner, rows, 1).history[0]["loss"] == (2**24 + 999) / 1000
    assert len(reads) < 20


def test_accumulation_weights_rows_and_uses_the_last_group(be):
    rule = ag.optim.SGD(ag.optim.schedules.Exponential(1.0, gamma=0.5))
    learner = Learner(mean_loss, one(be, 0.0), rule, accumulate=2)
    batches = [np.float32(rows) for rows in ([1, 1, 1], [5], [8])]
    result = learner.fit(batches, renderer="silent")
    assert be.to_numpy(result.model) == pytest.approx([-(2 + 0.5 * 8)])


def test_a_large_model_takes_the_fused_step(be):
    learner = Learner(mean_loss, be.asarray(np.zeros((LARGE, 1), np.float32)), ag.optim.SGD(1.0))
    assert learner.execution == "fused"
    result = train(learner, [LARGE] * 3, 1, 2)
    np.testing.assert_allclose(be.to_numpy(result.model), -6, rtol=1e-6)


def test_metrics_and_buffers_that_are_parameters_have_the_values_before_the_update(be):
    class Aliasing(ag.train.TrainStep):
        def step(self, params, batch, ctx):
            return ag.train.TrainOutput(params, params[0], buffers=params)

    start = be.asarray(np.full(LARGE, 8, np.float32))
    result = train(Learner(Aliasing(), start, ag.optim.SGD(0.5), start), [1, 1], 1)
    assert (result.history[0]["loss"], be.to_numpy(result.buffers)[0]) == (6, 4)


def test_without_compiling_the_result_is_the_same():
    plain, compiled = (fit(make_learner(NUMPY, compile=flag)) for flag in (False, True))
    ag.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), plain.model, compiled.model
    )


def test_the_callers_arrays_and_earlier_results_are_left_alone():
    given = one()
    learner = Learner(mean_loss, given, ag.optim.SGD(0.25))
    first, second = train(learner, [1], 1), train(learner, [1], 1, 2)
    assert (given[0], first.model[0], second.model[0]) == (1, 0.75, 0.5)
    assert (len(first.history), len(second.history)) == (1, 2)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_dtypes_are_kept(be, float64, dtype):
    def loss(w, batch, ctx):
        xp = ag.array_namespace(w)
        return xp.sum(w) * xp.astype(batch[0], w.dtype)

    learner = Learner(loss, be.asarray([1.0], dtype), ag.optim.SGD(1e-3))
    result = train(learner, [1] * 100, 1)
    model, tolerance = be.to_numpy(result.model), 1e-12 if dtype == "float64" else 5e-3
    assert model.dtype.name == dtype
    assert float(model[0]) == pytest.approx(0.9, abs=tolerance)
    assert result.history[0]["loss"] == pytest.approx(0.9505, abs=tolerance)


def test_frozen_leaves_need_not_be_floats():
    def loss(params, batch, ctx):
        return mean_loss(ag.array_namespace(batch).take(params["w"], params["at"]), batch, ctx)

    params = {"w": np.ones(2, np.float32), "at": np.array([1])}
    rule = ag.optim.Groups(ag.optim.SGD(0.5), {"at": "frozen"})
    assert train(Learner(loss, params, rule), [1], 1).model["w"].tolist() == [1, 0.5]


def test_an_averaging_rule_is_validated_and_returned_by_its_average():
    learner = Learner(mean_loss, one(value=0.0), ag.optim.Average(ag.optim.SGD(1.0), decay=None))
    result = train(learner, [1, 1, 1], 1, valid=[np.ones(1, np.float32)])
    assert result.model[0] == result.history[0]["valid_loss"] == pytest.approx(-2)


def test_a_plateau_schedule_follows_the_epochs(be):
    def flat(w, batch, ctx):
        return mean_loss(w, batch, ctx), Aux(metrics={"flat": 1.0})

    rule = ag.optim.SGD(ag.optim.schedules.ReduceOnPlateau(1.0, factor=0.5, patience=0))
    result = train(Learner(flat, one(be, 0.0), rule, monitor="flat"), [1], 1, 4)
    assert be.to_numpy(result.model) == [-(1 + 1 + 0.5 + 0.25)]


class TestEarlyStopping:
    def test_the_best_parameters_and_buffers_come_back(self):
        learner = make_learner(NUMPY)
        result = fit(learner)
        best = min(result.history, key=lambda record: record["valid_loss"])
        assert result.history[-1]["epoch"] == best["epoch"] + 2
        assert result.buffers["seen"] == 23 * best["epoch"]
        assert learner.evaluate(Batches(data(8, seed=3), 8))["loss"] == best["valid_loss"]

    @pytest.mark.parametrize(
        ("options", "epochs", "model"),
        [
            ({}, 9, -9),
            ({"mode": "max"}, 3, -1),
            ({"mode": "max", "restore_best": False}, 3, -3),
            ({"min_delta": 2.0}, 3, -1),
            ({"min_delta": 1.5}, 9, -9),
        ],
    )
    def test_settings(self, options, epochs, model):
        stopping = EarlyStopping(patience=2, **options)
        for _ in range(2):  # it starts afresh with each run
            learner = Learner(mean_loss, one(value=0.0), ag.optim.SGD(1.0))
            result = train(learner, [1], 1, 9, callbacks=[stopping])
            assert (len(result.history), result.model[0]) == (epochs, model)

    def test_validation_that_is_added_later_does_not_change_the_metric(self):
        learner = Learner(mean_loss, one(value=0.0), ag.optim.SGD(1.0))
        callbacks = [EarlyStopping(patience=1)]
        train(learner, [1], 1, 2, callbacks=callbacks)
        result = train(learner, [1], 1, 5, callbacks=callbacks, valid=[one(value=-1.0)])
        assert (result.status, result.model[0]) == ("finished", -5)

    def test_validation_that_is_dropped_later_is_an_error(self):
        learner, callbacks = Learner(mean_loss, one(), ag.optim.SGD(1.0)), [EarlyStopping()]
        train(learner, [1], 1, 2, callbacks=callbacks, valid=[one()])
        with pytest.raises(ag.DataError, match=r"no metric 'valid_loss'.*valid="):
            train(learner, [1], 1, 5, callbacks=callbacks)


class TestStepsThatAreNotFinite:
    @pytest.mark.parametrize("size", [1, LARGE], ids=["small", "large"])
    def test_they_change_only_a_counter(self, be, size):
        def loss(w, batch, ctx):
            xp = ag.array_namespace(w)
            root = xp.sqrt(w[0] * 0 + batch[0, 1])  # at 0, finite with a gradient that is not
            return w[0] * batch[0, 0] + root + batch[0, 2], Aux(buffers=ctx.buffers + 1)

        good, bad = [1, 1, 0], [[np.nan, 1, 0], [1, 0, 0], [1, 1, np.inf]]
        start = be.asarray(np.zeros(size, np.float32))
        learner = Learner(loss, start, ag.optim.SGD(1.0, momentum=0.5), be.asarray(0))
        result = train(learner, [good, *bad, good], 1)
        assert result.history == [{"epoch": 1, "step": 5, "loss": 0.5, "skipped": 3}]
        assert (be.to_numpy(result.model)[0], be.to_numpy(result.buffers)) == (-2.5, 2)

    def test_they_stay_out_of_an_accumulated_sum(self):
        learner = Learner(mean_loss, one(value=0.0), ag.optim.SGD(1.0), accumulate=4)
        assert train(learner, [1, np.nan, 3], 1).model == [-2]

    def test_one_that_ends_an_epoch_leaves_its_group_to_the_next(self):
        learner = Learner(mean_loss, one(value=0.0), ag.optim.SGD(1.0), accumulate=4)
        assert train(learner, [1, 3, np.nan], 1).model == [0]
        assert train(learner, [1, 3, np.nan], 1, 2).model == [-2]

    def test_too_many_in_a_row_are_an_error(self):
        learner = Learner(mean_loss, one(), ag.optim.SGD(1.0), max_skipped=3)
        assert train(learner, [np.nan, np.nan, 1] * 3, 1).history[0]["skipped"] == 6
        with pytest.raises(ag.OptimError, match="not finite in 3 steps in a row"):
            train(learner, [np.nan], 1, 9)

    def test_good_checkpoints_are_not_pushed_out(self, be, tmp_path):
        def spoiled(w, batch, ctx):
            factor = ag.array_namespace(w).where(ctx.step < 4, batch, np.nan)
            return mean_loss(w, factor, ctx)

        repository = ag.snapshot.Repository(tmp_path, keep_last=2)
        options = {"directory": repository, "save_every_steps": 1, "max_skipped": 9}
        with pytest.raises(ag.OptimError, match="not finite"):
            train(Learner(spoiled, one(be, 0.0), ag.optim.SGD(1.0), **options), [1] * 20, 1)
        assert repository.steps()[:2] == [3, 4] and repository.steps()[-1] == 12
        mended = Learner(mean_loss, one(value=0.0), ag.optim.SGD(1.0), **options)
        with pytest.warns(RuntimeWarning, match="from step 4: the later ones have diverged"):
            result = train(mended, [1] * 20, 1, resume=True)
        assert (result.model[0], result.history[0]["skipped"]) == (-20, 0)


class TestBadInput:
    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"step": 3}, "needs a function"),
            ({"step": ag.train.TrainStep}, "an instance"),
            ({"rule": "adam"}, "Expected a rule"),
            ({"rule": ag.optim.LBFGS()}, "evaluates the loss by itself"),
            ({"params": {}}, "no parameters"),
            ({"buffers": {"n": 0}}, "'n' is a int"),
            ({"seed": -1}, "seed"),
            ({"accumulate": 0}, "accumulate must be an integer from 1"),
            ({"max_skipped": 1.5}, "max_skipped"),
            ({"directory": 3}, "must be a path"),
            ({"save_every_steps": 2}, "needs a folder"),
            ({"metrics": [len]}, "dict from names"),
            ({"inference": len}, "InferenceStep"),
            ({"devices": ["gpu:7"]}, "no device"),
            ({"devices": "cpu"}, "a list of names"),
            ({"compile": "no"}, "True or False"),
            ({"monitor": len}, "monitor must be"),
        ],
    )
    def test_settings_of_the_learner(self, options, message):
        with pytest.raises(ag.AgnosticError, match=message):
            Learner(**{"step": mean_loss, "params": one(), "rule": ag.optim.SGD(1.0), **options})

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"epochs": -1}, "epochs"),
            ({"epochs": 2.0}, "epochs"),
            ({"renderer": "lvie"}, "Did you mean 'live'"),
            ({"callbacks": [print]}, "ag.train.Callback"),
            ({"stop": True}, "threading.Event"),
            ({"resume": "yes"}, "True or False"),
            ({"valid": []}, "no batches"),
            ({"callbacks": [EarlyStopping("valid_loss")]}, "valid="),
        ],
    )
    def test_settings_of_fit(self, options, message):
        learner = Learner(mean_loss, one(), ag.optim.SGD(1.0))
        with pytest.raises(ag.DataError, match=message):
            learner.fit([one()], **{"renderer": "silent", **options})

    @pytest.mark.parametrize(
        "options", [{"patience": 0}, {"mode": "low"}, {"min_delta": -1}, {"metric": 3}]
    )
    def test_settings_of_early_stopping(self, options):
        with pytest.raises(ag.DataError, match=next(iter(options))):
            EarlyStopping(**options)

    @pytest.mark.parametrize(
        ("result", "message"),
        [
            (lambda loss, w: w, r"scalar array, but it is float32\[1\]"),
            (lambda loss, w: None, "but it is None"),
            (lambda loss, w: (loss, {"a": loss}), "beside the loss came a dict"),
            (lambda loss, w: (loss, Aux(metrics={"a": w[:, None]})), "'a' must be a real scalar"),
            (lambda loss, w: (loss, Aux(metrics={"step": loss})), "'step' another name"),
            (lambda loss, w: (loss, Aux(metrics={"loss": loss})), "another name"),
            (lambda loss, w: (loss, Aux(metrics={1: loss})), "must be text, but got 1"),
            (lambda loss, w: (loss, Aux(buffers={"m": w})), "missing 'n'; unexpected 'm'"),
            (lambda loss, w: (loss, Aux(buffers={"n": loss})), r"must stay float32\[1\]"),
            (lambda loss, w: loss if loss > 0 else -loss, "cannot branch"),
        ],
    )
    def test_results_of_the_loss_change_nothing(self, be, result, message):
        broken = [True]

        def loss(w, batch, ctx):
            value = mean_loss(w, batch, ctx)
            return result(value, w) if broken else value

        learner = Learner(loss, one(be), ag.optim.SGD(0.25), {"n": one(be)})
        with pytest.raises(ag.AgnosticError, match=message):
            train(learner, [1], 1)
        broken.clear()
        if be is NUMPY:
            assert train(learner, [1], 1).history[0] == {
                "epoch": 1,
                "step": 1,
                "loss": 1,
                "skipped": 0,
            }

    def test_fit_inside_fit(self):
        learner = Learner(
            loss_fn, *first_model("numpy")[:1], ag.optim.SGD(), first_model("numpy")[1]
        )
        with pytest.raises(ag.DataError, match="training already"):
            fit(learner, At(1, lambda run: fit(learner)))
