"""Taking the learning rates out of a rule, so that a new rate needs no new recording."""

from collections.abc import Callable, Sequence
from typing import Any

from agnostic.backend._arrays import is_array
from agnostic.backend._registry import backend_of
from agnostic.optim._rule import Rule
from agnostic.optim._settings import NON_NEGATIVE, require, with_values


def split_rates(rule: Rule) -> tuple[Rule, list[float]]:
    """`rule` with 0 for each rate that is not a schedule, and those rates."""
    rates: list[float] = []

    def take(lr: Any) -> float:
        rates.append(float(backend_of(lr).to_numpy(lr) if is_array(lr) else lr))
        require(type(rule).__name__, "lr", rates[-1], NON_NEGATIVE)
        return 0.0

    return _mapped(rule, take), rates


def with_rates(rule: Rule, rates: Sequence[Any]) -> Rule:
    """The inverse of `split_rates`. The rates may be traced arrays."""
    source = iter(rates)
    return _mapped(rule, lambda lr: next(source))


def _mapped(rule: Rule, fn: Callable[[Any], Any]) -> Rule:
    if parts := rule._parts():
        return rule._with_parts(tuple(_mapped(part, fn) for part in parts))
    lr = getattr(rule, "lr", None)
    return with_values(rule, lr=fn(lr)) if is_array(lr) or isinstance(lr, (int, float)) else rule
