"""Optimizers that know their hardware. Each class takes any rule, and parameters."""

from agnostic.hardware._edge import EdgeOptimizer, PowerStats
from agnostic.hardware._gpu import GPUMemoryStats, GPUOptimizer
from agnostic.hardware._optimizer import HardwareOptimizer, HardwareStats
from agnostic.hardware._simd import SIMDOptimizer

__all__ = [
    "EdgeOptimizer",
    "GPUMemoryStats",
    "GPUOptimizer",
    "HardwareOptimizer",
    "HardwareStats",
    "PowerStats",
    "SIMDOptimizer",
]
