"""A run that was saved in shards goes on anywhere, as the unbroken run does."""

import shutil
from pathlib import Path

import pytest

from distributed.jobs import succeed
from sharded.resumed_runs import STOP, assert_close, fit, on_numpy, resumed, unbroken
from support import only_if_long

PROGRAM = Path(__file__).with_name("resumed_runs.py")


def devices(count):
    return {"XLA_FLAGS": f"--xla_force_host_platform_device_count={count}"}


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    """Holds ``fsdp``, a run that 2 ranks have stopped. Their job makes checks of its own."""
    root = tmp_path_factory.mktemp("runs")
    fit(on_numpy(root / "numpy"), stop_at=STOP)
    succeed("torch by hand", 2, PROGRAM, "two_ranks", root)
    return root


@pytest.fixture(scope="module")
def mesh(fsdp):
    """Also holds ``mesh-1``, a run that was stopped on 4 devices, which took over ``fsdp`` too."""
    succeed("jax", 1, PROGRAM, "mesh", fsdp, **devices(4))
    return fsdp


@pytest.mark.parametrize("name", ["fsdp", "mesh-1"])
def test_numpy_takes_over(mesh, name, tmp_path):
    shutil.copytree(mesh / name, tmp_path / name)
    assert_close(resumed(on_numpy, tmp_path / name), unbroken())


def test_three_ranks_take_over_from_two_and_from_a_mesh(mesh):
    succeed("torch by hand", 3, PROGRAM, "three_ranks", mesh)


@only_if_long
def test_a_mesh_of_two_processes(fsdp):
    succeed("jax", 2, PROGRAM, "mesh", fsdp, **devices(2))
