"""The programs of the manual."""

import json
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def main_of(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]


def test_the_digits_go_on_with_another_backend(tmp_path, capsys):
    main_of("learner_digits.py")("numpy", tmp_path, "4")
    main_of("learner_digits.py")("torch", tmp_path, "8")
    lines = capsys.readouterr().err.splitlines()
    assert "going on from step 160" in lines
    assert lines[-1].startswith("evaluation") and float(lines[-1].split()[-1]) > 0.9
    records = map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines())
    assert [record["epoch"] for record in records] == list(range(1, 9))


def test_a_torch_module(capsys):
    main_of("learner_torch_module.py")()
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
