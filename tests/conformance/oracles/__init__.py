"""Independent references for the stored traces. They import nothing of the library.

Each area has a module here with `oracle(name)`, which gives the `Oracle` of the case of that name.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Oracle:
    source: str
    compute: Callable
    """Takes the case's `given` as keywords, and returns the same trees, in float64."""
    tolerance: float = 1e-9
    """Looser only where the reference itself rounds to float32."""
    dtype: str | None = None
    """That of the trace, where it should be wider than any in which the case runs."""
