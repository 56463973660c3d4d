"""Settings that are edited again and again, as run-time hyperparameters of a recorded step.

A rule works out `1 − β` and `log β` in double precision before they meet an array. So those are
worked out on the host and given to the step beside β, whose bits then equal those with a constant.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from agnostic.backend._internal import Namespace, dtype_name, is_array
from agnostic.errors import BackendError
from agnostic.optim._rates import split_rates
from agnostic.optim._settings import with_values

Label = tuple[str, int | None]
"""A setting's name, and the position in it if it is a tuple. It holds for all groups alike."""

_MARK = object()
_DERIVED = 3


class SplitRule(NamedTuple):
    """A rule, as what a stepper records and the hyperparameters that it is given at each step."""

    skeleton: Any
    rates: list[float]
    numbers: list[float]
    """For each setting that the skeleton has a mark for: itself, its complement and its log."""
    labels: frozenset[Label]


def _map_entries(rule: Any, fn: Callable[[Label, Any], Any]) -> Any:
    """`rule` with `fn(label, x)` for each float other than 0 and each mark in it, but the rates."""

    def entry(label: Label, x: Any) -> Any:
        wanted = label[0] != "lr" and (x is _MARK or (type(x) is float and x))
        return fn(label, x) if wanted else x

    return _map_settings(rule, entry)


def map_arrays(rule: Any, fn: Callable[[Any], Any]) -> Any:
    """`rule` with `fn(x)` for each setting that is an array, as one that optax injects is."""
    return _map_settings(rule, lambda label, x: fn(x) if is_array(x) else x)


def _map_settings(rule: Any, entry: Callable[[Label, Any], Any]) -> Any:
    if parts := rule._parts():
        rule = rule._with_parts(tuple([_map_settings(part, entry) for part in parts]))
    values = {
        name: tuple([entry((name, at), y) for at, y in enumerate(x)])
        if type(x) is tuple
        else entry((name, None), x)
        for name, x in vars(rule).items()
        if name in rule.__dataclass_fields__
    }
    return with_values(rule, **values)


def _entries(rule: Any) -> dict[Label, list[Any]]:
    found: dict[Label, list[Any]] = {}
    _map_entries(rule, lambda label, x: found.setdefault(label, []).append(x))
    return found


def edited(old: Any, new: Any) -> set[Label]:
    """The settings that are floats in both rules, and differ."""
    before = _entries(old)
    return {label for label, values in _entries(new).items() if before.get(label, values) != values}


def split_rule(rule: Any, labels: frozenset[Label]) -> SplitRule:
    """Take the rates and these settings out of `rule`."""
    skeleton, rates = split_rates(rule)
    numbers: list[float] = []

    def take(label: Label, x: float) -> Any:
        if label not in labels:
            return x
        numbers.extend([x, 1 - x, math.log(abs(x))])
        return _MARK

    return SplitRule(_map_entries(skeleton, take) if labels else skeleton, rates, numbers, labels)


def count_hyperparams(skeleton: Any) -> tuple[int, int]:
    """How many rates and how many numbers go with `skeleton`."""
    marks = sum(x is _MARK for values in _entries(skeleton).values() for x in values)
    return len(split_rates(skeleton)[1]), _DERIVED * marks


def with_settings(skeleton: Any, xp: Namespace, numbers: Sequence[Any]) -> Any:
    """`skeleton` with the settings that `numbers` stand for. They may be traced arrays."""
    source = iter(numbers)

    def restored(label: Label, x: Any) -> Any:
        if x is not _MARK:
            return x
        value, complement, log = [next(source) for _ in range(_DERIVED)]
        if not is_array(value):
            return value
        return _RunTimeSetting(xp, value, _RunTimeNumber(xp, complement), _RunTimeNumber(xp, log))

    return _map_entries(skeleton, restored) if numbers else skeleton


def _refuse(*args: Any, **options: Any) -> Any:
    raise BackendError("the rule needs the value of a setting that changes")


def _meeting(op: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: _RunTimeNumber, other: Any) -> Any:
        if not is_array(other) or dtype_name(other.dtype) not in ("float32", "float64"):
            _refuse()
        own = self._xp.astype(self._value, other.dtype)
        return op(other, own) if reflected else op(own, other)

    return method


class _RunTimeNumber:
    """Stands for a Python float in arithmetic with an array. Any other use is an error."""

    # By these the operators of NumPy's arrays and of recorded ones leave the work to this class.
    __array_ufunc__, agnostic_number = None, True

    def __init__(self, xp: Namespace, value: Any) -> None:
        self._xp, self._value = xp, value

    __add__, __radd__ = _meeting(operator.add), _meeting(operator.add, reflected=True)
    __sub__, __rsub__ = _meeting(operator.sub), _meeting(operator.sub, reflected=True)
    __mul__, __rmul__ = _meeting(operator.mul), _meeting(operator.mul, reflected=True)
    __truediv__ = _meeting(operator.truediv)
    __rtruediv__ = _meeting(operator.truediv, reflected=True)
    __array__ = __bool__ = __eq__ = __ne__ = __hash__ = _refuse


class _RunTimeSetting(_RunTimeNumber):
    """A setting that is not 0, with its complement and its logarithm."""

    def __init__(self, xp: Namespace, value: Any, complement: Any, log: Any) -> None:
        super().__init__(xp, value)
        self._complement, self._log = complement, log

    def __bool__(self) -> bool:
        return True

    def __rsub__(self, other: Any) -> Any:
        if type(other) in (int, float) and other == 1:
            return self._complement
        return super().__rsub__(other)

    def log(self) -> Any:
        """What `logarithm` gives."""
        return self._log
