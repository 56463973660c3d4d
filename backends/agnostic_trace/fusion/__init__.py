"""Fused optimizer steps, generated from one recording of the rule.

`_recording` runs the step on stand-ins and gives a `Recipe`. `_in_place` runs a recipe as loops
over raw memory, which `_numba` and `_cuda` compile; `_replay` runs it as one XLA program.
"""
