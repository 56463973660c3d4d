"""The examples in docstrings are true."""

import doctest
import importlib
from pathlib import Path

import pytest

from support import BACKENDS

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "agnostic", *(ROOT / "conformance").glob("agnostic_*")]
PACKAGES += [ROOT / "backends" / f"agnostic_{name}" for name in (*BACKENDS, "trace")]
MODULES = sorted(
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
    for package in PACKAGES
    for path in package.rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name), report=False)
    assert attempted
    assert not failed
