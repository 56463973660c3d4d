"""Kernels for the named primitives of `ag.nn`, in float32. Numba loads when one first runs."""

from agnostic_numpy._nn._ops import nn_primitives

__all__ = ["nn_primitives"]
