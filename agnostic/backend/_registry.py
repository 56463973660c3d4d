"""Finding adapters lazily, built in or by ``agnostic.backends`` entry point, and moving to one."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic.backend._arrays import (
    FLOATING,
    Namespace,
    describe_array,
    dtype_name,
    is_array,
    trace_time_constant,
)
from agnostic.errors import BackendError
from agnostic.tree import Structure, flatten
from agnostic.tree._internal import SPLITTER_SOURCES, Splitter, Tree, describe

if TYPE_CHECKING:
    from agnostic.backend._protocol import Backend


BUILT_IN = ("numpy", "torch", "jax", "tensorflow", "cupy", "mlx")
_WITH_PYTREES = ("jax",)
_PACKAGES = {"cupy": "cupy-cuda13x", "mlx": '"mlx[cpu]"'}
_BY_MODULE = {name: name for name in BUILT_IN} | {
    "agnostic_tensorflow": "tensorflow",
    "jaxlib": "jax",
    "ml_dtypes": "numpy",
}

_loaded: dict[str, Backend] = {}
_by_type: dict[type, Backend] = {}
_declared: dict[type, str | None] = {}


def get_backend(source: Any) -> Backend:
    """The backend with this name, or the one that holds this array or tree of arrays."""
    if isinstance(source, str):
        return _loaded.get(source) or _load(source)
    if hasattr(type(source), "value_and_grad"):
        return source
    return common_backend(*flatten(source))


def array_namespace(*arrays: Any) -> Namespace:
    """The Array API namespace for these arrays, or trees of them. Python scalars are ignored."""
    return common_backend(*flatten(arrays[0] if len(arrays) == 1 else arrays)).xp


def available_backends() -> list[str]:
    """The names of the backends that can run here. This imports each installed framework."""
    return [name for name in known_backends() if why_unavailable(name) is None]


def known_backends() -> list[str]:
    """The names of all adapters, whether or not their frameworks are installed."""
    return [*BUILT_IN, *sorted(_plugins())]


def why_unavailable(name: str) -> str | None:
    """What keeps a backend from running here and how to mend it, or `None` if it runs."""
    try:
        get_backend(name)
    except BackendError as error:
        return str(error)
    return None


def common_backend(leaves: Sequence[Any], structure: Structure) -> Backend:
    """The one backend of the arrays among a tree's leaves.

    NumPy scalars go with any backend, as Python's do.
    """
    found, first = None, 0
    for position, leaf in enumerate(leaves):
        if not is_array(leaf) or isinstance(leaf, np.generic):
            continue
        backend = backend_of(leaf)
        if found is None:
            found, first = backend, position
        elif backend is not found:
            paths = structure.paths()
            raise BackendError(
                f"Expected arrays of one framework, but {describe(paths[first])} is a {found.name} "
                f"array and {describe(paths[position])} is a {backend.name} array. "
                f"Bring them together with ag.convert(tree, {found.name!r})."
            )
    if found is not None:
        return found
    if any(is_array(leaf) for leaf in leaves):
        return get_backend("numpy")
    got = describe_array(leaves[0]) if structure.kind is None else "a tree without arrays"
    raise BackendError(
        f"Expected an array or a tree of arrays, but got {got}. "
        "Make an array with ag.get_backend(name).asarray(data)."
    )


def backend_of(x: Any) -> Backend:
    """The backend of one array."""
    if name := _declared_by(type(x)):
        return _loaded[name]
    # A recorded array says which backend it stands for, since one class serves several.
    return _by_type.get(type(x)) or getattr(x, "agnostic_backend", None) or _identify(x)


@trace_time_constant
def _declared_by(cls: type) -> str | None:
    """The backend that lists `cls` in `array_types`. Filling this cache causes no recompile."""
    if cls not in _declared:
        names = (b.name for b in _by_module(cls) if issubclass(cls, b.array_types))
        _declared[cls] = next(names, None)
    return _declared[cls]


def _by_module(cls: type) -> Iterator[Backend]:
    names = (_BY_MODULE.get(base.__module__.partition(".")[0]) for base in cls.__mro__)
    return (get_backend(name) for name in names if name is not None)


def _identify(x: Any) -> Backend:
    _by_type[type(x)] = backend = _search(x)
    return backend


def _search(x: Any) -> Backend:
    for backend in _by_module(type(x)):
        if backend.owns(x) or backend._is_abstract(x):
            return backend
    for name in _plugins():
        if why_unavailable(name) is None and get_backend(name).owns(x):
            return get_backend(name)
    if hasattr(x, "__array_namespace__"):
        from agnostic.backend._protocol import standard_backend

        return standard_backend(x.__array_namespace__())
    raise BackendError(
        f"No backend knows arrays of type {type(x).__module__}.{type(x).__qualname__}. "
        f"Use a dense array of one of: {', '.join(known_backends())}."
    )


def _plugins() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {e.name: e for e in entry_points(group="agnostic.backends") if e.name not in BUILT_IN}


def _load(name: str) -> Backend:
    if name not in BUILT_IN and name not in _plugins():
        raise _unknown(name)
    try:
        if name in BUILT_IN:
            backend = importlib.import_module(f"agnostic_{name}._backend").create_backend()
        else:
            backend = _plugins()[name].load()()
    except BackendError:
        raise
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if name in BUILT_IN and missing in (name, "mlx.core"):
            raise BackendError(
                f"The {name} backend needs {name}, which is not installed. "
                f"Install it with: pip install {_PACKAGES.get(name, name)}"
            ) from None
        raise BackendError(
            f"The {name} backend is installed but fails to load ({type(error).__name__}: {error}). "
            "Reinstall its framework, or choose another backend."
        ) from error
    return _loaded.setdefault(name, backend)


def _unknown(name: str) -> BackendError:
    from difflib import get_close_matches

    known = known_backends()
    short = {"tf": "tensorflow", "np": "numpy", "keras": "tensorflow"}
    near = get_close_matches(short.get(name.lower(), name.lower()), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return BackendError(f"Unknown backend {name!r}.{hint} Choose one of: {', '.join(known)}.")


@trace_time_constant
def _find_splitter(kind: type) -> Splitter | None:
    """What takes apart a framework's own container. `agnostic.tree` asks this of unknown classes.

    Only a framework that has been imported can know the class. The answer is not cached, since a
    class may be registered after we first saw it.
    """
    for name in _WITH_PYTREES:
        if sys.modules.get(name) and _runs(name) and (found := get_backend(name)._splitter(kind)):
            return found
    return None


@functools.cache
def _runs(name: str) -> bool:
    return why_unavailable(name) is None


SPLITTER_SOURCES.append(_find_splitter)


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
