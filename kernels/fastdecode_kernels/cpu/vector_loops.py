"""Inner loops that llvmlite builds, since the auto-vectorizer neither prefetches nor keeps output rows in registers."""

from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR_WIDTH = 16 if llvmlite.binding.get_host_cpu_features().get("avx512f") else 8
TILE_HEIGHT, PANEL_WIDTH = 6, 2 * VECTOR_WIDTH  # 12 vectors of sums and their operands fill AVX2's sixteen registers

_PANEL_PREFETCH_BYTES = 512
_INT8, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)


def _load_vector(builder: Any, pointer: Any, index: Any, is_bfloat16: bool = False) -> Any:
    stored_type = ir.VectorType(ir.IntType(16), VECTOR_WIDTH) if is_bfloat16 else _VECTOR
    vector = builder.load(builder.gep(builder.bitcast(pointer, stored_type.as_pointer()), [index]), align=2)
    if not is_bfloat16:
        return vector
    bits_type = ir.VectorType(_INT32, VECTOR_WIDTH)
    return builder.bitcast(builder.shl(builder.zext(vector, bits_type), bits_type([16] * VECTOR_WIDTH)), _VECTOR)


def _add_product(builder: Any, total: Any, left: Any, right: Any) -> None:
    product = builder.fmul(left, right, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def _store_vector(builder: Any, vector: Any, pointer: Any, index: Any) -> None:
    builder.store(vector, builder.gep(builder.bitcast(pointer, _VECTOR.as_pointer()), [index]), align=4)


def _load_broadcast(builder: Any, pointer: Any, index: Any) -> Any:
    vector = builder.insert_element(_VECTOR(None), builder.load(builder.gep(pointer, [index])), _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, VECTOR_WIDTH)(None))


def _add_outer_product(builder: Any, totals: list[list[Any]], factors: Any, index: Any, row: Any) -> None:
    """Adds to each pair of `totals` the two vectors at `row`, times element `index` of its pointer in `factors`."""
    vectors = [_load_vector(builder, row, _INT32(half)) for half in range(2)]
    for pointer, pair in zip(factors, totals, strict=True):
        factor = _load_broadcast(builder, pointer, index)
        for vector, total in zip(vectors, pair, strict=True):
            _add_product(builder, total, factor, vector)


def _prefetch_byte(builder: Any, pointer: Any, offset: Any) -> None:
    prefetch_type = ir.FunctionType(ir.VoidType(), [_INT8.as_pointer(), _INT32, _INT32, _INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, prefetch_type, "llvm.prefetch.p0")
    address = builder.gep(builder.bitcast(pointer, _INT8.as_pointer()), [offset])
    builder.call(prefetch, [address, _INT32(0), _INT32(3), _INT32(1)])


def _sum_four_vectors(builder: Any, vectors: list[Any]) -> list[Any]:
    """The sum of each vector's elements. Transposing them takes half of the operations of four reductions."""

    def add_shuffles(left: Any, right: Any, *patterns: tuple[int, ...]) -> Any:
        """A pattern's indices 0 to 3 select from each group of four in `left`, and 4 to 7 from that in `right`."""
        groups, mask_type = range(0, VECTOR_WIDTH, 4), ir.VectorType(_INT32, VECTOR_WIDTH)
        masks = ([group + i % 4 + i // 4 * VECTOR_WIDTH for group in groups for i in pattern] for pattern in patterns)
        return builder.fadd(*(builder.shuffle_vector(left, right, mask_type(mask)) for mask in masks))

    pairs = [add_shuffles(*vectors[index : index + 2], (0, 4, 1, 5), (2, 6, 3, 7)) for index in (0, 2)]
    sums = add_shuffles(pairs[0], pairs[1], (0, 1, 4, 5), (2, 3, 6, 7))
    while half := (sums.type.count > 4) * sums.type.count // 2:
        masks = (ir.VectorType(_INT32, half)(list(range(start, start + half))) for start in (0, half))
        sums = builder.fadd(*(builder.shuffle_vector(sums, sums, mask) for mask in masks))
    return [builder.extract_element(sums, _INT32(index)) for index in range(4)]


@intrinsic
def compute_vector_dots(
    _: Any, streamed: Any, resident: Any, vector_count: Any, prefetch_offset: Any, prefetch_step: Any
) -> Any:
    """The 12 dot products over `vector_count` vectors, by streamed pointer and then by resident one.

    Iteration i prefetches the byte `prefetch_offset + i * prefetch_step` of each stream, which may be out of bounds.
    """
    result_type = types.UniTuple(types.float32, 12)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        streams, residents = (cgutils.unpack_tuple(builder, pointers) for pointers in arguments[:2])
        totals = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in residents] for _ in streams]
        with cgutils.for_range(builder, arguments[2]) as loop:
            offset = builder.add(arguments[3], builder.mul(loop.index, arguments[4]))
            for stream in streams:
                _prefetch_byte(builder, stream, offset)
            is_bfloat16 = streamed.dtype.dtype == types.uint16
            weights = [_load_vector(builder, stream, loop.index, is_bfloat16) for stream in streams]
            for column, pointer in enumerate(residents):
                values = _load_vector(builder, pointer, loop.index)
                for weight, row in zip(weights, totals, strict=True):
                    _add_product(builder, row[column], weight, values)
        sums = [value for row in totals for value in _sum_four_vectors(builder, list(map(builder.load, row)))]
        return context.make_tuple(builder, result_type, sums)

    return result_type(streamed, resident, types.int64, types.int64, types.int64), generate_code


@intrinsic
def accumulate_vector_rows(
    _: Any, rows: Any, row_count: Any, row_length: Any, factors: Any, first_factor: Any, outputs: Any, column: Any
) -> Any:
    """Adds to two vectors of each of 4 `outputs`, from `column` on, those of consecutive `rows` times its `factors`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows, row_count, row_length, factors, first_factor, outputs, column = arguments
        factors, outputs = cgutils.unpack_tuple(builder, factors), cgutils.unpack_tuple(builder, outputs)
        outputs, halves = [builder.gep(output, [column]) for output in outputs], [_INT32(0), _INT32(1)]
        totals = [[cgutils.alloca_once_value(builder, _load_vector(builder, y, h)) for h in halves] for y in outputs]
        with cgutils.for_range(builder, row_count) as loop:
            row = builder.gep(rows, [builder.add(builder.mul(loop.index, row_length), column)])
            _add_outer_product(builder, totals, factors, builder.add(first_factor, loop.index), row)
        for output, pair in zip(outputs, totals, strict=True):
            for half, total in zip(halves, pair, strict=True):
                _store_vector(builder, builder.load(total), output, half)
        return context.get_dummy_value()

    return types.void(rows, types.int64, types.int64, factors, types.int64, outputs, types.int64), generate_code


@intrinsic
def compute_outer_tile(_: Any, rows: Any, row_stride: Any, row_count: Any, panel: Any, length: Any, output: Any) -> Any:
    """`output` [TILE_HEIGHT, PANEL_WIDTH] = `rows` [row_count, length] @ `panel`. Excess rows repeat the last."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows, row_stride, row_count, panel, length, output = arguments
        pointers, halves = [rows], [_INT32(0), _INT32(1)]
        for row in range(1, TILE_HEIGHT):
            is_present = builder.icmp_signed(">", row_count, _INT64(row))
            pointers.append(builder.gep(pointers[-1], [builder.select(is_present, row_stride, _INT64(0))]))
        totals = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in halves] for _ in pointers]
        with cgutils.for_range(builder, length) as loop:
            panel_row = builder.gep(panel, [builder.mul(loop.index, _INT64(PANEL_WIDTH))])
            _prefetch_byte(builder, panel_row, _INT64(_PANEL_PREFETCH_BYTES))
            _add_outer_product(builder, totals, pointers, loop.index, panel_row)
        for index, total in enumerate(total for pair in totals for total in pair):
            _store_vector(builder, builder.load(total), output, _INT32(index))
        return context.get_dummy_value()

    return types.void(rows, types.int64, types.int64, panel, types.int64, output), generate_code


@intrinsic
def copy_panel_row(_: Any, source: Any, first: Any, target: Any) -> Any:
    """Copies PANEL_WIDTH elements from `source[first]` on, as float32."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.gep(arguments[0], [arguments[1]])
        for half in (_INT32(0), _INT32(1)):
            _store_vector(builder, _load_vector(builder, start, half, source.dtype == types.uint16), arguments[2], half)
        return context.get_dummy_value()

    return types.void(source, types.int64, target), generate_code


@intrinsic
def prefetch_line(_: Any, pointer: Any, index: Any) -> Any:
    """`pointer[index]` may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _prefetch_byte(builder, builder.gep(arguments[0], [arguments[1]]), _INT64(0))
        return context.get_dummy_value()

    return types.void(pointer, types.int64), generate_code


@intrinsic
def transpose_four_rows(_: Any, rows: Any, group_count: Any, panel: Any) -> Any:
    """Writes `4 * group_count` values of each of 4 `rows` to the first 4 columns of `panel` [any, PANEL_WIDTH]."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        group_pointer = ir.VectorType(ir.FloatType(), 4).as_pointer()

        def shuffle_pair(left: Any, right: Any, *patterns: list[int]) -> list[Any]:
            return [builder.shuffle_vector(left, right, ir.VectorType(_INT32, 4)(pattern)) for pattern in patterns]

        sources = [builder.bitcast(row, group_pointer) for row in cgutils.unpack_tuple(builder, arguments[0])]
        with cgutils.for_range(builder, arguments[1]) as loop:
            groups = [builder.load(builder.gep(source, [loop.index]), align=4) for source in sources]
            upper, lower = (shuffle_pair(*groups[i : i + 2], [0, 4, 1, 5], [2, 6, 3, 7]) for i in (0, 2))
            pairs = zip(upper, lower, strict=True)
            columns = [column for pair in pairs for column in shuffle_pair(*pair, [0, 1, 4, 5], [2, 3, 6, 7])]
            first_row = builder.gep(arguments[2], [builder.mul(loop.index, _INT64(4 * PANEL_WIDTH))])
            for row, column in enumerate(columns):
                target = builder.bitcast(builder.gep(first_row, [_INT64(row * PANEL_WIDTH)]), group_pointer)
                builder.store(column, target, align=4)
        return context.get_dummy_value()

    return types.void(rows, types.int64, panel), generate_code
