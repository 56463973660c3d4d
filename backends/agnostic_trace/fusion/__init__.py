"""Fused optimizer steps, generated from one recording of the rule.

`_recording` runs the step on stand-ins and gives a `Recipe`. `_in_place` runs a recipe as loops
over raw memory, which `_numba` and `_cuda` write for `_host` and `_cupy` to launch;
`_replay` runs it as one XLA program.
"""

from agnostic_trace.fusion._cupy import CudaStepper
from agnostic_trace.fusion._host import HostEngine, HostLaunch, default_threads
from agnostic_trace.fusion._in_place import InPlaceStepper, Memory
from agnostic_trace.fusion._loop import Line, Loop
from agnostic_trace.fusion._plan import Launch, Launcher
from agnostic_trace.fusion._replay import Misfit, Program, ReplayStepper, Run
