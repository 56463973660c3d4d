"""`SIMDOptimizer`: what the generated code makes of the processor's vector units."""

from __future__ import annotations

from typing import Any

from agnostic.hardware._optimizer import HardwareOptimizer
from agnostic.tree._internal import Tree


class SIMDOptimizer(HardwareOptimizer):
    """An optimizer that reports the vectors in its own machine code."""

    def vector_width(self) -> int | None:
        """How many elements one instruction of the step works on, such as 8 for float32 in AVX2.

        It is read from the assembly of the generated loops, and is the least of them: 1 for a loop
        without vectors. It is `None` if there is none to read, as under XLA or on the plain path.
        """
        bits = self._binding._stepper._vector_bits()
        wide = any(dtype == "float64" for _, dtype in self._binding.tree.expected)
        return None if bits is None else max(1, bits // (64 if wide else 32))

    def simd_available(self) -> bool:
        """Whether the step is known to use vector instructions."""
        return (self.vector_width() or 1) > 1

    def is_hardware_compatible(self) -> bool:
        """The same as `simd_available`."""
        return self.simd_available()

    def simd_update(self, params: Tree, grads: Tree, **inputs: Any) -> Tree:
        """The parameters after a step from `params`, valid until the next step.

        Other arrays than the last result are copied in, and are not changed.
        """
        return self._update(params, grads, inputs)
