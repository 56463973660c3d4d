"""What the project's other packages may use of this one. None of it is public."""

from agnostic.optim._base import BaseRule
from agnostic.optim._binding import Binding
from agnostic.optim._config import classes_in, from_config, to_config
from agnostic.optim._elementwise import TensorRule
from agnostic.optim._formulas import bias_correction, ema, is_on
from agnostic.optim._hosts import (
    cores,
    keeps_average,
    own_settings,
    warn_of_own_settings,
    warn_of_plateau,
    without_decay,
)
from agnostic.optim._optimizer import OMITTED, view
from agnostic.optim._parameters import RESIDUAL, Parameters
from agnostic.optim._periodic import did_not_converge, periodic
from agnostic.optim._piecewise import PiecewiseStepper, coupling
from agnostic.optim._precision import seed_slot
from agnostic.optim._pure import needs_no_gradients, rule_compiles, step_inputs
from agnostic.optim._rates import (
    DEFAULT,
    map_rates,
    metric_followers,
    named_rates,
    observed,
    rate_at,
)
from agnostic.optim._settings import (
    BETAS,
    DECAY,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    RATE,
    SHARE,
    Check,
    checked,
    flag,
    integer,
    number,
    one_of,
    optional,
    plain_value,
    require,
    required,
    setting,
    settle,
    suggest,
    unknown_setting,
    whole_number,
    with_values,
)
from agnostic.optim._state import fitting, slot_error, split_state, state_tree
from agnostic.optim._step import (
    CLEARED_AT,
    LIMIT,
    Outcome,
    StepContext,
    below_limit,
    scalar_beside,
    scoped,
    select,
    select_leaf,
    with_gradient,
    with_state,
)
from agnostic.optim._subrule import Subrule
from agnostic.optim._wrappers._loss_scale import LEAST_SCALE
from agnostic.optim._wrappers._quantized import BITS, code_kinds, with_bits
from agnostic.optim._wrappers._selectors import WholeShapes
from agnostic.optim._wrappers._wrapper import Wrapper, innermost
