"""What every function here does around its mathematics: operands, options and named primitives."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import (
    FLOATING,
    HALF,
    Array,
    adopted,
    autocast_dtype,
    common_backend,
    describe_array,
    device_near,
    dtype_name,
    is_array,
    is_whole,
    widened,
)
from agnostic.errors import DataError
from agnostic.special._internal import cast, in_range
from agnostic.tree import flatten

Shape = tuple[int, ...]
Sizes = int | Sequence[int]
"""One size for every spatial axis, or one for each."""
Function = Callable[..., Any]


class Operands:
    """The arrays of one call by name, as their backend's namespace takes them."""

    def __init__(self, required: Mapping[str, Any], **optional: Any) -> None:
        given = {**required, **{name: x for name, x in optional.items() if x is not None}}
        for name, x in given.items():
            if not is_array(x):
                raise DataError(
                    f"Expected an array for {name!r}, but got {describe_array(x)}. "
                    "Make one with ag.get_backend(name).asarray(data)."
                )
        self.backend = backend = common_backend(*flatten(given))
        self.xp = backend.xp
        self._wrapped = any(backend.is_wrapped(x) for x in given.values())
        arrays = [backend.wrap(x) for x in adopted(backend, list(given.values()))]
        self._arrays = dict(zip(given, arrays, strict=True))

    def __getitem__(self, name: str) -> Array:
        """The array, or `None` for an optional one that was left out."""
        return self._arrays.get(name)

    def dtype(self, *names: str) -> str:
        """The floating-point dtype that holds these arrays. The first must have one itself."""
        found = [(name, dtype_name(self[name].dtype)) for name in names if name in self._arrays]
        for name, dtype in found:
            whole = name != names[0] and dtype.startswith(("int", "uint", "bool"))
            if dtype not in FLOATING and not whole:
                raise DataError(
                    f"Expected real floating-point numbers for {name!r}, but got "
                    f"{describe_array(self[name])}. Cast them with xp.astype."
                )
        floating = {dtype for _, dtype in found if dtype in FLOATING}
        return found[0][1] if len(floating) == 1 else max(map(widened, floating))

    def reals(self, *names: str, wide: bool = False) -> list[Array]:
        """These arrays in their common dtype, which is at least float32 if `wide`."""
        dtype = widened(self.dtype(*names)) if wide else self.dtype(*names)
        return [None if self[x] is None else cast(self.backend, self[x], dtype) for x in names]

    def factors(self, *names: str, wide: bool = False) -> list[Array]:
        """`reals` for a product, which mixed precision rounds. Its result still has `dtype`."""
        if wide or not (half := autocast_dtype()) or self.dtype(*names) == "float64":
            return self.reals(*names, wide=wide)
        return [None if self[x] is None else cast(self.backend, self[x], half) for x in names]

    def integers(self, name: str) -> Array:
        """This array as int32 or int64, the two that primitives take."""
        dtype = dtype_name(self[name].dtype)
        if not dtype.startswith(("int", "uint")):
            raise DataError(
                f"Expected integers for {name!r}, but got {describe_array(self[name])}."
            )
        wide = dtype in ("int64", "uint32", "uint64")
        return cast(
            self.backend, self[name], self.backend.stored_dtype("int64") if wide else "int32"
        )

    def misfit(self, expected: str, *names: str) -> DataError:
        """The error for arrays whose shapes are not as `expected`."""
        got = [f"{x} is {describe_array(self[x])}" for x in names if x in self._arrays]
        return DataError(f"Expected {expected}, but {' and '.join(got)}.")

    def expect(self, shape: Sequence[int], reason: str, *names: str) -> None:
        """Refuse any of `names` that lacks `shape`, which the array called `reason` asks for."""
        for name in names:
            if name in self._arrays and tuple(self[name].shape) != tuple(shape):
                raise self.misfit(f"{name} of shape {list(shape)}", name, reason)

    def result(self, y: Array, dtype: str | None = None) -> Array:
        """`y` for the caller: the framework's plain array, unless an operand came wrapped."""
        y = y if dtype is None else cast(self.backend, y, dtype)
        return y if self._wrapped else self.backend.unwrap(y)


# Named primitives

TWINS: dict[str, Function] = {}
"""The portable form of each named primitive, as `twin(backend, *args)`."""


def primitive(twin: Function, *, widen: bool = True) -> Function:
    """`twin`, or the backend's primitive of that name if it has one and that does not decline.

    Half precision that the primitive declines is computed in float32 and rounded once.
    """
    name = twin.__name__.removeprefix("_")
    TWINS[name] = twin

    def run(backend: Backend, *args: Any) -> Any:
        native = backend.primitives.get(name)
        if native is not None and not any(is_array(x) and 0 in tuple(x.shape) for x in args):
            result = native(*args)
            if result is not NotImplemented:
                return result
        half = dtype_name(args[0].dtype)
        if half not in HALF or not widen:
            return twin(backend, *args)
        result = run(backend, *[cast(backend, x, "float32") if is_array(x) else x for x in args])
        if isinstance(result, tuple):
            return tuple([cast(backend, y, half) for y in result])
        return cast(backend, result, half)

    return run


def half_primitive(twin: Function) -> Function:
    """`primitive`, for a twin that loses nothing by running in half precision."""
    return primitive(twin, widen=False)


def checked_indices(backend: Backend, name: str, x: Array, limit: int) -> tuple[Array, Array]:
    """The vector `x`, safe to index with, and whether it was; `None` where it would have raised."""
    native = backend.primitives.get("check_range") if x.shape[0] else None
    if native is not None and (checked := native(x, name, limit)) is not NotImplemented:
        return checked if type(checked) is tuple else (checked, None)
    valid = in_range(backend.xp, name, x, limit)
    return backend.xp.clip(x, 0, max(limit - 1, 0)), valid


def nan_unless(backend: Backend, valid: Array, y: Array) -> Array:
    """`y`, or NaN in both value and gradient if `checked_indices` found one out of range."""
    if valid is None:
        return y
    one = backend.xp.ones((), dtype=y.dtype, device=device_near(y))
    return y * backend.xp.astype(backend.xp.where(valid, one, math.nan), y.dtype)


def constant(backend: Backend, values: np.ndarray, near: Array, dtype: Any = None) -> Array:
    """A small table beside `near`, in its dtype unless another is given."""
    dtype = near.dtype if dtype is None else dtype
    return backend.xp.asarray(values.tolist(), dtype=dtype, device=device_near(near))


# Options


def sizes(name: str, given: Any, count: int, least: int = 1) -> Shape:
    """The option `name` as `count` whole numbers."""
    values = list(given) if isinstance(given, (list, tuple)) else [given]
    if len(values) not in (1, count) or not all(is_whole(n) and n >= least for n in values):
        each = f", or {count} of them" if count > 1 else ""
        raise DataError(
            f"Expected a whole number from {least} up for {name}{each}, but got {given!r}."
        )
    return tuple([int(n) for n in values]) * (count // len(values))


def number(name: str, given: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """The option `name` as a Python float, which changes no array's dtype."""
    if not isinstance(given, Real) or not low <= float(given) <= high:
        span = f" from {low:g} to {high:g}" if low > -math.inf else ""
        shown = describe_array(given) if is_array(given) and given.shape else repr(given)
        raise DataError(f"Expected a Python number{span} for {name}, but got {shown}.")
    return float(given)


def choice(name: str, given: Any, allowed: Collection[str]) -> str:
    """The option `name`, if it is one of those `allowed`."""
    if not isinstance(given, str) or given not in allowed:
        listed = ", ".join(map(repr, allowed))
        raise DataError(f"Expected one of {listed} for {name}, but got {given!r}.")
    return given


def axis_of(x: Array, dim: Any) -> int:
    """The axis of the input `x` that `dim` names, counted from the front."""
    if not is_whole(dim) or not -x.ndim <= dim < x.ndim:
        raise DataError(
            f"Expected one of the axes of input for dim, but dim is {dim!r} and input is "
            f"{describe_array(x)}."
        )
    return int(dim) % x.ndim


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    """Whether an array of `shape` can stand for one of the shape `to`."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(n in (1, wanted) for n, wanted in pairs)


def per_channel(backend: Backend, x: Array, ndim: int) -> Array:
    """The vector `x`, shaped to run along axis 1 of an array with `ndim` axes."""
    return backend.xp.reshape(x, (x.shape[0], *[1] * (ndim - 2)))
