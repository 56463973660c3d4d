"""Keeping, removing and finding the steps of a run."""

import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import agnostic as ag
from agnostic.snapshot import Repository, _repository, save
from snapshot.kit import assert_same, edited, flip

NAN, INF = math.nan, math.inf


def filled(folder, steps, **options):
    repository = Repository(folder, **options)
    for step in steps:
        repository.save(step, {"w": np.full(4, step, "float32")})
    return repository


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, list(range(1, 9))),
        ({"keep_last": 3}, [6, 7, 8]),
        ({"keep_every": 3}, [3, 6, 8]),
        ({"keep_best": 2}, [2, 5, 8]),
        ({"keep_best": 1, "mode": "max"}, [3, 8]),
        ({"keep_last": 2, "keep_every": 4, "keep_best": 1}, [2, 4, 7, 8]),
    ],
)
def test_rules_hold_across_restarts(tmp_path, options, kept):
    for step, loss in enumerate([5, 1, 9, None, 1, 4, 3, 2], start=1):
        Repository(tmp_path, **options).save(step, step, None if loss is None else {"loss": loss})
    assert Repository(tmp_path).steps() == kept
    assert len(os.listdir(tmp_path)) == len(kept)


def test_steps_metrics_and_options_of_load(be, tmp_path):
    repository = Repository(tmp_path / "run", metric="accuracy", mode="max")
    assert (repository.steps(), repository.best_step()) == ([], None)
    tree = {"w": be.asarray([1.0]), "n": 1}
    repository.save(np.int64(9), tree, {"accuracy": be.asarray(0.75), "epoch": 2})
    repository.save(10**9, tree, {"accuracy": 0.5}, background=True)
    assert (repository.steps(), repository.best_step()) == ([9, 10**9], 9)
    assert repository.metrics(9) == {"accuracy": 0.75, "epoch": 2.0}
    assert_same(repository.load_latest(backend=be.name), (10**9, tree))
    assert repository.load(9, subtree="n") == 1
    repository.save(9, tree, {"accuracy": 0.25})
    assert repository.best_step() == 10**9


def weights(value, dtype="float32"):
    return np.array([1, value], dtype)


MASK = np.array([0, -INF], "float32")
DIVERGENCES = {
    "metric": lambda bad: (weights(0), {"loss": NAN if bad else 1.0}),
    "infinite metric": lambda bad: (weights(0), {"loss": -INF if bad else 1.0}),
    "tensor": lambda bad: (weights(NAN if bad else 0), None),
    "half precision": lambda bad: (weights(INF if bad else 0, "float16"), None),
    "tensor with a fine metric": lambda bad: (weights(NAN if bad else 0), {"loss": 1.0 - bad}),
    "scalar": lambda bad: ({"loss": NAN if bad else 1.0, "best": INF}, None),
    "beside a mask": lambda bad: ([MASK, weights(-INF if bad else 0)], None),
    "beside a placeholder": lambda bad: ([NAN, np.array(INF), weights(NAN if bad else 0)], None),
    "as inf goes": lambda bad: (
        {"best": 1.0 if bad else INF, "w": weights(INF if bad else 0)},
        None,
    ),
}


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_saves_after_a_divergence_do_not_push_out_good_steps(tmp_path, kind):
    repository = Repository(tmp_path, keep_last=2)
    for step in range(1, 11):
        repository.save(step, *DIVERGENCES[kind](step > 4), background=step % 2 == 0)
    assert repository.steps() == [3, 4, 9, 10]
    assert repository.load_latest()[0] == 10
    assert repository.load_latest(finite=True)[0] == 4
    for step in (11, 12):
        repository.save(step, *DIVERGENCES[kind](False))
    assert repository.steps() == ([9, 10, 11, 12] if kind == "as inf goes" else [11, 12])


def test_divergence_is_seen_on_every_backend(be, tmp_path):
    repository = Repository(tmp_path, keep_last=1)
    for step, value in enumerate([0, 0, NAN, NAN]):
        repository.save(step, be.asarray(weights(value), "bfloat16"))
    assert repository.steps() == [1, 3]


def test_a_diverged_step_is_not_the_best(tmp_path):
    repository = Repository(tmp_path, keep_best=1)
    for step, (value, loss) in enumerate([(0, 1.0), (0, 2.0), (NAN, 0.0), (NAN, NAN)]):
        repository.save(step, weights(value), {"loss": loss})
    assert 0 in repository.steps()
    assert repository.best_step() == 0


def test_a_growing_history_of_nan_does_not_fill_the_disk(tmp_path):
    repository = Repository(tmp_path, keep_last=2)
    for step in range(1, 9):
        repository.save(step, {"history": [{"loss": NAN, "val": np.float32(NAN)}] * step})
    assert repository.steps() == [7, 8]


def test_only_its_own_files_are_removed(tmp_path):
    repository = filled(tmp_path, [4], keep_last=1)
    save(repository.path(1), "saved by hand")
    repository.path(2).write_text("not a snapshot")
    shutil.copy(repository.path(4), repository.path(3))
    shutil.copy(repository.path(4), tmp_path / "best.safetensors")
    repository.save(5, 0)
    assert repository.steps() == [1, 2, 3, 5]
    assert (tmp_path / "best.safetensors").exists()


def test_later_steps_neither_push_out_a_new_one_nor_are_removed(tmp_path):
    assert filled(tmp_path, [100, 101, 1, 2, 3], keep_last=2).steps() == [2, 3, 100, 101]


@pytest.mark.parametrize("reopen", [False, True])
def test_a_run_that_is_wound_back_goes_on_from_there(tmp_path, reopen):
    repository = filled(tmp_path, [3, 6, 9], keep_last=3)
    for step, kept in [
        (5, [3, 5, 6, 9]),
        (4, [3, 4, 5, 6, 9]),
        (7, [4, 5, 7, 9]),
        (10, [4, 7, 10]),
    ]:
        repository = Repository(tmp_path, keep_last=3) if reopen else repository
        repository.save(step, "again", background=True)
        assert repository.steps() == kept
        for finite in (False, True):
            assert Repository(tmp_path).load_latest(finite=finite) == (step, "again")


def test_a_writer_that_lags_behind_another_winds_nothing_back(tmp_path):
    slow = Repository(tmp_path)
    filled(tmp_path, [1, 9])
    slow.save(2, 0)
    assert Repository(tmp_path).load_latest()[0] == 9
    slow.save(3, slow.load(1))
    assert Repository(tmp_path).load_latest()[0] == 3


def test_a_save_keeps_its_step_when_another_writer_winds_back_meanwhile(tmp_path, monkeypatch):
    repository, write = filled(tmp_path, [100], keep_last=1), _repository.write_file

    def overtaken(*arguments):
        monkeypatch.undo()
        Repository(tmp_path).save(5, "back")
        write(*arguments)

    monkeypatch.setattr(_repository, "write_file", overtaken)
    repository.save(101, "on")
    assert repository.steps() == [5, 101]


def test_winding_back_to_nan_is_divergence_but_to_a_best_loss_of_inf_is_not(tmp_path):
    repository = Repository(tmp_path)
    repository.save(100, {"w": np.ones(2), "best": 0.5})
    repository.save(1, {"w": np.full(2, NAN), "best": INF})
    assert repository.load_latest(finite=True)[0] == 100
    repository.save(1, {"w": np.ones(2), "best": INF})
    assert repository.load_latest(finite=True)[0] == 1


def test_load_latest_falls_back_past_damage_and_says_so(tmp_path):
    repository = filled(tmp_path, [1, 2, 3, 4, 5])
    flip(repository.path(2), -1)
    flip(repository.path(3), 100)
    repository.path(4).write_bytes(b"")
    safetensors.numpy.save_file({"w": np.ones(4, "float32")}, repository.path(5))
    repository.path(6).symlink_to("nowhere")
    with pytest.warns(RuntimeWarning, match="damaged, so step 1 was loaded") as caught:
        step, tree = repository.load_latest()
    assert (step, tree["w"].tolist()) == (1, [1] * 4)
    assert [str(warning.message)[:6] for warning in caught] == [
        f"Step {n}" for n in range(6, 1, -1)
    ]
    flip(repository.path(1), -1)
    with pytest.raises(ag.SnapshotError, match=r"No step in .* is intact"):
        repository.load_latest()


def test_load_latest_does_not_fall_back_past_an_intact_step(tmp_path):
    repository = filled(tmp_path, [1, 2])
    repository.save(3, {"other": 1})
    with pytest.raises(ag.SnapshotError, match="missing 'w'"):
        repository.load_latest(like={"w": None})
    path = repository.path(3)
    path.write_bytes(edited(path.read_bytes(), b'version":"1', b'version":"3'))
    with pytest.raises(ag.SnapshotError, match="Upgrade"):
        repository.load_latest()


def test_load_latest_follows_a_writer_that_replaces_the_step(tmp_path, monkeypatch):
    repository, real = filled(tmp_path, [1]), _repository._load

    def overtaken(path, restorer):
        monkeypatch.undo()
        filled(tmp_path, [2], keep_last=1)
        return real(path, restorer)

    monkeypatch.setattr(_repository, "_load", overtaken)
    assert repository.load_latest()[0] == 2


def test_two_writers_and_a_reader_share_a_folder(tmp_path):
    code = """
import sys, numpy as np, agnostic as ag
repository, me = ag.snapshot.Repository(sys.argv[1], keep_last=2), int(sys.argv[2])
print(flush=True)
sys.stdin.read()
for step in range(1, 61):
    repository.save(step, [np.full(20_000, step), np.full(9, me), np.full(20_000, me)])
"""
    repository = Repository(tmp_path)
    repository.save(0, [np.zeros(1)] * 3)
    command = [sys.executable, "-W", "error", "-c", code, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([*command, "1"], **pipes) as a,
        subprocess.Popen([*command, "2"], **pipes) as b,
    ):
        for act in (lambda writer: writer.stdout.readline(), lambda writer: writer.stdin.close()):
            act(a), act(b)
        latest = 0
        while a.poll() is None or b.poll() is None:
            step, (steps, first, second) = repository.load_latest()
            assert step >= latest
            assert (steps == step).all() and (second == first[0]).all()
            latest = step
    assert (a.returncode, b.returncode) == (0, 0)
    assert sorted(os.listdir(tmp_path)) == [repository.path(step).name for step in (59, 60)]


def test_a_misspelt_metric_is_pointed_out_and_the_step_saved(tmp_path):
    repository = Repository(tmp_path, keep_best=1)
    with pytest.warns(RuntimeWarning, match="by 'loss'.*has 'val_loss'"):
        repository.save(1, 0, {"val_loss": 1.0})
    assert repository.steps() == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: Repository(folder, keep_last=0), "keep_last must be a positive"),
        (lambda folder: Repository(folder, keep_every=2.5), "keep_every"),
        (lambda folder: Repository(folder, keep_best="loss"), "keep_best"),
        (lambda folder: Repository(folder, mode="low"), "'min' or 'max'"),
        (lambda folder: Repository(folder).save(-1, 0), "at least 0"),
        (lambda folder: Repository(folder).save({"w": 1}, 3), "must be an integer"),
        (lambda folder: Repository(folder).save(1, 0, 0.5), "a dict of numbers"),
        (lambda folder: Repository(folder).save(1, 0, {"loss": np.ones(2)}), "one real number"),
        (lambda folder: Repository(folder).load_latest(), "has no steps"),
        (lambda folder: filled(folder, [1, 2]).load(3), "no step 3. Its latest steps: 1, 2"),
    ],
)
def test_bad_input(tmp_path, call, message):
    with pytest.raises(ag.SnapshotError, match=message):
        call(tmp_path)
