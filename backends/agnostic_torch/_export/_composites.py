"""Operations in terms of others, where PyTorch has no decomposition or one with other gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _binary_cross_entropy(p: Tensor, y: Tensor, weight: Any = None, reduction: int = 1) -> Tensor:
    """Where `p` is all but 0 or 1, the gradient is divided by 1e-12."""
    fixed = p.detach()
    inside = fixed * (1 - fixed) > 1e-12
    q = torch.where(inside, p, fixed)
    loss = (y - 1) * torch.log1p(-q).clamp(min=-100) - y * torch.log(q).clamp(min=-100)
    loss = loss + (p - fixed) * torch.where(inside, 0, (fixed - y.detach()).float() * 1e12)
    loss = (loss if weight is None else loss * weight).to(p.dtype)
    return (loss, loss.mean(), loss.sum())[reduction]


def _sinc(x: Tensor) -> Tensor:
    angle = torch.where(x == 0, 1, x) * math.pi
    return torch.where(x == 0, 1, angle.sin() / angle)


def _distances(x: Tensor, y: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


def _euclidean_distances(x: Tensor, y: Tensor) -> Tensor:
    squares = (x * x).sum(-1, keepdim=True) + (y * y).sum(-1).unsqueeze(-2) - 2 * x @ y.mT
    return torch.where(squares <= 0, 0, torch.where(squares <= 0, 1, squares).sqrt())


def _scatter_extreme(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """A ported write keeps the last of several, so they go in order. Ties share the gradient."""
    if reduce not in ("amax", "amin"):
        raise NotImplementedError
    values = values[tuple(map(slice, index.shape))]
    order = (values if reduce == "amax" else -values).argsort(dim)
    best = x.scatter(dim, index.gather(dim, order), values.gather(dim, order))
    best = (torch.maximum if reduce == "amax" else torch.minimum)(best, x) if include_self else best
    if not x.is_floating_point():
        return best

    def slope(y: Tensor, chosen: Tensor) -> Tensor:
        return torch.where(chosen & y.isfinite(), y - y.detach(), 0)

    hit, own = values == best.gather(dim, index), x == best
    count = own.to(x.dtype).scatter_add(dim, index, hit.to(x.dtype)).clamp(min=1)
    start = slope(x, own) if include_self else slope(x, own).scatter(dim, index, 0)
    return best.detach() + start.scatter_add(dim, index, slope(values, hit)) / count


def _normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if not tensors:
        return mean + std * torch.randn(size, **options)
    return (mean + std * torch.randn_like(torch.broadcast_tensors(*tensors)[0])).detach()


def _exponential(x: Tensor, lambd: float = 1.0, *, generator: Any = None) -> Tensor:
    """Never 0, since its logarithm is Gumbel noise."""
    drawn = torch.rand_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    return (-torch.log1p(-drawn.clamp(min=2**-25)) / lambd).to(x.dtype)


def _multinomial(p: Tensor, count: int, replacement: bool = False, **options: Any) -> Tensor:
    if replacement:
        p = p.unsqueeze(-2).expand(*p.shape[:-1], count, p.shape[-1])
    scores = torch.where(p > 0, p.log() - _exponential(p).log(), -math.inf)
    if replacement:
        return scores.argmax(-1)
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _randint_like(x: Tensor, *bounds: int, dtype: Any = None, **options: Any) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return torch.randint(low, high, x.shape, dtype=dtype or x.dtype, device=x.device)


def _permutation(n: int, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    return torch.rand(n, device=device).argsort(stable=True).to(dtype or torch.int64)


DRAWS: dict[str, Callable[..., Tensor]] = {
    "exponential": _exponential,
    "multinomial": _multinomial,
    "normal": _normal,
    "randint_like": _randint_like,
    "randperm": _permutation,
}
"""The self-check runs these in the source too, so that both sides make the same simple draws."""
COMPOSITES: dict[str, Callable[..., Tensor]] = {
    **DRAWS,
    "_cdist_forward": _distances,
    "_euclidean_dist": _euclidean_distances,
    "binary_cross_entropy": _binary_cross_entropy,
    "scatter_reduce": _scatter_extreme,
    "sinc": _sinc,
}
