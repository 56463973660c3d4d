"""Optimizers on sharded JAX parameters, in one process and in two."""

from pathlib import Path

from distributed.jobs import succeed
from support import BACKENDS, only_if_long

SCRIPT = Path(__file__).with_name("jax_optimizers.py")


def check(processes, checks):
    flags = f"--xla_force_host_platform_device_count={4 // processes}"
    flags += " --xla_backend_optimization_level=0"
    succeed("jax", processes, SCRIPT, *checks.split(), timeout=900, XLA_FLAGS=flags)


if "jax" in BACKENDS:

    def test_one_process():
        check(
            1,
            "fused:auto quantized:explicit matrices:explicit:set gradients_elsewhere:explicit "
            "pure:explicit drop_in:auto drop_in:explicit edited:auto",
        )

    def test_two_processes():
        check(2, "fused:explicit ported:auto")

    @only_if_long
    def test_every_rule():
        check(1, "every_rule:explicit")

    @only_if_long
    def test_other_kinds_of_mesh():
        check(
            1,
            "fused:mixed fused:explicit:set quantized:mixed matrices:auto pure:auto "
            "edited:explicit mixed_leaves:explicit ported:explicit:set second_order:auto "
            "functions:explicit several_devices:auto half_precision:explicit "
            "mixed_leaves:auto functions:auto",
        )
        check(
            2,
            "matrices:auto quantized:explicit edited:explicit drop_in:auto "
            "gradients_elsewhere:auto",
        )
