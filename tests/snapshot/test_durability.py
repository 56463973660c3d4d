"""Saves that are killed, fail, overlap or run in the background."""

import errno
import gc
import os
import re
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic import snapshot as sn
from agnostic.snapshot._atomic import atomic_write
from snapshot.kit import run_python

KILLS = int(os.environ.get("AGNOSTIC_TEST_KILLS", "60"))


def kill_server(folder, *args):
    """The numbers of kills, of those that interrupted a write, and of steps saved."""
    script = Path(__file__).with_name("kill_server.py")
    done = subprocess.run([sys.executable, script, folder, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    return map(int, re.findall(r"\d+", done.stdout))


def test_kills_at_random_moments_never_lose_the_last_finished_step(tmp_path):
    kills, mid_write, _ = kill_server(tmp_path, "random", str(KILLS))
    assert kills == KILLS
    assert mid_write > 0


def test_a_kill_between_any_two_writes_leaves_a_whole_step(tmp_path):
    kills, mid_write, _ = kill_server(tmp_path, "each")
    assert kills > mid_write > 10


def test_data_is_synced_before_the_rename_and_that_before_old_steps_go(tmp_path, monkeypatch):
    repository = sn.Repository(tmp_path, keep_last=1)
    repository.save(1, np.ones(3))
    events = []

    def record(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a: (events.append(describe(*a)), real(*a)))

    def synced(descriptor):
        status = os.fstat(descriptor)
        return "sync folder" if stat.S_ISDIR(status.st_mode) else f"sync {status.st_size} bytes"

    record("fsync", synced)
    record("replace", lambda *paths: "rename")
    record("unlink", lambda path: "remove")
    repository.save(2, np.ones(3))
    size = repository.path(2).stat().st_size
    assert events == [f"sync {size} bytes", "rename", "sync folder", "remove"]


def test_a_live_writer_keeps_its_file_while_leftovers_go(tmp_path):
    (tmp_path / ".agnostic-0123456789abcdef.tmp").write_text("left by a killed save")
    (tmp_path / "notes.tmp").write_text("the user's")
    with atomic_write(tmp_path / "table.csv", "w") as file:
        file.write("é\r\n")
        sn.save(tmp_path / "here", 1)
        run_python("import sys, agnostic; agnostic.snapshot.save(sys.argv[1], 1)", tmp_path / "far")
        assert not (tmp_path / "table.csv").exists()
    assert (tmp_path / "table.csv").read_bytes() == "é\r\n".encode()
    assert sorted(os.listdir(tmp_path)) == ["far", "here", "notes.tmp", "table.csv"]


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_folders_links_permissions_and_long_names(tmp_path):
    target = tmp_path / "new" / "folders" / ("n" * 255)
    sn.save(target, 1)
    target.chmod(0o600)
    (tmp_path / "link").symlink_to(target)
    sn.save(tmp_path / "link", 2)
    assert (tmp_path / "link").is_symlink()
    assert (sn.load(target), stat.S_IMODE(target.stat().st_mode)) == (2, 0o600)


def test_paths_that_are_no_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path, "is a folder"),
        (tmp_path / "pipe", "not a regular file"),
        (tmp_path / "pipe" / "below", "Not a directory"),
        ({"w": 1}, "a path as first argument"),
        ("", "no file can have the name"),
    ]:
        with pytest.raises(ag.SnapshotError, match=message):
            sn.save(path, 1)
        with pytest.raises(ag.SnapshotError, match=message):
            sn.load(path)
    with pytest.raises(ag.SnapshotError, match="absent: No such file"):
        sn.load(tmp_path / "absent")


@pytest.fixture
def fill_disk(monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return lambda: monkeypatch.setattr(os, "fsync", no_space)


def test_a_full_disk_loses_nothing(tmp_path, fill_disk):
    repository = sn.Repository(tmp_path, keep_last=1)
    repository.save(1, "good")
    fill_disk()
    with pytest.raises(ag.SnapshotError, match=r"No space left on device\. Free") as caught:
        repository.save(2, "lost")
    assert caught.value.__cause__.errno == errno.ENOSPC
    assert repository.load_latest() == (1, "good")
    assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize("enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(tmp_path, enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        sn.save(tmp_path / "file", 1)
        with pytest.raises(ag.SnapshotError):
            sn.load(tmp_path / "file", subtree="absent")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_real_write_failures_lose_nothing():
    code = """
import os, resource, tempfile, numpy as np, agnostic as ag
save, load = ag.snapshot.save, ag.snapshot.load
with tempfile.TemporaryDirectory() as folder:
    def attempt():
        try:
            save(folder + "/file", np.zeros(100_000))
        except ag.SnapshotError as error:
            print(error, os.listdir(folder), load(folder + "/file"))
    os.umask(0o022)
    save(folder + "/file", "good")
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    attempt()
    os.chmod(folder, 0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    attempt()
    os.seteuid(user)
"""
    too_large, read_only = run_python(code).splitlines()
    assert too_large.endswith("File too large. ['file'] good")
    assert re.search(r"Permission denied\. Check .* \['file'\] good", read_only)


@pytest.fixture
def gate(monkeypatch):
    """Holds background saves back until it is set."""
    event, listdir = threading.Event(), os.listdir

    def held(folder):
        if threading.current_thread() is not threading.main_thread():
            event.wait()
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", held)
    yield event
    event.set()


def test_a_background_save_is_safe_against_the_next_step(be, tmp_path, gate):
    w = be.asarray(np.ones(1000, "float32"))
    tree = {"w": w, "history": [1]}
    pending = sn.save(tmp_path / "file", tree, background=True)
    if be.name == "jax":
        w.delete()  # as a step does to a donated array
    else:
        w += 1
    tree["history"].append(2)
    assert not pending.done()
    with pytest.raises(TimeoutError):
        pending.wait(0.001)
    gate.set()
    pending.wait()
    loaded = sn.load(pending.path)
    assert (set(loaded["w"].tolist()), loaded["history"]) == ({1.0}, [1])


def test_saves_and_loads_of_one_path_keep_their_order(tmp_path, gate):
    sn.save(tmp_path / "file", "first", background=True)
    threading.Timer(0.05, gate.set).start()
    sn.save(tmp_path / "file", "second")
    assert gate.is_set()
    sn.save(tmp_path / "file", "third", background=True)
    assert sn.load(tmp_path / "file") == "third"


def test_a_background_error_is_raised_by_wait_or_by_the_next_save(tmp_path, fill_disk):
    fill_disk()
    with pytest.raises(ag.SnapshotError, match="No space"):
        sn.save(tmp_path / "file", 1, background=True).wait()
    repository = sn.Repository(tmp_path)
    repository.save(1, 1, background=True)
    with pytest.raises(ag.SnapshotError, match=r"step-00000001.*No space"):
        repository.save(2, 2, background=True)
    repository.wait()


def test_exit_waits_for_saves_and_reports_those_that_nobody_waited_for(tmp_path):
    code = """
import sys, numpy as np, agnostic as ag
ag.snapshot.save(sys.argv[1], 1, background=True)
kept = ag.snapshot.save(sys.argv[1] + "/..", 1, background=True)
ag.snapshot.save(sys.argv[1] + "/file", np.ones(2_000_000), background=True)
"""
    assert run_python(code, tmp_path).count("RuntimeWarning: A background save failed") == 2
    assert sn.load(tmp_path / "file").sum() == 2_000_000
