"""The Triton kernel for a matmul over a few tokens, with its bias, activation, residual add and RMSNorm.

RMSNorm has no launch of its own. The kernel that produces the residual writes `residual * gain` and partial sums of
squares. The kernel that consumes it multiplies its result by `rsqrt(sum(square_sums))`.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from fastdecode_kernels.dependent_launch import prefetch_to_l2, trigger_successor, wait_for_predecessor
from fastdecode_kernels.runtime import INTERPRETED, accumulate_dot, round_to_dtype

SQUARE_SUM_COLUMNS = tl.constexpr(16)  # columns per partial sum; independent of the producer's tiles


@triton.jit
def _apply_activation(values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        values *= tl.sigmoid(values)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(x)) / 2 = sigmoid(2 x)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif ACTIVATION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif ACTIVATION == "relu":
        values = tl.where(values < 0, 0.0, values)
    return values


@triton.jit
def _locate_rows(
    tensors: tl.tuple,
    sizes: tl.tuple,
    block: tl.tensor,
    indices: tl.tensor,
    IS_GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """For `indices` in a block: the part of `tensors`, the row in that part, and the part's size and output offset."""
    tensor, size, output_offset, first_block = tensors[0], sizes[0], 0, 0
    if IS_GATED:  # gate rows alternate with up rows
        if not INTERPRETED and is_hip():  # Triton 3.6 cannot select elementwise between two base pointers on AMD
            tensor = tl.where(indices % 2 == 0, tensors[0].to(tl.int64), tensors[1].to(tl.int64)).to(tensors[0].dtype)
        else:  # on NVIDIA, it would lose the alignment of a pointer that is cast, and load scalars
            tensor = tl.where(indices % 2 == 0, tensors[0], tensors[1])
        rows = block * (BLOCK_N // 2) + indices // 2
    else:
        next_offset, next_block = 0, 0
        for part in tl.static_range(1, len(tensors)):
            next_offset += sizes[part - 1]
            next_block += (sizes[part - 1] + BLOCK_N - 1) // BLOCK_N
            is_reached = block >= next_block
            tensor, size = tl.where(is_reached, tensors[part], tensor), tl.where(is_reached, sizes[part], size)
            output_offset = tl.where(is_reached, next_offset, output_offset)
            first_block = tl.where(is_reached, next_block, first_block)
        rows = (block - first_block) * BLOCK_N + indices
    return tensor, rows, size, output_offset


@triton.jit
def _load_tile(
    row_pointers: tl.tensor,
    row_mask: tl.tensor,
    stride: tl.tensor,
    first_k: tl.tensor,
    K_LIMIT: tl.constexpr,
    LENGTH: tl.constexpr,
    WARP_SPLIT: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """[rows, LENGTH] or its transpose. With a `WARP_SPLIT`, a new first dimension has one slice of LENGTH per warp."""
    ks = tl.arange(0, LENGTH // WARP_SPLIT)
    if IS_TRANSPOSED:
        ks, row_pointers, mask = ks[:, None], row_pointers[None, :], row_mask[None, :]
    else:
        ks, row_pointers, mask = ks[None, :], row_pointers[:, None], row_mask[:, None]
    if WARP_SPLIT > 1:
        ks = ks[None, :, :] + tl.arange(0, WARP_SPLIT)[:, None, None] * (LENGTH // WARP_SPLIT)
        row_pointers, mask = row_pointers[None, :, :], mask[None, :, :]
    if K_LIMIT is not None:
        mask &= ks < K_LIMIT - first_k
    return tl.load(row_pointers + ks.to(tl.int64) * stride + tl.cast(first_k, tl.int64) * stride, mask, 0.0)


@triton.jit
def _load_square_sums(
    square_sums: tl.tensor,
    token_count: tl.tensor,
    IN_FEATURES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_M, WIDTH], whose sum over the columns is each token's total."""
    COUNT: tl.constexpr = (IN_FEATURES + SQUARE_SUM_COLUMNS - 1) // SQUARE_SUM_COLUMNS
    tokens, columns = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, WIDTH)[None, :]
    pointers = square_sums + tokens * COUNT + columns
    total = tl.load(pointers, (tokens < token_count) & (columns < COUNT), 0.0)
    for first in tl.static_range(WIDTH, COUNT, WIDTH):
        total += tl.load(pointers + first, (tokens < token_count) & (columns < COUNT - first), 0.0)
    return total


@triton.jit
def _find_max_gain(norm_weight: tl.tensor, norm_offset: tl.tensor, size: tl.tensor) -> tl.tensor:
    maximum = tl.full([2048], 1e-6, tl.float32)
    for first in range(0, size, 2048):
        columns = first + tl.arange(0, 2048)
        gain = tl.load(norm_weight + columns, columns < size, 0.0).to(tl.float32) + norm_offset
        maximum = tl.maximum(maximum, tl.abs(gain))
    return tl.max(maximum)


@triton.jit(do_not_specialize=["token_count", "is_scaled", "prefetch_bytes", "trigger"])
def linear_kernel(
    inputs: tl.tensor,
    input_square_sums: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    sizes: tl.tuple,
    weight_strides: tl.tuple,
    output: tl.tensor,
    output_size: tl.tensor,
    residual: tl.tensor,
    output_square_sums: tl.tensor,
    norm_weight: tl.tensor,
    norm_epsilon: tl.tensor,
    norm_offset: tl.tensor,
    clip: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    token_count: tl.tensor,
    is_scaled: tl.tensor,
    prefetch_bytes: tl.tensor,
    trigger: tl.tensor,
    IN_FEATURES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARP_SPLIT: tl.constexpr,
    GRID_SPLIT: tl.constexpr,
    SPLIT_LENGTH: tl.constexpr,
    PRELOAD_K: tl.constexpr,
    SQUARE_SUM_WIDTH: tl.constexpr,
    PREFETCH_THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One program owns BLOCK_N weight rows and one of GRID_SPLIT ranges of the input features, for all tokens.
    # It reads those weights once, and the inputs. If BLOCK_K is 0, `weights` are instead the finished products.
    # It writes its columns of the output if it is the last of its splits to finish; else a partial sum.
    block, split = tl.program_id(0) // GRID_SPLIT, tl.program_id(0) % GRID_SPLIT
    tokens, indices = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    token_mask, first_k = tokens < token_count, split * SPLIT_LENGTH
    if PREFETCH_THREADS > 0:
        threads = tl.arange(0, PREFETCH_THREADS)
        starts, prefetch_rows, part_size, _ = _locate_rows(weights, sizes, block, threads, IS_GATED, BLOCK_N)
        byte_count = tl.minimum(prefetch_bytes, 2 * tl.minimum(IN_FEATURES - first_k, SPLIT_LENGTH))
        byte_counts = tl.where((threads < BLOCK_N) & (prefetch_rows < part_size), byte_count, 0)
        prefetch_to_l2(starts + (prefetch_rows.to(tl.int64) * weight_strides[0] + first_k), byte_counts)

    weight, rows, size, output_offset = _locate_rows(weights, sizes, block, indices, IS_GATED, BLOCK_N)
    if IS_GATED and IS_ALIGNED:  # Triton 3.9 loses the pointers' alignment in `tl.where`, and would load scalars
        weight = tl.multiple_of(weight, 16)
    row_mask = rows < size
    mask = token_mask[:, None] & row_mask[None, :]
    offsets = tokens.to(tl.int64)[:, None] * output_size + (output_offset + rows)[None, :]
    if biases is not None:
        bias = tl.load(_locate_rows(biases, sizes, block, indices, IS_GATED, BLOCK_N)[0] + rows, row_mask, 0.0)
    if residual is not None:
        gain, max_gain = tl.load(norm_weight + rows, row_mask, 0.0), 1.0
        if output.dtype.element_ty == tl.float16:  # with gains of at most 1, residual * gain cannot overflow
            max_gain = _find_max_gain(norm_weight, norm_offset, output_size)
    K_LIMIT: tl.constexpr = None if IN_FEATURES == GRID_SPLIT * SPLIT_LENGTH else IN_FEATURES
    weight_rows, input_rows = weight + rows.to(tl.int64) * weight_strides[0], inputs + tokens * IN_FEATURES
    if PRELOAD_K > 0:  # these weights reach the multiprocessor while the previous kernel runs
        preloaded = _load_tile(weight_rows, row_mask, weight_strides[1], first_k, K_LIMIT, PRELOAD_K, WARP_SPLIT, False)
    if PDL:
        wait_for_predecessor(trigger)

    # These loads precede the main loop, which hides their latency.
    if residual is not None:
        hidden = tl.load(residual + offsets, mask, 0.0)
    if input_square_sums is not None:
        square_sums = _load_square_sums(
            input_square_sums, token_count * is_scaled, IN_FEATURES, BLOCK_M, SQUARE_SUM_WIDTH
        )

    if BLOCK_K == 0:
        result = tl.load((weight + rows)[None, :] + tokens.to(tl.int64)[:, None] * size, mask, 0.0)
    else:
        # The weights are the left operand, because tensor cores take 16 to 64 rows there and 8 columns on the right.
        total = tl.zeros([BLOCK_N, BLOCK_M] if WARP_SPLIT == 1 else [WARP_SPLIT, BLOCK_N, BLOCK_M], tl.float32)
        if PRELOAD_K > 0:
            first_inputs = _load_tile(input_rows, token_mask, 1, first_k, K_LIMIT, PRELOAD_K, WARP_SPLIT, True)
            total = accumulate_dot(preloaded, first_inputs, total)
        for offset in range(PRELOAD_K, SPLIT_LENGTH, BLOCK_K):
            k = first_k + offset
            weight_tile = _load_tile(weight_rows, row_mask, weight_strides[1], k, K_LIMIT, BLOCK_K, WARP_SPLIT, False)
            input_tile = _load_tile(input_rows, token_mask, 1, k, K_LIMIT, BLOCK_K, WARP_SPLIT, True)
            total = accumulate_dot(weight_tile, input_tile, total)
        result = tl.trans(total if WARP_SPLIT == 1 else tl.sum(total, 0))
    if PDL:
        trigger_successor()

    if GRID_SPLIT > 1:  # the last program to finish adds the partial sums, in a fixed order
        tile = partials + (block * GRID_SPLIT * BLOCK_M + tokens[:, None]) * BLOCK_N + indices[None, :]
        tl.store(tile + split * BLOCK_M * BLOCK_N, result, token_mask[:, None])
        tl.debug_barrier()  # every thread's stores precede the release
        if tl.atomic_add(counters + block, 1, sem="acq_rel") != GRID_SPLIT - 1:
            return
        tl.store(counters + block, 0)
        result = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for index in tl.static_range(GRID_SPLIT):
            result += tl.load(tile + index * BLOCK_M * BLOCK_N, token_mask[:, None], 0.0, cache_modifier=".cg")

    if input_square_sums is not None:
        result *= tl.where(is_scaled != 0, tl.rsqrt(tl.sum(square_sums, 1)), 1.0)[:, None]
    if biases is not None:
        result += bias.to(tl.float32)[None, :]
    if clip is not None:
        result = tl.where(result > clip, clip, tl.where(result < -clip, -clip, result))

    if IS_GATED:
        gate, up = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
        columns = block * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        gated = round_to_dtype(_apply_activation(gate, ACTIVATION) * up, output.dtype.element_ty)
        tl.store(output + tokens[:, None] * output_size + columns, gated, token_mask[:, None] & (columns < output_size))
    else:
        result = _apply_activation(result, ACTIVATION)
        if residual is not None:
            result += hidden
            tl.store(residual + offsets, result, mask)
            GROUP_COUNT: tl.constexpr = BLOCK_N // SQUARE_SUM_COLUMNS
            squares = tl.where(mask, result * result + norm_epsilon, 0.0) / (output_size * max_gain * max_gain)
            sums = tl.sum(tl.reshape(squares, [BLOCK_M, GROUP_COUNT, SQUARE_SUM_COLUMNS]), 2)
            groups = block * GROUP_COUNT + tl.arange(0, GROUP_COUNT)[None, :]
            sum_count = (output_size + SQUARE_SUM_COLUMNS - 1) // SQUARE_SUM_COLUMNS
            sum_mask = token_mask[:, None] & (groups < sum_count)
            tl.store(output_square_sums + tokens[:, None] * sum_count + groups, sums, sum_mask)
            result *= ((gain.to(tl.float32) + norm_offset) / max_gain)[None, :]
        tl.store(output + offsets, round_to_dtype(result, output.dtype.element_ty), mask)
