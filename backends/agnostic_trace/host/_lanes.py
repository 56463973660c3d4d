"""A fixed number of floats held in vector registers, as a Numba type.

Left to itself, LLVM does not vectorize a row of ten floats, and vectorizes a sum only if it may
choose the order. Explicit vectors are fast at any width and keep the order ours.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any, lanes: Lanes) -> Any:
    start = builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
    return builder.bitcast(start, context.get_value_type(lanes).as_pointer())


def _select(builder: Any, vector: Any, positions: Any) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(positions)), list(positions))
    return builder.shuffle_vector(vector, vector, mask)


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, offset: Any, width: Any) -> Any:
    """`width` elements of a contiguous array from a flat `offset`, with no bounds check."""
    lanes = Lanes(array.dtype, width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args[0], args[1], lanes), align=1)

    return lanes(array, types.intp, width), emit


@intrinsic
def store(typing: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """The inverse of `load`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], lanes), align=1)

    return types.void(array, types.intp, lanes), emit


@intrinsic
def add_scaled(typing: Any, total: Any, scale: Any, lanes: Any) -> Any:
    """`total + scale * lanes`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(args[2], args[1], ir.IntType(32)(0))
        scales = _select(builder, first, [0] * lanes.width)
        return builder.fadd(args[0], builder.fmul(scales, args[2]))

    return lanes(lanes, lanes.dtype, lanes), emit


@intrinsic
def dot(typing: Any, a: Any, b: Any) -> Any:
    """The sum of `a * b`, by adding the upper lanes onto the lower until one is left."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        terms, width = builder.fmul(*args), a.width
        while width > 1:
            half = 1 << (width - 1).bit_length() - 1
            upper = [min(lane, width) for lane in range(half, 2 * half)]
            mask = ir.Constant(ir.VectorType(ir.IntType(32), half), upper)
            # Lane `width` is the first of the second operand: -0.0, which changes no sum.
            padded = builder.shuffle_vector(terms, ir.Constant(terms.type, [-0.0] * width), mask)
            terms, width = builder.fadd(_select(builder, terms, range(half)), padded), half
        return builder.extract_element(terms, ir.IntType(32)(0))

    return a.dtype(a, b), emit
