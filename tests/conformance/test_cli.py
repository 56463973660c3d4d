import json
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from signal import SIGTERM, raise_signal

import pytest

import agnostic as ag
from agnostic.backend import _registry
from agnostic.vae import _trainers
from agnostic_conformance import _cli, _compare
from agnostic_conformance._cli import main
from agnostic_conformance._runner import select

NUMPY = ag.get_backend("numpy")
ONLY_NUMPY = ["--backend", "numpy"]
RANDOM_RUNS = len(select(["random"]))
HOSTILE = "<script>alert(1)</script>\x1b[2J"


@pytest.fixture
def without_frameworks(monkeypatch):
    """Only NumPy and CuPy are known, and CuPy cannot run."""

    def load(name):
        raise ag.BackendError("There is no GPU.")

    monkeypatch.setattr(_cli, "known_backends", lambda: ["numpy", "cupy"])
    monkeypatch.setattr(_registry, "_load", load)
    monkeypatch.delitem(_registry._loaded, "cupy", raising=False)
    monkeypatch.setitem(sys.modules, "cupy", None)


def rows(text):
    return {words[0]: " ".join(words[1:]) for x in text.splitlines() if (words := x.split("  "))}


def test_with_no_backend_named_it_runs_what_can_run(without_frameworks, capsys, tmp_path):
    assert main(["--case", "random", "--json", str(tmp_path / "a.json")]) == 0
    out = capsys.readouterr().out
    table = {name: row.split() for name, row in rows(out).items()}
    assert table["random"] == [f"{RANDOM_RUNS}/{RANDOM_RUNS}", "not", "run"]
    assert table["cupy"][2:4] == ["not", "run"]
    assert "cupy was not run: There is no GPU." in out
    numpy, cupy = json.loads((tmp_path / "a.json").read_text())["backends"]
    assert (numpy["status"], len(numpy["runs"])) == ("passed", RANDOM_RUNS)
    assert (cupy["status"], cupy["reason"], cupy["runs"]) == ("not run", "There is no GPU.", [])


def test_a_missing_backend_that_was_named_fails(without_frameworks, capsys):
    assert main([*ONLY_NUMPY, "--backend", "cupy"]) == 2
    assert capsys.readouterr() == ("", "agnostic-conformance: There is no GPU.\n")


def test_a_device_that_no_backend_has_fails(without_frameworks, capsys):
    assert main(["--device", "gpu:7"]) == 2
    assert "No backend can run. The numpy backend has no device 'gpu:7'" in capsys.readouterr().err


def test_a_failure_says_where_and_can_be_replayed(monkeypatch, capsys, tmp_path):
    real = ag.optim.schedules.Step._at
    monkeypatch.setattr(ag.optim.schedules.Step, "_at", lambda s, xp, t, x: real(s, xp, 0 * t, x))
    file = tmp_path / "a.json"
    assert main([*ONLY_NUMPY, "--case", "rules/SGD-t*", "--mode=eager", f"--json={file}"]) == 1
    title, where, replay = capsys.readouterr().out.splitlines()[:3]
    (run, _) = json.loads(file.read_text())["backends"][0]["runs"]
    difference = run["difference"]
    assert title == "FAILED rules/SGD-torch on numpy (float32, eager)"
    assert where.startswith(f"  step 5, 'params.w' at [0, 0]: expected {difference['expected']} ±")
    assert where.endswith(f"found {difference['found']}")
    assert replay == f"  Replay: {run['replay']}"

    assert main(shlex.split(run["replay"])[1:]) == 1
    again = capsys.readouterr().out
    assert again.splitlines()[:3] == [title, where, replay]
    assert "0/1, 1 failed" in again


def test_an_error_fails_one_run_and_its_text_stays_text(monkeypatch, capsys, tmp_path):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)

        def handle_data(self, data):
            texts.append(data)

    def trace(fn, arrays):
        raise RuntimeError(HOSTILE)

    monkeypatch.setattr(NUMPY, "trace", trace)
    file, tags, texts = tmp_path / "a.html", set(), []
    assert main([*ONLY_NUMPY, "--case", "namespace", "--case", "random", f"--html={file}"]) == 1
    out = capsys.readouterr().out
    assert r"RuntimeError: <script>alert(1)</script>\x1b[2J" in out
    compiled = len(select(["random"], mode="compiled"))
    assert f"{RANDOM_RUNS - compiled}/{RANDOM_RUNS}, {compiled} failed" in out
    assert (out.count("FAILED"), "Traceback" in out) == (20, False)
    assert "more failed on numpy" in out
    Page().feed(file.read_text())
    assert "table" in tags
    assert not tags & {"script", "link", "img"}
    assert any(r"<script>alert(1)</script>\x1b[2J" in text for text in texts)

    assert main([*ONLY_NUMPY, "--case", "random/bits", "--mode", "compiled"]) == 1
    assert "Traceback" in capsys.readouterr().out


def test_a_skip_has_a_reason_and_is_no_pass(monkeypatch, capsys):
    monkeypatch.setattr(NUMPY, "stored_dtype", lambda name: name.replace("64", "32"))
    assert main([*ONLY_NUMPY, "--case", "random/normal"]) == 0
    out = capsys.readouterr().out
    assert "2/4, 2 skipped" in out
    assert "passed with skips" in out
    assert "numpy skipped 2: the backend has no float64" in out
    assert main([*ONLY_NUMPY, "--case", "random/normal", "--dtype", "float64"]) == 1


@pytest.mark.parametrize("case", ["vae/train_mixed", "vae/TopicModel"])
def test_a_signal_inside_a_trainer_ends_the_command_and_fails_no_run(case, monkeypatch, capsys):
    real = _trainers._summary
    monkeypatch.setattr(_trainers, "_summary", lambda x: raise_signal(SIGTERM) or real(x))
    assert main([*ONLY_NUMPY, "--case", case]) == 130
    assert capsys.readouterr() == ("", "agnostic-conformance: Interrupted.\n")


def test_a_missing_trace_is_a_failure(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(_compare, "FOLDER", tmp_path)
    assert main([*ONLY_NUMPY, "--case", "random/bits"]) == 1
    assert "No trace is stored" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "pytorch"], "Did you mean 'torch'?"),
        (["--case", "rule"], "Did you mean 'rules'?"),
        (["--case", "random", "--mode", "bound"], "No run fits"),
        ([*ONLY_NUMPY, "--device", "gpu"], "has no device 'gpu'"),
        (["--json", "no/such/folder.json"], "Cannot write the report to 'no/such/folder.json'"),
        (["--html", "."], "Is a directory"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, message, capsys):
    assert main(arguments) == 2
    out, error = capsys.readouterr()
    assert not out
    assert message in error


def test_list(capsys):
    assert main(["--list", "--case", "wrappers/clip-g*"]) == 0
    assert (
        capsys.readouterr().out == "wrappers/clip-global  float32 float64  eager compiled bound\n"
    )


def test_quick_needs_neither_pytest_nor_a_framework(tmp_path):
    absent = ["pytest", "torch", "jax", "tensorflow", "cupy", "mlx", "keras", "array_api_strict"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); "
        "from agnostic_conformance._cli import main; sys.exit(main(['--quick']))"
    )
    (tmp_path / "conformance.py").write_text("raise SystemExit('a module of the user')")
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "torch was not run: The torch backend needs torch" in done.stdout
    assert "vae" in rows(done.stdout)
