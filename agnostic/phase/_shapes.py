"""Checking what a phase trainer is given: shapes, gradients and a saved state."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from agnostic.backend import Backend
from agnostic.backend._internal import (
    FLOATING,
    Array,
    backend_of,
    describe_array,
    dtype_name,
    is_array,
    is_whole,
)
from agnostic.errors import BackendError, OptimError
from agnostic.tree import to_paths
from agnostic.tree._internal import describe, describe_mismatch

Shapes = dict[str, tuple[int, ...]]
Gradients = dict[str, Array | None]


def checked_shapes(param_shapes: Any) -> Shapes:
    """The shapes by name, from pairs or from a dict."""
    pairs = param_shapes.items() if isinstance(param_shapes, Mapping) else param_shapes
    if not isinstance(pairs, Iterable) or isinstance(pairs, str) or is_array(pairs):
        raise _not_pairs(f"it is {describe_array(pairs)}")
    shapes: Shapes = {}
    for at, pair in enumerate(pairs):
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], str)):
            raise _not_pairs(f"entry {at} is not a name and a shape")
        name, shape = pair
        sized = isinstance(shape, Iterable) and not is_array(shape) and not isinstance(shape, str)
        sizes = tuple(shape) if sized else (None,)
        if not all(is_whole(size) and size >= 0 for size in sizes):
            got = describe_array(shape) if is_array(shape) else repr(shape)
            raise _not_pairs(f"the shape of {describe(name)} is {got}")
        if name in shapes:
            raise OptimError(f"Two parameters are named {describe(name)}. Give each its own name.")
        shapes[name] = tuple(int(size) for size in sizes)
    if not shapes:
        raise _not_pairs("it is empty")
    return shapes


def _not_pairs(fault: str) -> OptimError:
    return OptimError(
        f"param_shapes must be a list of (name, shape), such as [('w', (3, 2))], but {fault}. For "
        "a tree, use [(path, p.shape) for path, p in ag.tree.to_paths(params).items()]."
    )


def checked_gradients(backend: Backend, device: str, shapes: Shapes, grads: Any) -> Gradients:
    """Wrapped gradients by name, from a dict by name or from a tree whose paths are the names."""
    if not (isinstance(grads, Mapping) and grads.keys() == shapes.keys()):
        by_path = to_paths(grads)
        flat = isinstance(grads, Mapping) and len(grads) == len(by_path)
        if by_path.keys() != shapes.keys():
            mismatch = describe_mismatch(shapes, map(str, grads) if flat else by_path)
            raise OptimError(
                f"The gradients must be a dict with the names of the parameters: "
                f"{mismatch or 'the names must be text'}. Give None for one that has no gradient."
            )
        grads = by_path
    found = {name: _checked(backend, device, name, x, grads[name]) for name, x in shapes.items()}
    if all(g is None for g in found.values()):
        raise OptimError("Every gradient is None. Run the backward pass, then record them.")
    return found


def _checked(backend: Backend, device: str, name: str, shape: tuple[int, ...], g: Any) -> Array:
    if g is None:
        return None
    if backend.owns(g):
        g = backend.wrap(g)
        if backend.device_of(g) != device:
            raise BackendError(
                f"The phase trainer is on {device}, but the gradient of {describe(name)} is on "
                f"{backend.device_of(g)}. Make the trainer with device={backend.device_of(g)!r}."
            )
        if tuple(g.shape) == shape and dtype_name(g.dtype) in FLOATING:
            return g
    elif is_array(g) and not hasattr(g, "todense"):
        other = backend_of(g).name
        raise BackendError(
            f"The phase trainer works on {backend.name} arrays, but the gradient of "
            f"{describe(name)} is a {other} array. Make the trainer with backend={other!r}."
        )
    raise OptimError(
        f"The gradient of {describe(name)} must be a dense floating-point array of shape "
        f"{list(shape)}, but it is {describe_array(g)}. Pass that parameter's gradient, or None."
    )


def unfit(fault: str) -> OptimError:
    """The error for a state that this trainer cannot go on from."""
    return OptimError(
        f"The state does not fit this phase trainer: {fault}. Load the state_dict() of a trainer "
        "with the same parameters and settings."
    )


def fields(what: str, saved: Any, names: Collection[str]) -> list[Any]:
    """The values of `saved` in the order of `names`, which must be exactly its keys."""
    if not isinstance(saved, Mapping):
        raise unfit(f"{what} must be a dict, not {describe_array(saved)}")
    if saved.keys() != set(names):
        raise unfit(f"in {what}, {describe_mismatch(names, map(str, saved))}")
    return [saved[name] for name in names]


def check_same(what: str, saved: Any, ours: Mapping[str, Any]) -> None:
    """Refuse `saved` unless it equals `ours`, a dict of plain values."""
    pairs = zip(ours.items(), fields(what, saved, ours), strict=True)
    changed = [
        f"{name} was {old!r} and is now {new!r}"
        for (name, new), old in pairs
        if not isinstance(old, (str, int, float, list, type(None))) or old != new
    ]
    if changed:
        raise unfit(f"in {what}, {'; '.join(changed[:8])}")
