"""SIMD vectors and prefetching for kernels.

A *vector* is a fixed number of float32 or int16 lanes that stay in registers, where a loop over an array would load and
store each partial sum. Vectors are loaded from the subarray fields of records, whose lengths are known at compile time.
They support `+`, `-`, `*` and `/` with each other and with scalars. LLVM maps them to any processor's registers.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

_CACHE_LINE_BYTES = 64
_FAST_MATH_FLAGS = ("reassoc", "contract")


class _VectorType(types.Type):
    """The numba type of a vector."""

    def __init__(self, field_type: Any) -> None:
        self.lane_count, self.is_float = field_type.nitems, field_type.dtype == types.float32
        self.lane_type = types.float32 if self.is_float else types.int16
        self.llvm_type = ir.VectorType(ir.FloatType() if self.is_float else ir.IntType(16), self.lane_count)
        super().__init__(f"Vector({self.lane_type}, {self.lane_count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a vector as an LLVM vector value."""

    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _define_intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that maps argument types to a signature and a code generator."""
    return cast(Callable[..., Any], intrinsic(define))


def _get_vector_pointer(context: Any, builder: Any, field_type: Any, field: Any) -> Any:
    data = context.make_array(field_type)(context, builder, field).data
    return builder.bitcast(data, ir.VectorType(context.get_data_type(field_type.dtype), field_type.nitems).as_pointer())


def _broadcast(context: Any, builder: Any, value_type: Any, value: Any, vector_type: _VectorType) -> Any:
    """Return `value` if it is a vector, or else a vector with the scalar `value` in every lane."""
    if isinstance(value_type, _VectorType):
        return value
    undefined, scalar = (
        vector_type.llvm_type(ir.Undefined),
        context.cast(builder, value, value_type, vector_type.lane_type),
    )
    zeros = ir.VectorType(ir.IntType(32), vector_type.lane_count)(None)
    return builder.shuffle_vector(builder.insert_element(undefined, scalar, ir.IntType(32)(0)), undefined, zeros)


@_define_intrinsic
def load_vector(_: Any, field: Any) -> Any:
    """Return the vector in `field`, a subarray field of a record. int8 values are widened to int16."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = builder.load(_get_vector_pointer(context, builder, field, arguments[0]), align=1)
        return builder.sext(vector, _VectorType(field).llvm_type) if field.dtype == types.int8 else vector

    return _VectorType(field)(field), generate_code


@_define_intrinsic
def store_vector(_: Any, field: Any, vector: Any) -> Any:
    """Write `vector` to `field`, a subarray field with the same length and type."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[1], _get_vector_pointer(context, builder, field, arguments[0]), align=1)

    return types.void(field, vector), generate_code


@_define_intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), vector.llvm_type])
        name = f"llvm.vector.reduce.fadd.v{vector.lane_count}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [ir.FloatType()(-0.0), arguments[0]], fastmath=_FAST_MATH_FLAGS)

    return types.float32(vector), generate_code


@_define_intrinsic
def apply_prelu(_: Any, vector: Any, slopes: Any) -> Any:
    """Return `vector` with its negative lanes multiplied by those of the vector `slopes`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        is_positive = builder.fcmp_ordered(">", arguments[0], vector.llvm_type(None))
        return builder.select(is_positive, arguments[0], builder.fmul(*arguments))

    return vector(vector, slopes), generate_code


@_define_intrinsic
def prefetch_row(_: Any, array: Any, row_index: Any, byte_count: Any) -> Any:
    """Start loading the first `byte_count` bytes of `array[row_index]` into the CPU cache. Any index is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        structure = context.make_array(array)(context, builder, arguments[0])
        index, length = (context.cast(builder, arguments[k], signature.args[k], types.intp) for k in (1, 2))
        row_offset = builder.mul(index, builder.extract_value(structure.strides, 0))
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        with cgutils.for_range_slice(builder, length.type(0), length, length.type(_CACHE_LINE_BYTES)) as (offset, _):
            address = cgutils.pointer_add(builder, structure.data, builder.add(row_offset, offset), cgutils.voidptr_t)
            builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # a data read, for all cache levels

    return types.void(array, row_index, byte_count), generate_code


def _overload_arithmetic(float_instruction: str, integer_instruction: str, *operators: Callable[..., Any]) -> None:
    @_define_intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        vector_type = left if isinstance(left, _VectorType) else right

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(signature.args, arguments, strict=True)
            operands = [_broadcast(context, builder, *pair, vector_type) for pair in pairs]
            if vector_type.is_float:
                return getattr(builder, float_instruction)(*operands, flags=_FAST_MATH_FLAGS)
            return getattr(builder, integer_instruction)(*operands)

        return vector_type(left, right), generate_code

    def select_implementation(left: Any, right: Any) -> Any:
        if isinstance(left, _VectorType) or isinstance(right, _VectorType):
            return lambda left, right: apply_instruction(left, right)

    for function in operators:
        overload(function, strict=False)(select_implementation)


_overload_arithmetic("fadd", "add", operator.add, operator.iadd)
_overload_arithmetic("fsub", "sub", operator.sub)
_overload_arithmetic("fmul", "mul", operator.mul, operator.imul)
_overload_arithmetic("fdiv", "sdiv", operator.truediv)
