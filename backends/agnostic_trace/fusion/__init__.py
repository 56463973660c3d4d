"""Fused optimizer steps, generated from one recording of the rule.

`_recording` runs the step on stand-ins and gives a `Recipe`. `_in_place` runs a recipe as loops
over raw memory, which `_numba` writes for `_host` to launch, or `agnostic_trace.cuda` for a GPU;
`_replay` runs it as one XLA program. `_nest` has the loops over several axes that
`agnostic_trace.stacked` needs.
"""

from agnostic_trace.fusion._host import REDUCERS, HostEngine, HostLaunch, default_threads
from agnostic_trace.fusion._in_place import InPlaceStepper, Memory
from agnostic_trace.fusion._loop import OPERATORS, Line, Loop, chunk_table
from agnostic_trace.fusion._nest import NestLaunch, Tiling
from agnostic_trace.fusion._passes import BatchPass, rounds, stages
from agnostic_trace.fusion._plan import Combiner, Launch, Launcher, Scalars, StepEngine, StepPlan
from agnostic_trace.fusion._products import ProductLaunch
from agnostic_trace.fusion._recipe import (
    GRAD,
    PARAM,
    RANDOM_ROUND,
    REDUCTIONS,
    Lowering,
    Recipe,
    Value,
    ancestors,
)
from agnostic_trace.fusion._recording import LeafLayout, record_elementwise, recorded_total
from agnostic_trace.fusion._replay import Misfit, Program, ReplayStepper, Run
from agnostic_trace.fusion._split import SplitRecorder
