"""The learner on a JAX mesh of 4 devices. The checks are in the job's script."""

from pathlib import Path

import pytest

from distributed.jobs import succeed
from support import LONG

SCRIPT = Path(__file__).with_name("mesh_checks.py")
IN_ONE = [
    "options_follow_the_unsharded_run",
    "scatters_of_uneven_rows",
    "grouped_convolutions_and_overlapping_pools",
    "work_is_divided_and_compiled_once",
    "code_that_states_its_shardings",
    "shard_map_reads_the_real_shardings",
    "custom_step",
    "a_plain_model_takes_sharded_batches",
    "llama_with_adamw",
]
IN_TWO = ["own_loaders_are_joined", "batches_that_cannot_be_joined", "refusals", "llama_with_muon"]
if LONG:
    BOTH = ["sharded_data_and_resuming", "flax_modules"]
    IN_TWO += ["scatters_of_uneven_rows", "grouped_convolutions_and_overlapping_pools"]
    IN_ONE += [*BOTH, "llama_with_muon", "every_kind_of_mesh", "other_rules_and_eager_steps"]
    IN_ONE += ["models_of_the_manual", "llama_of_transformers"]
    IN_TWO += [*BOTH, "llama_with_adamw", "own_data_in_other_forms", IN_ONE[0], "custom_step"]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    outputs = {}

    def of(ranks, names):
        if ranks not in outputs:
            arguments = SCRIPT, tmp_path_factory.mktemp("mesh"), *names
            devices = {"JAX_NUM_CPU_DEVICES": 4 // ranks, "XLA_FLAGS": ""}
            outputs[ranks] = ""  # a job that fails is not run again
            outputs[ranks] = succeed("jax", ranks, *arguments, timeout=900, **devices)
        return outputs[ranks]

    return of


@pytest.mark.parametrize(("ranks", "name"), [(1, x) for x in IN_ONE] + [(2, x) for x in IN_TWO])
def test_on_a_mesh(output, ranks, name):
    text = output(ranks, IN_ONE if ranks == 1 else IN_TWO)
    assert text.count(f"{name} passed on rank") == ranks, text[text.find(name) :][:8000]
