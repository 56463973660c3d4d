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
FRAMEWORKS = {
    "torch": ["as_ddp", *([*CHECKS, "split_streams"] if LONG else CHECKS[:1])],
    **({"jax": CHECKS} if LONG else {}),
}


def test_three_ranks_give_the_numbers_of_one_process(tmp_path):
    succeed("mpi", 3, PROGRAM, tmp_path, "numpy", *CHECKS)


@pytest.mark.parametrize("backend", [x for x in FRAMEWORKS if x in BACKENDS])
def test_two_ranks_of_a_framework(backend, tmp_path):
    launcher = "torch by hand" if backend == "torch" else backend
    succeed(launcher, 2, PROGRAM, tmp_path, backend, *FRAMEWORKS[backend])
