"""Convolutions and pools in any number of dimensions, with the channels last in memory."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from agnostic_numpy._nn._launch import In, Kernel, Out, share
from agnostic_numpy._nn._memory import (
    Arrays,
    channels_first,
    channels_last,
    dense,
    empty,
    transposed,
)
from agnostic_numpy._nn._products import column_sums, contract
from agnostic_numpy._nn._simd import LANES, full, load, store, where


class Sweep(NamedTuple):
    """Along one axis, tap `t` of window `i` is at `i * stride + t * dilation - before`."""

    windows: int
    taps: int
    stride: int
    dilation: int
    before: int


def _sweeps(size: Any, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Sweep]:
    return [
        Sweep((before + n + after - (taps - 1) * d - 1) // s + 1, taps, s, d, before)
        for n, taps, s, (before, after), d in zip(
            size, kernel, stride, padding, dilation, strict=True
        )
    ]


def _windows(x: np.ndarray, sweeps: list[Sweep], fill: float = 0) -> np.ndarray:
    """`x[N, *size, C]` as a view `[N, *counts, *taps, C]`, of a padded copy if need be."""
    spans = [(s.taps - 1) * s.dilation + 1 for s in sweeps]
    size = [(s.windows - 1) * s.stride + span for s, span in zip(sweeps, spans, strict=True)]
    x = x[
        :,
        *(
            slice(max(0, -s.before), max(0, n - s.before))
            for s, n in zip(sweeps, size, strict=True)
        ),
    ]
    if x.shape[1:-1] != tuple(size):
        inner, x = x, empty(len(x), *size, x.shape[-1]).view(x.dtype)
        x.fill(fill)
        starts = (max(0, s.before) for s in sweeps)
        x[:, *(slice(at, at + n) for at, n in zip(starts, inner.shape[1:], strict=False))] = inner
    view: Any = sliding_window_view
    windows = np.moveaxis(view(x, spans, range(1, x.ndim - 1)), x.ndim - 1, -1)
    steps = *(s.stride for s in sweeps), *(s.dilation for s in sweeps)
    return windows[:, *(slice(None, None, step) for step in steps)]


def _by_group(x: np.ndarray, groups: int) -> np.ndarray:
    return x.reshape(*x.shape[:-1], groups, -1).transpose(-2, *range(x.ndim - 1), -1)


def _correlate(x: Any, sweeps: list[Sweep], filters: Any, bias: Any, out: Any) -> np.ndarray:
    """With `filters[groups, *taps, inputs, outputs]`."""
    windows, groups = _windows(x, sweeps), len(filters)
    if groups == x.shape[-1] == out.shape[-1]:
        return contract(windows, np.moveaxis(filters[..., 0, 0], 0, -1), out, bias, lanewise=True)
    contract(_by_group(windows, groups), filters, _by_group(out, groups), bias, batch=1)
    return out


def _gather(x: Any, sweeps: list[Sweep], weight: Any, bias: Any, groups: int) -> np.ndarray:
    """The convolution of `x` with `weight[O, C / groups, *taps]`."""
    filters = weight.reshape(groups, -1, *weight.shape[1:]).transpose(
        0, *range(3, x.ndim + 1), 2, 1
    )
    out = empty(len(x), *(s.windows for s in sweeps), len(weight))
    return channels_first(_correlate(x, sweeps, filters, bias, out))


def _scatter(
    y: Any, sweeps: list[Sweep], weight: Any, bias: Any, groups: int, size: Any
) -> np.ndarray:
    """The transpose of `_gather`. Outputs that are a stride apart make one plain convolution."""
    filters = weight.reshape(groups, -1, *weight.shape[1:]).transpose(
        0, *range(3, y.ndim + 1), 1, 2
    )
    out = empty(len(y), *size, groups * weight.shape[1])
    phases = [
        [_phase(s, n, at) for at in range(min(n, s.stride))]
        for s, n in zip(sweeps, size, strict=True)
    ]
    for phase in itertools.product(*phases):
        places, taps, inner = zip(*phase, strict=True)
        if all(s.taps for s in inner):
            _correlate(y, list(inner), filters[:, *taps], bias, out[:, *places])
        else:
            out[:, *places] = 0 if bias is None else bias
    return channels_first(out)


def _phase(s: Sweep, size: int, at: int) -> tuple[slice, slice, Sweep]:
    """Every `stride`-th position from `at`, the taps that reach them, and their windows."""
    taps = [t for t in range(s.taps) if (at + s.before - t * s.dilation) % s.stride == 0]
    last, common = max(taps, default=0), math.gcd(s.stride, s.dilation)
    before = (last * s.dilation - at - s.before) // s.stride
    inner = Sweep(len(range(at, size, s.stride)), len(taps), 1, s.dilation // common, before)
    return slice(at, None, s.stride), slice(last, None, -s.stride // common), inner


def _weight_gradient(x: Any, sweeps: list[Sweep], g: Any, groups: int) -> np.ndarray:
    windows, rank, taps = _windows(x, sweeps), len(sweeps), [s.taps for s in sweeps]
    if groups == x.shape[-1] == g.shape[-1]:
        windows = np.moveaxis(windows, range(rank + 1, 2 * rank + 1), range(rank))
        return np.moveaxis(contract(windows, g, empty(*taps, groups), lanewise=True), -1, 0)[
            :, None
        ]
    out = empty(groups, x.shape[-1] // groups, *taps, g.shape[-1] // groups)
    windows = np.moveaxis(_by_group(windows, groups), range(1, rank + 2), range(-rank - 1, 0))
    contract(windows, _by_group(g, groups), np.moveaxis(out, 1, -2), batch=1)
    return transposed(out.reshape(groups, -1, out.shape[-1])).reshape(g.shape[-1], -1, *taps)


def conv(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> np.ndarray:
    sweeps = _sweeps(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    return _gather(channels_last(x), sweeps, weight, bias, groups)


def conv_gradients(wanted: Any, g: Any, x: Any, weight: Any, bias: Any, *settings: Any) -> Arrays:
    *geometry, groups = settings
    g, sweeps = channels_last(g), _sweeps(x.shape[2:], weight.shape[2:], *geometry)
    return (
        wanted[0] and _scatter(g, sweeps, weight, None, groups, x.shape[2:]),
        wanted[1] and _weight_gradient(channels_last(x), sweeps, g, groups),
        wanted[2] and column_sums(g),
    )


def conv_transpose(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> np.ndarray:
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    size = [(n - 1) * s + (taps - 1) * d + 1 - sum(crop) for n, taps, s, crop, d in axes]
    sweeps = _sweeps(size, weight.shape[2:], stride, padding, dilation)
    return _scatter(channels_last(x), sweeps, weight, bias, groups, size)


def conv_transpose_gradients(
    wanted: Any, g: Any, x: Any, weight: Any, bias: Any, *settings: Any
) -> Arrays:
    *geometry, groups = settings
    g, sweeps = channels_last(g), _sweeps(g.shape[2:], weight.shape[2:], *geometry)
    return (
        wanted[0] and _gather(g, sweeps, weight, None, groups),
        wanted[1] and _weight_gradient(g, sweeps, channels_last(x), groups),
        wanted[2] and column_sums(g),
    )


def _averaging(x: Any, kernel: Any, stride: Any, padding: Any) -> Arrays:
    """The arguments of the depthwise convolution that averages each window."""
    weight = np.full((x.shape[1], 1, *kernel), 1 / math.prod(kernel), np.float32)
    return x, weight, None, stride, padding, (1,) * len(kernel), x.shape[1]


def avg_pool(*args: Any) -> np.ndarray:
    return conv(*_averaging(*args))


def avg_pool_gradients(wanted: Any, g: Any, *args: Any) -> Arrays:
    return conv_gradients((True, False, False), g, *_averaging(*args))


@Kernel
def _maxima(tasks: Out, x: In, pixels: In, out: Out, winners: Out) -> None:
    for task in share(tasks):
        n, i = task // len(pixels), task % len(pixels)
        for c in range(0, x.shape[2], LANES):
            best, winner = full(-np.inf), full(0)
            for tap in range(pixels.shape[1]):
                if pixels[i, tap] >= 0:
                    lanes = load(x, (n, pixels[i, tap], c))
                    wins = where(lanes <= best, 0, best == best)  # the first NaN stays
                    best, winner = where(wins, lanes, best), where(wins, tap, winner)
            store(out, (n, i, c), best)
            store(winners, (n, i, c), winner)


@Kernel
def _maxima_backward(tasks: Out, g: In, pixels: In, winners: In, out: Out) -> None:
    for n in share(tasks):
        for pixel in range(out.shape[1]):
            for c in range(0, g.shape[2], LANES):
                store(out, (n, pixel, c), full(0))
        for i in range(len(pixels)):
            for tap in range(pixels.shape[1]):
                for c in range(0, g.shape[2] if pixels[i, tap] >= 0 else 0, LANES):
                    place = n, pixels[i, tap], c
                    part = where(load(winners, (n, i, c)) == tap, load(g, (n, i, c)), 0)
                    store(out, place, load(out, place) + part)


def _pixels(size: Any, kernel: Any, *geometry: Any) -> tuple[np.ndarray, list[int]]:
    """The flat position of each tap of each window, or -1 in the padding; and their counts."""
    grid = np.arange(math.prod(size), dtype=np.int32).reshape(1, *size, 1)
    sweeps = _sweeps(size, kernel, *geometry)
    pixels = _windows(grid, sweeps, -1).reshape(-1, math.prod(kernel))
    return pixels.astype(np.int64), [s.windows for s in sweeps]


def max_pool(x: Any, *geometry: Any) -> Arrays:
    (samples, channels, *size) = x.shape
    pixels, counts = _pixels(size, *geometry)
    out, winners = (empty(samples, len(pixels), channels) for _ in range(2))
    images = channels_last(x).reshape(samples, -1, channels)
    _maxima(samples * len(pixels), pixels.shape[1] * channels, images, pixels, out, winners)
    return channels_first(out.reshape(samples, *counts, channels)), winners


def max_pool_gradients(wanted: Any, g: Any, winners: Any, x: Any, *geometry: Any) -> Arrays:
    (samples, channels, *size) = x.shape
    pixels, out = _pixels(size, *geometry)[0], empty(samples, math.prod(size), channels)
    g = channels_last(g).reshape(winners.shape)
    _maxima_backward(samples, pixels.size * channels, g, pixels, dense(winners), out)
    return (channels_first(out.reshape(samples, *size, channels)),)
