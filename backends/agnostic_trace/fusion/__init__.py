"""Fused optimizer steps, generated from one recording of the rule.

`_recording` runs the step on stand-ins and gives a `Recipe`. `_in_place` runs a recipe as loops
over raw memory, which `_numba` and `_cuda` write for `_host` and `_cuda_engine` to launch;
`_replay` runs it as one XLA program.
"""
