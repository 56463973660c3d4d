"""Generated CUDA kernels, for the memory of any framework: the optimizer's step, and draws.

`_source` spells a recipe's operations in CUDA. `_loops` and `_scalars` write a step's kernels with
it, which `_stepper` launches, and `_draws` does both for random numbers. `_driver` talks to CUDA.
"""

from agnostic_trace.cuda._draws import draw, fold, threefry
from agnostic_trace.cuda._driver import Gpu, gpu
from agnostic_trace.cuda._stepper import CudaEngine, CudaStepper
