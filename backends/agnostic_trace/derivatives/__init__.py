"""The table of derivative rules.

A rule is `rule(xp, g, y, *args, **options)`: from the gradient `g` of the result `y` of an
operation, it gives the gradient of one operand. An entry holds one rule for each operand, with
`None` where no gradient flows, or is a single function that gives the gradients of all operands.
The caller sums over broadcast axes and restores the dtype. Rules call only the namespace, so they
are recorded like any other code, which gives higher derivatives and compiled gradients.
"""

from typing import Any

from agnostic_trace.derivatives import (
    _elementwise,
    _factorizations,
    _products,
    _reductions,
    _shapes,
)
from agnostic_trace.derivatives._shapes import SliceGradient

__all__ = ["RULES", "SliceGradient"]

RULES: dict[str, Any] = (
    _elementwise.RULES | _factorizations.RULES | _products.RULES | _reductions.RULES | _shapes.RULES
)
