"""The wheel, built by way of the sdist, holds the packages whole and nothing else."""

import configparser
import email
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name

import pytest
from packaging.requirements import Requirement

import agnostic as ag

ROOT = Path(__file__).parents[2]
PACKAGES = [
    ROOT / "agnostic",
    *ROOT.glob("backends/agnostic_*"),
    *ROOT.glob("conformance/agnostic_*"),
]
INFO = f"agnostic_train-{ag.__version__}.dist-info"


def build(target, source, folder):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder / target]
    subprocess.run(command, cwd=source, check=True)
    (built,) = (folder / target).iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    with tarfile.open(build("sdist", ROOT, folder)) as sdist:
        sdist.extractall(folder / "source", filter="data")
    (source,) = (folder / "source").iterdir()
    with zipfile.ZipFile(build("wheel", source, folder)) as archive:
        yield archive


def test_it_holds_every_file_of_the_packages_and_no_other(wheel):
    shipped = {name for name in wheel.namelist() if not name.startswith(INFO)}
    assert shipped == {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {PurePosixPath(name).suffix for name in shipped} == {".py", ".typed", ".css", ".json"}


def test_it_holds_type_markers_traces_and_the_licence(wheel):
    expected = {f"{package.name}/py.typed" for package in PACKAGES}
    expected |= {"agnostic_conformance/traces/rules.json", f"{INFO}/licenses/LICENSE"}
    assert expected - set(wheel.namelist()) == set()


def test_its_entry_points_lead_somewhere(wheel):
    points = configparser.ConfigParser()
    points.read_string(wheel.read(f"{INFO}/entry_points.txt").decode())
    assert set(points["console_scripts"]) == {"agnostic", "agnostic-conformance"}
    assert all(callable(resolve_name(target)) for target in points["console_scripts"].values())
    assert hasattr(resolve_name(points["pytest11"]["agnostic_conformance"]), "pytest_addoption")


def test_each_requirement_has_a_lower_bound_and_no_cap(wheel):
    metadata = email.message_from_bytes(wheel.read(f"{INFO}/METADATA"))
    for requirement in map(Requirement, metadata.get_all("Requires-Dist")):
        assert [bound.operator for bound in requirement.specifier] == [">="], requirement
