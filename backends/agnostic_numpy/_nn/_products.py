"""Matrix products of strided views, whose rows and columns may each span several axes.

The windows of an image are such a view, so a convolution needs no copy of them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from agnostic_numpy._nn._launch import In, Kernel, Out, inline, share
from agnostic_numpy._nn._memory import Arrays, dense, empty
from agnostic_numpy._nn._simd import (
    IS_TUNED,
    LANES,
    TILE_COLUMNS,
    TILE_ROWS,
    copy_float,
    full,
    load,
    multiply_tile,
    stack,
    store,
)

DEPTH = 256
"""Terms that are summed before they are added to the result. Their panel stays in the L1 cache."""

_HEIGHT = 1032
"""The most rows of a task, a multiple of either height of tile."""

_PANEL_WORDS, TILE_WORDS = DEPTH * TILE_COLUMNS // 2, TILE_ROWS * TILE_COLUMNS // 2
ROW_BYTES = 4 * TILE_COLUMNS
_BATCH, _ROWS, _TERMS, _COLUMNS = range(4)
_A, _B, _OUT = 1, 2, 3


def contract(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    batch: int = 0,
    scale: float = 1.0,
    add: bool = False,
    lanewise: bool = False,
) -> np.ndarray:
    """`out[*batch, *rows, n] = scale * Σ a[*batch, *rows, *terms] * b[*batch, *terms, n]`.

    That is added to `bias[*batch, n]`, or with `add` to `out`. If `lanewise`, `a` also ends in
    the axis `n`, as in a depthwise convolution. That axis is contiguous in `a` and `out`.
    """
    split, end = out.ndim - 1, a.ndim - lanewise
    shapes = out.shape[:batch], out.shape[batch:split], a.shape[split:end], out.shape[split:]
    sizes = groups, rows, terms, columns = tuple(map(math.prod, shapes))
    axes = (
        (*a.shape[:end], columns),
        (*a.strides[:end], 0),
        (*b.strides[:batch], *[0] * (split - batch), *b.strides[batch:]),
        (*out.strides[:split], *[0] * (end - split), 4),
    )
    panels = groups * -(-columns // TILE_COLUMNS)
    blocks = max(-(-rows // _HEIGHT), min(-(-8 // panels), rows // 96))
    height = -(-rows // (blocks * TILE_ROWS)) * TILE_ROWS
    arrays = a, b, out, None if bias is None else dense(bias)
    _products(
        panels * -(-rows // height),
        (height + 16) * TILE_COLUMNS * (terms + 16) // 32,
        tuple(0 if x is None else x.ctypes.data for x in arrays),
        np.array(axes),
        (0, batch, split, end, end + 1),
        (*sizes[1:], height),
        np.float32(scale),
        add,
        lanewise,
        keep=arrays,
    )
    return out


def column_sums(x: np.ndarray) -> np.ndarray:
    ones = np.broadcast_to(np.float32(1), x.shape[:-1])
    return contract(ones, x, empty(x.shape[-1]))


def _matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    out = empty(len(a), b.shape[1])
    if IS_TUNED and len(a) >= TILE_ROWS:
        return contract(a, b, out, bias)
    np.matmul(a, b, out=out)
    return out if bias is None else np.add(out, bias, out=out)


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    """Without BLAS where that is as fast, since its threads would go on spinning beside ours."""
    return _matmul(_table(x), weight.T, bias).reshape(*x.shape[:-1], len(weight))


def linear_gradients(wanted: Any, g: Any, x: Any, weight: Any, bias: Any) -> Arrays:
    g = _table(g)
    return (
        wanted[0] and _matmul(g, weight).reshape(x.shape),
        wanted[1] and _matmul(g.T, _table(x)),
        wanted[2] and column_sums(g),
    )


def _table(x: np.ndarray) -> np.ndarray:
    return x if x.ndim == 2 else dense(x).reshape(-1, x.shape[-1])


@inline
def _offsets(
    table: Any, axes: In, edges: Any, part: int, operand: int, start: int, count: int
) -> None:
    """Fill `table` with the offsets in `operand` of `count` positions along the axes of `part`."""
    last, at = edges[part + 1] - 1, 0
    while at < count:
        rest, offset, run, step = start + at, 0, 1, 0
        for axis in range(last, edges[part] - 1, -1):
            index = rest % axes[0, axis]
            rest //= axes[0, axis]
            offset += index * axes[operand, axis]
            if axis == last:
                run, step = axes[0, axis] - index, axes[operand, axis]
        while run and at < count:
            table[at] = offset
            at, run, offset = at + 1, run - 1, offset + step


@inline
def _pack(panel: int, b: int, terms: Any, depth: int, width: int, step: int) -> None:
    """Copy `depth` rows of `b` to `panel`, and fill them up with zeros."""
    if step == 4 or width < TILE_COLUMNS:
        for k in range(depth):
            for j in range(0, TILE_COLUMNS, LANES):
                lanes = load(b + terms[k] + 4 * j, width - j if step == 4 else 0)
                store(panel + k * ROW_BYTES + 4 * j, LANES, lanes)
    if step != 4:
        for first in range(0, depth, LANES):
            for j in range(width):
                for k in range(first, min(depth, first + LANES)):
                    copy_float(panel + k * ROW_BYTES + 4 * j, b + terms[k] + j * step)


@Kernel
def _products(
    tasks: Out,
    addresses: Any,
    axes: In,
    edges: Any,
    sizes: Any,
    scale: Any,
    add: bool,
    lanewise: bool,
) -> None:
    """A task is up to `height` rows of one panel of columns."""
    (a_rows, _), (out_rows, _) = stack(_HEIGHT), stack(_HEIGHT)
    (a_terms, _), (b_terms, _) = stack(DEPTH), stack(DEPTH)
    (_, panel), (_, tile) = stack(_PANEL_WORDS), stack(TILE_WORDS)
    rows, terms, columns, height = sizes
    panels, blocks = -(-columns // TILE_COLUMNS), -(-rows // height)
    step = axes[_B, edges[_COLUMNS]]
    for task in share(tasks):
        group, top = task // panels // blocks, task // panels % blocks * height
        left = task % panels * TILE_COLUMNS
        count, width = min(height, rows - top), min(TILE_COLUMNS, columns - left)
        _offsets(a_terms, axes, edges, _BATCH, _A, group, 1)
        _offsets(b_terms, axes, edges, _BATCH, _B, group, 1)
        _offsets(out_rows, axes, edges, _BATCH, _OUT, group, 1)
        a, b, out, bias = addresses
        a, b, out = a + a_terms[0], b + b_terms[0] + left * step, out + out_rows[0] + 4 * left
        bias = bias and bias + 4 * (group * columns + left)
        _offsets(a_rows, axes, edges, _ROWS, _A, top, count)
        _offsets(out_rows, axes, edges, _ROWS, _OUT, top, count)
        for i in range(count, count + -count % TILE_ROWS):
            a_rows[i] = a_rows[0]
        for first in range(0, terms, DEPTH):
            depth = min(DEPTH, terms - first)
            _offsets(a_terms, axes, edges, _TERMS, _A, first, depth)
            _offsets(b_terms, axes, edges, _TERMS, _B, first, depth)
            _pack(panel, b, b_terms, depth, width, step)
            for i0 in range(0, count, TILE_ROWS):
                if not lanewise:
                    multiply_tile(tile, a, a_rows, i0, a_terms, depth, panel)
                for i in range(i0, min(count, i0 + TILE_ROWS)):
                    for j in range(0, TILE_COLUMNS, LANES):
                        if lanewise:
                            part, row = full(0), a + a_rows[i] + 4 * (left + j)
                            for k in range(depth):
                                right = load(panel + k * ROW_BYTES + 4 * j, LANES)
                                part += load(row + a_terms[k], width - j) * right
                        else:
                            part = load(tile + (i - i0) * ROW_BYTES + 4 * j, LANES)
                        target, part = out + out_rows[i] + 4 * j, part * scale
                        if add or first:
                            part += load(target, width - j)
                        elif bias:
                            part += load(bias + 4 * j, width - j)
                        store(target, width - j, part)
