"""Choosing the class of a bound optimizer from what its rule can do."""

from __future__ import annotations

import functools
from typing import Any

from agnostic.optim._rule import Rule
from agnostic.optim._rules._second_order import SecondOrderRule
from agnostic.optim._views._meta import (
    CompositeOptimizer,
    GroupedOptimizer,
    LookaheadOptimizer,
    MetaOptimizer,
    ScheduledOptimizer,
)
from agnostic.optim._views._momentum import (
    AdaptiveMomentumOptimizer,
    ClassicalMomentumOptimizer,
    MomentumOptimizer,
)
from agnostic.optim._views._second_order import SecondOrderOptimizer
from agnostic.optim._views._stateful import SerializableOptimizer, StatefulOptimizer
from agnostic.optim._wrappers._averages import Lookahead
from agnostic.optim._wrappers._composite import Composite
from agnostic.optim._wrappers._groups import Groups
from agnostic.optim._wrappers._wrapper import Nest


def class_for(rule: Rule, bare: bool) -> Any:
    """The class for `rule`; if `bare`, as if it had no schedule."""
    scheduled = not bare and any(callable(getattr(x, "lr", None)) for x in rule._walk())
    first, second = [getattr(rule, x, None) for x in ("_first_moment", "_second_moment")]
    fits = {
        LookaheadOptimizer: isinstance(rule, Lookahead),
        CompositeOptimizer: isinstance(rule, Composite),
        GroupedOptimizer: isinstance(rule, Groups),
        SecondOrderOptimizer: isinstance(rule, SecondOrderRule),
        AdaptiveMomentumOptimizer: second is not None,
        ClassicalMomentumOptimizer: first and not second and hasattr(rule, "nesterov"),
        MomentumOptimizer: first is not None,
        ScheduledOptimizer: scheduled,
        MetaOptimizer: isinstance(rule, Nest),
        StatefulOptimizer: True,
        SerializableOptimizer: True,
    }
    return _combined(tuple([cls for cls, fit in fits.items() if fit]))


@functools.cache
def _combined(classes: tuple[type, ...]) -> type:
    """A class with no members of its own that derives from all of `classes`, named as the first."""
    return type(classes[0].__name__, classes, {"__doc__": classes[0].__doc__})
