"""PyTorch's private names. Without those of recording, `compile` runs eagerly."""

import functools
from operator import attrgetter
from typing import Any

import torch

from agnostic_trace import private

TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")
dispatch_modes = private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
count_dispatch_modes = private("torch._C:_len_torch_dispatch_stack")
no_function_modes = private("torch._C:DisableTorchFunction")
no_dispatch_modes = private("torch._C:_DisableTorchDispatch")
has_kernel_for = private("torch._C:_dispatch_has_kernel_for_dispatch_key")
in_autocast = private("torch._C:_is_any_autocast_enabled")
_storage_id, _has_storage = private("torch._C:_storage_id"), private("torch._C:_has_storage")
CAN_RECORD = all(
    (
        *(TorchDispatchMode, dispatch_modes, count_dispatch_modes, no_function_modes),
        *(no_dispatch_modes, has_kernel_for, in_autocast, _storage_id, _has_storage),
    )
)
BINDINGS = [
    x for name in ("_VariableFunctions", "TensorBase", "_nn") if (x := private(f"torch._C:{name}"))
]
"""Where the quickest Python bindings of ATen's operations are."""

# The path for `torch.func` is slower, and right everywhere.
in_func_transform = private("torch._C:_are_functorch_transforms_active") or (lambda: True)

# For checkpoint, which would otherwise save no memory
no_autocast = private("torch._C:_DisableAutocast")

# For a module as a `Trainable`
no_func_transforms = private("torch._C:_DisableFuncTorch")
function_mode = private("torch.overrides:_get_current_function_mode")
without_function_mode = private("torch.overrides:_pop_mode_temporarily")
_storage_users = private("torch._C:_storage_Use_Count")

# For porting
pytree = private("torch.utils:_pytree")
backward_pass_id = private("torch._C:_current_graph_task_id")
ConvNd = private("torch.nn.modules.conv:_ConvNd")
BatchNorm = private("torch.nn.modules.batchnorm:_BatchNorm")

# For the fused step
LIBRARY = private("torch._C:__file__") or None
onednn_linear = private("torch:ops.mkldnn._linear_pointwise.default")
TensorGuards = private("torch._C:_dynamo.guards.TensorGuards")

# For optimizers
_STEP_HOOKS = [
    private(f"torch.optim.optimizer:_global_optimizer_{x}_hooks") for x in ("pre", "post")
]
_profiling = private("torch._C._autograd:_profiler_enabled")


# For DTensors: the tensor that one holds, and an object that is equal for equal layouts
local_of, layout_of = attrgetter("_local_tensor"), attrgetter("_spec")


def with_local(x: Any, part: torch.Tensor) -> Any:
    """A `DTensor` laid out as `x` is, around `part`, whatever device that is on."""
    return type(x)(part, layout_of(x), requires_grad=False)


def foreach(name: str) -> Any:
    """The operation `name` on lists of tensors."""
    return getattr(torch, f"_foreach_{name}")


def optimizer_step(method: Any) -> Any:
    """An optimizer's `step` that Dynamo leaves alone, in PyTorch's wrapper only if that has work.

    The wrapper runs the hooks and marks the step for the profiler, at a cost even without either.
    """
    before, after = _STEP_HOOKS
    if not (_profiling and isinstance(before, dict) and isinstance(after, dict)):
        return torch.compiler.disable(method)
    wrapped = torch.optim.Optimizer.profile_hook_step(method)

    @torch.compiler.disable
    @functools.wraps(method)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if own or before or after or _profiling():
            # A subclass with a step of its own already has the wrapper around that.
            inside = getattr(type(self).step, "__code__", None) is wrapped.__code__
            return (method if inside else wrapped)(self, *args, **kwargs)
        return method(self, *args, **kwargs)

    step.hooked = True
    return step


def without_step_hooks(step: Any) -> Any:
    """An optimizer's `step` without the wrapper that its class gets with its first instance."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def memory_of(x: torch.Tensor) -> int:
    """A number that is equal for tensors that share memory."""
    if _storage_id and _has_storage:
        return _storage_id(x) if _has_storage(x) else id(x)
    return x.untyped_storage().data_ptr() if x.layout is torch.strided else id(x)


def version_of(x: torch.Tensor) -> int:
    """How often `x` has been written to."""
    return 0 if x.is_inference() else x._version


def memory_users(x: torch.Tensor) -> int:
    """How many tensors hold the memory of `x`."""
    return _storage_users(memory_of(x)) if _has_storage(x) else 0


def in_forward_ad() -> bool:
    """Whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def hidden_from_dynamo(method: Any) -> Any:
    """A `torch.compile`d module would otherwise try to compile the modes that it runs under."""
    frames = private("torch._C:_dynamo.eval_frame")
    names = ("_FrameExecStrategy", "_FrameAction", "set_code_exec_strategy")
    if frames and all(hasattr(frames, name) for name in names):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(method.__code__, skip)
    return method


# For a module under `fully_shard`


def fsdp_groups(module: Any) -> list[Any]:
    """The `FSDPParamGroup`s that `fully_shard` made for `module` itself."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group]) if groups is None else groups)


def is_fsdp_root(module: Any) -> bool:
    return bool(module._get_fsdp_state()._is_root)


def swap_fsdp_shard(param: Any, local: torch.Tensor, padded: torch.Tensor) -> tuple[Any, Any]:
    """Give an `FSDPParam` another shard, and the flat, padded form of it. Returns those it had."""
    before = param.sharded_param._local_tensor, param._sharded_param_data
    param.sharded_param._local_tensor, param._sharded_param_data = local, padded
    return before
