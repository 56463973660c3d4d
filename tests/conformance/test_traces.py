"""The stored traces say what their oracles say, and the oracles owe nothing to the library."""

import ast
from pathlib import Path

import pytest

from agnostic_conformance import _compare
from agnostic_conformance._areas import AREAS, all_cases, cases_of
from conformance import regenerate

ORACLES = sorted(Path(regenerate.__file__).with_name("oracles").glob("*.py"))


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_the_oracle_agrees(case):
    trace = _compare.trace_of(case)
    assert regenerate.disagreement(case, trace.steps) is None
    assert trace.tolerance == case.tolerance
    assert "checked against" in trace.source


@pytest.mark.parametrize("area", AREAS)
def test_each_trace_has_one_case(area):
    stored = _compare.read(_compare.FOLDER / f"{area}.json")
    assert list(stored) == [case.name for case in cases_of(area)]
    assert any(case.quick for case in cases_of(area))


def test_the_traces_are_small():
    files = list(_compare.FOLDER.iterdir())
    assert sorted(file.stem for file in files) == sorted(AREAS)
    assert sum(file.stat().st_size for file in files) < 600_000


@pytest.mark.parametrize("file", ORACLES, ids=lambda file: file.stem)
def test_oracles_import_nothing_of_the_library(file):
    modules = []
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module)
    helpers = {path.stem for path in file.parents[2].glob("*.py")}
    for module in modules:
        assert not module.startswith("agnostic")
        assert module not in helpers
        assert not module.startswith("conformance") or module.startswith("conformance.oracles")
