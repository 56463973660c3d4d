"""PyTorch's random operations, drawn from a key instead of the process's generator."""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from agnostic import random
from agnostic_torch._recording import DispatchMode

_aten = torch.ops.aten
Tensor: TypeAlias = torch.Tensor


class KeyedDraws(DispatchMode):
    """Inside it, dropout, Bernoulli, uniform and normal draws depend on `key` alone."""

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self._key, self._count = key, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        given = {a.name: a.default_value for a in op._schema.arguments}
        given.update(zip(given, args, strict=False), **kwargs)
        if given.get("dropout_p", given.get("dropout")) == 0 or given.get("train") is False:
            return op(*args, **kwargs)
        result = self._keyed(op.overloadpacket, given, kwargs)
        if result is not None:
            return result
        warnings.warn(
            f"{op.overloadpacket} draws from PyTorch's own generator, which checkpoints do not "
            "hold, so a resumed run will differ. Draw with ag.random from ctx.key instead.",
            stacklevel=2,
        )
        return op(*args, **kwargs)

    def _keyed(self, op: Any, given: dict[str, Any], options: dict[str, Any]) -> Any:
        if given.get("generator") is not None:
            return None
        x: Any = given.get("self")
        options = {k: v for k, v in options.items() if k != "generator"}
        if op is _aten.native_dropout:
            x, kept = given["input"], 1 - given["p"]
            mask = self._draw(random.uniform, x) < kept
            return x * mask * (1 / kept if kept else 0.0), mask
        if op in (_aten.bernoulli, _aten.bernoulli_):
            hits = self._draw(random.uniform, x) < given.get("p", x)
            return x.copy_(hits) if op is _aten.bernoulli_ else hits.to(x.dtype)
        if op is _aten.uniform_:
            low, high = given["from"], given["to"]
            return x.copy_(low + (high - low) * self._draw(random.uniform, x))
        if op is _aten.normal_:
            return x.copy_(given["mean"] + given["std"] * self._draw(random.normal, x))
        if op in (_aten.rand, _aten.randn):
            x = torch.empty(given["size"], **options)
        elif op in (_aten.rand_like, _aten.randn_like):
            x = torch.empty_like(x, **options)
        else:
            return None
        uniform = op in (_aten.rand, _aten.rand_like)
        return self._draw(random.uniform if uniform else random.normal, x).to(x.dtype)

    def _draw(self, distribution: Callable[..., Tensor], like: Tensor) -> Tensor:
        self._count += 1
        key = random.fold(self._key.to(like.device), "module", self._count)
        return distribution(
            key, like.shape, "float64" if like.dtype == torch.float64 else "float32"
        )
