"""Containers with static data: what a pytree holds besides its children."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from typing import Any, Self

from agnostic.tree._path import Key

Children = tuple[tuple[Key, ...], Iterable[Any]]
"""The keys and the values of a container."""
Splitter = Callable[[Any], Children | None]
"""Takes apart a container of one class, or leaves it to the core by returning `None`."""


class StaticKeys(tuple[Key, ...]):
    """The keys of a container that has static data, which counts when they are compared.

    A `Structure` holds them as any other keys, so whatever is cached by structure, such as a
    trace, is not reused for other static data.
    """

    static: Any
    build: Callable[[list[Any]], Any]
    """Makes the container from its values."""
    box = False
    """Whether it only wraps one value, which then has the container's own path."""
    filtered = False
    """Whether, as in an Equinox module, only the floating-point arrays below it are parameters."""

    @classmethod
    def of(cls, keys: Iterable[Key], static: Any, build: Callable[[list[Any]], Any]) -> Self:
        made = cls(keys)
        made.static, made.build = (tuple(made), _frozen(static)), build
        return made

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticKeys) and self.static == other.static

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.static)


def fields_of(node: Any) -> Children:
    """All the fields of a dataclass, static or not."""
    names = tuple([field.name for field in dataclasses.fields(node)])
    return names, [getattr(node, name) for name in names]


def from_fields(kind: type, fields: Iterable[tuple[Key, Any]]) -> Any:
    """A dataclass made without its `__init__`, which might refuse tracers or `None`."""
    node: Any = object.__new__(kind)
    for name, value in fields:
        object.__setattr__(node, str(name), value)
    return node


def split_fields(static: Container[Key], node: Any) -> Children:
    """The children of a dataclass, of which the fields named in `static` are none."""
    fields = dict(zip(*fields_of(node), strict=True))
    fixed = {name: fields.pop(name) for name in list(fields) if name in static}
    build = partial(_join_fields, type(node), tuple(fields), fixed)
    return StaticKeys.of(fields, fixed, build), fields.values()


def _join_fields(kind: type, names: tuple[Key, ...], fixed: dict[Key, Any], values: Any) -> Any:
    return from_fields(kind, [*zip(names, values, strict=True), *fixed.items()])


def _frozen(x: Any) -> Any:
    """Static data as it is now, in a form that is equal only for what computes the same.

    JAX's own comparison takes 1 for 1.0 and True, and misses a list that was changed in place.
    """
    kind = type(x)
    if isinstance(x, (list, tuple)):
        return kind, *map(_frozen, x)
    if isinstance(x, Mapping):
        return kind, *map(_frozen, x.items())
    if hasattr(kind, "__dataclass_fields__"):
        return kind, *[_frozen(getattr(x, field.name, None)) for field in dataclasses.fields(x)]
    if hasattr(kind, "tobytes") and hasattr(kind, "dtype"):
        return kind, x.dtype, x.shape, x.tobytes()
    return kind, repr(x) if isinstance(x, (float, complex)) else x
