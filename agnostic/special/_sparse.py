"""Sums and products over listed entries: checked here, then left to a primitive or its twin."""

from collections.abc import Callable
from functools import partial

from agnostic.backend import Backend
from agnostic.backend._internal import Array, describe_array, dtype_name, is_whole, portable
from agnostic.errors import DataError
from agnostic.special import _twins
from agnostic.special._elementwise import on_reals, widened_integers


def scatter_add(values: Array, indices: Array, size: int) -> Array:
    """`size` rows of zeros, with `values[i]` added to row `indices[i]`. Integers stay integers.

    >>> import numpy as np
    >>> scatter_add(np.ones(3), np.array([0, 0, 1]), 2).tolist()
    [2.0, 1.0]
    """
    size = _size(size)

    def compute(backend: Backend, values: Array, indices: Array) -> Array:
        if indices.ndim != 1 or tuple(values.shape)[:1] != tuple(indices.shape):
            raise _misfit("values[n, ...] and indices[n]", values=values, indices=indices)
        indices = _indices(backend, "indices", indices)
        add, name = _primitive(backend, "scatter_add"), dtype_name(values.dtype)
        if name.startswith(("int", "uint", "bool")):
            return add(widened_integers(backend, values), indices, size)
        return on_reals(backend, lambda values: add(values, indices, size), values)

    return portable(compute, values=values, indices=indices)


def sparse_matmul(rows: Array, cols: Array, values: Array, dense: Array, size: int) -> Array:
    """The `size`-row matrix that holds `values` at `(rows, cols)`, times `dense`.

    Entries may come in any order, and repeated ones add up. Sorted by row is fastest.

    >>> import numpy as np
    >>> rows, cols, values = np.array([0, 0]), np.array([0, 1]), np.array([2.0, 3.0])
    >>> sparse_matmul(rows, cols, values, np.array([[1.0], [10.0]]), 2).tolist()
    [[32.0], [0.0]]
    """
    size = _size(size)

    def compute(backend: Backend, rows: Array, cols: Array, values: Array, dense: Array) -> Array:
        if not _same_vectors(rows, cols, values) or dense.ndim != 2:
            expected = "rows[nnz], cols[nnz], values[nnz] and dense[D, K]"
            raise _misfit(expected, rows=rows, cols=cols, values=values, dense=dense)
        rows, cols = _indices(backend, "rows", rows), _indices(backend, "cols", cols)
        multiply = _primitive(backend, "sparse_matmul")
        return on_reals(backend, lambda v, d: multiply(rows, cols, v, d, size), values, dense)

    return portable(compute, rows=rows, cols=cols, values=values, dense=dense)


def sampled_matmul(rows: Array, cols: Array, a: Array, b: Array) -> Array:
    """The entries of `a @ b.T` at `(rows, cols)`, without computing the others.

    >>> import numpy as np
    >>> a, b = np.array([[1.0, 2.0]]), np.array([[1.0, 0.0], [3.0, 4.0]])
    >>> sampled_matmul(np.array([0]), np.array([1]), a, b).tolist()
    [11.0]
    """

    def compute(backend: Backend, rows: Array, cols: Array, a: Array, b: Array) -> Array:
        if not (_same_vectors(rows, cols) and a.ndim == b.ndim == 2 and a.shape[1] == b.shape[1]):
            expected = "rows[nnz], cols[nnz], a[n, K] and b[D, K]"
            raise _misfit(expected, rows=rows, cols=cols, a=a, b=b)
        rows, cols = _indices(backend, "rows", rows), _indices(backend, "cols", cols)
        return on_reals(backend, partial(_primitive(backend, "sampled_matmul"), rows, cols), a, b)

    return portable(compute, rows=rows, cols=cols, a=a, b=b)


def _primitive(backend: Backend, name: str) -> Callable[..., Array]:
    native = backend.primitives.get(name)
    return partial(getattr(_twins, name), backend.xp) if native is None else native


def _same_vectors(first: Array, *others: Array) -> bool:
    return first.ndim == 1 and all(tuple(x.shape) == tuple(first.shape) for x in others)


def _size(size: int) -> int:
    if not is_whole(size) or not 0 <= size < 2**31:
        raise DataError(f"Expected a Python integer from 0 to 2**31 - 1 as size, but got {size!r}.")
    return int(size)


def _indices(backend: Backend, name: str, x: Array) -> Array:
    if not dtype_name(x.dtype).startswith(("int", "uint")):
        raise DataError(f"Expected integers for {name!r}, but got {describe_array(x)}.")
    return widened_integers(backend, x)


def _misfit(expected: str, **arrays: Array) -> DataError:
    got = ", ".join(f"{name} is {describe_array(x)}" for name, x in arrays.items())
    return DataError(f"Expected {expected}, but {got}.")
