"""Numba functions that access tensors through their addresses."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# Values whose types select the element type of a pointer.
FLOAT32, BFLOAT16, INT32, INT64 = np.float32(0), np.uint16(0), np.int32(0), np.int64(0)
FLOAT64 = np.float64(0)


@intrinsic
def to_row_pointer(_: Any, address: Any, row: Any, row_length: Any, element: Any) -> Any:
    """A pointer to a row of the matrix at `address`, whose elements have the type of `element`."""
    pointer_type = types.CPointer(element)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # With integer arithmetic LLVM checks at run time that two rows do not overlap, and so vectorizes their loop.
        offset = builder.mul(builder.mul(arguments[1], arguments[2]), ir.IntType(64)(element.bitwidth // 8))
        return builder.inttoptr(builder.add(arguments[0], offset), context.get_value_type(pointer_type))

    return pointer_type(types.int64, types.int64, types.int64, element), generate_code


@intrinsic
def get_byte_count(_: Any, element: Any) -> Any:
    return types.int64(element), lambda *_: ir.IntType(64)(element.bitwidth // 8)


@intrinsic
def to_void_pointer(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate_code


@intrinsic(prefer_literal=True)
def allocate_stack_floats(_: Any, count: Any) -> Any:
    """The address of a constant `count` of float32 values, which live until the calling function returns."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            pointer = builder.alloca(ir.ArrayType(ir.FloatType(), count.literal_value))
        pointer.align = 64
        return builder.ptrtoint(pointer, ir.IntType(64))

    return types.int64(count), generate_code


@intrinsic
def load_float(_: Any, element: Any) -> Any:
    """A float32 as it is. A uint16 is the bits of a bfloat16, and an int32 those of a float32."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (bits,) = arguments
        if element == types.uint16:
            bits = builder.shl(builder.zext(bits, ir.IntType(32)), ir.IntType(32)(16))
        return builder.bitcast(bits, ir.FloatType())

    return types.float32(element), generate_code


@numba.njit
def get_row(address: int, row: int, row_length: int) -> Any:
    return to_row_pointer(address, row, row_length, FLOAT32)


@numba.njit
def get_record(address: int, index: int, dtype: Any) -> Any:
    return numba.carray(to_void_pointer(address), index + 1, dtype)[index]


@numba.njit
def get_four_rows(address: int, first: int, last: int, row_length: int) -> Any:
    """Pointers to four float32 rows from `first`. Those past `last` repeat it."""
    return (
        get_row(address, first, row_length),
        get_row(address, min(first + 1, last), row_length),
        get_row(address, min(first + 2, last), row_length),
        get_row(address, min(first + 3, last), row_length),
    )
