"""Linear algebra: the products of the main namespace, and the ``linalg`` extension."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from agnostic.backend._internal import autocast_dtype, autocast_matmul, autocast_tensordot
from agnostic.errors import DataError
from agnostic_tensorflow._array import Array, Tensor, avoiding_tf32
from agnostic_tensorflow._indexing import broadcast, getitem
from agnostic_tensorflow._internals import in_xla, xla_eigh, xla_svd
from agnostic_tensorflow._namespace._binary import multiply, pow
from agnostic_tensorflow._namespace._dtypes import finfo
from agnostic_tensorflow._namespace._kernels import (
    frozen,
    in_float32,
    in_int64,
    needs_gradient,
    root,
    select,
    steered,
)
from agnostic_tensorflow._namespace._manipulation import moveaxis
from agnostic_tensorflow._namespace._reductions import max, min, sum
from agnostic_tensorflow._namespace._unary import conj
from agnostic_tensorflow._operands import (
    Axes,
    cast,
    floating,
    many_axes,
    one_axis,
    pair,
    rank,
    sizes,
    tensor,
)
from agnostic_tensorflow._promotion import DType
from agnostic_trace import cross as portable_cross
from agnostic_trace import matrix_power as portable_matrix_power


def matmul(x1: Any, x2: Any, /) -> Array:
    if autocast_dtype():
        return autocast_matmul(matmul, *_arrays(x1, x2))
    x, y = pair(x1, x2)
    ranks = rank(x), rank(y)
    if 0 in ranks:
        raise DataError(f"matmul cannot take a scalar, but the shapes are {x.shape} and {y.shape}.")
    if ranks == (2, 2):
        return Array(_product(lambda x, y: tf.raw_ops.MatMul(a=x, b=y), x, y))
    x = tf.expand_dims(x, 0) if ranks[0] == 1 else x
    y = tf.expand_dims(y, 1) if ranks[1] == 1 else y
    product = _product(tf.linalg.matmul, x, y)
    added = [axis for axis, ndim in zip((-2, -1), ranks, strict=True) if ndim == 1]
    return Array(tf.squeeze(product, added) if added else product)


def _arrays(x1: Any, x2: Any) -> tuple[Array, Array]:
    return Array(tensor(x1)), Array(tensor(x2))


def _product(multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == tf.float32 and avoiding_tf32.get():
        return tf.cast(multiply(tf.cast(x, tf.float64), tf.cast(y, tf.float64)), tf.float32)
    return in_int64(multiply, x, y)


def matrix_transpose(x: Any, /) -> Array:
    return Array(tensor(x)).mT


def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Array:
    if autocast_dtype():
        run = partial(tensordot, axes=axes)
        return autocast_tensordot(run, *_arrays(x1, x2), axes)
    x, y = pair(x1, x2)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = many_axes(left, rank(x)), many_axes(right, rank(y))
    _check_contraction(x, y, left, right)
    return Array(_product(lambda x, y: tf.tensordot(x, y, [left, right] if left else 0), x, y))


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    x, y = (moveaxis(x, axis, -1).tensor for x in pair(x1, x2))
    _check_contraction(x, y, [-1], [-1])
    return sum(multiply(conj(x), y), axis=-1, dtype=x.dtype)


def _check_contraction(x: Tensor, y: Tensor, left: list[int], right: list[int]) -> None:
    first, second = [x.shape[axis] for axis in left], [y.shape[axis] for axis in right]
    if not tf.TensorShape(first).is_compatible_with(second):
        raise DataError(
            f"Axes that are summed over must match, but have sizes {first} and {second}."
        )


class Eig(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QR(NamedTuple):
    Q: Array
    R: Array


class Slogdet(NamedTuple):
    sign: Array
    logabsdet: Array


class SVD(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(x: Any, /, *, upper: bool = False) -> Array:
    lower = tf.linalg.cholesky(floating(x))
    return Array(tf.linalg.adjoint(lower) if upper else lower)


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    def triples(x: Tensor) -> Array:
        place = one_axis(axis, rank(x))
        wanted = tf.TensorShape([3 if n == place else None for n in range(rank(x))])
        if not wanted.is_compatible_with(x.shape):
            raise DataError(f"cross needs size 3 along axis {axis}, but a shape is {x.shape}.")
        return Array(tf.ensure_shape(x, wanted))

    x, y = map(triples, pair(x1, x2))
    return portable_cross(x.__array_namespace__(), x, y, axis=axis)


def det(x: Any, /) -> Array:
    x = floating(x)
    value = tf.linalg.det(x)
    if not needs_gradient(x):
        return Array(value)
    # TensorFlow's gradient takes an SVD, whose own gradient is wrong at equal singular values.
    # These factors of the columns set them apart, and have a product of 1.
    size = tf.shape(x)[-1]
    steps = cast(tf.range(size), x.dtype)
    factors = tf.exp((steps - tf.reduce_mean(steps)) / cast(size, x.dtype))
    return Array(steered(value, tf.linalg.det(x * factors)))


def slogdet(x: Any, /) -> Slogdet:
    @tf.custom_gradient
    def differentiable(x: Tensor) -> tuple[Any, Any]:
        """By the inverse. TensorFlow's pseudoinverse leaves out the small singular values."""
        sign, logarithm = tf.linalg.slogdet(x)

        def backward(_: Tensor, g: Tensor) -> Tensor:
            regular = tf.math.is_finite(logarithm)[..., None, None]
            safe = select(regular, x, tf.eye(tf.shape(x)[-1], dtype=x.dtype))
            inverse = tf.linalg.inv(safe, adjoint=True)
            return g[..., None, None] * select(regular, inverse, math.nan)

        return (sign, logarithm), backward

    x = floating(x)
    sign, logarithm = (differentiable if needs_gradient(x) else tf.linalg.slogdet)(x)
    return Slogdet(Array(tf.stop_gradient(sign)), Array(tf.math.real(logarithm)))


def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    corner = slice(-offset if offset < 0 else 0, None), slice(offset if offset > 0 else 0, None)
    block = getitem(Array(tensor(x)), (..., *corner))
    rows, cols = sizes(block.tensor)[-2:]
    places = tf.range(tf.minimum(rows, cols))
    return getitem(block, (..., places, places))


def trace(x: Any, /, *, offset: int = 0, dtype: DType = None) -> Array:
    return sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def eig(x: Any, /) -> Eig:
    return Eig(*map(Array, tf.linalg.eig(floating(x))))


def eigvals(x: Any, /) -> Array:
    return eig(x).eigenvalues


def _symmetric(x: Tensor) -> Tensor:
    """`x` with a symmetric gradient. TensorFlow would put all of it in the lower triangle."""
    if not needs_gradient(x):
        return x
    return steered(x, 0.5 * x + 0.5 * tf.linalg.matrix_transpose(x))


def _converged(x: Tensor, results: Sequence[Tensor], iterate: Any) -> Sequence[Tensor]:
    """A float64 factorization of `x`, iterated beyond the 1e-6 at which XLA would stop."""
    if not (x.dtype == tf.float64 and iterate and in_xla()):
        return results
    exact = iterate(tf.stop_gradient(x), max_iter=100, epsilon=1e-15)
    # XLA's own call gives full matrices.
    exact = [y[tuple(map(slice, sizes(like)))] for y, like in zip(exact, results, strict=True)]
    exact = [tf.ensure_shape(y, like.shape) for y, like in zip(exact, results, strict=True)]
    return [*map(steered, exact, results)] if needs_gradient(x) else exact


def eigh(x: Any, /) -> Eig:
    x = _symmetric(floating(x))
    values, vectors = _converged(x, tf.linalg.eigh(x), xla_eigh and partial(xla_eigh, lower=True))
    return Eig(Array(tf.math.real(values)), Array(vectors))


def eigvalsh(x: Any, /) -> Array:
    return Array(tf.math.real(tf.linalg.eigvalsh(_symmetric(floating(x)))))


def inv(x: Any, /) -> Array:
    return Array(tf.linalg.inv(floating(x)))


def matrix_power(x: Any, n: int, /) -> Array:
    x, n = Array(tensor(x)), operator.index(n)
    if x.ndim < 2 or not x.tensor.shape[-1:].is_compatible_with(x.shape[-2:-1]):
        raise DataError(f"matrix_power needs square matrices, but the shape is {x.shape}.")
    if n == 0:
        *batch, _, size = sizes(x.tensor)
        return Array(tf.eye(size, batch_shape=batch or None, dtype=x.dtype))
    return portable_matrix_power(x.__array_namespace__(), x, n)


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Array:
    x = floating(x)
    significant = _significant(svdvals(x).tensor, x, rtol)
    return sum(cast(significant, tf.int32), axis=-1)


def pinv(x: Any, /, *, rtol: Any = None) -> Array:
    def plain(x: Tensor) -> Tensor:
        values, left, right = tf.linalg.svd(x)
        kept = _significant(values, x, rtol)
        inverse = cast(select(kept, 1 / select(kept, values, 1), 0), x.dtype)
        return tf.linalg.matmul(right * inverse[..., None, :], left, adjoint_b=True)

    @tf.custom_gradient
    def differentiable(x: Tensor) -> tuple[Tensor, Any]:
        """Golub and Pereyra's gradient. That of the SVD is wrong at equal singular values."""

        def backward(g: Tensor) -> Tensor:
            p = differentiable(x)  # anew, so that an outer tape sees it
            pt, gt = tf.linalg.matrix_transpose(p), tf.linalg.matrix_transpose(g)
            left, right = gt @ p @ pt, pt @ p @ gt
            return left - x @ (p @ left) + right - right @ p @ x - pt @ g @ pt

        return plain(x), backward

    x = floating(x)
    return Array((differentiable if needs_gradient(x) else plain)(x))


def _significant(values: Tensor, x: Tensor, rtol: Any) -> Tensor:
    """Which singular values of `x` exceed `rtol` times the largest, which comes first."""
    if rtol is None:
        rtol = tf.cast(tf.reduce_max(tf.shape(x)[-2:]), values.dtype) * finfo(values.dtype).eps
    largest, rtol = pair(values[..., :1], rtol)
    return values > cast(largest * rtol[..., None], values.dtype)


def outer(x1: Any, x2: Any, /) -> Array:
    x, y = pair(x1, x2)
    if (rank(x), rank(y)) != (1, 1):
        raise DataError(f"outer needs two vectors, but the shapes are {x.shape} and {y.shape}.")
    return multiply(x[:, None], y)


def qr(x: Any, /, *, mode: str = "reduced") -> QR:
    if mode not in ("reduced", "complete"):
        raise DataError(f"Expected mode 'reduced' or 'complete', not {mode!r}.")
    return QR(*map(Array, tf.linalg.qr(floating(x), full_matrices=mode == "complete")))


def solve(x1: Any, x2: Any, /) -> Array:
    matrix, right = map(floating, pair(x1, x2))
    if rank(right) == 1:
        return Array(solve(matrix, right[:, None]).tensor[..., 0])
    batch = sizes(broadcast([matrix[..., :1, :1], right[..., :1, :1]])[0])[:-2]
    matrix, right = (tf.broadcast_to(x, batch + sizes(x)[-2:]) for x in (matrix, right))
    return Array(tf.linalg.solve(matrix, right))


def svd(x: Any, /, *, full_matrices: bool = True) -> SVD:
    x = floating(x)
    values, left, right = _converged(x, tf.linalg.svd(x, full_matrices=full_matrices), xla_svd)
    return SVD(Array(left), Array(values), Array(tf.linalg.adjoint(right)))


def svdvals(x: Any, /) -> Array:
    return Array(tf.linalg.svd(floating(x), compute_uv=False))


def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    def kernel(x: Tensor) -> Tensor:
        size = x if ord == 2 and not x.dtype.is_complex else tf.abs(x)
        if math.isinf(ord):
            return (max if ord > 0 else min)(size, axis=axis, keepdims=keepdims).tensor
        if ord < 1:  # each term is infinitely steep at zero, where it is taken to be flat
            size = frozen(tf.equal(size, 0), size)
        terms = cast(tf.not_equal(size, 0), size.dtype) if ord == 0 else pow(size, ord).tensor
        total = sum(terms, axis=axis, keepdims=keepdims).tensor
        return total if ord in (0, 1) else root(total, ord)

    return Array(in_float32(kernel, floating(x)))


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    x = floating(x)
    if ord == "fro":
        norm = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        norm = sum(svdvals(x), axis=-1)
    elif not isinstance(ord, str) and abs(ord) in (1, 2, math.inf):
        along = -2 if abs(ord) == 1 else -1
        candidates = svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=along, ord=1)
        norm = (max if ord > 0 else min)(candidates, axis=-1)
    else:
        raise DataError(f"Expected ord 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}.")
    return getitem(norm, (..., None, None)) if keepdims else norm
