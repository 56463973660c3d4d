"""Optimizers on DTensors, on real ranks. The checks are in `job_torch_optim`."""

from pathlib import Path

import pytest

from distributed.jobs import succeed
from support import only_if_long

JOB = Path(__file__).with_name("job_torch_optim.py")
CHECKS = [
    *("collectives", "to_host", "fused", "foreach", "rounded", "call_by_call", "skipping", "pure"),
    *("edited", "flagged", "closures", "replacements", "averaged", "whole_state_dict"),
    *("checkpointed", "ported", "refusals", "differing_inputs"),
]


def check(ranks, checks, folder):
    output = succeed("torch by hand", ranks, JOB, *checks, FOLDER=folder)
    assert [x for x in checks if f"passed {x}" not in output] == []


def test_two_ranks_follow_the_unsharded_run(tmp_path):
    check(2, CHECKS, tmp_path)


@only_if_long
def test_every_rule_and_a_llama(tmp_path):
    check(2, ["prodigy", "every_rule", "llama"], tmp_path)


@only_if_long
@pytest.mark.parametrize("ranks", [3, 4])
def test_more_ranks_and_a_mesh_of_two_axes(ranks, tmp_path):
    check(ranks, CHECKS + ["tensor_parallel"] * (ranks == 4), tmp_path)
