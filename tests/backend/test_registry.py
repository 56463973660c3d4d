import itertools
import subprocess
import sys

import array_api_strict
import numpy as np
import pytest

import agnostic as ag
from support import BACKENDS


def run(code, folder):
    command = [sys.executable, "-c", f"import sys, agnostic as ag\n{code}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def test_a_backend_is_found_from_a_name_an_array_or_a_tree(be):
    x = be.asarray([1.0])
    for source in (be.name, be, x, be.wrap(x), {"n": 1, "x": [None, np.float32(2), x]}):
        assert ag.get_backend(source) is be
    assert ag.array_namespace(x, 2.0, [x]) is be.xp


def test_traced_arrays_know_their_backend(be):
    seen = []

    def fn(x):
        seen.append(ag.get_backend(x))
        return be.xp.sum(x)

    be.compile(be.value_and_grad(fn))(be.asarray([1.0]))
    assert set(seen) == {be}


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(BACKENDS, 2)))
def test_a_mixed_tree_names_both_paths(first, second):
    tree = {"a": ag.get_backend(first).asarray(1.0), "b": [ag.get_backend(second).asarray(1.0)]}
    with pytest.raises(ag.BackendError, match=rf"'a' is a {first} .* 'b\[0\]' is a {second} "):
        ag.get_backend(tree)


@pytest.mark.parametrize(
    ("name", "meant"), [("pytorch", "torch"), ("tf", "tensorflow"), ("JAX", "jax")]
)
def test_an_unknown_backend_gets_a_suggestion(name, meant):
    with pytest.raises(ag.BackendError, match=f"Unknown backend '{name}'. Did you mean '{meant}'"):
        ag.get_backend(name)


@pytest.mark.parametrize("source", [None, 3, {}, [1.0], np.array(["text"])])
def test_something_without_arrays_has_no_backend(source):
    with pytest.raises(ag.BackendError, match="Expected an array or a tree of arrays"):
        ag.get_backend(source)


def test_missing_and_broken_frameworks_are_told_apart(tmp_path):
    (tmp_path / "jax.py").write_text("raise OSError('bad library')")
    out = run(
        "sys.modules.update(torch=None, tensorflow=None, cupy=None, mlx=None)\n"
        "print(ag.available_backends())\n"
        "for name in ('torch', 'jax'):\n"
        "    try: ag.get_backend(name)\n"
        "    except ag.BackendError as error: print(error)",
        tmp_path,
    )
    available, missing, broken = out.splitlines()
    assert available == "['numpy']"
    assert missing.endswith("pip install torch")
    assert "fails to load (OSError: bad library)" in broken


def test_an_adapter_is_found_through_its_entry_point(tmp_path):
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[agnostic.backends]\nmine = plugin:create\n")
    (tmp_path / "plugin.py").write_text(
        "import array_api_strict\n"
        "from agnostic.backend._protocol import StandardBackend\n"
        "def create():\n"
        "    backend = StandardBackend(array_api_strict)\n"
        "    backend.name = 'mine'\n"
        "    return backend\n"
    )
    assert run("print(ag.get_backend(ag.random.key(0, 'mine')))", tmp_path) == "<mine backend>\n"


def test_a_library_without_an_adapter_has_arithmetic_but_no_gradients():
    x = array_api_strict.asarray([1.0, 2.0])
    be = ag.get_backend(x)
    assert be.xp is array_api_strict
    assert ag.convert(x, "numpy").tolist() == [1.0, 2.0]
    for transform in (be.value_and_grad, be.compile):
        with pytest.raises(ag.BackendError, match="No adapter is installed for array_api_strict"):
            transform(be.xp.sum)(x)
