"""The named primitives as Numba kernels on NumPy arrays, for every adapter that runs on a CPU.

The kernels are serial and release the GIL. Each adds its terms in one fixed order, so a result
depends on neither alignment, threads nor the processor's vector width. Numba is imported at the
first call.
"""

from agnostic_trace.host._calls import sampled_matmul, scatter_add, sparse_matmul, threefry, uniform

__all__ = ["sampled_matmul", "scatter_add", "sparse_matmul", "threefry", "uniform"]
