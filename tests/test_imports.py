"""Imports point one way, and ``import agnostic`` loads nothing heavy."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A part may import from its own row's package and from the rows before it.
ROWS = [
    ["agnostic.errors"],
    ["agnostic._text", "agnostic._html", "agnostic._formats", "agnostic._fingerprint"],
    ["agnostic.tree"],
    ["agnostic.backend"],
    ["agnostic.random", "agnostic.special"],
    ["agnostic.snapshot", "agnostic.data"],
    ["agnostic.optim"],
    ["agnostic.phase", "agnostic.distributed", "agnostic.hardware", "agnostic.port"],
    ["agnostic.train"],
    ["agnostic.vae"],
    ["agnostic.extend"],
    ["agnostic.cli"],
    ["agnostic_trace"],
    [f"agnostic_{name}" for name in ("numpy", "torch", "jax", "tensorflow", "cupy", "mlx")],
    ["agnostic_conformance"],
]
ROW = {part: number for number, row in enumerate(ROWS) for part in row}
FRAMEWORKS = {"cupy", "flax", "jax", "keras", "mlx", "numba", "optax", "tensorflow", "torch"}
SOURCES = [
    (".".join(path.relative_to(root).with_suffix("").parts), path)
    for root, pattern in [
        (ROOT, "agnostic/*"),
        (ROOT / "backends", "*"),
        (ROOT / "conformance", "*"),
    ]
    for top in root.glob(pattern)
    for path in (top.rglob("*.py") if top.is_dir() else [top])
    if path.suffix == ".py" and path != ROOT / "agnostic" / "__init__.py"
]


def part_of(module):
    return next((part for part in ROW if f"{module}.".startswith(f"{part}.")), None)


def imported(path):
    """Every module that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_module_has_its_row():
    assert len(SOURCES) > 100
    assert [module for module, _ in SOURCES if part_of(module) is None] == []


def test_imports_point_one_way():
    wrong = [
        f"{module} imports {target}"
        for module, path in SOURCES
        for target in imported(path)
        if part_of(target) not in (None, part_of(module))
        and ROW[part_of(target)] >= ROW[part_of(module)]
    ]
    assert wrong == []


def test_no_part_goes_round_the_rows_through_the_root():
    """The root lists names of every row, so only its version may be taken from it."""
    wrong = [
        f"{module} imports {target}"
        for module, path in SOURCES
        for target in imported(path)
        if module.startswith("agnostic.") and target.partition(".")[0] == "agnostic"
        if part_of(target) is None and target != "agnostic.__version__"
    ]
    assert wrong == []


def test_the_core_imports_no_framework():
    wrong = [
        f"{module} imports {target}"
        for module, path in SOURCES
        for target in imported(path)
        if module.startswith("agnostic.") and target.partition(".")[0] in FRAMEWORKS
    ]
    assert wrong == []


@pytest.mark.parametrize("code", ["import agnostic", "from agnostic import optim, snapshot, train"])
def test_importing_loads_no_framework_nor_numba_or_scipy(code):
    listing = f"{code}; import sys; print(*{{name.partition('.')[0] for name in sys.modules}})"
    loaded = set(subprocess.check_output([sys.executable, "-c", listing], text=True).split())
    assert "agnostic" in loaded
    assert loaded & {*FRAMEWORKS, "scipy"} == set()
