"""Control flow in a graph, as TensorFlow's own loops and conditionals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from agnostic.extend import FlatStep
from agnostic_tensorflow._array import Array, Tensor

Arrays = list[Array]


def scan(step: FlatStep, carry: Arrays, xs: Arrays, length: int, reverse: bool) -> Any:
    def on_tensors(carry: list[Tensor], x: list[Tensor]) -> Any:
        return tuple(map(_tensors, step(_arrays(carry), _arrays(x))))

    rows = [tf.TensorSpec(x.shape[1:], x.dtype) for x in xs]
    specs = _result_specs(on_tensors, [tf.TensorSpec(x.shape, x.dtype) for x in carry], rows)[1]
    sources = [_rows(row, length).unstack(x.tensor) for row, x in zip(rows, xs, strict=True)]

    def body(count: Tensor, carry: list[Tensor], ys: list[Any]) -> Any:
        at = length - 1 - count if reverse else count
        carry, y = on_tensors(carry, [source.read(at) for source in sources])
        return count + 1, carry, [rows.write(at, row) for rows, row in zip(ys, y, strict=True)]

    start = 0, _tensors(carry), [_rows(spec, length) for spec in specs]
    _, last, ys = tf.while_loop(lambda n, *_: n < length, body, start, maximum_iterations=length)
    stacked = [
        tf.ensure_shape(rows.stack(), [length, *spec.shape])
        for rows, spec in zip(ys, specs, strict=True)
    ]
    return _arrays(last), _arrays(stacked)


def _rows(spec: Any, length: int) -> Any:
    return tf.TensorArray(spec.dtype, length, element_shape=spec.shape)


def _result_specs(fn: Callable[..., Any], *specs: Any) -> Any:
    results = tf.function(fn, autograph=False).get_concrete_function(*specs).structured_outputs
    return tf.nest.map_structure(tf.TensorSpec.from_tensor, results)


def _arrays(tensors: Any) -> Arrays:
    return [Array(x) for x in tensors]


def _tensors(arrays: Arrays) -> list[Tensor]:
    return [x.tensor for x in arrays]
