"""A long history makes no epoch dearer, and comes back whole."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic.snapshot import Repository

FIXTURE = Path(__file__).parents[1] / "fixtures" / "learner-v2"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def learner(folder, rate=0.01, size=2):
    """Its many metrics make the history long in few epochs."""

    def loss(w, batch, ctx):
        value = ag.array_namespace(w).mean((batch[0, 0] - w) ** 2)
        return value, ag.train.Aux(metrics={f"metric_number_{n}": value for n in range(10)})

    return ag.train.Learner(loss, np.zeros(size), ag.optim.SGD(rate), directory=folder)


def fit(learner, epochs, *callbacks, **options):
    data = [np.ones((1, 1))]
    return learner.fit(data, epochs, callbacks=callbacks, renderer="silent", **options).history


def lines(folder):
    return list(map(json.loads, (folder / "history.jsonl").read_text().splitlines()))


class Each(ag.train.Callback):
    def __init__(self, action):
        self.on_epoch = action


def test_calls_and_bytes_do_not_grow(tmp_path):
    made, seen, events = learner(Repository(tmp_path)), {}, []

    def measure(run):
        seen[run.epoch] = len(events)

    sys.setprofile(lambda *event: events.append(None))
    try:
        fit(made, 120, Each(measure))
    finally:
        sys.setprofile(None)
    assert seen[120] - seen[90] < 1.05 * (seen[60] - seen[30])
    sizes = [Repository(tmp_path).path(step).stat().st_size for step in range(1, 121)]
    assert max(sizes[90:]) < 1.05 * max(sizes[30:60])
    assert (tmp_path / "history.blocks").stat().st_size < 1.1 * len(json.dumps(lines(tmp_path)))


def test_a_second_fit_rewrites_the_lines_only_if_they_were_touched(tmp_path):
    made, path = learner(tmp_path), tmp_path / "history.jsonl"
    fit(made, 2)
    os.link(path, tmp_path / "same")
    assert fit(made, 4) == lines(tmp_path)
    assert path.samefile(tmp_path / "same")
    path.write_text("edited\n")
    assert fit(made, 5) == lines(tmp_path)


def test_kills_rewinds_and_copies(tmp_path):
    run, back = tmp_path / "run", tmp_path / "back"
    expected = fit(learner(Repository(run)), 50)
    shutil.copytree(run, back)
    for step in range(31, 51):
        Repository(back).path(step).unlink()
    (back / "history.jsonl").unlink()
    with (back / "history.blocks").open("ab") as file:
        file.write(b'{"before": [12, ')  # a write that a kill cut short
    other = fit(learner(back, rate=0.3), 45, resume=True)
    assert other[:30] == expected[:30] and other[31] != expected[31]
    assert fit(learner(back), 0, resume=True) == other == lines(back)
    shutil.copy(Repository(run).path(50), back)
    assert fit(learner(back), 0, resume=True) == expected == lines(back)


def test_a_folder_that_is_deleted_between_fits_gets_the_whole_history(tmp_path):
    made = learner(tmp_path / "run")
    fit(made, 30)
    shutil.rmtree(tmp_path / "run")
    expected = fit(made, 31)
    (tmp_path / "run" / "history.jsonl").unlink()
    assert fit(learner(tmp_path / "run"), 0, resume=True) == expected


@pytest.mark.parametrize(("epochs", "size"), [(10, 2), (30, 150_000)])
def test_a_history_that_is_small_beside_the_model_is_in_the_checkpoint(tmp_path, epochs, size):
    expected = fit(learner(tmp_path, size=size), epochs)
    saved = Repository(tmp_path).load(epochs)
    assert (saved["version"], json.loads(saved["history"])) == (1, expected)


@pytest.mark.parametrize("beside", [None, "history.jsonl", "another run"])
def test_a_checkpoint_that_is_copied_alone(tmp_path, beside):
    expected, alone = fit(learner(tmp_path / "run"), 30), tmp_path / "alone"
    alone.mkdir()
    if beside == "another run":
        fit(learner(alone, rate=0.02), 30)
    shutil.copy(Repository(tmp_path / "run").path(30), alone)
    if beside == "history.jsonl":
        shutil.copy(tmp_path / "run" / beside, alone)
        assert fit(learner(alone), 0, resume=True) == expected
    else:
        with pytest.warns(
            RuntimeWarning, match=r"lack the records before step \d\d.*history\.blocks"
        ):
            found = fit(learner(alone), 0, resume=True)
        assert found == expected[-len(found) :]


def test_a_checkpoint_of_version_2_still_resumes(tmp_path):
    """The fixture was written once. Never make it anew."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    assert Repository(tmp_path).load(30)["version"] == 2
    losses = [record["loss"] for record in fit(learner(tmp_path), 33, resume=True)]
    assert losses == pytest.approx([0.99 ** (2 * epoch) for epoch in range(33)], rel=1e-12)
