"""`--overwrite` loses neither run, wherever it fails."""

import errno
import itertools
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import agnostic as ag
from agnostic.snapshot._atomic import FolderLock
from cli.kit import RESULTS, SMALL, contents, planted

OLD = ("fit", "counts.csv", "--out", "run", *SMALL, "--hidden", "4", "--no-compile")
NEW = (*OLD, "--overwrite", "--topics", "2", "--epochs", "1")
RESUME = ("fit", "--resume", "--out", "run", "--quiet", "--no-compile")


def visible():
    return {name: x for name, x in contents(Path("run")).items() if not name.startswith(".")}


def topics_in_run():
    return len(ag.vae.TopicModel.load("run/model.safetensors").components_)


def fail_at(patch, names, doomed, error):
    """From the call with that number on, the functions of `os` with these `names` raise."""
    calls = itertools.count()

    def failing(real, *arguments, **options):
        if next(calls) >= doomed:
            raise error
        return real(*arguments, **options)

    for name in names:
        patch.setattr(os, name, partial(failing, getattr(os, name)))


def test_a_disk_that_fills_at_any_write_leaves_the_old_run(agnostic, topics, monkeypatch):
    topics(*OLD)
    shutil.copytree("run", "old")
    before, resumable = visible(), 0
    for doomed in itertools.count():
        with monkeypatch.context() as patch:
            fail_at(patch, ["replace"], doomed, OSError(errno.ENOSPC, "No space left on device"))
            status, _, err = agnostic("topics", *NEW)
        if status == 0:
            break
        assert (status, "No space" in err) == (2, True)
        assert visible() == before
        resumable += len(contents(Path("run"))) > len(before)
    assert (doomed, resumable) == (2 + len(RESULTS), len(RESULTS))
    assert topics_in_run() == 2
    assert sorted(os.listdir("run")) == sorted(os.listdir("old"))


def test_a_replacement_that_failed_is_resumed(agnostic, topics, monkeypatch):
    topics(*OLD)
    with monkeypatch.context() as patch:
        fail_at(patch, ["replace"], 2, OSError(errno.EIO, "Input/output error"))
        assert agnostic("topics", *NEW).status == 2
    assert agnostic("topics", *NEW, "--anchor", "0=zz").status == 2
    assert topics_in_run() == 3
    assert "started to replace" in topics(*RESUME).err
    assert topics_in_run() == 2
    assert visible() == contents(Path("run"))


@pytest.mark.parametrize("doomed", [1, 2, 4, 8])
def test_a_swap_that_is_cut_short_is_completed(agnostic, topics, monkeypatch, doomed):
    topics(*OLD)
    with monkeypatch.context() as patch:
        fail_at(patch, ["rename", "rmdir"], doomed, OSError(errno.EIO, "Input/output error"))
        assert agnostic("topics", *NEW).status == 2
    assert "starts again" not in topics(*RESUME).err
    assert topics_in_run() == 2
    assert visible() == contents(Path("run"))


def test_checkpoints_that_a_program_is_training_in_are_left_alone(topics, refused):
    topics(*OLD)
    before, lock = visible(), FolderLock(Path("run/checkpoints"))
    try:
        assert "Another fit is running" in refused(*NEW)
        assert "Another run is training" in refused(*RESUME)
        with pytest.raises(ag.SnapshotError, match="Another run is training"):
            ag.vae.TopicModel(2, epochs=1).fit(planted(), directory="run/checkpoints")
    finally:
        lock.release()
    assert visible() == before
