"""What the project's other packages may use of this one. None of it is public."""

from agnostic.port._describe import describe, modules_of, tree_units
from agnostic.port._diff._recording import (
    BaseRecorder,
    Calls,
    check_loss_function,
    loss_in,
    patched,
    refuse,
)
from agnostic.port._findings import Findings, Remarks
from agnostic.port._flatten import Upstream, follow
from agnostic.port._forms import Unit, batch_norm_settings, conv_settings
from agnostic.port._learner import Trainer, is_learner
from agnostic.port._model import GATES, Model, Spec, join
from agnostic.port._optimizer import (
    SEPARATE_CLIPPING,
    Group,
    OptimizerInfo,
    Sample,
    number,
    rule_groups,
)
from agnostic.port._plan import ImportPlan
from agnostic.port._rates import scaled
from agnostic.port._run import write_run
