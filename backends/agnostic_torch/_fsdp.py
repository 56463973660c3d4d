"""Finding FSDP2 in a module, without importing it."""

import sys
from typing import Any

import torch

from agnostic_torch._host import is_dtensor
from agnostic_torch._internals import local_of


def fsdp_modules(model: torch.nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [] if kind is None else [part for part in model.modules() if isinstance(part, kind)]


def reshard(modules: list[Any]) -> None:
    """A forward pass may have left gathered parameters in the place of the shards."""
    for part in modules:
        part.reshard()


def local_part(x: torch.Tensor) -> torch.Tensor:
    return local_of(x) if is_dtensor(x) else x
