"""`Tracer`: the standard's array object, for an array on a tape."""

from __future__ import annotations

import dis
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from agnostic.backend._internal import autocast_dtype, describe_array
from agnostic.errors import BackendError
from agnostic_trace._assignment import assign, refuse_stale
from agnostic_trace._indexing import getitem
from agnostic_trace._names import ELEMENTWISE
from agnostic_trace._tape import Recorded, Tape, apply, concrete, read, unsupported

_UFUNCS = {getattr(np, name): name for name in (*ELEMENTWISE, "matmul")}
_FUNCTIONS = {
    getattr(np, name): name
    for name in ("broadcast_arrays", "concat", "result_type", "stack", "where")
}
_USE_XP = "Use the functions of the Array API standard, from xp = ag.array_namespace(x)."

ASKED: set[weakref.ref[Tape]] = set()
"""The tapes on which a tracer was asked for its namespace, as other people's code does."""


def note_asked(tape: Tape) -> None:
    ASKED.add(weakref.ref(tape, ASKED.discard))


class _NoAttribute(BackendError, AttributeError):
    """An attribute of the framework's array that the standard's array lacks."""


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Tracer, *other: Any) -> Any:
        if other and hasattr(type(other[0]), "agnostic_number"):  # it has the reflected operator
            return NotImplemented
        xp = self.tape.backend.xp
        if name == "matmul" and autocast_dtype():
            return xp.matmul(*other, self) if reflected else xp.matmul(self, *other)
        op = xp.ops[name]
        result = apply(op, *other, self) if reflected else apply(op, self, *other)
        return xp.for_caller(name, result) if ASKED else result

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


class Tracer(Recorded):
    """An array whose operations are recorded. `x += y` binds `x` to a new one."""

    __slots__ = ()

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_invert")

    shape = property(lambda self: concrete(self).shape)
    ndim = property(lambda self: concrete(self).ndim)
    size = property(lambda self: concrete(self).size)
    dtype = property(lambda self: concrete(self).dtype)
    device = property(lambda self: concrete(self).device)
    mT = property(_operator("matrix_transpose"))
    agnostic_backend = property(lambda self: self.tape.backend)

    @property
    def T(self) -> Any:
        return self.tape.backend.xp.permute_dims(self, tuple(reversed(range(self.ndim))))

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if isinstance(self.tape, Tape):
            note_asked(self.tape)
        return self.tape.backend.xp

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        return self.tape.backend.xp.asarray(self, device=device)

    def __repr__(self) -> str:
        return f"<recorded {self.tape.backend.name} array {describe_array(concrete(self))}>"

    def __getitem__(self, key: Any) -> Any:
        return getitem(self.tape.backend.xp, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(self) not in (Tracer, _Stale):
            raise unsupported("Assigning to x[...]", "Build a new array with xp.where.")
        assign(self, key, value, _Stale)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A zero-dimensional array has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __copy__(self) -> Any:
        return self.tape.backend.xp.asarray(self, copy=True)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __getattr__(self, name: str) -> Any:
        if name in ("item", "tolist"):
            self._leave(f"x.{name}()")
        raise _NoAttribute(*unsupported(f"x.{name}", _USE_XP).args)

    # Reading the value. Truth values and integers have no gradient to lose.

    def __bool__(self) -> bool:
        return bool(read(self))

    def __int__(self) -> int:
        return int(read(self))

    def __index__(self) -> int:
        return operator.index(read(self))

    def __float__(self) -> float:
        self._leave("float(x)")

    def __complex__(self) -> complex:
        self._leave("complex(x)")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        try:
            self._leave("numpy.asarray(x)")
        except BackendError as error:  # NumPy also comes here for plain[x]
            raise BackendError(f"{error} To index a plain array by x, use xp.take.") from None

    def __dlpack__(self, **options: Any) -> Any:
        self._leave("from_dlpack(x)")

    def __dlpack_device__(self) -> Any:
        return concrete(self).__dlpack_device__()

    def __format__(self, spec: str) -> str:
        return format(read(self), spec) if spec else repr(self)

    def _leave(self, call: str) -> NoReturn:
        read(self)
        raise BackendError(
            f"{call} would drop the gradient of x inside value_and_grad. {_USE_XP} "
            "To read the value alone, pass it through backend.stop_gradient first."
        )

    # The frameworks' own functions, which the operators of a plain array also call

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._ufunc(name, inputs, options)

    def __cupy_override_elementwise_kernel__(self, ufunc: Any, *args: Any, **options: Any) -> Any:
        if args[ufunc.nin :]:
            options["out"] = args[ufunc.nin :]
        return self._ufunc(ufunc.name.removeprefix("cupy_"), args[: ufunc.nin], options)

    def _ufunc(self, name: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if "out" in options and _called_by_operator():
            del options["out"]  # `plain += recorded` rebinds the name, as it does on JAX
        standard = _UFUNCS.get(getattr(np, name, None))
        if standard is None or options:
            keywords = ", ".join(f"{keyword}=..." for keyword in options)
            raise unsupported(f"The ufunc {name}({keywords})", _USE_XP)
        xp = self.tape.backend.xp
        rounded = standard == "matmul" and autocast_dtype()
        return xp.matmul(*inputs) if rounded else apply(xp.ops[standard], *inputs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # A library comes here if a plain array, such as a mask, was the first that it was given.
        name = _FUNCTIONS.get(func)
        if name is None:
            raise unsupported(f"{func.__module__}.{func.__name__}", _USE_XP)
        return getattr(self.tape.backend.xp, name)(*args, **kwargs)


class _Stale(Tracer):
    """What an array becomes when one that shares its memory is assigned to."""

    __slots__ = ()

    tape = value = property(refuse_stale)

    def __repr__(self) -> str:
        return "<stale view of a recorded array>"


def _called_by_operator() -> bool:
    """Tells `a += x`, whose result is used, from `np.add(a, x, out=a)`, whose result may not be."""
    caller = sys._getframe(3)
    return dis.opname[caller.f_code.co_code[caller.f_lasti]] == "BINARY_OP"
