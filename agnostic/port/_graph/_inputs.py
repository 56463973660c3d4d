"""Matching the arguments of a call with those that a model was exported with."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array, describe_array, dtype_name, is_array
from agnostic.errors import PortError
from agnostic.port._graph._nodes import Graph, Node, nodes_in
from agnostic.port._graph._sizes import SYMBOL, Size
from agnostic.tree._internal import Tree, describe_all, extend


def positional_names(function: Callable[..., Any], count: int, skip: int = 0) -> list[str]:
    """The names of the arguments that `function` takes by position, and at least `count` names."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [x.name for x in inspect.signature(function).parameters.values() if x.kind in kinds]
    return [*names[skip:], *(f"args_{at}" for at in range(len(names[skip:]), count))]


def by_name(names: Sequence[str], args: Any, kwargs: Any) -> dict[str, Tree]:
    """All arguments in one dict, where `names` are those of the positional ones."""
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise PortError(
            "Expected a tuple of positional arguments, such as (x,), and a dict of the others, "
            f"but got {describe_array(args)} and {describe_array(kwargs)}."
        )
    if len(args) > len(names):
        raise PortError(f"Expected at most {len(names)} positional arguments, but got {len(args)}.")
    if twice := [name for name in names[: len(args)] if name in (kwargs or {})]:
        raise PortError(f"Got {describe_all(twice)} both by position and by name.")
    return {**dict(zip(names, args, strict=False)), **(kwargs or {})}


def arrays_of(graph: Graph, given: Mapping[str, Tree]) -> dict[Node, Array]:
    """The array for each input. An argument that holds none may be left out, but not changed."""
    found: dict[Node, Array] = {}
    for name in {**graph.inputs, **given}:
        if name in given or nodes_in(graph.inputs[name]):
            _match(graph.inputs.get(name), plain(given.get(name)), extend("", name), found)
    return found


def _match(expected: Tree, x: Tree, path: str, found: dict[Node, Array]) -> None:
    if isinstance(expected, Node) and (is_array(x) or isinstance(x, list | int | float)):
        found[expected] = x
    elif isinstance(expected, dict) and isinstance(x, Mapping) and set(x) == set(expected):
        for key, item in expected.items():
            _match(item, x[key], extend(path, key), found)
    elif isinstance(expected, tuple | list) and isinstance(x, tuple | list):
        if len(x) != len(expected):
            raise PortError(f"Expected {len(expected)} items in {path!r}, but got {len(x)}.")
        for at, item in enumerate(expected):
            _match(item, x[at], extend(path, at), found)
    elif nodes_in(expected) or is_array(x) or x != expected:
        was = f"as {describe_input(expected)}" if isinstance(expected, Node) else f"as {expected!r}"
        got = describe_array(x) if is_array(x) or isinstance(x, Mapping) else repr(x)
        raise PortError(
            f"The model was exported {'without' if expected is None else 'with'} {path!r}"
            f"{'' if expected is None else ' ' + was}, but got {got}. "
            "Export it again with the arguments that you will pass."
        )


def describe_input(node: Node) -> str:
    """Such as ``int64[ids_0, 16]``."""
    return f"{node.args[2]}{list(node.args[1])}"


def placed(backend: Backend, device: str | None, node: Node, x: Any) -> Array:
    """`x` as an array of `backend` in the input's dtype, if that changes no value."""
    path, _, wanted = node.args
    stored = backend.stored_dtype(wanted)
    if not is_array(x):
        x = np.asarray(x, stored if "float" in stored else None)
    dtype = dtype_name(x.dtype)
    if dtype not in (wanted, stored) and not _widens(dtype, wanted):
        raise PortError(
            f"Expected {path!r} as {describe_input(node)}, but got {describe_array(x)}. Cast it."
        )
    x = backend.wrap(x if backend.owns(x) else backend.asarray(x, None, device))
    return (
        x if dtype_name(x.dtype) == stored else backend.xp.astype(x, backend.native_dtype(stored))
    )


def _widens(dtype: str, wanted: str) -> bool:
    """Integers of any width stand for each other, and a mask of bools for one of numbers."""
    return dtype == "bool" or ("int" in dtype and wanted in ("int32", "int64"))


def sizes_of(graph: Graph, shapes: Mapping[Node, Sequence[int]]) -> dict[str, int]:
    """The length of each free axis, if the graph takes inputs of these shapes."""
    sizes: dict[str, int] = {}
    for node, shape in shapes.items():
        if len(shape) != len(node.args[1]) or not all(isinstance(n, int) for n in shape):
            raise _misfit(node, shape, "")
        for size, length in zip(node.args[1], shape, strict=True):
            if isinstance(size, Size) and SYMBOL.fullmatch(size.text):
                sizes.setdefault(size.text, length)
    for node, shape in shapes.items():
        for axis, (size, length) in enumerate(zip(node.args[1], shape, strict=True)):
            if not isinstance(size, Size) and size != length:
                raise _misfit(node, shape, f" Axis {axis} had to be fixed at {size} in the export.")
            if isinstance(size, Size) and (not length or size.value(sizes) != length):
                why = f"{size} is {size.value(sizes)} here" if length else "it is empty"
                raise _misfit(node, shape, f" Axis {axis} does not fit: {why}.")
    if broken := unmet(graph, sizes):
        lengths = ", ".join(f"{name} is {sizes[name]}" for name in sorted(broken[0].symbols))
        raise PortError(
            f"The exported model holds only where {broken[0]}, but {lengths} (the input's name, "
            "and the axis). Export it again with an example of such a size."
        )
    return sizes


def unmet(graph: Graph, sizes: Mapping[str, int]) -> list[Size]:
    """The conditions of `graph` that `sizes` break."""
    return [condition for condition in graph.conditions if not _holds(condition, sizes)]


def _holds(condition: Size, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(condition.value(sizes))
    except PortError:  # such as a division by a length that has become zero
        return False


def _misfit(node: Node, shape: Sequence[int], why: str) -> PortError:
    return PortError(
        f"Expected {node.args[0]!r} as {describe_input(node)}, but its shape is {list(shape)}.{why}"
    )


def plain(tree: Tree) -> Tree:
    """`tree` in dicts, lists and tuples, which need no framework."""
    if is_array(tree):
        return tree
    if isinstance(tree, Mapping):
        return {key: plain(x) for key, x in tree.items()}
    if isinstance(tree, tuple | list):
        return (list if isinstance(tree, list) else tuple)([plain(x) for x in tree])
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {x.name: plain(getattr(tree, x.name)) for x in dataclasses.fields(tree)}
    return tree
