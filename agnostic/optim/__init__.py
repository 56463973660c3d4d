"""Optimizers: immutable rules, their pure `init` and `update`, and the stateful form `bind`."""

from agnostic.optim import schedules
from agnostic.optim._elementwise import ElementwiseRule
from agnostic.optim._optimizer import Optimizer
from agnostic.optim._rule import Rule
from agnostic.optim._rules._adam import Adam, AdamW
from agnostic.optim._rules._sgd import SGD
from agnostic.optim._schedule import Schedule
from agnostic.optim._wrappers._accumulate import Accumulate
from agnostic.optim._wrappers._averages import Average, Lookahead
from agnostic.optim._wrappers._clip import Clip
from agnostic.optim._wrappers._composite import Composite
from agnostic.optim._wrappers._groups import Groups

__all__ = [
    "SGD",
    "Accumulate",
    "Adam",
    "AdamW",
    "Average",
    "Clip",
    "Composite",
    "ElementwiseRule",
    "Groups",
    "Lookahead",
    "Optimizer",
    "Rule",
    "Schedule",
    "schedules",
]
