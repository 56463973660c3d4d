"""``agnostic snapshot``."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from agnostic import snapshot as sn
from agnostic.cli import main
from snapshot.kit import flip, run_python, version_1_tree

W = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in a new folder, and gives the exit status and the lines, with single spaces."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        status = main(["snapshot", *args])
        return status, re.sub(" +", " ", "".join(capsys.readouterr())).splitlines()

    return run


def test_show(command):
    sn.save("a", {"layers": [{"w": W}], "head": W, "step": 3, "state": {}, "n": 10**5000})
    status, (title, *lines) = command("show", "a")
    assert status == 0
    assert title.startswith("a: snapshot format 1, 1 tensor, ")
    assert lines[:4] == [
        "layers[0].w float32[2, 3]",
        "head float32[2, 3], tied to layers[0].w",
        "step 3",
        "state empty dict",
    ]


def test_text_from_a_file_cannot_steer_the_terminal(command):
    evil = "\x1b[2J\x07\u202e"
    sn.Repository("run").save(1, {evil: evil}, {evil: 1})
    safetensors.numpy.save_file({evil: W}, "plain")
    step = "run/step-00000001.safetensors"
    for args in (["show", "run"], ["show", step], ["show", "plain"], ["diff", "plain", step]):
        text = "".join(command(*args)[1])
        assert text.isprintable()
        assert "[2J" in text


def test_diff_reports_structure_and_largest_differences(command):
    changed = W.copy()
    changed[0, 1], changed[1, 2] = 1.25, 4.5
    pairs = {
        "same": (np.array([math.nan, math.inf]), np.array([math.nan, math.inf])),
        "w": (W, changed),
        "nan": (np.array([1.0, 2.0]), np.array([9.0, math.nan])),
        "shape": (W, W.T),
        "dtype": (W, W.astype(ml_dtypes.bfloat16)),
        "big": (np.array([2**60]), np.array([2**60 + 1])),
        "unsigned": (np.array(1, "uint8"), np.array(3, "uint8")),
        "genes": (np.array(["a", "b"]), np.array(["a", "c"])),
        "kind": ([1], (1.0,)),
        "step": (3, 4),
        "best": (math.nan, math.nan),
    }
    sn.save("a", {name: pair[0] for name, pair in pairs.items()} | {"old": {"x": W}})
    sn.save("b", {name: pair[1] for name, pair in pairs.items()} | {"new": {}})
    assert command("diff", "a", "b") == (
        1,
        [
            "w largest difference 0.5 at [1, 2]; 2 of 6 values differ",
            "nan largest difference nan at [1]; 2 of 2 values differ",
            "shape float32[2, 3] -> float32[3, 2]",
            "dtype float32[2, 3] -> bfloat16[2, 3]",
            "big largest difference 1 at [0]; 1 of 1 values differ",
            "unsigned largest difference 2; 1 of 1 values differ",
            "genes 1 of 2 values differ",
            "kind list of 1 -> tuple of 1",
            "kind[0] 1 -> 1.0",
            "step 3 -> 4",
            "old.x only in the first: float32[2, 3]",
            "new only in the second: empty dict",
            "12 differences.",
        ],
    )


def test_diff_of_equal_and_nearly_equal_files(command):
    sn.save("all", version_1_tree())
    assert command("diff", "all", "all") == (0, ["No differences."])
    w = np.zeros(200_000)
    sn.save("a", [w, 0.1])
    w[[5, 150_000]] = 1e-4, 1e-3
    sn.save("b", [w, 0.1001])
    assert "0.001 at [150000]; 2 of 200,000" in command("diff", "a", "b")[1][0]
    assert command("diff", "a", "b", "--tolerance", "0.01") == (0, ["No differences beyond 0.01."])
    assert command("diff", "a", "b", "--tolerance", "-1")[0] == 2


def test_show_and_verify_a_repository(command):
    repository = sn.Repository("run")
    for step in (1, 2, 3):
        repository.save(step, {"a": W, "b": W + 1}, {"loss": 1 / step})
    assert command("verify", "run")[0] == 0
    flip(repository.path(2), -1)
    flip(repository.path(3), 200)
    status, lines = command("verify", "run")
    assert status == 1
    assert [re.search("intact|'b' is damaged|header is damaged", x)[0] for x in lines] == [
        "intact",
        "'b' is damaged",
        "header is damaged",
    ]
    assert re.fullmatch(r"step 2 snapshot format 1, .*, loss 0.5", command("show", "run")[1][1])


def test_verify_does_not_call_an_ordinary_file_intact(command):
    safetensors.numpy.save_file({"layers.0.w": W}, "plain")
    status, (line,) = command("verify", "plain")
    assert status == 0
    assert "readable; ordinary safetensors without checksums" in line
    assert command("show", "plain")[1][1] == "layers.0.w float32[2, 3]"


def test_bad_input_gives_one_paragraph(command, tmp_path):
    np.savez("arrays", w=W)
    (tmp_path / "empty").mkdir()
    for args, message in [
        (["show", "arrays.npz"], "zip archive"),
        (["diff", "absent", "arrays.npz"], "No such file"),
        (["verify", "absent"], "No such file"),
        (["verify", "empty"], "holds no steps"),
    ]:
        status, (line,) = command(*args)
        assert status == 2
        assert message in line


def test_no_framework_is_needed(tmp_path):
    sn.save(tmp_path / "all", version_1_tree())
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "tensorflow", "cupy", "safetensors"]))
from agnostic.cli import main
path = sys.argv[1]
sys.exit(sum(main(["snapshot", *a, path]) for a in (["show"], ["verify"], ["diff", path])))
"""
    assert "bfloat16[2]" in run_python(code, tmp_path / "all")
