"""A SIMD type of eight float32 values for Numba kernels.

Numba auto-vectorises only long loops without dependencies, so the sweep uses this type
explicitly, for batches of eight variants. ``+``, ``-``, ``*`` and ``/`` accept
two vectors, or a vector and a scalar. LLVM lowers them to the target's instructions.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8
Value = Any

_F32 = ir.FloatType()
_I32 = ir.IntType(32)
_FLOAT_VECTOR = ir.VectorType(_F32, WIDTH)
_INT_VECTOR = ir.VectorType(_I32, WIDTH)
_FASTMATH_FLAGS = ("contract", "nnan", "nsz")
_MIN_EXP_ARGUMENT = -50.0  # keeps products clear of subnormals and underflow


class _Float32x8Type(types.Type):
    pass


float32x8 = _Float32x8Type("float32x8")
register_model(_Float32x8Type)(
    lambda manager, value_type: models.PrimitiveModel(manager, value_type, _FLOAT_VECTOR)
)


def _shuffle_vectors(
    builder: ir.IRBuilder, first: Value, second: Value, order: Sequence[int]
) -> Value:
    return builder.shuffle_vector(first, second, _INT_VECTOR(list(order)))


def _broadcast_to_vector(
    context: Any, builder: ir.IRBuilder, value: Value, value_type: Any
) -> Value:
    if value_type == float32x8:
        return value
    number = context.cast(builder, value, value_type, types.float32)
    single = builder.insert_element(_FLOAT_VECTOR(None), number, _I32(0))
    return _shuffle_vectors(builder, single, single, [0] * WIDTH)


def _broadcast_arguments(
    context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
) -> list[Value]:
    pairs = zip(values, signature.args, strict=True)
    return [_broadcast_to_vector(context, builder, *pair) for pair in pairs]


def _call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *values: Value) -> Value:
    value_type = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, value_type, name)
    return builder.call(function, values, fastmath=(*_FASTMATH_FLAGS, "reassoc"))


def _get_element_pointer(
    context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
) -> Value:
    (value_type, index_type) = signature.args[:2]
    (value, index) = values[:2]
    indices = [
        context.cast(builder, axis_index, axis_type, types.intp)
        for axis_index, axis_type in zip(
            cgutils.unpack_tuple(builder, index), index_type, strict=True
        )
    ]
    array = context.make_array(value_type)(context, builder, value)
    return cgutils.get_item_pointer(context, builder, value_type, array, indices)


def _define_arithmetic(operation: Callable[..., Any], instruction: str) -> None:
    @type_callable(operation)
    def infer_type(_: Any) -> Callable[..., Any]:
        return lambda left, right: float32x8 if float32x8 in (left, right) else None

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> Value:
        operands = _broadcast_arguments(context, builder, signature, values)
        return getattr(builder, instruction)(*operands, flags=_FASTMATH_FLAGS)

    for operand_types in (
        (float32x8, float32x8),
        (float32x8, types.Number),
        (types.Number, float32x8),
    ):
        lower_builtin(operation, *operand_types)(codegen)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Load eight elements from ``array[index]``, converting signed integers to float32."""

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> Value:
        stored = ir.VectorType(context.get_data_type(array.dtype), WIDTH)
        address = builder.bitcast(
            _get_element_pointer(context, builder, signature, values), stored.as_pointer()
        )
        entries = builder.load(address, align=1, typ=stored)
        return entries if array.dtype == types.float32 else builder.sitofp(entries, _FLOAT_VECTOR)

    return float32x8(array, index), codegen


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store ``vector`` in a float32 array, starting at ``array[index]``."""

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> None:
        address = builder.bitcast(
            _get_element_pointer(context, builder, signature, values), _FLOAT_VECTOR.as_pointer()
        )
        builder.store(values[2], address, align=1)

    return types.void(array, index, vector), codegen


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch ``array[index]``, which may be out of bounds, into the level 2 cache."""

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> None:
        pointer = _get_element_pointer(context, builder, signature, values)
        operands = builder.bitcast(pointer, cgutils.voidptr_t), _I32(0), _I32(2), _I32(1)
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, operands)

    return types.void(array, index), codegen


@intrinsic
def add_interleaved(_: Any, array: Any, index: Any, columns: Any) -> Any:
    """Add four vectors, as columns, to the eight contiguous rows from ``array[index]``."""

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> None:
        def interleave(left: Value, right: Value, size: int) -> Value:
            length = left.type.count
            order = [
                source + first + k
                for first in range(0, length, size)
                for source in (0, length)
                for k in range(size)
            ]
            return builder.shuffle_vector(left, right, ir.VectorType(_I32, 2 * length)(order))

        first, second, third, fourth = cgutils.unpack_tuple(builder, values[2])
        rows = interleave(interleave(first, second, 1), interleave(third, fourth, 1), 2)
        pointer = _get_element_pointer(context, builder, signature, values)
        address = builder.bitcast(pointer, rows.type.as_pointer())
        previous = builder.load(address, align=1, typ=rows.type)
        builder.store(builder.fadd(previous, rows), address, align=1)

    return types.void(array, index, columns), codegen


@intrinsic
def broadcast(_: Any, scalar: Any) -> Any:
    """Return a vector whose elements all equal ``scalar``."""
    return float32x8(scalar), lambda context, builder, _, values: _broadcast_to_vector(
        context, builder, values[0], scalar
    )


@intrinsic
def broadcast_element(_: Any, vector: Any, index: Any) -> Any:
    """Return a vector whose elements all equal element ``index`` of ``vector``."""

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> Value:
        return _broadcast_to_vector(
            context, builder, builder.extract_element(*values), types.float32
        )

    return float32x8(vector, index), codegen


@intrinsic
def select_less(_: Any, left: Any, right: Any, if_less: Any, otherwise: Any) -> Any:
    """Return ``if_less`` where ``left < right``, and ``otherwise`` elsewhere. Scalars broadcast."""

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> Value:
        operands = _broadcast_arguments(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered("<", *operands[:2]), *operands[2:])

    return float32x8(left, right, if_less, otherwise), codegen


@intrinsic
def any_less(_: Any, left: Any, right: Any) -> Any:
    """Return whether ``left < right`` in any element. Scalars broadcast."""

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> Value:
        operands = _broadcast_arguments(context, builder, signature, values)
        bits = builder.bitcast(builder.fcmp_ordered("<", *operands), ir.IntType(WIDTH))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.bool_(left, right), codegen


@intrinsic
def reduce_sum_x4(_: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Return the horizontal sums of four vectors, at the cost of two reductions."""

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> Value:
        def add_neighbours(left: Value, right: Value) -> Value:
            evens = [0, 2, 8, 10, 4, 6, 12, 14]
            halves = (
                _shuffle_vectors(builder, left, right, [k + odd for k in evens]) for odd in (0, 1)
            )
            return builder.fadd(*halves)

        sums = add_neighbours(add_neighbours(*values[:2]), add_neighbours(*values[2:]))
        sums = builder.fadd(sums, _shuffle_vectors(builder, sums, sums, [4, 5, 6, 7, 0, 1, 2, 3]))
        entries = [builder.extract_element(sums, _I32(k)) for k in range(4)]
        return context.make_tuple(builder, signature.return_type, entries)

    return types.UniTuple(types.float32, 4)(first, second, third, fourth), codegen


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the elements."""
    name = "llvm.vector.reduce.fadd.v8f32"
    return types.float32(vector), lambda _, builder, __, values: _call_intrinsic(
        builder, name, _F32, _F32(0), *values
    )


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the maximum element."""
    name = "llvm.vector.reduce.fmax.v8f32"
    return types.float32(vector), lambda _, builder, __, values: _call_intrinsic(
        builder, name, _F32, *values
    )


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    """Return the elementwise absolute value."""
    return float32x8(vector), lambda _, builder, __, values: _call_intrinsic(
        builder, "llvm.fabs.v8f32", _FLOAT_VECTOR, *values
    )


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    """Return the elementwise square root."""
    return float32x8(vector), lambda _, builder, __, values: _call_intrinsic(
        builder, "llvm.sqrt.v8f32", _FLOAT_VECTOR, *values
    )


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """Return the elementwise exponential, to five digits, of non-positive elements."""

    def codegen(
        context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]
    ) -> Value:
        def make_constant(value: float) -> Value:
            return _FLOAT_VECTOR([value] * WIDTH)

        floored = _call_intrinsic(
            builder, "llvm.maxnum.v8f32", _FLOAT_VECTOR, values[0], make_constant(_MIN_EXP_ARGUMENT)
        )
        power = builder.fmul(floored, make_constant(1 / math.log(2)))
        integer_part = _call_intrinsic(builder, "llvm.rint.v8f32", _FLOAT_VECTOR, power)
        fraction = builder.fsub(power, integer_part)
        # Taylor series of 2 ** fraction, by Estrin's scheme to shorten the dependency chain.
        terms = [make_constant(math.log(2) ** order / math.factorial(order)) for order in range(6)]
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            folded = [
                _call_intrinsic(builder, "llvm.fmuladd.v8f32", _FLOAT_VECTOR, hi, fraction, lo)
                for lo, hi in pairs
            ]
            terms = folded + terms[2 * len(folded) :]
            fraction = builder.fmul(fraction, fraction)
        exponent = builder.shl(builder.fptosi(integer_part, _INT_VECTOR), _INT_VECTOR([23] * WIDTH))
        return builder.bitcast(
            builder.add(builder.bitcast(terms[0], _INT_VECTOR), exponent), _FLOAT_VECTOR
        )

    return float32x8(vector), codegen
