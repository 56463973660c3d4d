"""The two commonest checks of an argument."""

from typing import Any

from agnostic.optim._settings import FLAG, checked, integer


def whole_number(name: str, value: Any, *, least: int) -> int:
    """`value`, if it is an integer that a counter can hold."""
    return int(checked(name, value, integer(least)))


def flag(name: str, value: Any) -> bool:
    """`value`, if it is true or false."""
    return bool(checked(name, value, FLAG))
