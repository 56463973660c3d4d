"""An LSTM layer, with backpropagation through time written out.

Differentiating the loop would keep a dozen arrays for each step, and sum the weights' gradients
step by step. This keeps each step's slopes, and makes each of those sums one product.
"""

from typing import Any

from agnostic import nn
from agnostic.backend import Backend
from agnostic.extend import Array

Arrays = list[Array]


def lstm_forward(backend: Backend, arrays: Arrays) -> tuple[Arrays, Arrays]:
    """`[ys, h, c]` and the residuals, from `[x, h, c, w_ih, w_hh, bias]`."""
    xp, (x, h, c, w_ih, w_hh, bias) = backend.xp, arrays
    width, recurrent = h.shape[1], w_hh.T

    def step(state: Arrays, given: Array) -> Any:
        z = state[0] @ recurrent + given + bias
        i, f, g, o = [z[:, at : at + width] for at in range(0, 4 * width, width)]
        i, f, g, o = nn.sigmoid(i), nn.sigmoid(f), xp.tanh(g), nn.sigmoid(o)
        c = f * state[1] + i * g
        squashed = xp.tanh(c)
        h = o * squashed
        slopes = g * i * (1 - i), state[1] * f * (1 - f), i * (1 - g * g), h * (1 - o)
        return [h, c], [h, state[0], *slopes, o - h * squashed, f]

    last, (ys, *kept) = backend.scan(step, [h, c], nn.linear(x, w_ih))
    return [ys, *last], [x, w_ih, w_hh, *kept]


def lstm_backward(backend: Backend, residuals: Arrays, cotangents: Arrays) -> Arrays:
    """The gradients of the arrays that `lstm_forward` took, from those of its results."""
    xp, (x, w_ih, w_hh, hs, *kept), (d_ys, *d_last) = backend.xp, residuals, cotangents

    def step(d_state: Arrays, given: Arrays) -> Any:
        d_y, c_by_i, c_by_f, c_by_g, h_by_o, h_by_c, f = given
        d_h = d_state[0] + d_y
        d_c = d_state[1] + d_h * h_by_c
        d_z = xp.concat([d_c * c_by_i, d_c * c_by_f, d_c * c_by_g, d_h * h_by_o], axis=1)
        return [d_z @ w_hh, d_c * f], d_z

    d_first, d_z = backend.scan(step, d_last, [d_ys, *kept], reverse=True)
    d_z, *inputs = [xp.reshape(a, (-1, a.shape[2])) for a in (d_z, x, hs)]
    d_weights = [xp.tensordot(d_z, a, axes=((0,), (0,))) for a in inputs]
    return [xp.reshape(d_z @ w_ih, x.shape), *d_first, *d_weights, xp.sum(d_z, axis=0)]
