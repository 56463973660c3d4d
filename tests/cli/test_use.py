"""``agnostic topics transform``, ``score`` and ``report``, and names that try to be more."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agnostic import snapshot
from agnostic.cli._topics._tables import proportions_csv
from agnostic.data import read_counts
from agnostic.vae import TopicModel
from cli.kit import FEATURES, NAMES, ROWS, SMALL, planted, read_table, write_h5ad, write_table

HOSTILE = [
    *("=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "'x", 'a,"b";=1'),
    *("[bold]b[/]", "\x1b[2Jé", "<script>x</script>", "two\nlines"),
]


@pytest.fixture
def model(topics):
    topics("fit", "counts.csv", "--out", "run", *SMALL)
    return TopicModel.load("run/model.safetensors")


def test_transform_matches_features_by_name_and_warns_in_one_line(topics, model):
    write_table("new.csv", planted(1)[:5, :0:-1], NAMES[:5], FEATURES[:0:-1])
    err = topics("transform", "run", "new.csv", "--out", "to/z.csv").err
    assert err.startswith("agnostic: warning: 1 of the 12 trained features are missing")
    assert len(err.splitlines()) == 1
    _, rows, proportions = read_table("to/z.csv")
    assert rows == NAMES[:5]
    expected = model.transform(planted(1)[:5] * (np.arange(12) > 0))
    np.testing.assert_allclose(proportions, expected, rtol=1e-6)
    assert topics("transform", "run", "new.csv").out == Path("to/z.csv").read_text()


def test_score_on_each_backend(topics, model, be):
    write_table("new.csv", planted(1))
    out = topics("score", "run/model.safetensors", "--backend", be.name, "new.csv").out
    assert float(out) == pytest.approx(model.score(planted(1)), abs=1e-5)


def test_a_model_that_the_library_saved(topics, refused):
    batch = ["x", "y"] * (ROWS // 2)
    model = TopicModel(3, epochs=2, renderer="silent").fit(read_counts("counts.csv"), batch=batch)
    model.save("mine.safetensors")
    write_h5ad("a.h5ad", planted(), {"donor": batch})
    assert "Name the DATA" in refused("score", "mine.safetensors")
    assert "Pass --batch" in refused("score", "mine.safetensors", "a.h5ad")
    out = topics("score", "mine.safetensors", "a.h5ad", "--batch", "donor").out
    assert float(out) == pytest.approx(model.score(planted(), batch=batch), abs=1e-6)
    command = "report", "mine.safetensors", "a.h5ad", "--batch", "donor"
    topics(*command)
    assert "by donor" in Path("report.html").read_text(encoding="utf-8")
    assert "'report.html' exists" in refused(*command)


def test_reading_options_carry_over_only_to_the_runs_own_file(topics):
    write_h5ad("a.h5ad", planted() / 7, layers={"counts": planted()})
    topics("fit", "a.h5ad", "--layer", "counts", "--out", "run", *SMALL)
    scores = {topics("score", "run", *data).out for data in ([], ["a.h5ad"], ["counts.csv"])}
    assert len(scores) == 1


def test_report_writes_the_page_of_the_fit(topics, model):
    topics("report", "run", "--out", "again.html")
    assert Path("again.html").read_bytes() == Path("run/report.html").read_bytes()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("score none counts.csv", "There is no model at 'none'"),
        ("score . counts.csv", "There is no model at 'model.safetensors'"),
        ("score counts.csv run", "counts.csv"),
        ("score other.safetensors counts.csv", "not of a topic model"),
        ("score run foreign.csv", "none of the 12"),
        ("score run --batch donor", "fitted without batches"),
        ("transform run --out foreign.csv", "'foreign.csv' exists"),
        ("transform run --out counts.csv --overwrite", "would replace the input"),
        ("report run --out run/model.safetensors --overwrite", "would replace the input"),
        ("report run --out run", "is a folder"),
        ("report run --out counts.csv/page.html", "Cannot write in 'counts.csv'"),
    ],
)
def test_refusals(refused, model, command, words):
    snapshot.save("other.safetensors", {"w": np.ones(2)})
    write_table("foreign.csv", planted(), features=[name.upper() + "x" for name in FEATURES])
    assert words in refused(*command.split())


def test_a_run_can_be_moved(topics, model):
    shutil.move("run", "elsewhere")
    assert float(topics("score", "elsewhere").out) == pytest.approx(model.score(planted()))


def test_names_stay_text_everywhere(topics, monkeypatch):
    path = "\x1b[31m<b>.h5ad"
    rows = HOSTILE + NAMES[len(HOSTILE) :]
    write_h5ad(path, planted(), {"label": HOSTILE * 4}, rows=rows, features=HOSTILE)
    _, out, err = topics("fit", path, "--topics", 3, "--epochs", 30)
    (folder,) = [name for name in os.listdir() if name.endswith("-topics")]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = out + err + topics("transform", folder).out
    assert shown.replace("\n", "").isprintable()
    assert "[bold]b[/]" in out
    assert "\\x1b[2Jé" in out

    guarded = [f"'{name}" for name in HOSTILE[:7]] + HOSTILE[7:]
    assert read_table(f"{folder}/topics.csv")[1] == guarded
    assert read_table(f"{folder}/proportions.csv")[1][:12] == guarded
    page = Path(folder, "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;x" in page
    assert "<script" not in page
    assert "\x1b" not in page


@given(st.text("=+-@\t\r\n ',;\"a1é＝"))
def test_any_name_comes_back_from_a_table_and_is_no_formula(tmp_path, name):
    path = tmp_path / "a.csv"
    path.write_bytes("".join(proportions_csv([name], np.ones((1, 1)))).encode())
    (found,) = read_table(path)[1]
    assert found.removeprefix("'") == name
    assert not found.lstrip().startswith(tuple("=+-@＝"))
