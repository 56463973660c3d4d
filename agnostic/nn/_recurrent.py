"""LSTM and GRU over a sequence, with PyTorch's parameter names and gate order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from agnostic.backend import Backend
from agnostic.backend._internal import Array, describe_array, device_near
from agnostic.errors import DataError
from agnostic.nn._activations import _sigmoid
from agnostic.nn._layers import _linear, dropped
from agnostic.nn._operands import Function, Operands, checked_indices, nan_unless, number, primitive
from agnostic.random import fold

State = tuple[Array, ...]
"""`(h, c)` of an LSTM, or `(h,)` of a GRU."""

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def lstm(
    input: Array,
    params: Mapping[str, Array],
    hx: tuple[Array, Array] | None = None,
    *,
    batch_first: bool = False,
    lengths: Array | None = None,
    dropout: float = 0.0,
    training: bool = True,
    key: Array | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """What `torch.nn.LSTM` gives for `input[T, N, I]`: `output, (h_n, c_n)`.

    `params` has that module's names, such as ``"weight_ih_l0"``, from which the layers, directions,
    biases and projections follow. `hx` is `(h_0, c_0)`, and zeros by default. With `lengths[N]`, as
    with a packed sequence, each state stops at its own length and later outputs are zero. `dropout`
    acts between layers, with `fold(key, layer)` on the input of each layer from 1 on.
    """
    if hx is not None and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
        raise DataError(f"Expected the pair (h_0, c_0) as hx, but got {describe_array(hx)}.")
    state = dict(zip(("h_0", "c_0"), hx or (), strict=False))
    p = number("dropout", dropout, 0, 1) * bool(training)
    output, h, c = _run(_LSTM, input, params, state, batch_first, lengths, p, key)
    return output, (h, c)


def gru(
    input: Array,
    params: Mapping[str, Array],
    hx: Array | None = None,
    *,
    batch_first: bool = False,
    lengths: Array | None = None,
    dropout: float = 0.0,
    training: bool = True,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """What `torch.nn.GRU` gives: `output, h_n`. The arguments are those of `lstm`."""
    state, p = {} if hx is None else {"h_0": hx}, number("dropout", dropout, 0, 1) * bool(training)
    output, h = _run(_GRU, input, params, state, batch_first, lengths, p, key)
    return output, h


# One step, and one direction of one layer


def _lstm_step(backend: Backend, state: State, inner: Array, outer: Array) -> State:
    xp, (i, f, g, o) = backend.xp, _split(inner + outer, 4)
    c = _sigmoid(backend, f) * state[1] + _sigmoid(backend, i) * xp.tanh(g)
    return _sigmoid(backend, o) * xp.tanh(c), c


def _gru_step(backend: Backend, state: State, inner: Array, outer: Array) -> State:
    (r, z, n), (r_x, z_x, n_x) = _split(inner, 3), _split(outer, 3)
    new = backend.xp.tanh(n_x + _sigmoid(backend, r + r_x) * n)
    return (new + _sigmoid(backend, z + z_x) * (state[0] - new),)


def _split(gates: Array, count: int) -> list[Array]:
    width = gates.shape[1] // count
    return [gates[:, at * width : (at + 1) * width] for at in range(count)]


def _scanned(
    backend: Backend,
    step: Function,
    x: Array,
    state: State,
    weights: Sequence[Array],
    active: Array = None,
) -> State:
    """The outputs and the last state. The products with the inputs are all made before the loop."""
    xp, (w_ih, w_hh, b_ih, b_hh, w_hr) = backend.xp, weights
    if step is _lstm_step and b_ih is not None:
        b_ih, b_hh = b_ih + b_hh, None
    recurrent = xp.matrix_transpose(w_hh)

    def advance(state: State, given: tuple[Array, Array]) -> tuple[State, Array]:
        (outer, on), inner = given, xp.matmul(state[0], recurrent)
        h, *rest = step(backend, state, inner if b_hh is None else inner + b_hh, outer)
        new = (h if w_hr is None else _linear(backend, h, w_hr, None), *rest)
        if on is None:
            return new, new[0]
        return tuple([xp.where(on, *pair) for pair in zip(new, state, strict=True)]), xp.where(
            on, new[0], 0
        )

    state, ys = backend.scan(advance, state, (_linear(backend, x, w_ih, b_ih), active))
    return ys, *state


@primitive
def _lstm(backend: Backend, x: Array, h: Array, c: Array, *weights: Array) -> State:
    return _scanned(backend, _lstm_step, x, (h, c), (*weights, None))


@primitive
def _gru(backend: Backend, x: Array, h: Array, *weights: Array) -> State:
    return _scanned(backend, _gru_step, x, (h,), (*weights, None))


class _Cell(NamedTuple):
    gates: int
    state: tuple[str, ...]
    step: Callable[..., State]
    sequence: Callable[..., State]


_LSTM = _Cell(4, ("h_0", "c_0"), _lstm_step, _lstm)
_GRU = _Cell(3, ("h_0",), _gru_step, _gru)


# Layers and directions


def _run(
    cell: _Cell,
    input: Array,
    params: Any,
    first: dict[str, Array],
    batch_first: bool,
    lengths: Array,
    p: float,
    key: Array,
) -> list[Array]:
    layers = _layers(cell, params)
    call = Operands({"input": input, **params, **first}, lengths=lengths, key=key)
    backend, xp, names = call.backend, call.xp, ("input", *params, *first)
    general = lengths is not None or "weight_hr_l0" in params  # beyond the primitive
    arrays = dict(zip(names, call.factors(*names, wide=general or p > 0), strict=True))
    x, single = arrays["input"], input.ndim == 2
    if x.ndim not in (2, 3) or not x.shape[int(batch_first and not single)]:
        raise call.misfit("input[T, N, I], [N, T, I] or [T, I] with at least one step", "input")
    x = x[:, None, :] if single else xp.permute_dims(x, (1, 0, 2)) if batch_first else x
    count, rows = len(layers) * len(layers[0]), [] if single else [x.shape[1]]
    starts = []
    for name, width in zip(cell.state, _widths(call, cell, layers), strict=False):
        call.expect([count, *rows, width], "input", name)
        shape, zeros = (count, x.shape[1], width), {"dtype": x.dtype, "device": device_near(x)}
        starts.append(xp.reshape(arrays[name], shape) if first else xp.zeros(shape, **zeros))
    active, valid = _active(call, x, rows)
    x = x if active is None else xp.where(active, x, 0)  # padding may hold anything
    ends: list[State] = []
    for layer, suffixes in enumerate(layers):
        if layer and p:
            x = dropped(backend, x, p, None if key is None else fold(call["key"], layer))
        outputs = []
        for reverse, suffix in enumerate(suffixes):
            state = tuple([start[len(ends), ...] for start in starts])
            weights = [arrays.get(name + suffix) for name in _WEIGHTS]
            xs, on = [xp.flip(a, axis=0) if reverse and a is not None else a for a in (x, active)]
            if general:
                ys, *end = _scanned(backend, cell.step, xs, state, weights, on)
            else:
                ys, *end = cell.sequence(backend, xs, *state, *weights[:4])
            outputs.append(xp.flip(ys, axis=0) if reverse else ys)
            ends.append(tuple(end))
        x = xp.concat(outputs, axis=2) if len(outputs) > 1 else outputs[0]
    x = xp.permute_dims(x, (1, 0, 2)) if batch_first and not single else x
    results = [nan_unless(backend, valid, y) for y in (x, *map(xp.stack, zip(*ends, strict=True)))]
    return [call.result(y[:, 0, :] if single else y, call.dtype(*names)) for y in results]


def _layers(cell: _Cell, params: Any) -> list[list[str]]:
    """For each layer, how the names of each of its directions end."""
    if not isinstance(params, Mapping):
        raise DataError(
            f"Expected params to map names to arrays, but got {describe_array(params)}."
        )
    count = 1
    while f"weight_ih_l{count}" in params:
        count += 1
    directions = ("", "_reverse") if "weight_ih_l0_reverse" in params else ("",)
    layers = [[f"_l{layer}{direction}" for direction in directions] for layer in range(count)]
    kinds = list(_WEIGHTS[: 4 if "bias_ih_l0" in params else 2])
    kinds += ["weight_hr"] if cell is _LSTM and "weight_hr_l0" in params else []
    expected = {kind + suffix for suffixes in layers for suffix in suffixes for kind in kinds}
    if expected != set(params):
        missing, unknown = sorted(expected - set(params)), sorted(map(str, set(params) - expected))
        raise DataError(
            "Expected params with the names that PyTorch's module gives its parameters. "
            f"Missing: {missing}. Not expected: {unknown}."
        )
    return layers


def _widths(call: Operands, cell: _Cell, layers: list[list[str]]) -> tuple[int, int]:
    """The widths of `h` and of `c`, once every parameter is seen to fit them."""
    recurrent = call["weight_hh_l0"]
    if recurrent.ndim != 2 or recurrent.shape[0] % cell.gates:
        raise call.misfit(f"weight_hh_l0[{cell.gates} * hidden, hidden]", "weight_hh_l0")
    gates, inputs = recurrent.shape[0], call["input"].shape[-1]
    hidden = gates // cell.gates
    width = hidden if call["weight_hr_l0"] is None else recurrent.shape[1]
    for layer, suffixes in enumerate(layers):
        for suffix in suffixes:
            call.expect([gates, width], "input", f"weight_hh{suffix}")
            call.expect([gates, inputs], "weight_hh_l0" if layer else "input", f"weight_ih{suffix}")
            call.expect([gates], "weight_hh_l0", f"bias_ih{suffix}", f"bias_hh{suffix}")
            call.expect([width, hidden], "weight_hh_l0", f"weight_hr{suffix}")
        inputs = width * len(suffixes)
    return width, hidden


def _active(call: Operands, x: Array, rows: list[int]) -> tuple[Array, Array]:
    """Whether each step of each sequence is within its length, and whether those are valid."""
    if call["lengths"] is None:
        return None, None
    call.expect(rows, "input", "lengths")
    xp, lengths = call.xp, call.xp.reshape(call.integers("lengths"), (x.shape[1],))
    lengths, valid = checked_indices(call.backend, "lengths", lengths, x.shape[0] + 1)
    steps = xp.arange(x.shape[0], dtype=lengths.dtype, device=device_near(x))
    return steps[:, None, None] < lengths[:, None], valid
