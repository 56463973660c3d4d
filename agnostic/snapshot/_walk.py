"""Visiting the leaves of a snapshot tree: depth first, in each container's own order."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

from agnostic.backend._internal import Array, describe_array, is_array
from agnostic.errors import DataError, SnapshotError
from agnostic.snapshot._nodes import is_tensor, not_a_node
from agnostic.snapshot._scalars import Scalar, is_scalar
from agnostic.tree import Structure, flatten
from agnostic.tree._internal import Tree, describe, filtered

T = TypeVar("T")


def walk(
    tree: Tree,
    *,
    on_tensor: Callable[[str, Array], object] | None = None,
    on_scalar: Callable[[str, Scalar], object] | None = None,
    prefix: str = "",
) -> None:
    """Call `on_tensor(path, tensor)` or `on_scalar(path, scalar)` for each leaf."""
    for path, leaf in _take_apart(tree, prefix)[0].items():
        visit = on_scalar if is_scalar(leaf) else on_tensor if is_tensor(leaf) else None
        if visit is not None:
            visit(path, leaf)


def flatten_tensors(tree: Tree, prefix: str = "") -> dict[str, Array]:
    """The tensors of `tree` by path, as if `tree` lay at the path `prefix`."""
    return {path: x for path, x in _take_apart(tree, prefix)[0].items() if is_tensor(x)}


def flatten_scalars(tree: Tree, prefix: str = "") -> dict[str, Scalar]:
    """The scalars of `tree` by path, as if `tree` lay at the path `prefix`.

    >>> flatten_scalars({"a": {"b": 2}, "a.b": 3, "betas": (0.9,)}, prefix="run")
    {'run.a.b': 2, 'run["a.b"]': 3, 'run.betas[0]': 0.9}
    """
    return {path: x for path, x in _take_apart(tree, prefix)[0].items() if is_scalar(x)}


def map_tensors(fn: Callable[[Array], Any], tree: Tree) -> Tree:
    """A tree like `tree` with `fn(tensor)` in place of each tensor."""
    leaves, structure = _take_apart(tree)
    return structure.unflatten([fn(x) if is_tensor(x) else x for x in leaves.values()])


def map_scalars(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    """A tree like `tree` with `fn(scalar)` in place of each scalar."""
    leaves, structure = _take_apart(tree)
    return structure.unflatten([fn(x) if is_scalar(x) else x for x in leaves.values()])


def fold_tensors(fn: Callable[[T, Array], T], tree: Tree, initial: T) -> T:
    """`functools.reduce` over the tensors of `tree`."""
    return reduce(fn, flatten_tensors(tree).values(), initial)


def fold_scalars(fn: Callable[[T, Any], T], tree: Tree, initial: T) -> T:
    """`functools.reduce` over the scalars of `tree`.

    >>> fold_scalars(max, {"a": 1, "b": [5, 2]}, 0)
    5
    """
    return reduce(fn, flatten_scalars(tree).values(), initial)


def to_ptree(tree: Tree) -> Tree:
    """`tree` as a parameter tree, in which every leaf must be a numeric tensor."""
    leaves, structure = _take_apart(tree)
    for path, leaf in leaves.items():
        if not is_array(leaf):
            raise SnapshotError(
                f"A parameter tree holds only numeric tensors, but {describe(path)} is "
                f"{describe_array(leaf)}. Take the part of the tree that holds the parameters."
            )
    return structure.unflatten(leaves.values())


def ptree(params: Tree) -> Tree:
    """A node for a parameter tree: the same tensors, in new containers."""
    return to_ptree(params)


def _take_apart(tree: Tree, prefix: str = "") -> tuple[dict[str, Any], Structure]:
    try:
        found, structure = flatten(tree)
        leaves = dict(zip(structure.paths(prefix), found, strict=True))
    except DataError as error:
        raise SnapshotError(str(error)) from None
    for (path, leaf), passed in zip(leaves.items(), filtered(structure), strict=True):
        if not (passed or is_scalar(leaf) or is_tensor(leaf)):
            raise SnapshotError(f"Cannot visit {describe(path)}. {not_a_node(leaf)}")
    return leaves, structure
