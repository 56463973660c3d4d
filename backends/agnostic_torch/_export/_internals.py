"""PyTorch's private names for exporting. Some load SymPy, which other uses are spared."""

from agnostic_trace import private

decompositions = private("torch._decomp:decomposition_table") or {}
python_dispatcher = private("torch._dispatch.python:enable_python_dispatcher")
ValueRanges = private("torch.utils._sympy.value_ranges:ValueRanges")
bound_sympy = private("torch.utils._sympy.value_ranges:bound_sympy")
real_tensors = private("torch.utils._python_dispatch:_disable_current_modes")
