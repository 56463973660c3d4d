"""Ranks that bring their own loaders, and validation that is divided among ranks."""

from pathlib import Path

import pytest

from distributed.jobs import succeed
from support import BACKENDS, LONG

PROGRAM = Path(__file__).with_name("rank_loaders.py")
CHECKS = [
    "shapes_and_counts",
    "kinds_of_loader",
    "buffers_of_idle_ranks",
    "starting_alike",
    "other_dtypes_are_the_same_batch",
    "own_noise",
    "resuming",
    "by_steps",
    "signalled_in_validation",
    "failing",
    "divided_validation",
    "written_in_validation",
    "collective_model",
]
FEW = ["shapes_and_counts", "resuming", "failing", "divided_validation"]
MORE = [*CHECKS, "split_streams"]
JOBS = {
    "numpy": ("mpi", 3, CHECKS),
    "torch": ("torch by hand", 2, ["as_ddp", *(MORE if LONG else CHECKS[:1])]),
    **({"jax": ("jax", 2, FEW)} if LONG else {}),
}


@pytest.mark.parametrize("backend", [x for x in JOBS if x in {"numpy", *BACKENDS}])
def test_ranks_give_the_numbers_of_one_process(backend, tmp_path):
    launcher, ranks, checks = JOBS[backend]
    succeed(launcher, ranks, PROGRAM, tmp_path, backend, *checks)
