"""The tiles that the autotuner tries. Those without preloading won a wider search on an H200."""

from fastdecode_kernels import dependent_launch, runtime
from fastdecode_kernels.attention.paged import AttentionTiles, has_vector_loads, select_tiles
from fastdecode_kernels.dependent_launch import Trigger
from fastdecode_kernels.layers.linear import CUBLAS_TILES, LinearTiles, count_column_blocks
from fastdecode_kernels.layers.spec import LayerSpec, Linear

_MAX_GRID_SPLIT, _MIN_SPLIT_LENGTH = 8, 256

# For up to 16 tokens, by projection: tiles, and the programs per multiprocessor that `grid_split` must reach.
_CANDIDATES = {
    "up": [
        (LinearTiles(64, 128, num_stages=3, prefetch_mib=4), 1),
        (LinearTiles(128, 128, num_stages=3, prefetch_mib=4), 1),
        (LinearTiles(64, 64, num_stages=4, prefetch_mib=8, preload_k=256), 1),
    ],
    "down": [
        (LinearTiles(64, 128, num_stages=5, trigger=Trigger.AFTER_LOOP), 1),
        (LinearTiles(16, 256, warp_split=4, num_stages=6, trigger=Trigger.AFTER_LOOP), 1),
    ],
    "qkv": [
        (LinearTiles(64, 64, num_stages=6), 1),
        (LinearTiles(64, 128, num_stages=3, prefetch_mib=4), 2),
        (LinearTiles(64, 128, num_stages=3, prefetch_mib=8, preload_k=512), 1),
    ],
    "out": [
        (LinearTiles(16, 256, warp_split=4, num_stages=6, prefetch_mib=16), 1),
        (LinearTiles(64, 128, num_stages=5, prefetch_mib=8), 1),
        (LinearTiles(64, 128, num_stages=3, prefetch_mib=8, preload_k=512), 1),
    ],
}
# For more tokens, where the inputs take much of the shared memory.
_WIDE_CANDIDATES = [
    (LinearTiles(64, 128, num_stages=4, prefetch_mib=8), 1),
    (LinearTiles(64, 64, num_stages=6), 1),
    (LinearTiles(128, 128, num_warps=8, num_stages=4, prefetch_mib=8), 1),
]
_ATTENTION_CANDIDATES = [AttentionTiles(16, 64, 4, 2, 64, preload_n=64)]
_HEAD_CANDIDATES = [LinearTiles(128, 128, num_stages=3), LinearTiles(128, 64, num_stages=4), LinearTiles(64, 128)]


def _fit_to_device(
    linear: Linear, block_m: int, tiles: LinearTiles, programs_per_multiprocessor: int
) -> LinearTiles | None:
    """`tiles` with enough splits to fill the device, and as many stages as fit. None if two stages do not fit."""
    weight, grid_split = linear.weights[0], 1
    min_program_count = 0.8 * programs_per_multiprocessor * runtime.get_multiprocessor_count(weight.device)
    max_grid_split = min(_MAX_GRID_SPLIT, weight.shape[1] // _MIN_SPLIT_LENGTH)
    while (
        2 * grid_split <= max_grid_split and grid_split * count_column_blocks(linear, tiles.block_n) < min_program_count
    ):
        grid_split *= 2
    max_length = runtime.get_shared_memory_size(weight.device) // ((tiles.block_n + block_m) * weight.itemsize)
    num_stages = min(tiles.num_stages, (max_length - tiles.preload_k) // tiles.block_k)
    return tiles._replace(grid_split=grid_split, num_stages=num_stages) if num_stages >= 2 else None


def list_candidates(projection: str, linear: Linear, block_m: int) -> list[LinearTiles]:
    """`projection` is the name of `linear` in a `LayerSpec`. The first candidate is the default; the last is cuBLAS."""
    candidates = _CANDIDATES[projection] if block_m == 16 else _WIDE_CANDIDATES
    fitted = (_fit_to_device(linear, block_m, *candidate) for candidate in candidates)
    return [*dict.fromkeys(filter(None, fitted)), CUBLAS_TILES]


def list_head_candidates(linear: Linear, block_m: int) -> list[LinearTiles]:
    """For an LM head, which is not split."""
    return [*filter(None, (_fit_to_device(linear, block_m, tiles, 0) for tiles in _HEAD_CANDIDATES))]


def list_attention_candidates(layer: LayerSpec, block_m: int) -> list[AttentionTiles]:
    """Preloading takes registers and shared memory, so it pays only when there are few programs."""
    weight = layer.qkv.weights[0]
    default = select_tiles(weight, (layer.head_size,), is_small_tree=True)
    if (
        block_m > 16
        or layer.head_size > 128
        or not has_vector_loads(layer.head_size)
        or weight.itemsize != 2
        or not dependent_launch.supports_dependent_launch(weight.device)
    ):
        return [default]
    return [default, *_ATTENTION_CANDIDATES]
