"""`Setting`: a property of an optimizer that is one setting of its rule."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from agnostic.optim._optimizer import Optimizer
from agnostic.optim._views._rate import number

Value = TypeVar("Value")


class Setting(property, Generic[Value]):
    """Reads the rule's setting `name`, or `absent` if it has none. The rule checks new values."""

    def __init__(self, name: str, doc: str, absent: Value | None = None) -> None:
        def read(opt: Optimizer) -> Any:
            return getattr(opt.rule, name, absent)

        def write(opt: Optimizer, value: Value) -> None:
            opt._place.replace(**{name: number(value)})

        super().__init__(read, write)
        self.__doc__ = doc
