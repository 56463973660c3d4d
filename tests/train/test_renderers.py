"""What a run shows."""

import io
import json
import re

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Aux, Learner, LiveRenderer, PlainRenderer, Progress, Renderer
from agnostic.train._live import Curve

BATCHES = [np.float32([1, 1])] * 3


def new_learner(metrics=None, **options):
    def loss(w, batch, ctx):
        return ag.array_namespace(w).mean(batch * w), Aux(metrics=metrics)

    return Learner(loss, np.float32([9]), ag.optim.SGD(1.0), **options)


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def last_frame(self):
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.getvalue().rpartition("\x1b[2K")[2])


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "60", "LINES": "24"}.items():
        monkeypatch.setenv(name, value)
    return Terminal()


def test_without_a_terminal_there_are_plain_lines(capsys):
    learner = new_learner()
    result = learner.fit(BATCHES, 2, valid=BATCHES)
    learner.evaluate(BATCHES, renderer=result.renderer)
    assert capsys.readouterr() == (
        "",
        "epoch 1/2  loss 8.000  valid_loss 6.000\n"
        "epoch 2/2  loss 5.000  valid_loss 3.000\n"
        "evaluation  loss 3.000\n",
    )


def test_a_long_epoch_shows_signs_of_life():
    renderer = PlainRenderer(stream := io.StringIO())
    renderer.interval = 0
    new_learner().fit(BATCHES, renderer=renderer)
    assert "epoch 1/1  batch 2/3  loss 8.500\n" in stream.getvalue()


def test_silent(capsys):
    new_learner().fit(BATCHES, renderer="silent")
    assert capsys.readouterr() == ("", "")


def test_the_folder_has_json_lines(tmp_path):
    new_learner({"odd": np.nan}, directory=tmp_path).fit(BATCHES, renderer="silent")
    expected = {"epoch": 1, "step": 3, "loss": 8, "odd": None, "skipped": 0}
    assert json.loads((tmp_path / "history.jsonl").read_text()) == expected


def test_a_renderer_sees_every_loss_once_and_learns_of_a_failure():
    class Watcher(Renderer):
        def __init__(self):
            self.events = []

        def epoch(self, progress):
            self.events.append(list(progress.losses))

        def finish(self, progress, status):
            self.events.append(status)

    watcher = Watcher()
    with pytest.raises(ag.DataError):
        new_learner().fit(lambda epoch: BATCHES[epoch:], 4, renderer=watcher)
    assert watcher.events == [[9, 8, 7], [6, 5], [4], "failed"]


def test_on_a_terminal_the_display_is_live_and_can_be_passed_on(terminal, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal)
    learner = new_learner()
    renderer = learner.fit(BATCHES, 1, valid=BATCHES).renderer
    assert isinstance(renderer, LiveRenderer)
    assert learner.fit(BATCHES, 2, valid=BATCHES, renderer=renderer).renderer is renderer
    lines = terminal.last_frame().splitlines()
    assert re.fullmatch(r"epoch 2/2 ━+ 100%", lines[0]) and len(lines[0]) == 58
    assert re.match(r"step 6 .*finished after", lines[1])
    assert [line.split() for line in lines[2:4]] == [
        ["train", "loss", "5.000"],
        ["valid", "loss", "3.000"],
    ]
    assert (lines[4].split()[0], lines[-2].split()[0]) == ("9.000", "4.000")
    assert lines[-1].strip() == "loss over 6 steps"
    assert terminal.getvalue().endswith("\x1b[?25h"), "the cursor must be back"


@pytest.mark.parametrize("kind", [LiveRenderer, PlainRenderer])
def test_names_of_metrics_stay_text(terminal, kind):
    new_learner({"[red]a": 1.0, "\x1b[31m": 2.0}).fit(BATCHES, renderer=kind(terminal))
    assert "[red]a" in terminal.getvalue() and r"'\x1b[31m'" in terminal.getvalue()


@pytest.mark.parametrize("size", [(8, 3), (24, 8), (300, 100)])
def test_any_size_of_terminal(terminal, monkeypatch, size):
    for name, value in zip(("COLUMNS", "LINES"), size, strict=True):
        monkeypatch.setenv(name, str(value))
    renderer = LiveRenderer(terminal)
    progress = Progress(1, 9, 5, None, 99, {"loss": -1e30}, [1e30, -1e30, 0], [])
    renderer.start(progress)
    renderer.finish(progress, "failed")
    lines = terminal.last_frame().splitlines()
    assert 0 < max(map(len, lines)) <= size[0] and len(lines) <= size[1]


class TestCurve:
    def drawn(self, losses, plain=True):
        curve = Curve()
        curve.extend(losses)
        return curve.drawn(25, 3, plain=plain)[:-1]

    def test_a_falling_line(self):
        assert [dots for _, dots in self.drawn([2, 1])] == ["****", "    ****", "        ****"]

    def test_a_wide_range_is_logarithmic(self):
        labels, dots = zip(*self.drawn(np.geomspace(1e3, 1e-3, 24)), strict=True)
        assert [label.strip(" |") for label in labels] == ["1000", "", "0.001000"]
        assert dots == ("****", "    ****", "        ****")

    def test_a_flat_line_in_braille(self):
        assert [dots for _, dots in self.drawn([1, np.nan, 1], plain=False)] == ["", "⠤" * 12, ""]

    def test_memory_is_bounded(self):
        curve = Curve()
        curve.add_mean(2.0, 10**9)
        curve.add_mean(1.0, 10**9)
        assert len(curve._points) < 1024
        assert curve.drawn(25, 3, plain=True)[0][1] in ("******", "*******")
