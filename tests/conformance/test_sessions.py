"""Work that is shared among processes."""

import json
import multiprocessing

import pytest

from agnostic_conformance import _sessions
from agnostic_conformance._cli import main
from support import BACKENDS

ADAPTERS = """
import os, time
import agnostic as ag

def crashing():
    backend = ag.get_backend("numpy")
    backend.trace = lambda fn, arrays: os._exit(9)
    return backend

def wrong():
    backend = ag.get_backend("numpy")
    backend.xp.cos = backend.xp.sin
    return backend

def stillborn():
    os._exit(7)

def absent():
    raise ag.BackendError("There is no such chip.")

def exclusive():
    os.mkdir(__file__ + ".lock")
    return ag.get_backend("numpy")

def endless():
    time.sleep(3600)
"""


@pytest.fixture
def adapters(tmp_path, monkeypatch):
    """Installs the adapters above, and makes those named the only ones beside NumPy."""

    def install(*names):
        (tmp_path / "odd_adapters.py").write_text(ADAPTERS)
        (about := tmp_path / "odd_adapters-1.dist-info").mkdir()
        (about / "METADATA").write_text("Name: odd-adapters\nVersion: 1\n")
        lines = ["[agnostic.backends]", *(f"{name} = odd_adapters:{name}" for name in names)]
        (about / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr("agnostic_conformance._cli.known_backends", lambda: ["numpy", *names])

    monkeypatch.setenv("AGNOSTIC_NUM_THREADS", "2")
    return install


def test_a_backend_s_fault_or_crash_is_its_own(adapters, tmp_path, capsys):
    adapters("wrong", "crashing", "stillborn", "absent")
    assert main(["--case", "namespace/unary", "--json", str(tmp_path / "a.json")]) == 1
    reports = json.loads((tmp_path / "a.json").read_text())["backends"]
    assert [(x["name"], x["status"], [run["status"] for run in x["runs"]]) for x in reports] == [
        ("numpy", "passed", ["passed"] * 4),
        ("wrong", "failed", ["failed"] * 4),
        ("crashing", "failed", ["passed", "failed", "skipped", "skipped"]),
        ("stillborn", "not run", []),
        ("absent", "not run", []),
    ]
    out = capsys.readouterr().out
    assert "step 1, 'cos' at [0, 0]: expected" in out
    assert "crashing (float32, compiled)\n  The process ended with status 9.\n  Replay:" in out
    assert "stillborn backend's process ended with status 7 while loading" in out
    assert "absent was not run: There is no such chip." in out


def test_a_named_backend_that_cannot_run_ends_the_others(adapters, capsys):
    adapters("absent", "endless")
    assert main(["--backend", "endless", "--backend", "absent"]) == 2
    assert capsys.readouterr() == ("", "agnostic-conformance: There is no such chip.\n")
    assert not multiprocessing.active_children()


def test_each_dtype_of_a_long_session_has_a_process(adapters, tmp_path, monkeypatch):
    adapters("crashing")
    monkeypatch.setattr(_sessions, "MANY_RUNS", 4)
    options = ["--case", "namespace/unary", "--json", str(tmp_path / "a.json")]
    assert main(["--backend", "crashing", *options]) == 1
    (report,) = json.loads((tmp_path / "a.json").read_text())["backends"]
    assert [(run["dtype"], run["status"]) for run in report["runs"]] == [
        ("float32", "passed"),
        ("float32", "failed"),
        ("float64", "passed"),
        ("float64", "failed"),
    ]


def test_a_backend_that_loads_in_only_one_of_its_processes_fails(adapters, monkeypatch, capsys):
    adapters("exclusive")
    monkeypatch.setattr("agnostic_conformance._cli.known_backends", lambda: ["exclusive"])
    monkeypatch.setattr(_sessions, "MANY_RUNS", 4)
    assert main(["--case", "namespace/unary"]) == 1
    out = capsys.readouterr().out
    assert "2/4, 2 failed" in out
    assert "fails to load (FileExistsError" in out


def test_with_one_thread_all_backends_run_in_this_process(monkeypatch):
    monkeypatch.setenv("AGNOSTIC_NUM_THREADS", "1")
    monkeypatch.setattr("multiprocessing.context.SpawnProcess.start", None)
    assert main([*(f"--backend={name}" for name in BACKENDS[:2]), "--case=namespace/unary"]) == 0
