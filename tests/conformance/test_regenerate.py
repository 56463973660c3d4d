import dataclasses
import shutil

import pytest

from agnostic.random import _keys
from agnostic_conformance import _compare
from conformance.regenerate import main


@pytest.fixture
def file(tmp_path, monkeypatch):
    """A copy of one area's traces, in place of the real ones."""
    shutil.copy(_compare.FOLDER / "random.json", tmp_path)
    monkeypatch.setattr(_compare, "FOLDER", tmp_path)
    return tmp_path / "random.json"


def test_nothing_has_changed(file, capsys):
    assert main(["random"]) == 0
    assert capsys.readouterr().out == ""


def test_changes_are_shown_and_stored_only_on_request(file, capsys):
    right, traces = file.read_bytes(), dict(_compare.read(file))
    traces["random/old"] = traces.pop("random/bits")
    traces["random/normal"] = dataclasses.replace(traces["random/normal"], tolerance=1e-4)
    traces["random/fold"] = dataclasses.replace(x := traces["random/fold"], steps=x.steps[::-1])
    _compare.write(file, traces)
    wrong = file.read_bytes()

    assert main(["random"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "random/fold: values changed: step 1, 'key' at [0]: expected -1, found 0",
        "random/bits: new",
        "random/normal: tolerance changed from 0.0001 to 2e-06",
        "random/old: removed",
    ]
    assert file.read_bytes() == wrong
    assert main(["random", "--write"]) == 0
    assert file.read_bytes() == right


def test_a_result_that_its_oracle_rejects_is_never_stored(file, monkeypatch, capsys):
    right = file.read_bytes()
    monkeypatch.setattr(_keys, "_INDEX", 2)
    assert main(["random", "--write"]) == 1
    assert capsys.readouterr().out.startswith("random/fold: REFUSED, its oracle disagrees: step 1")
    assert file.read_bytes() == right
