"""Arrays on their way into a file: their stored form, their bytes in pieces, and their ties."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from agnostic.backend._internal import Array, Block, backend_of, dtype_name
from agnostic.errors import SnapshotError
from agnostic.snapshot import _dtypes
from agnostic.snapshot._manifest import whole

PIECE = 1 << 19
"""Bytes handled at a time, so that a piece is still in the processor's cache when it is hashed."""


class Tensor:
    """An array to be stored. Its values stay where they are until they are written."""

    __slots__ = ("array", "code", "dtype", "nbytes", "shape", "stored_shape")

    def __init__(self, array: Array) -> None:
        if isinstance(array, np.ndarray) and hasattr(array, "mask"):
            raise SnapshotError("It is a masked array. Store its data and its mask as two arrays.")
        if isinstance(array, (np.ndarray, np.generic)) or not _is_plain(array):
            array = _on_host(array)
            self.dtype = _dtypes.stored_name(array)
        else:
            self.dtype = dtype_name(array.dtype)
        self.shape = tuple(array.shape)
        if carrier := _dtypes.carrier(self.dtype):
            self.code, self.stored_shape = carrier.code, self.shape + carrier.axes
        else:
            array = _dtypes.pack_ragged(array)
            self.code, self.stored_shape = "U8", array.shape
        self.array = array
        self.nbytes = math.prod(self.stored_shape) * _dtypes.WIDTHS[self.code]

    def detach(self) -> None:
        """Take a copy on the host, so that the caller may change or free the array."""
        self.array = np.array(_on_host(self.array), order="C")

    def pieces(self) -> Iterator[np.ndarray]:
        """The values in row-major order, as short, flat, contiguous, little-endian arrays."""
        dtype = _dtypes.file_dtype("uint8" if self.dtype in _dtypes.RAGGED else self.dtype)
        array = _on_host(self.array)
        if array.nbytes != self.nbytes:
            raise SnapshotError(f"It has the shape {self.shape}, but holds {array.shape} values.")
        for piece in _split(array):
            yield np.ascontiguousarray(piece, dtype).reshape(-1)


class SplitTensor:
    """An array to be stored in blocks, and those of them that this process is to write."""

    def __init__(self, shape: _dtypes.Shape, dtype: str, blocks: dict[Block, Tensor]) -> None:
        carrier = _dtypes.carrier(dtype)
        if carrier is None:
            raise SnapshotError(f"A shard file has no form for {dtype}. Cast it with astype().")
        self.shape, self.dtype, self.blocks = shape, dtype, blocks
        self.code, self.stored_shape = carrier.code, shape + carrier.axes


def split_sharded(array: Array) -> tuple[SplitTensor, list[Array]]:
    """A sharded array in its stored form, and all its parts in this process, replicas included."""
    with _reading():
        shards = backend_of(array)._shards(array)
    tensors = [Tensor(shard.data) for shard in shards]
    added = tensors[0].shape[len(array.shape) :] if tensors else ()  # by a typed key of JAX
    blocks = {
        shard.block + whole(added): tensor
        for shard, tensor in zip(shards, tensors, strict=True)
        if shard.replica == 0 and tensor.nbytes
    }
    dtype = tensors[0].dtype if tensors else dtype_name(array.dtype)
    return SplitTensor((*array.shape, *added), dtype, blocks), [shard.data for shard in shards]


class Ties:
    """Finds the leaves of a tree that are one array."""

    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[Array, str]] = {}

    def first_name(self, array: Array, name: str) -> str:
        """The name under which `array` was first seen, which is `name` if it is new."""
        if isinstance(array, np.generic):
            return name
        first, first_name = self._first.setdefault(_location(array), (array, name))
        return first_name if first is array or _same_values(first, array) else name


def _location(array: Array) -> Hashable:
    """Equal for two views of all the same memory, such as tied weights in a `state_dict()`."""
    address, strides = 0, None
    if isinstance(array, np.ndarray):
        address, strides = array.ctypes.data if array.size else 0, array.strides
    elif hasattr(array, "data_ptr"):
        with suppress(RuntimeError):  # a sparse tensor has no single block of memory
            address, strides = array.data_ptr(), array.stride()
    if not address:
        return id(array)
    return isinstance(array, np.ndarray), address, strides, tuple(array.shape), array.dtype


def _same_values(a: Array, b: Array) -> bool:
    """Views of the same memory can still differ, as a lazily conjugated one does."""
    pairs = zip(Tensor(a).pieces(), Tensor(b).pieces(), strict=True)
    return all(x.tobytes() == y.tobytes() for x, y in pairs)


def _is_plain(array: Array) -> bool:
    """Whether the dtype and shape that a framework's array reports are those of its values."""
    backend_of(array)
    if _dtypes.carrier(dtype_name(array.dtype)) is None:
        return False
    with suppress(RuntimeError, TypeError, ValueError):  # a ragged array has no such shape
        return all(isinstance(size, int) for size in array.shape)
    return False


def _on_host(array: Array) -> np.ndarray:
    if isinstance(array, (np.ndarray, np.generic)):
        return np.asarray(array)
    with _reading():
        return np.asarray(backend_of(array).to_host(array))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each framework has its own for a traced or deleted array
        reason = str(error).strip().partition("\n")[0]
        raise SnapshotError(
            f"Its values cannot be read ({reason}). Save live arrays, outside compiled code."
        ) from error


def _split(array: np.ndarray) -> Iterator[np.ndarray]:
    if array.nbytes <= PIECE or array.size == 1:
        yield array
    elif len(array) == 1:
        yield from _split(array[0])
    else:
        rows = max(1, PIECE * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _split(array[start : start + rows])
