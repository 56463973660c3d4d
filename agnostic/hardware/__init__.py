"""Optimizers that know their hardware. Each class takes any rule, and parameters."""

from agnostic.hardware._optimizer import (
    EdgeOptimizer,
    GPUMemoryStats,
    GPUOptimizer,
    HardwareOptimizer,
    HardwareStats,
    PowerStats,
    SIMDOptimizer,
)

__all__ = [
    "EdgeOptimizer",
    "GPUMemoryStats",
    "GPUOptimizer",
    "HardwareOptimizer",
    "HardwareStats",
    "PowerStats",
    "SIMDOptimizer",
]
