"""What the project's other packages may use of this one. None of it is public."""

from agnostic.nn._operands import TWINS
from agnostic.nn._windows import padded, window_counts
