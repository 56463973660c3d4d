"""Scaled dot-product attention."""

import math

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import FLOATING, Array, device_near, dtype_name
from agnostic.nn._activations import _softmax
from agnostic.nn._layers import dropped
from agnostic.nn._operands import Operands, Shape, broadcasts, number, primitive


def scaled_dot_product_attention(
    q: Array,
    k: Array,
    v: Array,
    /,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key: Array | None = None,
) -> Array:
    """`softmax(scale * q @ k.T + mask) @ v`, for `q[..., L, E]`, `k[..., S, E]` and `v[..., S, F]`.

    `attn_mask` broadcasts to `[..., L, S]`. It is true where a query may look, or is added to the
    scores. With `is_causal`, query `i` sees only keys up to `i`. One that sees none gives zeros.
    `scale` is `1 / sqrt(E)` by default. With `enable_gqa`, `k` and `v` may have fewer heads on
    axis -3, each shared by consecutive heads of `q`. `key` is the random key for `dropout_p`.

    >>> import numpy as np
    >>> q, v = np.zeros((2, 1)), np.array([[1.0], [3.0]])
    >>> scaled_dot_product_attention(q, q, v, is_causal=True).tolist()
    [[1.0], [2.0]]
    """
    call = Operands({"q": q, "k": k, "v": v}, attn_mask=attn_mask, key=key)
    backend, p = call.backend, number("dropout_p", dropout_p, 0, 1)
    added = attn_mask is not None and dtype_name(attn_mask.dtype) in FLOATING
    q, k, v, *mask = call.factors("q", "k", "v", *["attn_mask"] * added, wide=p > 0)
    batch, groups = _leading_axes(call, enable_gqa)
    (length, width), heads = q.shape[-2:], (1, *batch)[-1]
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else number("scale", scale)
    q, k, v = [_four_axes(backend, x, batch, n) for x, n in ((q, heads), (k, groups), (v, groups))]
    bias = None
    if attn_mask is not None:
        bias = _additive(
            call, mask[0] if added else call["attn_mask"], q, (*batch, length, k.shape[2])
        )
        if is_causal:
            bias, is_causal = call.xp.where(_causal(backend, q, k), bias, -math.inf), False
    arguments = backend, q, k, v, bias, bool(is_causal), scale
    y = _attend(*arguments, p, call["key"]) if p else _attention(*arguments)
    y = y if len(batch) == 2 else call.xp.reshape(y, (*batch, *y.shape[2:]))
    return call.result(y, call.dtype("q", "k", "v"))


def _leading_axes(call: Operands, grouped: bool) -> tuple[Shape, int]:
    """The result's shape before its last two axes, and how many heads keys and values need."""
    q, k, v = [tuple(call[name].shape) for name in "qkv"]
    layout = "q[..., H, L, E], k[..., G, S, E] and v[..., G, S, F]"
    if min(map(len, (q, k, v))) < 2 + grouped or q[-1] != k[-1] or k[-2] != v[-2]:
        raise call.misfit(layout, "q", "k", "v")
    shared = [x[-3] for x in (k, v) if len(x) > 2]
    if grouped and all(n and q[-3] % n == 0 for n in shared):
        k, v = [(*x[:-3], q[-3], *x[-2:]) for x in (k, v)]
    try:
        batch = np.broadcast_shapes(q[:-2], k[:-2], v[:-2])
    except ValueError:
        heads = "G divides H" if grouped else "G is H or 1, unless enable_gqa=True"
        raise call.misfit(
            f"{layout}, where the rest broadcasts and {heads}", "q", "k", "v"
        ) from None
    return batch, math.lcm(*shared)


def _four_axes(backend: Backend, x: Array, batch: Shape, heads: int) -> Array:
    """`x` with one axis for all of the batch, and its heads repeated to make `heads`."""
    xp, (*front, own, rows, width) = backend.xp, (1, *x.shape)[-max(x.ndim, 3) :]
    wanted = (math.prod(batch[:-1]), heads, rows, width)
    if len(batch) == 2 and tuple(x.shape) == wanted:
        return x
    x = xp.reshape(x, (*front, own, 1, rows, width))
    return xp.reshape(
        xp.broadcast_to(x, (*batch[:-1], own, heads // max(own, 1), rows, width)), wanted
    )


def _additive(call: Operands, mask: Array, q: Array, scores: Shape) -> Array:
    """The mask as numbers to add to the scores, with four axes."""
    xp = call.xp
    if mask.dtype not in (q.dtype, xp.bool) or not broadcasts(mask.shape, scores):
        expected = f"a boolean or floating-point attn_mask that broadcasts to {list(scores)}"
        raise call.misfit(expected, "attn_mask")
    if mask.dtype == xp.bool:
        zero = xp.zeros((), dtype=q.dtype, device=device_near(q))
        mask = xp.astype(xp.where(mask, zero, -math.inf), q.dtype, copy=False)
    last = (1, 1, 1, *mask.shape)[-3:]
    if math.prod(mask.shape[:-3]) == 1:
        return xp.reshape(mask, (1, *last))
    return xp.reshape(xp.broadcast_to(mask, (*scores[:-3], *last)), (q.shape[0], *last))


def _causal(backend: Backend, q: Array, k: Array) -> Array:
    xp = backend.xp
    queries, keys = [xp.arange(x.shape[2], dtype=xp.int32, device=device_near(x)) for x in (q, k)]
    return queries[:, None] >= keys


@primitive
def _attention(
    backend: Backend, q: Array, k: Array, v: Array, mask: Array, is_causal: bool, scale: float
) -> Array:
    return _attend(backend, q, k, v, mask, is_causal, scale, 0, None)


def _attend(
    backend: Backend,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    is_causal: bool,
    scale: float,
    p: float,
    key: Array,
) -> Array:
    xp, (rows, heads, length, _), groups = backend.xp, q.shape, k.shape[1]

    def times(a: Array, b: Array) -> Array:
        """The heads of a group are multiplied as one tall matrix, so `b` is never repeated."""
        if groups == heads:
            return xp.matmul(a, b)
        tall = xp.reshape(a, (rows, groups, heads // groups * length, a.shape[3]))
        return xp.reshape(xp.matmul(tall, b), (rows, heads, length, b.shape[3]))

    scores = times(q * scale, xp.matrix_transpose(k))
    if is_causal:
        scores = xp.where(_causal(backend, q, k), scores, -math.inf)
    if mask is not None:
        blind = xp.all(mask == -math.inf, axis=3, keepdims=True)
        scores = scores + xp.where(blind, 0, mask)
    weights = _softmax(backend, scores, 3)
    y = times(dropped(backend, weights, p, key) if p else weights, v)
    return y if mask is None else xp.where(blind, 0, y)
