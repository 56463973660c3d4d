"""The plugin, in real pytest sessions of another project."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support import HALF_WRITTEN

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
(PLUGIN,) = PROJECT["entry-points"]["pytest11"].values()
NO_FRAMEWORKS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "tensorflow", "cupy", "mlx"]))
"""


@pytest.fixture
def session(tmp_path):
    def run(source, *options):
        (tmp_path / "conftest.py").write_text(NO_FRAMEWORKS)
        (tmp_path / "test_theirs.py").write_text(source)
        strict = ["-Werror", f"-Wignore:{HALF_WRITTEN}"]
        command = [sys.executable, "-m", "pytest", "-p", PLUGIN, "-ra", *strict, *options]
        alone = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
        return subprocess.run(
            command, cwd=tmp_path, env=alone, capture_output=True, text=True
        ).stdout

    return run


def test_it_costs_nothing_and_leaves_a_project_s_own_backend_alone(session):
    source = """
import sys, pytest

class TestOwnFixture:
    @pytest.fixture
    def backend(self):
        return "postgres"

    def test_it(self, backend):
        assert backend == "postgres"

@pytest.mark.parametrize("backend", ["redis"])
def test_own_parameter(backend):
    assert backend == "redis"

def test_imports():
    loaded = {name for name in sys.modules if name.startswith(("agnostic", "numpy", "rich"))}
    assert loaded == {"agnostic_conformance", "agnostic_conformance._plugin"}
"""
    assert "= 3 passed in" in session(source)


USES_BACKEND = "def test_it(backend): assert backend.to_numpy(backend.asarray(2.0)) == 2"


def test_a_backend_that_cannot_run_is_skipped_with_its_reason(session):
    out = session(USES_BACKEND)
    assert "= 1 passed, 5 skipped in" in out
    assert "The torch backend needs torch, which is not installed" in out


def test_a_backend_that_was_named_must_run(session):
    out = session(USES_BACKEND, "--agnostic-backend=numpy", "--agnostic-backend=torch")
    assert "= 1 passed, 1 error in" in out


def test_the_suite_s_cases(session):
    source = """
def test_conformance(backend, conformance_case, monkeypatch):
    monkeypatch.setattr(backend.xp, "cos", backend.xp.sin)
    conformance_case(backend)
"""
    out = session(source, "--agnostic-backend=numpy", "--agnostic-quick", "-k", "random")
    assert "= 2 failed, 2 passed, " in out
    assert "FAILED test_theirs.py::test_conformance[numpy-random/normal-float32-eager]" in out
    assert "Replay: agnostic-conformance --backend numpy --device cpu --case random/normal" in out
