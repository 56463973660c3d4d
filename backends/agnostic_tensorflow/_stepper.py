"""The fused step for TensorFlow: one XLA program that updates variables of its own in place."""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from agnostic_tensorflow import _devices
from agnostic_tensorflow._array import Array, Tensor
from agnostic_tensorflow._internals import eager_shapes, flat_call
from agnostic_trace.fusion import Misfit, Program, ReplayStepper, Run


class XlaStepper(ReplayStepper):
    """A tensor read from a variable shares its buffer; while it lives, a step copies that buffer.

    So values that were handed out never change, and none is kept here.
    """

    engine = "tf.function"

    def hold(self, params: list[Tensor], buffers: list[Tensor]) -> None:
        with _devices.on_device(self.device):
            self._params, self._buffers = (
                [tf.Variable(x, trainable=False) for x in arrays] for arrays in (params, buffers)
            )
        # TensorFlow's functions keep the variables in cycles, which only the collector would free.
        weakref.finalize(self, _empty, [*self._params, *self._buffers]).atexit = False
        variables = self._params
        read = tf.function(lambda: [_value(v) for v in variables], autograph=False)
        self._read = flat_call(read.get_concrete_function())

    def overwrite(self, params: list[Tensor], buffers: list[Tensor] | None) -> None:
        values = [*params, *(buffers or [])]
        for variable, value in zip([*self._params, *self._buffers], values, strict=False):
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

    def params(self) -> list[Tensor]:
        return list(self._read([]))

    def buffers(self, positions: Sequence[int]) -> list[Tensor]:
        return [_value(self._buffers[position]) for position in positions]

    def build(self, program: Program, grads: list[tuple[tuple[int, ...], str]]) -> Run:
        count, variables = len(self._params), [*self._params, *self._buffers]

        def step(numbers: Tensor, *given: Tensor) -> None:
            old = [Array(_value(variable)) for variable in variables]
            params, buffers = program(
                old[:count], old[count:], [*map(Array, given)], Array(numbers)
            )
            for variable, before, after in zip(variables, old, [*params, *buffers], strict=True):
                if after is not before:
                    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=after.tensor)

        function = tf.function(step, autograph=False, jit_compile=True)
        specs, shapes = [tf.TensorSpec(*spec) for spec in grads], [shape for shape, _ in grads]
        calls: list[Any] = []

        def run(given: Sequence[Tensor], numbers: Tensor) -> None:
            if eager_shapes(given) != shapes:
                raise Misfit
            if not calls:
                spec = tf.TensorSpec(numbers.shape, numbers.dtype)
                calls.append(flat_call(function.get_concrete_function(spec, *specs)))
            calls[0]([numbers, *given])

        return run


def _empty(variables: list[tf.Variable]) -> None:
    if tf.executing_eagerly():  # else the collector has come in the midst of a trace
        for variable in variables:
            with tf.device(variable.device):
                nothing = tf.constant([], variable.dtype)
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=nothing)


def _value(variable: tf.Variable) -> Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    return value if tf.executing_eagerly() else tf.ensure_shape(value, variable.shape)
