"""What the project's other packages may use of this one. None of it is public."""

from agnostic.port._checkpoints._keys import KeyMap, StridedView
from agnostic.port._checkpoints._pretrained import CONFIG_FILES, EXTRA, PROCESSOR_FILES, packed
from agnostic.port._checkpoints._safetensors import local_path, read_index, weight_files
from agnostic.port._describe import describe, modules_of, tree_units
from agnostic.port._diff._recording import (
    BaseRecorder,
    Calls,
    check_loss_function,
    loss_in,
    patched,
    refuse,
)
from agnostic.port._findings import Findings, Remarks, refusal
from agnostic.port._flatten import Upstream, follow
from agnostic.port._forms import Unit, batch_norm_settings
from agnostic.port._graph._check import DRAWN, Free, Inputs, ModelSource
from agnostic.port._graph._export import export
from agnostic.port._graph._file import DTYPES
from agnostic.port._graph._inputs import by_name, plain, positional_names
from agnostic.port._graph._model import Weights, check_weights
from agnostic.port._graph._nodes import Builder, DType, Frame, Node, mapped, nodes_in, noted, parts
from agnostic.port._graph._sizes import Size, formula, symbol
from agnostic.port._learner import Trainer, is_learner
from agnostic.port._matrices import ROUGH_MUON, matrix_axes, slot_shapes
from agnostic.port._model import GATES, Model, Spec, join, ported_model
from agnostic.port._optimizer import (
    SEPARATE_CLIPPING,
    SPARSE_ROWS,
    Group,
    OptimizerInfo,
    Sample,
    number,
    rule_groups,
)
from agnostic.port._padding import ConvWindow, conv_settings, transposed_settings
from agnostic.port._plan import ImportPlan
from agnostic.port._rates import at_rate, capped, scaled, upcoming
from agnostic.port._run import write_run
