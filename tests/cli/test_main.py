"""The command as a whole: help, messages, ``info`` and ``demo``."""

import re
import signal
import warnings

import pytest

from agnostic.cli._main import run_reporting_errors, with_flags
from agnostic.errors import DataError
from agnostic.train import Renderer
from agnostic.vae._decoders import DECODERS
from cli.kit import run_process
from support import BACKENDS

NO_FRAMEWORKS = (
    "sys.modules.update(torch=None, jax=None, tensorflow=None, cupy=None, mlx=None, h5py=None)"
)


def test_help_imports_nothing_heavy():
    heavy = {"numba", "scipy", "rich", "torch", "jax", "tensorflow", "h5py", "agnostic.vae"}
    report = f"import atexit; atexit.register(lambda: print({heavy} & sys.modules.keys()))"
    status, out, _ = run_process("--help", before=report)
    assert status == 0
    assert all(f"\n    {command} " in out for command in ("demo", "info", "topics", "snapshot"))
    assert out.endswith("set()\n")


def test_no_command_shows_the_help(agnostic):
    status, _, err = agnostic()
    assert status == 2
    assert "topics" in err


@pytest.mark.parametrize("action", ["fit", "transform", "score", "report"])
def test_each_action_has_help(agnostic, action):
    status, out, _ = agnostic("topics", action, "--help")
    assert status == 0
    assert "--features-in-rows" in out


def test_help_names_every_likelihood(agnostic):
    assert DECODERS.keys() <= set(re.findall(r"\w+", agnostic("topics", "fit", "--help").out))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Allow fractions=True.", "Allow --fractions."),
        ("Say row_names=True or row_names=False.", "Say --row-names or --no-row-names."),
        ("In layer='counts' and in raw=True.", "In --layer counts and in --raw."),
        ("Use feature_type='Antibody Capture'.", "Use --feature-type 'Antibody Capture'."),
        ("Choose one with genome=.", "Choose one with --genome."),
        ("So epochs=3 is the total.", "So --epochs 3 is the total."),
        ("n_topics is 5,000.", "--topics is 5,000."),
        ("levels must rise.", "--levels must rise."),
        ("The row's layer isn't raw=True.", "The row's layer isn't --raw."),
        ("Cannot read 'runs/seed=1/n_topics.csv'.", None),
        ("""Row "it's raw=True" is empty.""", None),
        ("No file runs/seed=1/x or my_layer=2.", None),
    ],
)
def test_arguments_are_spelled_as_flags_and_names_are_left_alone(message, expected):
    assert with_flags(message) == (expected or message)


def test_warnings_and_errors_are_one_plain_line_each(capsys):
    def run():
        for _ in range(2):
            warnings.warn("Try\nfractions=True.", stacklevel=1)
        raise DataError("No [bold]\x1b[2J.")

    assert run_reporting_errors("p", run) == 2
    assert capsys.readouterr().err == "p: warning: Try --fractions.\np: No [bold]\\x1b[2J.\n"


def test_info_lists_each_backend_with_its_version_and_memory(agnostic, be):
    status, out, _ = agnostic("info")
    assert status == 0
    row = rf"^{be.name} +{re.escape(be.version)} +cpu +([\d.]+) GiB( +[\d.]+ GiB){{3}}$"
    total = float(re.search(row, out, re.MULTILINE)[1])
    assert total == pytest.approx(be.memory_info("cpu").total / 2**30, abs=0.051)


def test_info_says_how_to_install_what_is_missing():
    status, out, err = run_process("info", before=NO_FRAMEWORKS)
    assert (status, err) == (0, "")
    packages = re.findall(r"pip install (\S+)", out)
    assert packages == ["torch", "jax", "tensorflow", "cupy-cuda13x", '"mlx[cpu]"', "h5py"]


def test_the_demo_recovers_the_topics_with_no_framework(tmp_path):
    status, out, _ = run_process("demo", before=NO_FRAMEWORKS, cwd=tmp_path)
    assert status == 0
    recovered = re.findall(r"^\w+ +([\d.]+)%", out, re.MULTILINE)
    assert len(recovered) == 4
    assert min(map(float, recovered)) > 90
    assert re.search(r"^space .* orbit planet", out, re.MULTILINE)
    assert "Not available here: torch, jax, tensorflow, cupy, mlx." in out
    assert not list(tmp_path.iterdir())


def test_the_backends_agree_in_the_demo(agnostic):
    status, out, _ = agnostic("demo", *(f"--backend={name}" for name in BACKENDS))
    assert status == 0
    rows = [line.split() for line in out.splitlines() if " fused " in line or " compiled " in line]
    assert [row[0] for row in rows] == BACKENDS
    assert all(float(gap) < 2e-4 for row in rows[1:] for gap in row[-2:])


def test_a_signal_during_a_fit_ends_the_demo(agnostic, monkeypatch):
    monkeypatch.setattr(Renderer, "epoch", lambda *_: signal.raise_signal(signal.SIGTERM))
    status, out, err = agnostic("demo")
    assert (status, err.splitlines()[-1]) == (130, "agnostic: Interrupted.")
    assert "recovered" not in out


def test_the_demo_refuses_an_unknown_backend(agnostic):
    status, out, err = agnostic("demo", "--backend", "pytorch")
    assert (status, out) == (2, "")
    assert "Did you mean 'torch'?" in err
