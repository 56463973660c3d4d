"""An Array API namespace that records calls on tracers, and passes all others to its base."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from agnostic.backend._internal import autocast_dtype, autocast_matmul, autocast_tensordot
from agnostic_trace import _indexing
from agnostic_trace._array import ASKED
from agnostic_trace._buffer import CREATORS, BufferProxy, call_unboxed, for_caller, holds_tracer
from agnostic_trace._composites import COMPOSITES
from agnostic_trace._linalg import LINALG
from agnostic_trace._names import FLAT, OPTIONS, RECORDED
from agnostic_trace._tape import OPEN, Op, Recorded, apply, unsupported

Function = Callable[..., Any]

_WRITTEN_OUT = COMPOSITES | LINALG
_HOLDERS = (Recorded, list, tuple)


class _Name(str):
    """The name of a namespace that array-api-compat lets stand for the namespace `base`.

    Of arrays whose namespaces have equal names, its `array_namespace` gives the first one's. This
    name equals that of `base` itself, but not the same text, which `is_numpy_namespace` compares
    it with: libraries would then call functions of NumPy that cannot be recorded.
    """

    base: str

    def __eq__(self, other: object) -> bool:
        return other is self.base or str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.base)


class _Module(ModuleType):
    """A module whose attributes are those of `base`, with functions made aware of tracers."""

    def __init__(self, root: Namespace, base: Any, prefix: str) -> None:
        super().__init__(f"{__package__}.{base.__name__}")
        self._root, self.base, self._prefix = root, base, prefix
        self.__name__ = name = _Name(self.__name__)
        name.base = base.__name__

    def __dir__(self) -> list[str]:
        return dir(self.base)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not name.startswith("__array_"):
            raise AttributeError(name)
        found = getattr(self.base, name)
        if name in ("linalg", "fft") and not self._prefix:
            found = _Module(self._root, found, f"{name}.")
        elif callable(found) and not isinstance(found, type):
            found = self._root.dispatcher(self._prefix + name)
        setattr(self, name, found)
        return found


class Namespace(_Module):
    """The namespace over `base`, the array-api-compat namespace of NumPy or of a look-alike.

    `kernels` holds functions on plain arrays: replacements for those of `base`, and the named
    primitives, of which `scatter_add` is required. `placed` turns each function on plain arrays
    into one that runs on their device.
    """

    for_caller = staticmethod(for_caller)

    def __init__(
        self, base: Any, kernels: Mapping[str, Function], placed: Callable[[Function], Function]
    ) -> None:
        super().__init__(self, base, "")
        self._kernels, self._placed = {"clip": clip, **kernels}, placed
        runs: dict[str, Function] = {
            **{name: self._function(name) for name in RECORDED},
            "assemble": functools.partial(_indexing.assemble, base),
            "astype": lambda x, dtype: x.astype(
                dtype, copy=False
            ),  # a tape's values are never written to
            "complement": lambda x: base.linalg.qr(x, mode="complete")[0][..., x.shape[-1] :],
            "concat": lambda *arrays, axis: base.concat(arrays, axis=axis),
            "eigh": lambda x: tuple(base.linalg.eigh(x)),
            "getitem": _indexing.gather,
            "logabsdet": lambda x: base.linalg.slogdet(x)[1],
            "pinv": lambda x, rtol: base.linalg.pinv(x, rtol=rtol),
            "qr": lambda x: tuple(base.linalg.qr(x)),
            "scatter": functools.partial(_indexing.scatter, self),
            "sigmoid": lambda x: 1 / (1 + base.exp(-x)),
            "svd": lambda x: tuple(base.linalg.svd(x, full_matrices=False)),
            "update": functools.partial(_indexing.update, base),
            **{name: run for name, run in kernels.items() if not hasattr(base, name)},
        }
        flat: dict[str, Function] = {
            "detsign": lambda x: base.linalg.slogdet(x)[0],
            "matrix_rank": lambda x, rtol: base.asarray(base.linalg.matrix_rank(x, rtol=rtol)),
            "searchsorted": lambda x1, x2, sorter, side: base.searchsorted(
                x1, x2, side=side, sorter=sorter
            ),
            "stop_gradient": lambda x: x,
        }
        self.ops = {
            name: Op(name, placed(run), name in FLAT or name in flat)
            for name, run in (runs | flat).items()
        }
        """Every operation that can stand on a tape, by name."""

    def __array_namespace_info__(self) -> Any:
        """Tells libraries to do without shapes that depend on values, inside `compile`."""
        info, tape = self.base.__array_namespace_info__(), OPEN.get()
        while tape is not None and tape.readable:
            tape = tape.outer
        if tape is not None:
            fixed = info.capabilities() | {
                "boolean indexing": False,
                "data-dependent shapes": False,
            }
            info.capabilities = lambda: fixed
        return info

    def call(self, name: str, /, *args: Any, **options: Any) -> Any:
        """Run and record the operation `name`."""
        return apply(self.ops[name], *args, **options)

    def plain(self, name: str) -> Function:
        """The function for plain arrays with this name, such as ``"linalg.inv"``."""
        return self._placed(self._function(name))

    def _function(self, name: str) -> Function:
        return self._kernels.get(name) or functools.reduce(getattr, name.split("."), self.base)

    def dispatcher(self, name: str) -> Function:
        """The public function with this name."""
        plain, creates = self.plain(name), name in CREATORS
        recorded = functools.partial(
            _WRITTEN_OUT.get(name) or functools.partial(_record, name), self
        )

        def run(*args: Any, **options: Any) -> Any:
            traced = holds_tracer((*args, *options.values()))
            return (recorded if traced else plain)(*args, **options)

        @functools.wraps(plain, updated=())
        def function(*args: Any, **options: Any) -> Any:
            if ASKED or (creates and OPEN.get()):
                result = call_unboxed(run, *args, **options)
                same = args and type(args[0]) is BufferProxy and result is args[0].value
                return args[0] if same else for_caller(name, result)
            for arg in (*args, *options.values()) if options else args:
                if isinstance(arg, _HOLDERS) and holds_tracer(arg):
                    return recorded(*args, **options)
            return plain(*args, **options)

        kind = name.removeprefix("linalg.")
        return self._autocasting(function, kind) if kind in ("matmul", "tensordot") else function

    def _autocasting(self, function: Function, name: str) -> Function:
        @functools.wraps(function, updated=())
        def product(*args: Any, **options: Any) -> Any:
            if not autocast_dtype():
                return function(*args, **options)

            def run(x: Any, y: Any) -> Any:
                return function(x, y, *args[2:], **options)

            if name == "matmul":
                return autocast_matmul(run, *args[:2])
            axes = args[2] if args[2:] else options.get("axes", 2)
            return autocast_tensordot(run, args[0], args[1], axes)

        return product


def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """In place of array-api-compat's, which writes to integer bounds and waits for a GPU."""
    if min is None and max is None:
        return x.copy()
    return x.clip(min, max).astype(x.dtype, copy=False)


def _record(name: str, xp: Namespace, /, *args: Any, **options: Any) -> Any:
    if name not in RECORDED:
        raise unsupported(f"xp.{name}", "See docs/recorder.md for the functions that are.")
    for keyword, value in options.items():
        if keyword not in OPTIONS or holds_tracer(value):
            raise unsupported(
                f"xp.{name}({keyword}=...)",
                "Keep to the standard's keywords, and pass arrays by position.",
            )
    return apply(xp.ops[name], *args, **options)
