"""Recognising a norm by what it computes, since each model of Hugging Face has its own class."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from torch import nn

_SCALES = ("weight", "scale", "gamma", "g")
_TINY = 2.0**-40
"""An input so small that only ε is left under the root."""


def probed(module: nn.Module) -> tuple[str, dict[str, Any]] | None:
    """The form and settings of a module that is a norm over its last axis, or None.

    It must hold just one vector, unless it is a subclass of one of PyTorch's norms.
    """
    own = {name: x for name, x in module._parameters.items() if x is not None}
    scale = next((name for name in own if name in _SCALES), None)
    if scale is None or own[scale].ndim != 1 or module._modules or module._buffers:
        return None
    derived = isinstance(module, nn.LayerNorm | nn.RMSNorm)
    if type(module).__module__.startswith("torch.") or not (derived or len(own) == 1):
        return None
    # A twin with other weights is called, past any hooks, so that the module never notices.
    twin, generator = copy.copy(module), torch.Generator().manual_seed(0)
    x = torch.randn(3, 2, len(own[scale]), generator=generator, dtype=torch.float32, device="cpu")
    x = x.to(own[scale].device)
    weight = 2 + x[0, 0].flip(0).sigmoid()
    values = {name: weight if name == scale else torch.zeros_like(weight) for name in own}
    vars(twin).update(_parameters=values, training=False)
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng([]),
            torch.autocast(x.device.type, enabled=False),
            warnings.catch_warnings(action="ignore"),
        ):
            return _recognised(twin, x, weight)
    except Exception:  # a module that is no norm can fail in any way
        return None


def _recognised(
    twin: Any, x: torch.Tensor, weight: torch.Tensor
) -> tuple[str, dict[str, Any]] | None:
    def called(size: float) -> torch.Tensor:
        return type(twin).forward(twin, x * size)

    small = called(_TINY) / _TINY
    for kind, centred in (("rms_norm", x), ("layer_norm", x - x.mean(-1, keepdim=True))):
        for form, scale in ((kind, weight), (f"{kind}:1+scale", 1 + weight)):
            eps = float((centred * scale).square().sum() / small.square().sum())
            variance = centred.square().mean(-1, keepdim=True)
            if all(
                _close(called(size), centred * size * scale / (variance * size**2 + eps).sqrt())
                for size in (1.0, eps**0.5)
            ):
                stated = [a for a in vars(twin).values() if type(a) is float]
                near = [a for a in stated if abs(a - eps) < 1e-4 * eps]
                return form, {"eps": near[0] if near else float(f"{eps:.5g}")}
    return None


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b, rtol=1e-4, atol=1e-5)
