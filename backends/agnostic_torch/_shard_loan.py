"""Putting the learner's shards into a module under `fully_shard`, and taking them out again.

FSDP gathers from a flat view of each shard, so that view is pointed at the learner's memory. Only a
shard that is shorter than the first rank's is copied, since FSDP needs it padded.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from agnostic.backend._internal import describe_array
from agnostic.errors import DataError
from agnostic_torch._fsdp import fsdp_modules, local_part, reshard
from agnostic_torch._host import is_dtensor
from agnostic_torch._internals import fsdp_groups, is_fsdp_root, swap_fsdp_shard
from agnostic_torch._lending import put_back, slot_of
from agnostic_torch._modes import swap
from agnostic_torch._recording import is_subclass
from agnostic_torch._shards import sharding
from agnostic_torch._watcher import Tensors, named_tensors

_ALL_PARAMS = "reduce_scatter_unused_params"
"""Without it, ranks that use different parameters would add up unrelated gradients."""


class ShardedModule:
    """What FSDP keeps for `model`, if the learner can train that."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.modules = model, fsdp_modules(model)
        self.groups = list(dict.fromkeys(x for part in self.modules for x in fsdp_groups(part)))
        self.params = [param for group in self.groups for param in group.fsdp_params]
        named = self.tensors()
        for param in self.params:
            param.reset_sharded_param()
        known = self.by_id()
        for name, x in named.items():
            param = known.get(id(x))
            if x.is_meta:
                raise DataError(
                    f"{name!r} is on the meta device. Call to_empty, and fill it first."
                )
            if is_dtensor(x) and (param is None or param.is_dtensor):
                raise _unsupported(f"tensor parallelism, or any DTensor of its own ({name!r})")
            if param is not None and is_subclass(local_part(x)):
                raise _unsupported(f"shards of a tensor subclass ({name!r})")
            if param is not None and param.offload_to_cpu:
                raise _unsupported("CPUOffloadPolicy")
        self.device = self.groups[0].device if self.groups else torch.device("cpu")

    def tensors(self, *, every_name: bool = False) -> Tensors:
        reshard(self.modules)
        return named_tensors(self.model, every_name=every_name)

    def by_id(self) -> dict[int, Any]:
        """FSDP's record of each sharded parameter."""
        return {id(param.sharded_param): param for param in self.params}

    def gathered(self) -> dict[int, Tensor]:
        """For each sharded parameter that has been gathered, the one that gets its gradient."""
        found = {key: getattr(x, "unsharded_param", None) for key, x in self.by_id().items()}
        return {key: x for key, x in found.items() if x is not None}

    def check_ranks(self, ranks: int) -> None:
        """Refuse to train unless FSDP takes the plain mean over all `ranks`, at every step."""
        for group in self.groups:
            if (size := group.mesh_info.mesh.size()) != ranks:
                raise DataError(
                    f"The module is sharded on a mesh of {size} ranks, but the learner runs on "
                    f"{ranks}. Give fully_shard a mesh of all ranks, with two dimensions for HSDP."
                )
            if not (group.reduce_grads and group.all_reduce_grads):
                raise _unsupported("gradient sync turned off (pass accumulate= instead)")
            if group.gradient_divide_factor not in (None, ranks):
                raise _unsupported("a gradient divide factor (return Aux(weight=) instead)")

    def reset(self) -> None:
        """Free all that is gathered, also after a pass that failed half way."""
        for part in filter(is_fsdp_root, self.modules):
            if hasattr(part, "reset_iter_state"):
                part.reset_iter_state()
        reshard(self.modules)
        for x in self.gathered().values():
            x.grad = None


class ShardLoan:
    """Inside `lent`, which may be entered again, the module holds `values`.

    Tensors that are not sharded are lent as `copies`. The buffers in `caches` are left as they are.
    """

    def __init__(self, module: ShardedModule, values: Tensors, caches: Container[str]) -> None:
        self._module, self._values, self._caches = module, values, caches
        self.tensors = module.tensors(every_name=True)
        self.flags: list[Any] = []
        """The edits to `requires_grad`."""
        self.copies: Tensors = {}
        self._shards: list[tuple[Any, Tensor, Tensor, Tensor]] = []
        known = module.by_id()
        for name, x in values.items():
            if (own := self.tensors.get(name)) is None:
                raise DataError(f"The module no longer has {name!r}. Call trainable on it again.")
            if (sharding(x), x.shape, x.dtype) != (sharding(own), own.shape, own.dtype):
                raise DataError(
                    f"The module has {name!r} as {_described(own)}, but was given {_described(x)}. "
                    "Call trainable after fully_shard, and pass its parameters on unchanged."
                )
            if id(own) in known:
                local = local_part(x)
                self._shards.append((known[id(own)], local, *_padded(known[id(own)], local)))
            else:
                self.copies[name] = x.detach().clone()

    @contextmanager
    def lent(self) -> Iterator[None]:
        module = self._module
        with ExitStack() as undo:
            for param, local, *stand_ins in self._shards:
                undo.callback(swap_fsdp_shard, param, *swap_fsdp_shard(param, *stand_ins))
                undo.callback(setattr, param.sharded_param, "grad", param.sharded_param.grad)
                param.sharded_param.grad = None
                if stand_ins[0] is not local:  # a write must not depend on the shard's length
                    undo.callback(local.data.copy_, stand_ins[0])
            for name, x in self.copies.items():
                own = self.tensors[name]
                grad = own.grad if own.is_leaf else None
                undo.callback(self._put_back, name, own.data, own.grad_fn, grad)
                own.grad, own.data = None, x
            for group in module.groups if self.flags else ():
                undo.callback(group.lazy_init)  # which takes its dtypes from what is trained
            every = [
                (setattr, x, _ALL_PARAMS, True) for x in module.groups if hasattr(x, _ALL_PARAMS)
            ]
            undo.callback(swap, swap(self.flags + every))
            undo.callback(module.reset)
            yield

    def changed(self) -> Tensors:
        """During the loan, what the module has made of each of `copies` that it changed."""
        found, differs = {}, {}
        for name in self.copies:
            (table, key), old = slot_of(self._module.model, name), self._values[name]
            now = table.get(key)
            found[name] = now = now if now is None else now.detach()
            if now is not None and (now.shape, now.dtype) == (old.shape, old.dtype):
                differs[name] = (now != old).any().to(self._module.device)
        flags = torch.stack([*differs.values()]).tolist() if differs else []
        same = {name for name, flag in zip(differs, flags, strict=True) if not flag}
        return {name: x for name, x in found.items() if name not in same}

    def _put_back(self, name: str, *before: Any) -> None:
        put_back(self.tensors[name], *before)
        if name not in self._caches:
            table, key = slot_of(self._module.model, name)
            table[key] = self.tensors[name]


def _padded(param: Any, local: Tensor) -> tuple[Tensor, Tensor]:
    """`local` as FSDP holds it: a part of a flat tensor that is equally long on all ranks."""
    if local.shape == param.padded_sharded_param_size and local.is_contiguous():
        return local, local.view(-1)
    flat = local.new_zeros(param.padded_sharded_param_size.numel())
    return flat[: local.numel()].view(local.shape).copy_(local), flat


def _described(x: Tensor) -> str:
    return describe_array(x) + (f" with placements {x.placements}" if is_dtensor(x) else ", whole")


def _unsupported(what: str) -> DataError:
    return DataError(
        f"The learner trains modules under plain fully_shard, and not one with {what}. Do without "
        "it, or write the loop with an optimizer of agnostic_torch.optim."
    )
