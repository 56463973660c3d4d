"""Optimizers: immutable rules, their pure `init` and `update`, and the stateful form `bind`."""

from agnostic.optim import schedules
from agnostic.optim._config import OptimizerFactory, add_built_in, available, create
from agnostic.optim._elementwise import ElementwiseRule
from agnostic.optim._execution import Execution
from agnostic.optim._optimizer import Optimizer
from agnostic.optim._rates import Schedule
from agnostic.optim._rule import Rule
from agnostic.optim._rules._adabelief import AdaBelief
from agnostic.optim._rules._adadelta import Adadelta
from agnostic.optim._rules._adafactor import Adafactor
from agnostic.optim._rules._adagrad import Adagrad
from agnostic.optim._rules._adam import Adam, AdamW
from agnostic.optim._rules._adamax import Adamax
from agnostic.optim._rules._adan import Adan
from agnostic.optim._rules._ademamix import AdEMAMix
from agnostic.optim._rules._adopt import ADOPT
from agnostic.optim._rules._asgd import ASGD
from agnostic.optim._rules._ftrl import FTRL
from agnostic.optim._rules._lamb import LAMB
from agnostic.optim._rules._lars import LARS
from agnostic.optim._rules._lbfgs import LBFGS
from agnostic.optim._rules._lion import Lion
from agnostic.optim._rules._muon import Muon
from agnostic.optim._rules._nadam import NAdam
from agnostic.optim._rules._newton_cg import NewtonCG
from agnostic.optim._rules._novograd import NovoGrad
from agnostic.optim._rules._radam import RAdam
from agnostic.optim._rules._rmsprop import RMSprop
from agnostic.optim._rules._rprop import Rprop
from agnostic.optim._rules._schedule_free import ScheduleFreeAdamW
from agnostic.optim._rules._sgd import SGD
from agnostic.optim._rules._yogi import Yogi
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
from agnostic.optim._wrappers._accumulate import Accumulate
from agnostic.optim._wrappers._averages import Average, Lookahead
from agnostic.optim._wrappers._clip import Clip
from agnostic.optim._wrappers._composite import Composite
from agnostic.optim._wrappers._groups import Groups
from agnostic.optim._wrappers._quantized import Quantized

__all__ = [
    "ADOPT",
    "ASGD",
    "FTRL",
    "LAMB",
    "LARS",
    "LBFGS",
    "SGD",
    "Accumulate",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "AdaptiveMomentumOptimizer",
    "Average",
    "ClassicalMomentumOptimizer",
    "Clip",
    "Composite",
    "CompositeOptimizer",
    "ElementwiseRule",
    "Execution",
    "GroupedOptimizer",
    "Groups",
    "Lion",
    "Lookahead",
    "LookaheadOptimizer",
    "MetaOptimizer",
    "MomentumOptimizer",
    "Muon",
    "NAdam",
    "NewtonCG",
    "NovoGrad",
    "Optimizer",
    "OptimizerFactory",
    "Quantized",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "Schedule",
    "ScheduleFreeAdamW",
    "ScheduledOptimizer",
    "SecondOrderOptimizer",
    "SerializableOptimizer",
    "StatefulOptimizer",
    "Yogi",
    "available",
    "create",
    "schedules",
]

add_built_in([*globals().values(), *vars(schedules).values()])
