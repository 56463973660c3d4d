"""The learner on modules under `fully_shard`, on real ranks. The checks are in the job's script."""

import re
from pathlib import Path

import pytest

from distributed.jobs import launch, succeed
from support import LONG, only_if_long

SCRIPT = Path(__file__).with_name("fsdp_learner_ranks.py")
CHECKS = re.findall(r"@check\ndef (\w+)", SCRIPT.read_text(encoding="utf-8"))
CHECKS = [name for name in CHECKS if LONG or "lora" not in name]  # peft is slow to import
ANYWHERE = ["rows_and_tokens_weigh_as_in_one_process", "every_way_to_shard", "wrappers_of_the_rule"]


def assert_passed(output, ranks, *names):
    for name in names:
        assert output.count(f"{name} passed on rank") == ranks, output[output.find(name) :][:8000]


@pytest.fixture(scope="module")
def output():
    return succeed("torch by hand", 2, SCRIPT, *CHECKS, timeout=900)


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(output, name):
    assert_passed(output, 2, name)


@only_if_long
def test_on_one_rank():
    assert_passed(succeed("torch by hand", 1, SCRIPT, ANYWHERE[0]), 1, ANYWHERE[0])


@only_if_long
def test_on_four_ranks():
    names = ["hsdp", "a_share_or_a_batch_without_weight", *ANYWHERE]
    assert_passed(succeed("torch by hand", 4, SCRIPT, *names, timeout=900), 4, *names)


@only_if_long
def test_an_error_on_one_rank_ends_the_other():
    ended = launch("torch by hand", 2, SCRIPT, "fail")
    assert all(ended.codes) and "a bad batch" in ended.output, ended.output
    assert "timed out" not in ended.output.lower(), ended.output
