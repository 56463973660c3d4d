"""`tf.function` with XLA, for functions from a list of arrays to a list of arrays."""

from contextvars import ContextVar

import tensorflow as tf

from agnostic.backend._protocol import FlatFunction
from agnostic.backend._transforms import branch_error
from agnostic_tensorflow._array import Array, Tensor
from agnostic_tensorflow._internals import flat_call

_compiling = ContextVar("compiling", default=False)


def refuse_if_compiling() -> None:
    """For results whose shape depends on values, which no backend compiles."""
    if _compiling.get():
        raise branch_error()


def trace(fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
    """`fn`, compiled for arguments with the shapes and dtypes of `arrays`."""

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        token = _compiling.set(True)
        try:
            return [x.tensor for x in fn([Array(x) for x in tensors])]
        except tf.errors.OperatorNotAllowedInGraphError as error:
            raise branch_error() from error
        finally:
            _compiling.reset(token)

    function = tf.function(on_tensors, autograph=False, jit_compile=True)
    specs = [tf.TensorSpec(x.tensor.shape, x.dtype) for x in arrays]
    call = flat_call(function.get_concrete_function(*specs))
    return lambda arrays: [Array(x) for x in call([x.tensor for x in arrays])]
