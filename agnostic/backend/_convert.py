"""Moving a tree of arrays to a backend."""

from typing import Any

from agnostic.backend._arrays import FLOATING, dtype_name, is_array
from agnostic.backend._registry import get_backend
from agnostic.errors import BackendError
from agnostic.tree import flatten
from agnostic.tree._internal import Tree, describe


def convert(
    tree: Tree, backend: Any, *, dtype: Any = None, device: str | None = None, donate: bool = False
) -> Tree:
    """A copy of `tree` whose arrays, from whichever frameworks, belong to `backend`.

    Other leaves stay as they are. Dtypes are kept, except that `dtype` casts the floating-point
    arrays. With `donate=True` the result may share memory with `tree`.
    """
    target = get_backend(backend)
    if device is not None:
        device = target.resolve_device(device)
    leaves, structure = flatten(tree)
    for position, leaf in enumerate(leaves):
        if is_array(leaf):
            cast = dtype if dtype_name(leaf.dtype) in FLOATING else None
            try:
                leaves[position] = target.asarray(leaf, cast, device, copy=not donate)
            except BackendError as error:
                path = describe(structure.paths()[position])
                raise BackendError(f"Cannot convert {path}. {error}") from error
    return structure.unflatten(leaves)
