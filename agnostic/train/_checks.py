"""Checks of single settings."""

from typing import Any

import numpy as np

from agnostic.backend._primitives import is_whole
from agnostic.errors import DataError

MAX_COUNT = 2**31 - 1


def whole_number(name: str, value: Any, *, least: int) -> int:
    """`value`, if it is an integer that a counter can hold."""
    if not is_whole(value) or not least <= value <= MAX_COUNT:
        raise DataError(f"{name} must be an integer from {least} to 2**31 - 1, but got {value!r}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """`value`, if it is true or false."""
    if not isinstance(value, (bool, np.bool_)):
        raise DataError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)
