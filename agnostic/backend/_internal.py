"""What the project's other packages may use of this one. None of it is public."""

from agnostic.backend._arrays import (
    FLOATING,
    HALF,
    Array,
    FlatFunction,
    Namespace,
    adopted,
    compute_dtype,
    describe_array,
    device_near,
    dtype_name,
    is_array,
    is_whole,
    non_parameters,
    numpy_dtype,
    trace_time_constant,
    widened,
)
from agnostic.backend._autocast import (
    autocast,
    autocast_dtype,
    autocast_matmul,
    autocast_tensordot,
    is_dense_product,
    product_dtype,
)
from agnostic.backend._blocks import (
    BLOCK,
    CODE_BITS,
    HALF_BLOCK,
    SCALE,
    blocked_shape,
    from_blocks,
    lanes,
    pack,
    peaks,
    to_blocks,
    unpack,
)
from agnostic.backend._control import FlatStep
from agnostic.backend._custom_vjp import FlatBackward
from agnostic.backend._interrupts import Commit, Commits, finish, uninterrupted
from agnostic.backend._operands import Mismatch
from agnostic.backend._placement import is_sharded, place_of, placed_like
from agnostic.backend._precision import tf32_advice, tf32_switches
from agnostic.backend._primitives import index_error, portable
from agnostic.backend._protocol import Switches, host_array, narrow
from agnostic.backend._registry import (
    BUILT_IN,
    backend_of,
    common_backend,
    known_backends,
    why_unavailable,
)
from agnostic.backend._rounding import MIXER, STRIDE, int32, round_randomly, scrambled
from agnostic.backend._shards import Agreement, Block, Shard, slices_of
from agnostic.backend._stepper import (
    Cost,
    Leaf,
    LeavesFunction,
    ParametersMoved,
    Slots,
    StepFunction,
    Stepper,
    StepSpec,
    Total,
    Tuning,
    plain_total,
)
from agnostic.backend._tracing import (
    TRACED_BY,
    ValueWasRead,
    branch_error,
    cannot_trace,
    setting,
    traced,
)
from agnostic.backend._transforms import MAX_TRACES
