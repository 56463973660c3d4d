"""LSTM and GRU. A thread takes some of the sequences through all their steps, so none waits.

What does not depend on the previous step is one large product, before or after the loop.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from agnostic_numpy._nn._launch import In, Kernel, Out, inline, share
from agnostic_numpy._nn._math import logistic, tanh
from agnostic_numpy._nn._memory import Arrays, dense, empty, zeros
from agnostic_numpy._nn._products import DEPTH, ROW_BYTES, TILE_WORDS, linear, linear_gradients
from agnostic_numpy._nn._simd import (
    LANES,
    TILE_COLUMNS,
    TILE_ROWS,
    full,
    load,
    multiply_tile,
    stack,
    store,
)
from agnostic_trace.fusion import default_threads


def _run(kernel: Kernel, steps: int, batch: int, matrix: np.ndarray, *arrays: np.ndarray) -> None:
    """Run `kernel`, which multiplies by `matrix` at each step, in panels of its columns."""
    padded = zeros(len(matrix), matrix.shape[1] + -matrix.shape[1] % TILE_COLUMNS)
    padded[:, : matrix.shape[1]] = matrix
    panels = dense(padded.reshape(len(matrix), -1, TILE_COLUMNS).swapaxes(0, 1))
    height = -(-batch // (default_threads() * TILE_ROWS)) * TILE_ROWS
    kernel(-(-batch // height), steps * height * matrix.size // 32 + 1, height, panels, *arrays)


@inline
def _add_product(out: Out, a: In, panels: In, rows: Any, columns: int) -> None:
    """`out[rows] += a[rows] @ matrix`, where all but the first axis count as one."""
    (starts, _), (terms, _), (_, tile) = stack(TILE_ROWS), stack(DEPTH), stack(TILE_WORDS)
    for first in range(0, panels.shape[1], DEPTH):
        depth = min(DEPTH, panels.shape[1] - first)
        for k in range(depth):
            terms[k] = 4 * (first + k)
        for at in range(len(panels)):
            panel, left = panels[at, first].ctypes.data, at * TILE_COLUMNS
            for top in range(rows.start, rows.stop, TILE_ROWS):
                for i in range(TILE_ROWS):
                    starts[i] = min(top + i, rows.stop - 1) * a.strides[0]
                multiply_tile(tile, a.ctypes.data, starts, 0, terms, depth, panel)
                for i in range(min(TILE_ROWS, rows.stop - top)):
                    row = np.int64(out.ctypes.data) + (top + i) * out.strides[0]
                    for j in range(0, TILE_COLUMNS, LANES):
                        target, count = row + 4 * (left + j), columns - left - j
                        part = load(tile + i * ROW_BYTES + 4 * j, LANES)
                        store(target, count, load(target, count) + part)


@Kernel
def _lstm(tasks: Out, height: int, panels: In, gates: Out, hs: Out, cs: Out) -> None:
    """`gates[T, B, 4, H]` starts as the input's part, and ends as the activated gates."""
    steps, batch, _, width = gates.shape
    for task in share(tasks):
        rows = range(task * height, min(batch, (task + 1) * height))
        for t in range(steps):
            _add_product(gates[t], hs[t], panels, rows, 4 * width)
            for n in rows:
                for gate in range(4):
                    for j in range(0, width, LANES):
                        x = load(gates, (t, n, gate, j))
                        store(gates, (t, n, gate, j), tanh(x) if gate == 2 else logistic(x)[0])
                for j in range(0, width, LANES):
                    c = load(gates, (t, n, 1, j)) * load(cs, (t, n, j))
                    c += load(gates, (t, n, 0, j)) * load(gates, (t, n, 2, j))
                    store(cs, (t + 1, n, j), c)
                    store(hs, (t + 1, n, j), load(gates, (t, n, 3, j)) * tanh(c))


@Kernel
def _lstm_backward(
    tasks: Out, height: int, panels: In, gates: In, cs: In, dys: In, dgates: Out, dh: Out, dc: Out
) -> None:
    steps, batch, _, width = gates.shape
    for task in share(tasks):
        rows = range(task * height, min(batch, (task + 1) * height))
        for t in range(steps - 1, -1, -1):
            for n in rows:
                for j in range(0, width, LANES):
                    i, f = load(gates, (t, n, 0, j)), load(gates, (t, n, 1, j))
                    g, o = load(gates, (t, n, 2, j)), load(gates, (t, n, 3, j))
                    squashed = tanh(load(cs, (t + 1, n, j)))
                    dy = load(dh, (n, j)) + load(dys, (t, n, j))
                    dcell = load(dc, (n, j)) + dy * o * (1 - squashed * squashed)
                    store(dgates, (t, n, 0, j), dcell * g * i * (1 - i))
                    store(dgates, (t, n, 1, j), dcell * load(cs, (t, n, j)) * f * (1 - f))
                    store(dgates, (t, n, 2, j), dcell * i * (1 - g * g))
                    store(dgates, (t, n, 3, j), dy * squashed * o * (1 - o))
                    store(dc, (n, j), dcell * f)
                    store(dh, (n, j), full(0))
            _add_product(dh, dgates[t], panels, rows, width)


@Kernel
def _gru(tasks: Out, height: int, panels: In, gates: Out, hidden: Out, hs: Out) -> None:
    """As `_lstm`. `hidden` starts as the bias, and ends as the state's part of the gates."""
    steps, batch, _, width = gates.shape
    for task in share(tasks):
        rows = range(task * height, min(batch, (task + 1) * height))
        for t in range(steps):
            _add_product(hidden[t], hs[t], panels, rows, 3 * width)
            for n in rows:
                for j in range(0, width, LANES):
                    for gate in range(2):
                        x = load(gates, (t, n, gate, j)) + load(hidden, (t, n, gate, j))
                        store(gates, (t, n, gate, j), logistic(x)[0])
                    r, z = load(gates, (t, n, 0, j)), load(gates, (t, n, 1, j))
                    new = tanh(load(gates, (t, n, 2, j)) + r * load(hidden, (t, n, 2, j)))
                    store(gates, (t, n, 2, j), new)
                    store(hs, (t + 1, n, j), new + z * (load(hs, (t, n, j)) - new))


@Kernel
def _gru_backward(
    tasks: Out,
    height: int,
    panels: In,
    gates: In,
    hidden: In,
    hs: In,
    dys: In,
    dgates: Out,
    dhidden: Out,
    dh: Out,
) -> None:
    steps, batch, _, width = gates.shape
    for task in share(tasks):
        rows = range(task * height, min(batch, (task + 1) * height))
        for t in range(steps - 1, -1, -1):
            for n in rows:
                for j in range(0, width, LANES):
                    r, z = load(gates, (t, n, 0, j)), load(gates, (t, n, 1, j))
                    new, dy = load(gates, (t, n, 2, j)), load(dh, (n, j)) + load(dys, (t, n, j))
                    dnew = dy * (1 - z) * (1 - new * new)
                    dr = dnew * load(hidden, (t, n, 2, j)) * r * (1 - r)
                    dz = dy * (load(hs, (t, n, j)) - new) * z * (1 - z)
                    for gate, slope in enumerate((dr, dz, dnew)):
                        store(dgates, (t, n, gate, j), slope)
                        store(dhidden, (t, n, gate, j), slope * r if gate == 2 else slope)
                    store(dh, (n, j), dy * z)
            _add_product(dh, dhidden[t], panels, rows, width)


def _history(first: np.ndarray, steps: int) -> np.ndarray:
    states = empty(steps + 1, *first.shape)
    states[0] = first
    return states


def _layer_gradients(wanted: Any, dgates: Any, x: Any, weight: Any) -> Arrays:
    return linear_gradients(wanted, dgates.reshape(*x.shape[:2], -1), x, weight, None)


def lstm(x: Any, h: Any, c: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Arrays:
    biases = [b for b in (b_ih, b_hh) if b is not None]
    gates = linear(x, w_ih, np.sum(biases, 0) if biases else None).reshape(*x.shape[:2], 4, -1)
    hs, cs = _history(h, len(x)), _history(c, len(x))
    _run(_lstm, *x.shape[:2], w_hh.T, gates, hs, cs)
    return hs[1:], hs[-1].copy(), cs[-1].copy(), gates, hs, cs


def lstm_gradients(
    wanted: Any,
    dys: Any,
    dh: Any,
    dc: Any,
    gates: Any,
    hs: Any,
    cs: Any,
    x: Any,
    h: Any,
    c: Any,
    w_ih: Any,
    w_hh: Any,
    *_: Any,
) -> Arrays:
    dgates, dh, dc = empty(*gates.shape), dh.copy(), dc.copy()
    _run(_lstm_backward, *x.shape[:2], w_hh, *map(dense, (gates, cs, dys)), dgates, dh, dc)
    dx, dw_ih, db = _layer_gradients((wanted[0], wanted[3], True), dgates, x, w_ih)
    dw_hh = _layer_gradients((False, wanted[4], False), dgates, hs[:-1], w_hh)[1]
    return dx, dh, dc, dw_ih, dw_hh, db, db


def gru(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Arrays:
    gates = linear(x, w_ih, b_ih).reshape(*x.shape[:2], 3, -1)
    hidden, hs = empty(*gates.shape), _history(h, len(x))
    hidden[...] = 0 if b_hh is None else b_hh.reshape(3, -1)
    _run(_gru, *x.shape[:2], w_hh.T, gates, hidden, hs)
    return hs[1:], hs[-1].copy(), gates, hidden, hs


def gru_gradients(
    wanted: Any,
    dys: Any,
    dh: Any,
    gates: Any,
    hidden: Any,
    hs: Any,
    x: Any,
    h: Any,
    w_ih: Any,
    w_hh: Any,
    *_: Any,
) -> Arrays:
    dgates, dhidden, dh = empty(*gates.shape), empty(*gates.shape), dh.copy()
    _run(
        _gru_backward,
        *x.shape[:2],
        w_hh,
        *map(dense, (gates, hidden, hs, dys)),
        dgates,
        dhidden,
        dh,
    )
    dx, dw_ih, db_ih = _layer_gradients(wanted[0::2], dgates, x, w_ih)
    _, dw_hh, db_hh = _layer_gradients((False, *wanted[3::2]), dhidden, hs[:-1], w_hh)
    return dx, dh, dw_ih, dw_hh, db_ih, db_hh
