"""Sixteen floats as one Numba value, with arithmetic, loads and stores.

LLVM maps them to the registers that the processor has. So no loop relies on the vectorizer,
and the order of a sum does not depend on the machine.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = llvmlite.binding.get_host_cpu_features().flatten()

TILE_ROWS, TILE_COLUMNS = (8, 2 * LANES) if "+avx512f" in _FEATURES else (6, LANES)
"""The part of a matrix product that fits the registers. It does not affect the result."""

IS_TUNED = "+avx2" in _FEATURES
"""Whether the tile is known to keep up with BLAS on this kind of processor."""

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT32, LANES)
_ZEROS = _FLOATS([0.0] * LANES)


class Vector(types.Type):
    pass


vector = Vector("Vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _spread(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [x.type for x in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _lanewise(function: Any, arity: int, emit: Callable[..., Any]) -> Any:
    """Define `function` for vectors, among which a number stands for sixteen of it."""

    def result(*kinds: Any) -> Any:
        return vector if vector in kinds else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [
            x if kind == vector else _spread(builder, context.cast(builder, x, kind, types.float32))
            for x, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    typers = [lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c)]
    type_callable(function)(lambda context: typers[arity - 1])
    for first in range(arity):
        kinds = [*[types.Number] * first, Vector, *[types.Any] * (arity - first - 1)]
        lower_builtin(function, *kinds)(lower)
    return function


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(sign, a, b), _FLOATS)


def _select(builder: Any, condition: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("!=", condition, _ZEROS), a, b)


def _to_exponent(builder: Any, x: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(x, _INTS), _INTS([23] * LANES)), _FLOATS)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _lanewise(getattr(operator, _name), 2, _arithmetic(_instruction))
    _lanewise(getattr(operator, f"i{_name}"), 2, _arithmetic(_instruction))
for _name, _sign in {"lt": "<", "le": "<=", "eq": "=="}.items():
    _lanewise(getattr(operator, _name), 2, _comparison(_sign))
_lanewise(operator.neg, 1, lambda builder, x: builder.fneg(x))
_lanewise(abs, 1, lambda builder, x: _call(builder, "llvm.fabs.v16f32", _FLOATS, x))

where = _lanewise(lambda condition, a, b: None, 3, _select)
to_exponent = _lanewise(lambda x: None, 1, _to_exponent)
"""The lowest nine bits of each float, moved to the place of its sign and exponent."""


@intrinsic
def full(typing: Any, number: Any) -> Any:
    return vector(types.float32), lambda context, builder, signature, args: _spread(builder, *args)


def _first(builder: Any, count: Any) -> Any:
    count = builder.select(builder.icmp_signed("<", count, _INT64(LANES)), count, _INT64(LANES))
    limits = _spread(builder, builder.trunc(count, _INT32))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), limits)


@intrinsic
def head(typing: Any, x: Any, count: Any, fill: Any) -> Any:
    """The first `count` lanes of `x`, and `fill` in the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_first(builder, args[1]), args[0], _spread(builder, args[2]))

    return vector(vector, types.int64, types.float32), emit


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (x,) = args
        for step in (8, 4, 2, 1):
            partners = _INTS([lane ^ step for lane in range(LANES)])
            x = combine(builder, x, builder.shuffle_vector(x, x, partners))
        return builder.extract_element(x, _INT32(0))

    return intrinsic(lambda typing, x: (types.float32(vector), emit))


total = _reduction(lambda builder, a, b: builder.fadd(a, b))
largest = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


# Memory. A vector is cut short at the end of a row, and zeros stand for what is not read.


def _read(builder: Any, pointer: Any, count: Any) -> Any:
    pointer, result = builder.bitcast(pointer, _FLOATS.as_pointer()), []
    with builder.if_else(builder.icmp_signed(">=", count, _INT64(LANES)), True) as (whole, part):
        with whole:
            result.append((builder.load(pointer, align=1), builder.block))
        with part:
            operands = pointer, _INT32(1), _first(builder, count), _ZEROS
            lanes = _call(builder, "llvm.masked.load.v16f32.p0", _FLOATS, *operands)
            result.append((lanes, builder.block))
    merged = builder.phi(_FLOATS)
    for lanes, block in result:
        merged.add_incoming(lanes, block)
    return merged


def _write(builder: Any, pointer: Any, count: Any, x: Any) -> None:
    pointer = builder.bitcast(pointer, _FLOATS.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, _INT64(LANES)), True) as (whole, part):
        with whole:
            builder.store(x, pointer, align=1)
        with part:
            operands = x, pointer, _INT32(1), _first(builder, count)
            _call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *operands)


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """The pointer to `array[index]` and what is left of its row, or to an address and the count."""
    if isinstance(signature.args[0], types.Integer):
        return builder.inttoptr(args[0], _FLOATS.as_pointer()), args[1]
    array = context.make_array(signature.args[0])(context, builder, args[0])
    index = cgutils.unpack_tuple(builder, args[1])
    pointer = cgutils.get_item_pointer(context, builder, signature.args[0], array, index)
    return pointer, builder.sub(builder.extract_value(array.shape, len(index) - 1), index[-1])


def _place(array: Any) -> Any:
    return types.UniTuple(types.int64, array.ndim) if hasattr(array, "ndim") else types.int64


@intrinsic
def load(typing: Any, source: Any, place: Any) -> Any:
    """`load(array, index)` along a contiguous last axis, or `load(address, count)`."""
    return vector(source, _place(source)), lambda *call: _read(call[1], *_locate(*call))


@intrinsic
def store(typing: Any, target: Any, place: Any, x: Any) -> Any:
    """The inverse of `load`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _write(builder, *_locate(context, builder, signature, args), args[2])

    return types.void(target, _place(target), vector), emit


@intrinsic(prefer_literal=True)
def stack(typing: Any, count: Any) -> Any:
    """A pointer to room for `count` integers of 8 bytes, and its address."""
    result = types.Tuple([types.CPointer(types.int64), types.int64])

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, _INT64, size=count.literal_value)
        room.align = 64
        return context.make_tuple(builder, result, [room, builder.ptrtoint(room, _INT64)])

    return result(count), emit


@intrinsic
def copy_float(typing: Any, target: Any, source: Any) -> Any:
    """Copy one float between two addresses."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(x, _INT32.as_pointer()) for x in args)
        builder.store(builder.load(source, align=1), target)

    return types.void(types.int64, types.int64), emit


@intrinsic
def multiply_tile(
    typing: Any, out: Any, a: Any, rows: Any, first: Any, columns: Any, depth: Any, panel: Any
) -> Any:
    """`out[i, j] = Σₖ a[rows[first + i] + columns[k]] * panel[k, j]`, summed in registers.

    `out`, `a` and `panel` are addresses, and the two tables hold offsets in bytes.
    """
    across = TILE_COLUMNS // LANES

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, a, rows, first, columns, depth, panel = args
        out, panel = (builder.inttoptr(x, _FLOATS.as_pointer()) for x in (out, panel))
        a, rows = builder.inttoptr(a, cgutils.voidptr_t), builder.gep(rows, [first])
        offsets = [builder.load(builder.gep(rows, [_INT64(i)])) for i in range(TILE_ROWS)]
        starts = [builder.gep(a, [offset]) for offset in offsets]
        sums = [cgutils.alloca_once_value(builder, _ZEROS) for _ in range(TILE_ROWS * across)]
        with cgutils.for_range(builder, depth) as loop:
            column = builder.load(builder.gep(columns, [loop.index]))
            row = builder.gep(panel, [builder.mul(loop.index, _INT64(across))])
            right = [builder.load(builder.gep(row, [_INT64(j)]), align=4) for j in range(across)]
            for i, start in enumerate(starts):
                entry = builder.bitcast(builder.gep(start, [column]), ir.FloatType().as_pointer())
                left = _spread(builder, builder.load(entry, align=1))
                for cell, lanes in zip(sums[i * across :], right, strict=False):
                    terms = left, lanes, builder.load(cell)
                    builder.store(_call(builder, "llvm.fmuladd.v16f32", _FLOATS, *terms), cell)
        for at, cell in enumerate(sums):
            builder.store(builder.load(cell), builder.gep(out, [_INT64(at)]), align=4)

    whole = types.int64
    return types.void(whole, whole, rows, whole, columns, whole, whole), emit
