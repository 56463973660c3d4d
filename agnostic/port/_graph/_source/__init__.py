"""`PortedModel.source`: a model's graphs as Python.

`_lowering` makes statements of a graph, and `_modes` merges those of training and evaluation.
`_layers` gathers them in functions, with the loops that `_loops` finds. `_function` writes one
function, and `_module` the file, which ends with a copy of `_runtime`.
"""
