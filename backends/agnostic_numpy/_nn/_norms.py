"""Normalization over rows (layer, RMS) and over the pixels of channels (batch, group)."""

from __future__ import annotations

from typing import Any

import numpy as np

from agnostic_numpy._nn._launch import In, Kernel, Out, share
from agnostic_numpy._nn._memory import (
    Arrays,
    as_rows,
    channels_first,
    channels_last,
    dense,
    empty,
    zeros,
)
from agnostic_numpy._nn._simd import LANES, full, head, load, store, total

_ROWS = 64
"""Rows that are summed in float32. The sums of these blocks are added up in float64."""


def _or(x: np.ndarray | None, fill: float, size: int) -> np.ndarray:
    return np.full(size, fill, np.float32) if x is None else dense(x)


@Kernel
def _normalize_rows(
    tasks: Out, x: In, weight: In, bias: In, eps: float, center: bool, out: Out, stats: Out
) -> None:
    width = x.shape[1]
    for i in share(tasks):
        sums, squares, first = full(0), full(0), x[i, 0] if center else np.float32(0)
        for j in range(0, width if center else 0, LANES):
            sums += head(load(x, (i, j)) - first, width - j, 0)  # so equal entries are their mean
        mean = first + total(sums) / width
        for j in range(0, width, LANES):
            deviation = head(load(x, (i, j)) - mean, width - j, 0)
            squares += deviation * deviation
        spread = np.float64(total(squares))
        if spread == np.inf:
            spread = np.float64(0)
            for j in range(width):
                spread += (x[i, j] - mean) * (x[i, j] - mean)
        scale = 1 / np.sqrt(spread / width + eps)
        stats[i, 0], stats[i, 1] = mean, scale
        for j in range(0, width, LANES):
            unit = (load(x, (i, j)) - mean) * scale
            store(out, (i, j), unit * load(weight, (j,)) + load(bias, (j,)))


@Kernel
def _normalize_rows_backward(
    tasks: Out, x: In, g: In, weight: In, stats: In, center: bool, out: Out, sums: Out
) -> None:
    rows, width = x.shape
    for block in share(tasks):
        for i in range(block * _ROWS, min(rows, (block + 1) * _ROWS)):
            mean, scale, slopes, products = stats[i, 0], stats[i, 1], full(0), full(0)
            for j in range(0, width, LANES):
                unit, lanes = head((load(x, (i, j)) - mean) * scale, width - j, 0), load(g, (i, j))
                store(sums, (block, 0, j), load(sums, (block, 0, j)) + lanes * unit)
                store(sums, (block, 1, j), load(sums, (block, 1, j)) + lanes)
                lanes *= load(weight, (j,))
                slopes, products = slopes + lanes, products + lanes * unit
            shift, tilt = total(slopes) / width if center else 0.0, total(products) / width
            for j in range(0, width, LANES):
                unit, lanes = (load(x, (i, j)) - mean) * scale, load(g, (i, j)) * load(weight, (j,))
                store(out, (i, j), (lanes - shift - unit * tilt) * scale)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float, center: bool = True) -> Arrays:
    rows, width = as_rows(x), x.shape[-1]
    out, stats = empty(*x.shape), empty(len(rows), 2)
    affine = _or(weight, 1, width), _or(bias, 0, width)
    _normalize_rows(len(rows), 2 * width, rows, *affine, float(eps), center, as_rows(out), stats)
    return out, stats


def layer_norm_gradients(
    wanted: Any, g: Any, stats: Any, x: Any, weight: Any, *_: Any, center: bool = True
) -> Arrays:
    width = x.shape[-1]
    out, sums = empty(*x.shape), zeros(-(-len(stats) // _ROWS), 2, width)
    inputs = as_rows(x), as_rows(g), _or(weight, 1, width), dense(stats)
    _normalize_rows_backward(len(sums), 2 * _ROWS * width, *inputs, center, as_rows(out), sums)
    return out, *(sums[:, at].sum(0, np.float64).astype(np.float32) for at in range(2))


def rms_norm(x: Any, weight: Any, eps: float) -> Arrays:
    return layer_norm(x, weight, None, eps, center=False)


def rms_norm_gradients(*args: Any) -> Arrays:
    return layer_norm_gradients(*args, center=False)


# Below, arrays are [samples, pixels, channels]. Batch norm is group norm of one long sample, with
# a group for each channel.


@Kernel
def _channel_sums(tasks: Out, a: In, b: In, shifts: In, out: Out) -> None:
    """Of `a - shifts[0]`, and of its product with `b - shifts[1]`, for each block of pixels."""
    for task in share(tasks):
        n, block = task // out.shape[2], task % out.shape[2]
        for c in range(0, a.shape[2], LANES):
            sums, products = full(0), full(0)
            for p in range(block * _ROWS, min(a.shape[1], (block + 1) * _ROWS)):
                lanes = load(a, (n, p, c)) - load(shifts, (0, n, c))
                sums += lanes
                products += lanes * (load(b, (n, p, c)) - load(shifts, (1, n, c)))
            store(out, (0, n, block, c), sums)
            store(out, (1, n, block, c), products)


@Kernel
def _channel_affine(tasks: Out, x: In, g: In, k: In, with_g: bool, out: Out) -> None:
    for task in share(tasks):
        n, p = task // x.shape[1], task % x.shape[1]
        for c in range(0, x.shape[2], LANES):
            y = (load(x, (n, p, c)) - load(k, (0, n, c))) * load(k, (1, n, c)) + load(k, (2, n, c))
            store(out, (n, p, c), y + load(g, (n, p, c)) * load(k, (3, n, c)) if with_g else y)


def _coefficients(x: np.ndarray, *values: Any) -> np.ndarray:
    out = empty(len(values), len(x), x.shape[2])
    for row, value in zip(out, values, strict=True):
        row[...] = value
    return out


def _means(a: np.ndarray, b: np.ndarray, *shifts: Any) -> np.ndarray:
    samples, pixels, channels = a.shape
    out = empty(2, samples, -(-pixels // _ROWS), channels)
    cost = min(pixels, _ROWS) * channels
    _channel_sums(samples * out.shape[2], cost, a, b, _coefficients(a, *shifts), out)
    return out.sum(2, np.float64) / pixels


def _affine(like: np.ndarray, x: np.ndarray, g: np.ndarray | None, *values: Any) -> np.ndarray:
    out, (samples, pixels, channels) = empty(*x.shape), x.shape
    k = _coefficients(x, *values)
    _channel_affine(samples * pixels, channels, x, x if g is None else g, k, g is not None, out)
    return channels_first(out.reshape(len(like), *like.shape[2:], channels))


def _over_groups(means: np.ndarray, groups: int) -> np.ndarray:
    """For each channel, the mean over its group."""
    return means.reshape(len(means), groups, -1).mean(2).repeat(means.shape[1] // groups, 1)


def _pixels(x: np.ndarray, samples: int) -> np.ndarray:
    return channels_last(x).reshape(samples, -1, x.shape[1])


def _normalize(x: Any, samples: int, groups: int, weight: Any, bias: Any, eps: float) -> Arrays:
    pixels, channels = _pixels(x, samples), x.shape[1]
    first = pixels[:, 0]
    mean = _over_groups(first + _means(pixels, pixels, first, 0)[0], groups).astype(np.float32)
    variance = _over_groups(_means(pixels, pixels, mean, mean)[1], groups)
    variance[variance == np.inf] = np.nan  # an overflow must not pass for a result of zero
    scale = _or(weight, 1, channels) / np.sqrt(variance + eps)
    y = _affine(x, pixels, None, mean, scale, _or(bias, 0, channels))
    return y, mean, variance.astype(np.float32)


def _gradients(
    g: Any, mean: Any, variance: Any, x: Any, groups: int, weight: Any, eps: float
) -> Arrays:
    pixels, g, weight = _pixels(x, len(mean)), _pixels(g, len(mean)), _or(weight, 1, x.shape[1])
    scale = 1 / np.sqrt(variance.astype(np.float64) + eps)
    slopes, products = _means(g, pixels, 0, mean)
    products *= scale
    shift, tilt = (_over_groups(weight * means, groups) for means in (slopes, products))
    dx = _affine(x, pixels, g, mean, -tilt * scale**2, -shift * scale, weight * scale)
    return dx, *((means.sum(0) * g.shape[1]).astype(np.float32) for means in (products, slopes))


def group_norm(x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Arrays:
    return _normalize(x, len(x), groups, weight, bias, eps)


def group_norm_gradients(
    wanted: Any,
    g: Any,
    mean: Any,
    variance: Any,
    x: Any,
    groups: int,
    weight: Any,
    bias: Any,
    eps: float,
) -> Arrays:
    dx, dweight, dbias = _gradients(g, mean, variance, x, groups, weight, eps)
    return dx, None, dweight, dbias


def batch_norm(x: Any, weight: Any, bias: Any, eps: float) -> Arrays:
    y, mean, variance = _normalize(x, 1, x.shape[1], weight, bias, eps)
    return y, mean[0], variance[0]


def batch_norm_gradients(
    wanted: Any, g: Any, mean: Any, variance: Any, x: Any, weight: Any, bias: Any, eps: float
) -> Arrays:
    return _gradients(g, mean[None], variance[None], x, x.shape[1], weight, eps)
