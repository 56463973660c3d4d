"""A resumed run is the run that was stopped."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import agnostic as ag
import learner_run
from learner_run import (
    At,
    assert_same_bits,
    data,
    first_model,
    fit,
    loss_fn,
    make_learner,
    phased_learner,
)
from support import BACKENDS, LONG
from train import streams

FIXTURE = Path(__file__).parents[1] / "fixtures" / "learner-v1"
KILLED_AT, SAVED_AT = 17, 15  # in epoch 3, with three batches accumulated and the best one past


@cache
def unbroken(backend):
    return fit(phased_learner(ag.get_backend(backend)))


def run_process(backend, folder, *death):
    command = [sys.executable, learner_run.__file__, backend, folder, *map(str, death)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The folder of a process that was killed on this backend."""

    @cache
    def folder_of(backend):
        folder = tmp_path_factory.mktemp(backend)
        process = run_process(backend, folder, "SIGKILL", KILLED_AT)
        assert process.returncode == -signal.SIGKILL, process.stderr
        assert ag.snapshot.Repository(folder).steps()[-1] == SAVED_AT
        return folder

    return folder_of


def resumed(backend, folder, copy, make=phased_learner):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    steps = []
    watch = At(SAVED_AT + 1, lambda run: steps.append(run.step)), At(1, steps.append)
    result = fit(make(ag.get_backend(backend), copy), *watch, resume=True)
    assert steps == [SAVED_AT + 1], "it must go on, and not start again"
    return result


def assert_close(result, expected):
    assert result.status == expected.status
    for got, wanted in zip(result.history, expected.history, strict=True):
        assert got == pytest.approx(wanted, rel=1e-5)
    got, wanted = (ag.convert((x.model, x.buffers), "numpy") for x in (result, expected))
    ag.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, wanted)


def test_the_run_has_something_to_resume():
    learner, saved = phased_learner(ag.get_backend("numpy")), []
    result = fit(learner, At(SAVED_AT, lambda run: saved.append(learner.phase_stats.predict_steps)))
    assert 0 < saved[0] < learner.phase_stats.predict_steps
    best = min(result.history, key=lambda record: record["valid_loss"])
    assert result.status == "stopped"
    assert best["step"] < SAVED_AT < KILLED_AT < result.history[-1]["step"]


KILLED = [name for name in BACKENDS if LONG or name != "tensorflow"]
"""The backends that are killed. TensorFlow is slow to start and compile, and only resumes."""


@pytest.mark.parametrize("be", KILLED, indirect=True)
def test_killed_mid_epoch_and_resumed_gives_the_same_bits(be, killed, tmp_path):
    result = resumed(be.name, killed(be.name), tmp_path)
    assert_same_bits(result, unbroken(be.name))
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == result.history


def test_resumed_on_another_backend_stays_close(be, killed, tmp_path):
    before = BACKENDS[BACKENDS.index(be.name) - 1]
    other = before if before in KILLED else "numpy"
    assert_close(resumed(be.name, killed(other), tmp_path), unbroken(other))


def test_a_checkpoint_of_version_1_still_resumes(tmp_path):
    """The fixture was written once, by the first release. Never make it anew."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    saved = ag.snapshot.Repository(tmp_path).load(SAVED_AT)
    assert (saved["version"], saved["position"]["batch"]) == (1, 3)
    expected = fit(make_learner(ag.get_backend("numpy")))
    assert_close(resumed("numpy", FIXTURE, tmp_path, make_learner), expected)


def test_a_checkpoint_of_version_3_still_resumes(tmp_path):
    """The fixture was written once, after 15 steps. Never make it anew."""

    def train(folder, data):
        options = {"valid": streams.VALID, "valid_every": 10, "resume": bool(folder)}
        return streams.learner(folder).fit(data, steps=30, renderer="silent", **options)

    shutil.copytree(FIXTURE.with_name("learner-v3"), tmp_path, dirs_exist_ok=True)
    assert ag.snapshot.Repository(tmp_path).load(15)["version"] == 3
    result, expected = train(tmp_path, data := streams.Counted()), train(None, streams.Counted())
    np.testing.assert_allclose(result.model["w"], expected.model["w"], rtol=1e-5)
    assert result.history == [pytest.approx(x, rel=1e-4) for x in expected.history]
    assert data.made <= 16, "it must go on from the loader's state"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_finishes_the_step_saves_and_stops(name, tmp_path):
    def outcome(*death):
        process = run_process("numpy", tmp_path, *death)
        assert (process.returncode, process.stderr) == (0, "")
        return ag.train.LearningResult(**ag.snapshot.load(tmp_path / "result"), renderer=None)

    assert outcome(name, 8).status == "interrupted"
    assert ag.snapshot.Repository(tmp_path).steps()[-1] == 8
    assert_same_bits(outcome(), unbroken("numpy"))


@pytest.mark.parametrize("step", range(1, 25))
def test_stopping_after_any_step(step, tmp_path):
    be, stop = ag.get_backend("numpy"), threading.Event()
    learner = phased_learner(be, tmp_path)
    assert fit(learner, At(step, lambda run: stop.set()), stop=stop).status == "interrupted"
    assert ag.snapshot.Repository(tmp_path).steps()[-1] == step
    assert_same_bits(fit(phased_learner(be, tmp_path), resume=True), unbroken("numpy"))


def test_five_rows_in_batches_of_two(be, tmp_path):
    """The first run takes several steps in one call where it can, and the second never."""

    def train(learner, epochs, **options):
        return learner.fit(ag.train.Batches(data(5), 2), epochs, renderer="silent", **options)

    learner = make_learner(be, ag.snapshot.Repository(tmp_path), accumulate=1, save_every_steps=4)
    expected = train(learner, 6)
    repository = ag.snapshot.Repository(tmp_path)
    for step in repository.steps():
        if step > 4:
            repository.path(step).unlink()
    steps = []
    watch = [At(5, lambda run: steps.append(run.step))]
    assert_same_bits(train(learner, 6, resume=True, callbacks=watch), expected)
    assert steps == [5]


def test_epochs_is_the_total(tmp_path):
    be = ag.get_backend("numpy")
    assert fit(phased_learner(be, tmp_path), epochs=3).status == "finished"
    learner = phased_learner(be, tmp_path)
    assert len(fit(learner, epochs=2, resume=True).history) == 3
    assert_same_bits(fit(learner, resume=True), unbroken("numpy"))


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    be = ag.get_backend("numpy")
    fit(phased_learner(be, tmp_path))
    assert_same_bits(fit(phased_learner(be, tmp_path), resume=True), unbroken("numpy"))


def test_a_second_fit_goes_on_in_memory():
    def train(learner, epochs, *callbacks):
        batches = ag.train.Batches(data(), 4)
        return learner.fit(batches, epochs, callbacks=callbacks, renderer="silent")

    be = ag.get_backend("numpy")
    learner = make_learner(be)
    assert train(learner, 3, At(8, lambda run: run.stop())).status == "stopped"
    with pytest.raises(ag.DataError, match="batch_size was 4 and is now 5"):
        learner.fit(ag.train.Batches(data(), 5), 3)
    assert_same_bits(train(learner, 3), train(make_learner(be), 3))
    with pytest.warns(UserWarning, match="is the total"):
        train(learner, 3)


def test_a_callback_resumes_with_its_state(tmp_path):
    class Count(ag.train.Callback):
        steps = 0

        def on_step(self, run):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    be, counts = ag.get_backend("numpy"), [Count(), Count()]
    counts[1].steps = 100
    fit(phased_learner(be, tmp_path), *counts, epochs=1)
    counts = [Count(), Count()]
    fit(phased_learner(be, tmp_path), *counts, epochs=2, resume=True)
    assert [count.steps for count in counts] == [12, 112]


class TestRefusals:
    @pytest.fixture
    def folder(self, tmp_path):
        shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        yield tmp_path
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    def test_a_run_is_not_overwritten(self, folder):
        with pytest.raises(ag.SnapshotError, match=r"holds a run already.*resume=True"):
            fit(make_learner(ag.get_backend("numpy"), folder))

    @pytest.mark.parametrize(
        ("options", "batches", "message"),
        [
            ({}, (data(), 5), "batch_size was 4 and is now 5"),
            ({}, (data(22), 4), "rows was 23 and is now 22"),
            ({"seed": 8}, (data(), 4), "seed was 7 and is now 8"),
            ({"accumulate": 2}, (data(), 4), "accumulate was 4 and is now 2"),
            ({}, (data(), 4), "unexpected 'EarlyStopping'"),
        ],
    )
    def test_other_settings(self, folder, options, batches, message):
        learner = make_learner(ag.get_backend("numpy"), folder, **options)
        with pytest.raises(ag.DataError, match=message):
            learner.fit(ag.train.Batches(*batches), 9, resume=True)

    @pytest.mark.parametrize(
        ("change", "rule", "message"),
        [
            ({"b": np.zeros(1, np.float32)}, "AdamW", r"'b' is float32\[1\] in this model"),
            ({"b": np.zeros(3)}, "AdamW", r"'b' is float64\[3\] in this model"),
            ({"c": np.zeros(3, np.float32)}, "AdamW", "missing 'c'"),
            ({}, "SGD", "same kind of rule"),
        ],
    )
    def test_another_model_changes_nothing(self, folder, change, rule, message):
        params, buffers = first_model("numpy")
        arguments = {**params, **change}, getattr(ag.optim, rule)(0.1), buffers, 7, folder
        learner = ag.train.Learner(loss_fn, *arguments, accumulate=4)
        batches, stopping = ag.train.Batches(data(), 4), ag.train.EarlyStopping()
        before = learner.evaluate(batches)
        with pytest.raises(ag.AgnosticError, match=message):
            learner.fit(batches, 9, resume=True, callbacks=[stopping])
        assert (learner.evaluate(batches), stopping.best) == (before, None)

    @pytest.mark.parametrize(
        ("tree", "message"),
        [
            ({"w": np.ones(2)}, "not a checkpoint of a training run"),
            ({"format": "agnostic.train", "version": 4}, "version 4.*Upgrade"),
            ({"format": "agnostic.train", "version": 1}, "lacks part"),
        ],
    )
    def test_other_snapshots(self, tmp_path, tree, message):
        ag.snapshot.Repository(tmp_path).save(1, tree)
        with pytest.raises(ag.SnapshotError, match=message):
            fit(make_learner(ag.get_backend("numpy"), tmp_path), resume=True)

    def test_another_rule_with_the_same_slots(self, tmp_path):
        def train(rule, epochs):
            params, buffers = first_model("numpy")
            learner = ag.train.Learner(loss_fn, params, rule, buffers, directory=tmp_path)
            return learner.fit(ag.train.Batches(data(), 4), epochs, resume=True, renderer="silent")

        train(ag.optim.Adam(0.1), 1)
        with pytest.raises(ag.DataError, match="rule was 'Adam' and is now 'Adamax'"):
            train(ag.optim.Adamax(0.1), 2)
        assert len(train(ag.optim.Adam(0.01), 2).history) == 2

    def test_other_data_of_the_same_shape(self, be, tmp_path):
        def train(backend, arrays, epochs):
            learner = make_learner(ag.get_backend(backend), tmp_path)
            batches = ag.train.Batches(ag.convert(arrays, backend), 4)
            return learner.fit(batches, epochs, resume=True, renderer="silent")

        x, y = data()
        train("numpy", (x, y), 1)
        for other, path in [((x[::-1], y[::-1]), 0), ((x, y + 1), 1), ((x * 1.1, y), 0)]:
            with pytest.raises(ag.DataError, match=rf"other data: the array at '\[{path}\]'"):
                train(be.name, other, 2)
        assert len(train(be.name, (np.nextafter(x, np.inf), y), 2).history) == 2

    def test_data_that_is_repaired_or_rounded_is_the_same(self, tmp_path):
        def train(x, y, epochs):
            learner = ag.train.Learner(
                lambda w, *_: w[0], np.ones(1), ag.optim.SGD(), directory=tmp_path
            )
            batches = ag.train.Batches((x, y), 50)
            return learner.fit(batches, epochs, resume=True, renderer="silent")

        x, y = np.random.default_rng(0).standard_normal((2, 50, 8), np.float32)
        train(np.where(x > 1, np.nan, x), y, 1)
        assert len(train(x, y.astype(ml_dtypes.bfloat16), 2).history) == 2

    def test_the_fingerprint_of_version_1(self, tmp_path):
        x = np.array([1, 0, 5], np.float32)
        learner = ag.train.Learner(
            lambda w, *_: w[0], np.ones(1), ag.optim.SGD(), None, 0, tmp_path
        )
        learner.fit(ag.train.Batches({"x": x}, 3), renderer="silent")
        sums = [(3 * np.sin(9 * k) - 2 * np.sin(4 * k) - np.sin(k)) / 3**0.5 for k in (1, 2, 3, 4)]
        saved = ag.snapshot.Repository(tmp_path).load(1)["fingerprints"]
        assert saved == [{"x": pytest.approx([2, (14 / 3) ** 0.5, *sums])}]

    def test_no_folder(self):
        with pytest.raises(ag.DataError, match="directory="):
            fit(make_learner(ag.get_backend("numpy")), resume=True)

    def test_a_folder_that_cannot_be_made(self, tmp_path):
        (tmp_path / "file").touch()
        with pytest.raises(ag.SnapshotError, match="file"):
            fit(make_learner(ag.get_backend("numpy"), tmp_path / "file" / "run"))


class TestSignals:
    def handlers(self):
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    def test_a_second_ctrl_c_raises_and_handlers_come_back(self):
        def twice(run):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            before = self.handlers()
            with pytest.raises(KeyboardInterrupt):
                fit(make_learner(ag.get_backend("numpy")), At(2, twice))
            assert self.handlers() == before
        finally:
            signal.signal(signal.SIGINT, previous)

    def test_another_thread_trains_without_handlers(self):
        seen, learner = [], make_learner(ag.get_backend("numpy"))
        look = At(2, lambda run: seen.append(self.handlers()))
        thread = threading.Thread(target=fit, args=(learner, look))
        thread.start()
        thread.join()
        assert seen == [self.handlers()]
