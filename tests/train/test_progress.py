"""No finished work is lost: to an overflow, a second run, a signal or a loader that fails."""

import gc
import json
import math
import os
import shutil
import subprocess
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic.snapshot import Repository
from distributed.jobs import succeed
from learner_run import At
from support import BACKENDS

HERE = Path(__file__).parent
ONES = np.ones((2, 2), "float32")


def squares(w, batch, ctx):
    return ag.array_namespace(ctx.key).mean((batch * w - 3) ** 2)


def learner(folder, loss=squares, rule=None, backend="numpy", **options):
    params = ag.convert(np.ones(2, "float32"), backend)
    return ag.train.Learner(loss, params, rule or ag.optim.Adam(0.1), directory=folder, **options)


def fit(learner, data, epochs, *callbacks, **options):
    return learner.fit(data, epochs, callbacks=callbacks, renderer="silent", **options)


class Start(ag.train.Callback):
    def on_start(self, run):
        self.epoch = run.epoch


def resumes_at(learner, *callbacks, data=lambda epoch: [ONES] * 2):
    fit(learner, data, 0, start := Start(), *callbacks, resume=True)
    return start.epoch


def spiking(epoch):
    """In the third epoch a gradient is finite, and its square is not."""
    return [ONES * np.float32([1e11 if epoch == 2 else 1, 1])] * 2


class TestNonFiniteValues:
    STUCK = "optimizer's state holds NaN or infinity"

    def test_a_spike_is_pointed_out_and_costs_no_progress(self, be, tmp_path):
        with pytest.warns(RuntimeWarning, match=self.STUCK) as caught:
            fit(learner(tmp_path, backend=be.name), spiking, 9)
        assert len(caught) == 1
        repository = Repository(tmp_path)
        assert repository.steps() == [14, 16, 18]
        assert repository.load_latest(finite=True)[0] == repository.best_step() == 18
        with pytest.warns(RuntimeWarning, match=self.STUCK):
            assert resumes_at(learner(tmp_path)) == 9

    def test_a_spike_is_pointed_out_without_a_folder(self):
        with pytest.warns(RuntimeWarning, match=self.STUCK):
            fit(learner(None), spiking, 3)

    @pytest.mark.parametrize("epochs", [3, 9])
    def test_a_spike_in_a_folder_that_counts_every_infinity(self, tmp_path, epochs):
        """Release 0.1.0 saved as a plain repository does."""
        whole = Repository(tmp_path / "whole")
        with pytest.warns(RuntimeWarning, match=self.STUCK):
            fit(learner(whole), spiking, epochs)
        for step in whole.steps():
            Repository(tmp_path / "old", 3).save(step, whole.load(step), whole.metrics(step))
        assert Repository(tmp_path / "old").load_latest(finite=True)[0] == 4
        with pytest.warns(RuntimeWarning, match=self.STUCK):
            assert resumes_at(learner(tmp_path / "old")) == epochs

    @pytest.mark.parametrize("epochs", [3, 8])
    @pytest.mark.parametrize("value", [-math.inf, math.nan])
    def test_buffers_and_callbacks_may_hold_them(self, tmp_path, value, epochs):
        def loss(w, batch, ctx):
            xp = ag.array_namespace(w)
            mask = xp.where(ctx.step >= 4, value, ctx.buffers)
            return squares(w, batch, ctx), ag.train.Aux(mask)

        class Best(Start):
            def on_epoch(self, run):
                self.epoch = run.epoch

            def state_dict(self):
                return {f"best {n}": value for n in range(getattr(self, "epoch", 0))}

        fit(learner(tmp_path, loss, buffers=ONES), lambda epoch: [ONES] * 2, epochs, Best())
        assert resumes_at(learner(tmp_path, loss, buffers=ONES), Best()) == epochs
        assert len(Repository(tmp_path).steps()) == 3

    def test_parameters_that_overflow_send_the_run_back(self, tmp_path):
        def data(epoch):
            return [ONES * (1e38 if epoch == 4 else 1e-9)]

        def loss(w, batch, ctx):
            return ag.array_namespace(w).mean(w * batch[0] * 0.5)

        fit(learner(tmp_path, loss, ag.optim.SGD(100.0)), data, 12)
        with pytest.warns(RuntimeWarning, match="from step 4"):
            assert resumes_at(learner(tmp_path, loss, ag.optim.SGD(100.0))) == 4

    def test_a_buffer_that_ends_the_run_sends_it_back_to_before_that(self, tmp_path):
        def loss(w, batch, ctx):
            xp = ag.array_namespace(w)
            scale = xp.where(ctx.step == 7, math.nan, ctx.buffers)
            return squares(w, batch * ctx.buffers, ctx), ag.train.Aux(scale)

        fit(learner(tmp_path, loss, buffers=ONES), lambda epoch: [ONES] * 2, 9)
        with pytest.warns(RuntimeWarning, match="from step 6"):
            assert resumes_at(learner(tmp_path, loss, buffers=ONES)) == 3

    def test_bad_batches_at_the_end_of_each_epoch_cost_one_checkpoint(self, tmp_path):
        def data(epoch):
            return [ONES, *[ONES * (math.nan if epoch > 1 else 1)] * 2]

        fit(learner(tmp_path), data, 9)
        with pytest.warns(RuntimeWarning, match="from step 24"):
            assert resumes_at(learner(tmp_path)) == 8


class TestSecondRuns:
    @pytest.mark.parametrize("resume", [False, True])
    @pytest.mark.parametrize("step", [1, 3])
    def test_one_is_refused_while_the_first_trains(self, tmp_path, step, resume):
        def intrude(run):
            with pytest.raises(ag.SnapshotError, match="Another run is training"):
                fit(learner(tmp_path), [ONES], 9, resume=resume)

        assert fit(learner(tmp_path), [ONES], 4, At(step, intrude)).status == "finished"
        assert ".agnostic.lock" not in os.listdir(tmp_path)
        assert resumes_at(learner(tmp_path), data=[ONES]) == 4

    @pytest.mark.parametrize("shared", [False, True])
    @pytest.mark.parametrize("epochs", [2, 20])
    def test_one_that_came_between_two_fits_is_not_overwritten(self, tmp_path, epochs, shared):
        repository = Repository(tmp_path)
        first = learner(repository)
        fit(first, [ONES], epochs)
        fit(first, [ONES], epochs + 1)
        second = learner(repository if shared else tmp_path, rule=ag.optim.Adam(0.5))
        result = fit(second, [ONES], epochs + 3, resume=True)
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        for _ in range(2):
            with pytest.raises(ag.SnapshotError, match="since this learner's last fit"):
                fit(first, [ONES], 30)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        with pytest.warns(RuntimeWarning, match="Another run has saved"):
            assert fit(first, [ONES], 0, resume=True).history == result.history
        fit(first, [ONES], epochs + 4)

    def test_a_folder_that_was_moved_back_or_thinned_is_still_ours(self, tmp_path):
        first = learner(tmp_path / "run")
        fit(first, [ONES], 3)
        shutil.copytree((tmp_path / "run").rename(tmp_path / "away"), tmp_path / "run")
        Repository(tmp_path / "run").path(3).unlink()
        assert len(fit(first, [ONES], 5).history) == 5


class TestLoaders:
    @pytest.mark.parametrize(("where", "saved"), [("data", 7), ("valid", 10)])
    def test_one_that_raises_costs_no_step(self, tmp_path, where, saved):
        def batches(epoch, fail=False):
            for number in range(5):
                if fail and (epoch, number) == (1, 3):
                    raise OSError("the share is gone")
                yield ONES * number

        sound = {"data": batches, "valid": batches}
        with pytest.raises(OSError, match="share is gone"):
            fit(learner(tmp_path), epochs=3, **sound | {where: lambda e: batches(e, True)})
        assert Repository(tmp_path).steps()[-1] == saved
        resumed = fit(learner(tmp_path), epochs=3, resume=True, **sound)
        assert resumed.history == fit(learner(None), epochs=3, **sound).history

    def test_signals_to_a_job_with_workers(self, tmp_path):
        expected = {
            "pool": ["interrupted", [5]],
            "pool_in_validation": ["interrupted", [5]],
            "to_another_thread": ["interrupted", [5]],
            "young_children": ["finished", [5]],
            "pool_in_a_callback": ["interrupted", [5]],
            "orphan": ["finished", [5]],
        }
        if "torch" in BACKENDS:
            names = ("in_a_step", "ctrl_c", "workers_first", "in_validation")
            expected |= {name: ["interrupted", [5]] for name in names}
            expected["persistent"] = ["interrupted", [4, 6]]
            expected["workers_only"] = ["RuntimeError", [5]]
        command = [sys.executable, HERE / "signalled_runs.py", tmp_path, *expected]
        paths = os.pathsep.join([str(HERE.parent), *sys.path])
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths}
        )
        lines = map(json.loads, done.stdout.splitlines())
        found = {name: [how.partition(":")[0], steps] for name, how, steps in lines}
        assert found == expected, done.stdout + done.stderr

    def test_one_that_fails_on_one_rank(self, tmp_path):
        succeed("mpi", 2, HERE / "failing_ranks.py", tmp_path)


class TestMemory:
    @pytest.fixture(autouse=True)
    def no_collector(self):
        gc.disable()
        yield
        gc.enable()

    def test_a_dropped_learner_goes_at_once(self, tmp_path):
        for options in ({}, {"resume": True}):
            made, data = learner(tmp_path), ag.train.Batches(ONES.copy(), 1)
            callbacks = ag.train.EarlyStopping(), At(1, lambda run: run.history)
            fit(made, data, 2 + len(options), *callbacks, valid=[ONES], **options)
            alive = [weakref.ref(x) for x in (made._loop, made._model, data, callbacks[0])]
            del made, data, callbacks
            assert [x() for x in alive] == [None] * 4

    def test_a_dropped_topic_model_goes_at_once(self, tmp_path):
        counts = np.random.default_rng(0).poisson(2.0, (20, 6))
        model = ag.vae.TopicModel(2, epochs=1, renderer="silent").fit(counts, directory=tmp_path)
        model.transform(counts)
        alive = weakref.ref(model._fitted.params["decoders"][0][0]["weight"])
        del model
        assert alive() is None

    def test_a_checkpoint_is_read_into_one_copy(self, tmp_path):
        def new():
            params = {str(n): np.ones(100_000, "float32") for n in range(10)}
            loss = lambda p, batch, ctx: squares(p["0"][:2], batch, ctx)  # noqa: E731
            return ag.train.Learner(loss, params, ag.optim.SGD(0.1), directory=tmp_path)

        fit(new(), [ONES], 1)
        checkpoints = new()._loop.checkpoints
        tracemalloc.start()
        try:
            checkpoints.latest()
            held, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert held < 0.1 * 4e6 and peak < 1.2 * 4e6
