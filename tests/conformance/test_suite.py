"""The whole suite on every backend, through the installed command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from agnostic_conformance._runner import select
from support import BACKENDS

COMMAND = Path(sys.executable).with_name("agnostic-conformance")
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "agnostic-boxed"
# The two that wait for XLA run side by side. PyTorch follows NumPy, whose loops it finds on disk.
XLA = [name for name in BACKENDS if name in ("jax", "tensorflow")]
TOGETHER = [XLA, *([name] for name in BACKENDS if name not in XLA)]


def conform(names, folder, **environment):
    """The status of each run, by backend."""
    file = folder / "report.json"
    command = [COMMAND, *(f"--backend={name}" for name in names), "--json", file]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    reports = json.loads(file.read_text())["backends"]
    return {x["name"]: [run["status"] for run in x["runs"]] for x in reports}


def all_passed(*names):
    return dict.fromkeys(names, ["passed"] * len(select()))


@pytest.mark.parametrize("names", [names for names in TOGETHER if names], ids="-".join)
def test_every_run_passes(names, tmp_path):
    assert conform(names, tmp_path) == all_passed(*names)


def test_a_third_party_adapter_is_found_by_its_entry_point_and_passes(tmp_path):
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        *offline,
        "--target",
        tmp_path,
        EXAMPLE,
    ]
    subprocess.run(install, check=True, capture_output=True)
    assert conform(["boxed"], tmp_path, PYTHONPATH=str(tmp_path)) == all_passed("boxed")
