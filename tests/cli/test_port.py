"""``agnostic port diff``, on the committed recording and on altered copies of it."""

import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic.cli import main

RECORDING = str(Path(__file__).parents[1] / "fixtures" / "recording-v1.safetensors")
ODD = '<img src=x onerror="alert(1)">\x1b[2J\n\u202e'


def altered(path, change=lambda steps: None, name="mid"):
    """A copy in which the layer "mid" has another `name`."""

    def renamed(x):
        if isinstance(x, dict):
            return {name if key == "mid" else key: renamed(value) for key, value in x.items()}
        return [*map(renamed, x)] if isinstance(x, list) else x

    tree = ag.snapshot.load(RECORDING)
    change(tree["steps"])
    ag.snapshot.save(path, renamed(tree))
    return str(path)


def nudged(steps):
    steps[1]["gradients"]["mid"]["kernel"] = steps[1]["gradients"]["mid"]["kernel"] + 0.01


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_agreement_exits_with_0_and_needs_no_framework(tmp_path):
    code = (
        "import sys; from agnostic.cli import main; status = main(sys.argv[1:]); "
        "assert not {'torch', 'jax', 'tensorflow'} & set(sys.modules); sys.exit(status)"
    )
    words = ["port", "diff", RECORDING, RECORDING, "--html", str(tmp_path / "page.html")]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "The recordings agree up to rounding over 2 steps." in done.stdout
    assert "No divergence" in Page(tmp_path / "page.html").text


def test_divergence_exits_with_1_unless_the_tolerance_covers_it(tmp_path, capsys):
    words = ["port", "diff", RECORDING, altered(tmp_path / "b", nudged, "other")]
    assert main([*words, "--name", "mid=other"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["step", "stage", "tensor", "error", "limit"]
    assert next(x for x in lines if "differs" in x).split()[:3] == ["2", "gradient", "mid.kernel"]
    assert lines[-1].endswith("in step 2, at stage gradient: mid.kernel (layer 'other' of B).")
    assert len(lines) < 15
    assert main([*words, "--tolerance", "0.1"]) == 0


def test_a_nan_on_one_side_is_a_divergence(tmp_path, capsys):
    def spoil(steps):
        steps[0]["layers"]["ln"]["output"] = steps[0]["layers"]["ln"]["output"] * np.nan
        steps[0]["loss"] = np.float32("nan")

    b, page = altered(tmp_path / "b", spoil), tmp_path / "page.html"
    assert main(["port", "diff", RECORDING, b, "--html", str(page)]) == 1
    assert "in step 1, at stage forward: ln.output" in capsys.readouterr().out
    assert "inf" in Page(page).text


def test_names_stay_text_in_the_terminal_and_on_the_page(tmp_path, capsys):
    a, path = altered(tmp_path / "a", nudged, ODD), tmp_path / "page.html"
    assert main(["port", "diff", a, RECORDING, "--html", str(path)]) == 1
    printed, page = capsys.readouterr().out, Page(path)
    shown = '<img src=x onerror="alert(1)">\\x1b[2J\\n\\u202e.kernel'
    for text in (printed, page.text):
        assert shown in text
        assert text.replace("\n", "").isprintable()
    assert not {tag for tag, _ in page.tags} & {"img", "script", "link"}
    assert not [x for _, x in page.tags if x.keys() & {"src", "href", "onerror"}]
    marked = [x["title"] for tag, x in page.tags if tag == "td" and "first" in x.get("class", "")]
    assert [x.partition(", limit")[0] for x in marked] == [f"gradient: {shown}"] * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.safetensors"], "missing.safetensors"),
        (["weights.safetensors"], "Expected a recording, but 'weights.safetensors' holds"),
        (["b", "--name", "mid=ln"], "The models do not match"),
        (["b", "--tolerance", "nan"], "tolerance must be a number between 0 and 1"),
        (["b", "--html", "b"], "would overwrite the recording"),
    ],
)
def test_bad_input_exits_with_2(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ag.snapshot.save("weights.safetensors", {"w": np.ones(2)})
    before = Path(altered("b")).read_bytes()
    assert main(["port", "diff", RECORDING, *words]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert Path("b").read_bytes() == before
