"""Softmax, and what is built on it: cross-entropy and attention."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from agnostic_numpy._nn._launch import In, Kernel, Out, inline, share
from agnostic_numpy._nn._math import exp
from agnostic_numpy._nn._memory import Arrays, as_rows, dense, empty, zeros
from agnostic_numpy._nn._products import contract
from agnostic_numpy._nn._simd import LANES, full, head, largest, load, store, total, where

_QUERIES = 128
_SCORES = 1 << 19
"""Attention holds the scores of `_QUERIES` queries, for as many sequences as fit this many."""

_ONE = np.ones(1, np.float32)


@inline
def _peak(x: In, i: int, count: int) -> Any:
    peaks = full(-np.inf)
    for j in range(0, count, LANES):
        lanes = head(load(x, (i, j)), count - j, -np.inf)
        peaks = where(peaks < lanes, lanes, peaks)
    return largest(peaks)


@Kernel
def _softmax(tasks: Out, x: In, out: Out, factors: In, counts: In, maskable: bool) -> None:
    """Of the first `counts[i]` entries of row `i`, times `factors[i]`. Those two are cycled."""
    for i in share(tasks):
        count, sums = counts[i % counts.size], full(0)
        peak = _peak(x, i, count)
        if maskable and peak == -np.inf:
            peak = np.float32(0)
        for j in range(0, count, LANES):
            terms = head(exp(load(x, (i, j)) - peak), count - j, 0)
            store(out, (i, j), terms)
            sums += terms
        whole = total(sums)
        factor = factors[i % factors.size] / whole if whole != 0 else np.float32(0)
        for j in range(0, x.shape[1], LANES):
            store(out, (i, j), load(out, (i, j)) * factor if j < count else full(0))


@Kernel
def _softmax_backward(tasks: Out, y: In, g: In, out: Out) -> None:
    for i in share(tasks):
        sums = full(0)
        for j in range(0, y.shape[1], LANES):
            sums += load(y, (i, j)) * load(g, (i, j))
        mean = total(sums)
        for j in range(0, y.shape[1], LANES):
            store(out, (i, j), load(y, (i, j)) * (load(g, (i, j)) - mean))


@Kernel
def _peaks_and_totals(tasks: Out, x: In, out: Out) -> None:
    count = x.shape[1]
    for i in share(tasks):
        peak, sums = _peak(x, i, count), full(0)
        for j in range(0, count, LANES):
            sums += head(exp(load(x, (i, j)) - peak), count - j, 0)
        out[0, i], out[1, i] = peak, total(sums)


def _normalizers(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log-sum-exp as two terms, whose sum would lose digits."""
    out, rows = empty(2, *x.shape[:-1], 1), as_rows(x)
    _peaks_and_totals(*rows.shape, rows, out.reshape(2, -1))
    return out[0], np.log(out[1])


def _probabilities(x: np.ndarray, factors: np.ndarray = _ONE) -> np.ndarray:
    out, rows = empty(*x.shape), as_rows(x)
    counts = np.array(x.shape[-1:])
    _softmax(*rows.shape, rows, as_rows(out), dense(factors).ravel(), counts, False)
    return out


def softmax(x: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    y = _probabilities(np.moveaxis(x, axis, -1))
    return np.moveaxis(y, -1, axis), y


def softmax_gradients(wanted: Any, g: Any, y: Any, x: Any, axis: int) -> Arrays:
    out, rows = empty(*y.shape), as_rows(y)
    _softmax_backward(*rows.shape, rows, as_rows(np.moveaxis(g, axis, -1)), as_rows(out))
    return (np.moveaxis(out, -1, axis),)


def log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    x = dense(np.moveaxis(x, axis, -1))
    peaks, logs = _normalizers(x)
    y = np.subtract(x, peaks, out=empty(*x.shape))
    return np.moveaxis(np.subtract(y, logs, out=y), -1, axis)


def log_softmax_gradients(wanted: Any, g: Any, x: Any, axis: int) -> Arrays:
    g = dense(np.moveaxis(g, axis, -1))
    out = _probabilities(np.moveaxis(x, axis, -1), g.sum(-1, keepdims=True))
    return (np.moveaxis(np.subtract(g, out, out=out), -1, axis),)


def cross_entropy(logits: np.ndarray, target: np.ndarray) -> np.ndarray:
    peaks, logs = _normalizers(logits)
    return peaks[:, 0] - logits[np.arange(len(target)), target] + logs[:, 0]


def cross_entropy_gradients(wanted: Any, g: Any, logits: Any, target: Any) -> Arrays:
    out = _probabilities(logits, g)
    out[np.arange(len(target)), target] -= g
    return (out,)


def _grouped(x: np.ndarray, groups: int) -> np.ndarray:
    """A view of `x[B, H, ...]` with the heads that share a key on an axis of their own."""
    return x.reshape(len(x), groups, -1, *x.shape[2:])


def _heads_inside(make: Any, shape: Any) -> np.ndarray:
    """An array laid out so that merging its heads needs no copy."""
    batch, heads, length, width = shape
    return make(batch, length, heads, width).swapaxes(1, 2)


def _weights(q: Any, k: Any, mask: Any, is_causal: bool, scale: float) -> Iterator[tuple[Any, ...]]:
    """Blocks of attention weights, each with the index of its queries, its keys and its mask."""
    (batch, heads, length, _), (_, groups, keys, _) = q.shape, k.shape
    step, whole = max(1, _SCORES // (heads * min(length, _QUERIES) * keys)), slice(None)
    for sequences in (slice(at, at + step) for at in range(0, batch, step)):
        for top in range(0, length, _QUERIES):
            bottom = min(length, top + _QUERIES)
            counts = np.minimum(np.arange(top, bottom) + 1, keys) if is_causal else np.array([keys])
            asking = sequences, whole, slice(top, bottom)
            seen = sequences, whole, slice(counts[-1])
            scores, part = empty(*q[asking].shape[:3], int(counts[-1])), None
            weights, rows = _grouped(scores, groups), as_rows(scores)
            contract(_grouped(q[asking], groups), k[seen].mT, weights, batch=2, scale=scale)
            if mask is not None:
                part = tuple(at if mask.shape[i] > 1 else whole for i, at in enumerate(asking))
                scores += mask[part]
            _softmax(*rows.shape, rows, rows, _ONE, counts, True)
            yield weights, asking, seen, part


def attention(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: float) -> np.ndarray:
    out = _heads_inside(empty, (*q.shape[:3], v.shape[3]))
    for weights, asking, seen, _ in _weights(q, k, mask, is_causal, scale):
        contract(weights, v[seen], _grouped(out[asking], k.shape[1]), batch=2)
    return out


def attention_gradients(
    wanted: Any, g: Any, q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: float
) -> Arrays:
    """The weights are computed again, so memory grows with the length and not with its square."""
    dq, (dk, dv) = _heads_inside(empty, q.shape), (_heads_inside(zeros, x.shape) for x in (k, v))
    dmask = wanted[3] and zeros(*mask.shape)
    for weights, asking, seen, part in _weights(q, k, mask, is_causal, scale):
        g_part, q_part, dq_part = (_grouped(x[asking], k.shape[1]) for x in (g, q, dq))
        contract(weights.transpose(0, 1, 4, 2, 3), g_part, dv[seen], batch=2, add=True)
        slopes = contract(g_part, v[seen].mT, empty(*weights.shape), batch=2)
        rows = as_rows(slopes)
        _softmax_backward(*rows.shape, as_rows(weights), rows, rows)
        contract(slopes, k[seen], dq_part, batch=2, scale=scale)
        contract(slopes.transpose(0, 1, 4, 2, 3), q_part, dk[seen], batch=2, scale=scale, add=True)
        if wanted[3]:
            spread = tuple(axis for axis, n in enumerate(mask.shape) if n == 1)
            slopes = slopes.reshape(len(slopes), -1, *slopes.shape[3:])
            dmask[part] += slopes.sum(spread, keepdims=True)
    return dq, dk, dv, dmask
