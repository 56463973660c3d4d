"""A private name that a framework has moved costs one feature, and not the backend."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import agnostic as ag
from agnostic_trace._private import private
from support import BACKENDS

WITHOUT_ANY = """
import sys, types
import numpy as np
import agnostic as ag
from agnostic_trace import _private

def gone(name):
    raise AttributeError(name)

_private.pkgutil = types.SimpleNamespace(resolve_name=gone)
be = ag.get_backend(sys.argv[1])

def loss(w, index):
    return be.xp.sum(ag.special.scatter_add(w * w, index, 2))

opt, gradient = ag.optim.SGD(lr=0.25).bind(be.asarray([1.0, 2.0])), be.value_and_grad(loss)
for _ in range(2):
    opt.step(be.compile(gradient)(opt.params, be.asarray([1, 1]))[1])
print(be.to_numpy(opt.params).tolist())
"""


@pytest.mark.parametrize("name", [x for x in BACKENDS if x != "numpy"])
def test_a_backend_trains_without_any_of_them(name):
    done = subprocess.run([sys.executable, "-c", WITHOUT_ANY, name], capture_output=True, text=True)
    assert done.stdout == "[0.25, 0.5]\n", done.stderr


def test_every_use_of_a_missing_name_says_which():
    missing = private("json:moved")
    assert not missing
    assert private("json:dumps")([]) == "[]"

    class Mode(missing):
        pass

    for use in (missing, lambda: missing.x, lambda: isinstance(1, missing), Mode().__enter__):
        with pytest.raises(ag.BackendError, match="needs json:moved"):
            use()


def test_each_adapter_keeps_them_in_one_file():
    use = re.compile(
        r"(?<![\w`])(torch|jax|tensorflow|keras)(\.\w+)*\.(_(?!_)\w+|src|python|extend|interpreters)\b"
    )
    found = [
        f"{path.name}: {line}"
        for path in (Path(__file__).parents[2] / "backends").rglob("*.py")
        if path.name != "_internals.py"
        for line in path.read_text(encoding="utf-8").splitlines()
        if use.search(line.partition("#")[0])
    ]
    assert found == []
