"""What every generated file ends with. It is copied, so it uses only public names."""

import base64
import copy
import math
import struct
from collections.abc import Mapping
from typing import Any

from agnostic import nn, random, tree
from agnostic.backend import get_backend
from agnostic.errors import PortError


class Scope:
    """A layer's view of one call: its weights by relative name, the mode and the random keys."""

    def __init__(self, params: Any, buffers: Any, train: bool, key: Any, inputs: Any) -> None:
        self.weights, self.new_buffers = {**params, **(buffers or {})}, dict(buffers or {})
        arrays = [x for x in tree.leaves(self.weights or inputs) if hasattr(x, "dtype")]
        self.be = be = get_backend(arrays or "numpy")
        self.xp, self.train, self.path, self._key = be.xp, bool(train), "", key
        self.device = getattr(be.wrap(arrays[0]), "device", None) if arrays else None
        self.sizes: dict[str, int] = {}
        self._first, self._draws = arrays[:1], [0]
        given = [x for x in arrays[:1] + tree.leaves(inputs) if hasattr(x, "dtype")]
        self._wrapped = any(map(be.is_wrapped, given))

    def full_name(self, name: str) -> str:
        """A name that starts with "/" is relative to the model, and not to this layer."""
        if name.startswith("/"):
            return name[1:]
        return f"{self.path}.{name}" if self.path else name

    def at(self, name: str) -> "Scope":
        """The scope of a sublayer."""
        inner = copy.copy(self)
        inner.path = self.full_name(name)
        return inner

    def __getitem__(self, name: str) -> Any:
        """A parameter, or a buffer as it was when the call began."""
        require(self.full_name(name) in self.weights, f"a weight {self.full_name(name)!r}")
        return self.be.wrap(self.weights[self.full_name(name)])

    def update(self, name: str, value: Any) -> None:
        """Set what the call returns for a buffer."""
        self.new_buffers[self.full_name(name)] = self.be.stop_gradient(value)

    def dtype(self, name: str) -> Any:
        """A backend without 64-bit types takes the 32-bit one."""
        return self.be.native_dtype(self.be.stored_dtype(name))

    def asarray(self, x: Any, dtype: str | None = None) -> Any:
        """An array of any backend, beside the weights."""
        be = self.be
        if not be.owns(x):
            device = be.device_of(*self._first) if self._first and len(be.devices()) > 1 else None
            x = be.asarray(x, dtype, device)
        return be.wrap(x)

    def constant(self, x: Any) -> Any:
        """A copy of a `table`, so that no result shares its memory."""
        return self.asarray(x.copy(), self.be.stored_dtype("float64") if x.dtype == float else None)

    def key(self) -> Any:
        """The call's random key."""
        require(self._key is not None, "key=, since the model draws random numbers in this mode")
        return self.asarray(self._key)

    def next_key(self, *steps: Any, skip: int = 0) -> Any:
        """A key for one draw. Draws are numbered, so a new one changes those after it."""
        self._draws[0] += skip + 1
        return random.fold(self.key(), self._draws[0] - 1, *steps)

    def scan(self, step: Any, carry: Any, xs: Any, length: int, reverse: bool = False) -> Any:
        """The last carry and the stacked outputs, in one tuple. Steps number their draws alike."""
        drawn = self._draws[0]

        def counted(carry: Any, x: Any) -> Any:
            self._draws[0] = drawn
            results = step(*carry, *x)
            return results[: len(carry)], results[len(carry) :]

        last, stacked = self.be.scan(counted, carry, xs, length=length, reverse=reverse)
        return tuple(map(self.be.wrap, (*last, *stacked)))

    def results(self, outputs: Any) -> Any:
        """The outputs and all buffers, as the framework's own arrays unless others came."""
        both = outputs, self.new_buffers
        if self._wrapped:
            return both
        return tree.map(lambda x: self.be.unwrap(x) if hasattr(x, "dtype") else x, both)


def dropout(m: Scope, x: Any, p: float) -> Any:
    """Dropout in training, and nothing in evaluation."""
    return nn.dropout(x, p, key=m.next_key()) if m.train else x


class Input:
    """An array that the model takes. Each axis is a length, the name of a free one, or None."""

    def __init__(self, dtype: str, *shape: int | str | None) -> None:
        self.dtype, self.shape = dtype, shape

    def checked(self, m: Scope, path: str, x: Any) -> Any:
        """`x` in this dtype, if that changes no value. `m.sizes` gets its free axes."""
        wanted = f"{path} as {self.dtype}{list(self.shape)}"
        require(hasattr(x, "dtype") or isinstance(x, list | int | float), wanted, x)
        if not hasattr(x, "dtype"):
            x = get_backend("numpy").asarray(x, self.dtype if "float" in self.dtype else None)
        dtype = str(getattr(x.dtype, "name", x.dtype)).rpartition(".")[2]
        got = f"{dtype}{list(x.shape)}"
        widens = dtype == "bool" or ("int" in dtype and self.dtype in ("int32", "int64"))
        require(widens or dtype in (self.dtype, m.be.stored_dtype(self.dtype)), wanted, got)
        require(len(x.shape) == len(self.shape), wanted, got)
        for size, n in zip(self.shape, x.shape, strict=True):
            length = m.sizes.setdefault(size, n) if isinstance(size, str) else size
            require(n == size or (n > 0 and length in (n, None)), f"{wanted} for {m.sizes}", got)
        x = m.asarray(x)
        return x if x.dtype == m.dtype(self.dtype) else m.xp.astype(x, m.dtype(self.dtype))


def by_keyword(names: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All arguments in one dict, where `names` are those of the positional ones."""
    require(isinstance(args, tuple | list), "a tuple of positional arguments", type(args))
    require(len(args) <= len(names), f"at most {len(names)} positional arguments", len(args))
    require(not set(names[: len(args)]) & set(kwargs or ()), "each argument only once")
    return {**dict(zip(names, args, strict=False)), **(kwargs or {})}


def input_arrays(m: Scope, expected: Any, x: Any, path: str = "") -> list[Any]:
    """The array for each `Input`. An argument that holds none may be left out, but not changed."""
    if isinstance(expected, Input):
        return [expected.checked(m, path, x)]
    if isinstance(expected, dict):
        x = x if isinstance(x, Mapping) else getattr(x, "__dict__", None)
        fits = x is not None and (not path or set(x) == set(expected))
        require(fits, f"{path} to have the keys {list(expected)}")
        needed = [k for k in expected if Input in map(type, tree.leaves(expected[k]))]
        keys = dict.fromkeys([*needed, *x])
        items = [(expected.get(k), x.get(k), f"{path}[{k!r}]" if path else repr(k)) for k in keys]
    elif isinstance(expected, tuple | list):
        fits = isinstance(x, tuple | list) and len(x) == len(expected)
        require(fits, f"{path} to have {len(expected)} items")
        items = [(item, x[at], f"{path}[{at}]") for at, item in enumerate(expected)]
    else:
        require(not hasattr(x, "dtype") and x == expected, f"{path} to be {expected!r}", x)
        items = []
    return [array for item in items for array in input_arrays(m, *item)]


def require(condition: bool, expected: str, *got: Any) -> None:
    """Refuse a call that the model was not exported for."""
    if not condition:
        raise PortError(f"Expected {expected}" + "".join(f", but got {x}" for x in got) + ".")


def no_warnings() -> Any:
    """Models take log(0) and then mask it, of which only NumPy would warn."""
    return get_backend("numpy").xp.errstate(all="ignore")


def holds(condition: Any) -> bool:
    """A condition that divides by zero does not."""
    try:
        return bool(condition())
    except ArithmeticError:
        return False


def table(dtype: str, shape: tuple[int, ...], values: Any) -> Any:
    """A constant, from a list of numbers or from a code of `struct` and base64 text."""
    if isinstance(values, tuple):
        values = struct.unpack(f"<{math.prod(shape)}{values[0]}", base64.b64decode(values[1]))
    be = get_backend("numpy")
    return be.xp.reshape(be.xp.asarray(values, dtype=be.native_dtype(dtype)), shape)
