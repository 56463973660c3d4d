"""The whole suite on every backend, through the installed command."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agnostic_conformance._runner import select
from support import BACKENDS

COMMAND = Path(sys.executable).with_name("agnostic-conformance")
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "agnostic-boxed"


def conform(name, folder, **environment):
    file = folder / f"{name}.json"
    command = [COMMAND, "--backend", name, "--json", file]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (report,) = json.loads(file.read_text())["backends"]
    return [run["status"] for run in report["runs"]]


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    """Two at a time, since each mostly waits for a compiler that uses one core. The slowest start
    first, and PyTorch last, when it finds NumPy's loops in the cache."""
    folder = tmp_path_factory.mktemp("conformance")
    order = sorted(BACKENDS, key=lambda name: (name not in ("jax", "tensorflow"), name))
    with ThreadPoolExecutor(2) as pool:
        yield {name: pool.submit(conform, name, folder) for name in order}


@pytest.mark.parametrize("name", BACKENDS)
def test_every_run_passes(name, sessions):
    assert sessions[name].result() == ["passed"] * len(select())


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
    assert conform("boxed", tmp_path, PYTHONPATH=str(tmp_path)) == ["passed"] * len(select())
