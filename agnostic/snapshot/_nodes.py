"""The kinds of node, with constructors that validate.

Nodes are plain Python values, so no tree needs these calls. They make a mistake show where the
tree is built instead of where it is saved.
"""

import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from agnostic.backend._internal import Array, describe_array, is_array
from agnostic.errors import SnapshotError
from agnostic.snapshot._scalars import Json, Scalar, is_scalar, scalar_to_json
from agnostic.snapshot._tensors import Tensor
from agnostic.tree._internal import Key, Tree, children_of


def is_tensor(node: Any) -> bool:
    """Whether `node` is an array of any framework. NumPy's scalars and arrays of text count."""
    return isinstance(node, (np.ndarray, np.generic)) or (
        is_array(node) and children_of(node) is None
    )


def is_list(node: Any) -> bool:
    """Whether `node` is a list or a tuple without field names."""
    return isinstance(node, (list, tuple)) and not hasattr(type(node), "_fields")


def is_record(node: Any) -> bool:
    """Whether `node` is a mapping, a named tuple or a dataclass."""
    return not is_list(node) and children_of(node) is not None


def get_tensor(node: Any) -> Array | None:
    """`node` if it is a tensor, and otherwise `None`."""
    return node if is_tensor(node) else None


def get_scalar(node: Any) -> Scalar:
    """`node` if it is a scalar, and otherwise `None`. Use `is_scalar` to tell a stored `None`."""
    return node if is_scalar(node) else None


def get_list(node: Any) -> list[Tree] | None:
    """The items of `node` if it is a list or tuple, and otherwise `None`."""
    return list(node) if is_list(node) else None


def get_record(node: Any) -> dict[Key, Tree] | None:
    """The fields of `node` if it is a record, and otherwise `None`."""
    parts = None if is_list(node) else children_of(node)
    return None if parts is None else dict(zip(*parts, strict=True))


def tensor(array: Array) -> Array:
    """`array`, which must be an array that a snapshot can hold."""
    if not is_tensor(array):
        raise _expected("an array", array, "Make one with ag.get_backend(name).asarray(data).")
    Tensor(array)
    return array


def boolean(value: Any) -> bool:
    """`value` as a Python `bool`. Numbers are refused."""
    if not isinstance(value, (bool, np.bool_)):
        raise _expected("True or False", value, "Convert it with bool().")
    return bool(value)


def integer(value: Any) -> int:
    """`value` as a Python `int` of any size. Booleans and floats are refused."""
    if not isinstance(value, numbers.Integral) or isinstance(value, (bool, np.timedelta64)):
        raise _expected("an integer", value, "Convert it with int().")
    return int(value)


def floating(value: Any) -> float:
    """`value` as a Python `float`. It may be infinite or NaN, or an integer that fits exactly."""
    if isinstance(value, (float, np.float32, np.float16)):
        return float(value)
    if isinstance(value, (int, np.integer)) and not isinstance(value, (bool, np.timedelta64)):
        whole = int(value)
        if whole.bit_length() < 1024 and float(whole) == whole:
            return float(whole)
    raise _expected("a number that a float holds exactly", value, "Convert it with float().")


def string(value: Any) -> str:
    """`value` as a Python `str`."""
    if not isinstance(value, str):
        raise _expected("a string", value, "Convert it with str().")
    return scalar_to_json(value)


def json(value: Any) -> Json:
    """A copy of a JSON value as one leaf, which walks and paths do not look into."""
    return value if isinstance(value, Json) else Json(value)


def scalar(value: Any) -> Scalar:
    """`value` as a scalar of the kind that fits. A dict or a list becomes a JSON payload."""
    if isinstance(value, (dict, list, tuple)):
        return Json(value)
    plain = value.item() if isinstance(value, np.generic) else value
    scalar_to_json(plain)
    return plain


def sequence(items: Iterable[Tree]) -> list[Tree]:
    """A list of nodes."""
    if not isinstance(items, Iterable) or isinstance(items, (str, bytes, Mapping, Set)):
        raise _expected("nodes in order", items, "Put them in a list.")
    return [_node(item, f"item {position}") for position, item in enumerate(items)]


def record(pairs: Iterable[tuple[Key, Tree]] | Mapping[Any, Tree]) -> dict[Key, Tree]:
    """A dict of nodes from `(name, node)` pairs. A repeated name is an error.

    >>> record([("step", 3), ("betas", (0.9, 0.999))])
    {'step': 3, 'betas': (0.9, 0.999)}
    """
    if not isinstance(pairs, Iterable):
        raise _expected("(name, node) pairs", pairs, "Put them in a list.")
    fields: dict[Key, Tree] = {}
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise _expected("a (name, node) pair", pair, "Give each field as a tuple of two.")
        name = checked_key(pair[0])
        if name in fields:
            raise SnapshotError(f"The name {name!r} occurs twice in a record. Rename one of them.")
        fields[name] = _node(pair[1], f"field {name!r}")
    return fields


def rng(key: Array) -> Array:
    """`key`, which must be a random key as `ag.random.key` makes it."""
    if describe_array(key) != "int32[2]":
        raise _expected("a random key, int32[2]", key, "Make one with ag.random.key(seed).")
    return key


def checked_key(key: Any) -> Key:
    """`key` as the plain string or integer that a file holds."""
    if isinstance(key, str):
        return scalar_to_json(key)
    if isinstance(key, int) and not isinstance(key, bool) and key.bit_length() <= 64:
        return int(key)
    raise _expected("a key that is a string or a 64-bit integer", key, "Use str(key) or int(key).")


def not_a_node(value: Any) -> str:
    """Why `value` cannot be part of a snapshot."""
    return (
        f"It is {describe_array(value)}, and a snapshot holds only arrays, numbers, strings, bytes "
        "and None, in dicts, lists, tuples and dataclasses. Nothing is pickled, so convert it to "
        "those (for a model or an optimizer, with its state_dict())."
    )


def _node(value: Any, where: str) -> Tree:
    if is_scalar(value) or is_tensor(value) or children_of(value) is not None:
        return value
    raise SnapshotError(f"Cannot store {where}. {not_a_node(value)}")


def _expected(what: str, value: Any, way_out: str) -> SnapshotError:
    return SnapshotError(f"Expected {what}, but got {describe_array(value)}. {way_out}")
