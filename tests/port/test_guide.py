"""The programs of the porting guide end with the loss of the unbroken run."""

import re
import runpy
from pathlib import Path

import keras
import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["port_torch_to_flax", "port_keras_to_torch", "port_to_learner"])
def test_program(name, capsys):
    keras.utils.set_random_seed(0)
    runpy.run_path(str(DOCS / "examples" / f"{name}.py"))
    *said, last = capsys.readouterr().out.splitlines()
    moved, unbroken = map(float, re.findall(r"\d+\.\d+", last))
    assert moved == pytest.approx(unbroken, rel=1e-3, abs=2e-6)
    guide = (DOCS / "porting.md").read_text(encoding="utf-8")
    assert f"examples/{name}.py" in guide
    assert [line for line in said if line not in guide] == []
