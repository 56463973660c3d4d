"""A third-party backend, in a package of its own that the library knows only by its entry point.

    pip install ./docs/examples/agnostic-boxed
    agnostic-conformance --backend boxed

The first half stands in for your framework: an array class and its Array API namespace, which here
hand the work to NumPy. The second half is the adapter. It has no primitives and no fused step, so
the library's portable code runs in their place.
"""

import operator
from functools import partial
from types import ModuleType

import agnostic as ag
from agnostic.backend import Backend

ENGINE = ag.get_backend("numpy")


# The framework


class Box:
    """The framework's array."""

    __array_ufunc__ = None  # NumPy's operators leave a mixed expression to this class

    def __init__(self, value):
        self.value = value

    def __getattr__(self, name):
        if name not in ("shape", "ndim", "size", "dtype", "device", "T", "mT"):
            raise AttributeError(f"A Box has no attribute {name!r}.")
        return boxed(getattr(self.value, name))


def unboxed(x):
    if type(x) in (list, tuple):
        return type(x)(map(unboxed, x))
    return x.value if isinstance(x, Box) else x


def boxed(x):
    if isinstance(x, (list, tuple)):
        return getattr(x, "_make", type(x))(map(boxed, x))
    return Box(x) if ENGINE.owns(x) else x


def call(function, *args, **options):
    return boxed(function(*unboxed(args), **{name: unboxed(x) for name, x in options.items()}))


for name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
):
    op = getattr(operator, f"__{name}__")
    setattr(Box, f"__r{name}__", lambda x, y, op=op: call(op, y, x))
    setattr(Box, f"__{name}__", lambda x, y, op=op: call(op, x, y))
for name in ("lshift", "rshift", "lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem"):
    op = getattr(operator, name)
    setattr(Box, f"__{name}__", lambda *x, op=op: call(op, *x))
for kind in (abs, bool, int, float):
    setattr(Box, f"__{kind.__name__}__", lambda x, kind=kind: call(kind, x))


class Namespace(ModuleType):
    """The framework's Array API namespace."""

    def __init__(self, inner):
        super().__init__("boxed")
        self._inner = inner

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        if isinstance(found, ModuleType):
            return Namespace(found)
        return partial(call, found) if callable(found) and not isinstance(found, type) else found


# The adapter


class BoxedBackend(Backend):
    name = "boxed"
    version = "0.1.0"
    xp = Namespace(ENGINE.xp)

    def owns(self, x):
        return isinstance(x, Box)

    def from_host(self, array, device, *, copy):
        return Box(ENGINE.from_host(array, device, copy=copy))

    def to_host(self, x):
        return ENGINE.to_host(x.value)

    def place(self, x, dtype, device, *, copy):
        return Box(ENGINE.place(x.value, dtype, device, copy=copy))

    def stop_gradient(self, x):
        return Box(ENGINE.stop_gradient(x.value))

    def differentiate(self, fn, arrays):
        return call(ENGINE.differentiate, lambda values: unboxed(fn(boxed(values))), arrays)

    def trace(self, fn, arrays):
        fast = ENGINE.trace(lambda values: unboxed(fn(boxed(values))), unboxed(arrays))
        return partial(call, fast)
