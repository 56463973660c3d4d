"""A save does not go through the steps that stay, and still sees what others did to them."""

import copy
import errno
import fcntl
import math
import os
import pickle
import random
import sys

import numpy as np
import pytest

import agnostic as ag
from agnostic.snapshot import Repository
from agnostic.snapshot._atomic import FolderLock
from snapshot.kit import flip

RULES = {
    "none": lambda n: {},
    "last": lambda n: {"keep_last": n},
    "best": lambda n: {"keep_best": n},
    "every": lambda n: {"keep_every": 1},
    "all": lambda n: {"keep_last": n // 2, "keep_best": n, "keep_every": 7},
}


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def filled(folder, count, **rules):
    repository = Repository(folder, **rules)
    for step in range(1, count + 1):
        repository.save(step, step, {"loss": math.sin(step)})
    return repository


@pytest.mark.parametrize("rule", RULES)
def test_the_calls_of_a_save_do_not_grow_with_the_steps(tmp_path, quick, rule):
    def calls(kept):
        repository, events = filled(tmp_path / str(kept), kept, **RULES[rule](kept)), []
        sys.setprofile(lambda *event: events.append(None))
        try:
            for step in range(kept + 1, kept + 41):
                repository.save(step, step, {"loss": math.sin(step)})
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(400) < 1.3 * calls(20)


def survivors(files, saved, keep_last, keep_every, keep_best):
    """The manual's rules, by comparing every step with every other."""

    def leaders(ranked, count):
        return {
            step
            for at, step in enumerate(ranked)
            if sum((files[x]["bad"] <= files[step]["bad"]).all() for x in ranked[:at]) < count
        }

    steps = [step for step in files if step <= saved]
    kept = leaders(sorted(steps, key=lambda x: (files[x]["rewinds"], x))[::-1], keep_last or 1)
    scored = [step for step in steps if math.isfinite(files[step]["loss"])]
    kept |= leaders(sorted(scored, key=lambda x: (files[x]["loss"], x)), keep_best or 0)
    kept |= {step for step in steps if keep_every and step % keep_every == 0}
    return {step: x for step, x in files.items() if step in kept or step >= saved}


@pytest.mark.parametrize("rules", [(20, None, None), (None, 2, 3), (3, 9, 20), (None, None, 25)])
def test_random_saves_rewinds_and_deletions_follow_the_rules(tmp_path, quick, rules):
    chance, (last, every, best) = random.Random(0), rules
    repository, files, step = Repository(tmp_path, last, keep_every=every, keep_best=best), {}, 9
    for _ in range(150):
        step = max(step + chance.choices([1, 2, 0, -7], [20, 4, 4, 1])[0], 0)
        if files and chance.random() < 0.05:
            repository.path(gone := chance.choice(list(files))).unlink()
            del files[gone]
            os.utime(tmp_path, (step, len(files)))  # whatever the resolution of timestamps
        loss = chance.choice([math.nan, *range(9)])
        value = chance.choice([math.nan, math.inf, *range(9)])
        repository.save(step, np.full(2, value, "float32"), {"loss": loss})
        rewinds = max([x["rewinds"] for x in files.values()], default=0)
        rewinds += any(at > step and x["rewinds"] == rewinds for at, x in files.items())
        bad = np.array([math.isnan(loss), math.isnan(value), math.isinf(value)])
        files[step] = {"loss": loss, "bad": bad, "rewinds": rewinds}
        files = survivors(files, step, *rules)
        assert repository.steps() == sorted(files)


def test_steps_that_are_damaged_in_place_neither_go_nor_push_out(tmp_path, quick):
    repository = filled(tmp_path, 200, keep_last=200)
    for step in (1, 200):
        flip(repository.path(step), 100)
        os.utime(repository.path(step), (0, 0))
    repository.save(201, 0)
    repository.save(202, 0)
    assert repository.steps() == list(range(1, 203))


def test_another_writers_rewind_and_leftover_are_seen(tmp_path, quick):
    repository = filled(tmp_path, 100)
    Repository(tmp_path).save(5, "back")
    (leftover := tmp_path / ".agnostic-0123456789abcdef.tmp").touch()
    repository.save(6, "on")
    assert Repository(tmp_path).load_latest() == (6, "on")
    assert not leftover.exists()


def test_a_repository_can_be_sent_to_another_process(tmp_path):
    repository = filled(tmp_path, 2, keep_last=2)
    copy.deepcopy(repository).save(3, 3)
    pickle.loads(pickle.dumps(repository)).save(4, 4)
    assert repository.steps() == [3, 4]


@pytest.mark.parametrize(("fault", "plain"), [(0, 0), (errno.ENOTSUP, 2), (errno.EIO, None)])
def test_the_drive_is_flushed_where_fsync_does_not(tmp_path, monkeypatch, fault, plain):
    """As on macOS, where some file systems refuse the request."""
    full, synced = [], []

    def control(descriptor, command):
        os.fstat(descriptor)
        full.append(command)
        if fault:
            raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", synced.append)
    if plain is None:
        with pytest.raises(ag.SnapshotError, match="Input/output"):
            ag.snapshot.save(tmp_path / "file", 1)
    else:
        ag.snapshot.save(tmp_path / "file", 1)
        assert (full, len(synced)) == ([51, 51], plain)


def test_locks_work_as_on_nfs(tmp_path, monkeypatch):
    """There an exclusive lock needs a file open for writing, and a shared one for reading."""
    real = fcntl.flock

    def flock(file, operation):
        useless = os.O_RDONLY if operation & fcntl.LOCK_EX else os.O_WRONLY
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == useless:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    lock = FolderLock(tmp_path)
    with pytest.raises(BlockingIOError):
        FolderLock(tmp_path)
    lock.release()
    (tmp_path / ".agnostic-0123456789abcdef.tmp").touch()
    ag.snapshot.save(tmp_path / "file", 1)
    assert os.listdir(tmp_path) == ["file"]


def test_a_file_system_without_locks_is_pointed_out(tmp_path, monkeypatch):
    def flock(file, operation):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(RuntimeWarning, match="cannot be locked"):
        FolderLock(tmp_path).release()
