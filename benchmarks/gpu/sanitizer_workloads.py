"""Small launches that reach the kernels' masks, splits and branches. As a script, it runs the named workload."""

import math
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastdecode import ops
from fastdecode.ops import step
from fastdecode.ops.attention import AttentionConfig
from fastdecode.ops.paged_attention import AttentionMetadata, build_synthetic_metadata, compute_kernel_attention
from fastdecode_kernels.constants import BLOCK_SIZE
from fastdecode_kernels.layers.spec import LayerSpec, Linear, Norm, Rotary, StackSpec, get_block_m

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEAD_COUNT, KV_HEAD_COUNT = 4, 2


def _draw_normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=std)


def _draw_cache(metadata: AttentionMetadata, head_size: int) -> tuple[Tensor, Tensor]:
    shape = KV_HEAD_COUNT, (metadata.block_tables.numel() + 1) * BLOCK_SIZE, head_size
    return _draw_normal(*shape), _draw_normal(*shape)


def launch_attention() -> None:
    """Trees and prefill chunks, on short contexts and on split ones."""
    metadata = build_synthetic_metadata([(600, [3, 2, 3]), (5, [1])], [(1200, 70), (0, 3)], DEVICE)
    for head_size, config in (
        (80, AttentionConfig(0.1, 0, 0.0, _draw_normal(HEAD_COUNT))),
        (64, AttentionConfig(0.1, 400, 30.0)),
    ):
        tokens = [_draw_normal(len(metadata.slots), count, head_size) for count in (HEAD_COUNT, *[KV_HEAD_COUNT] * 2)]
        compute_kernel_attention(*tokens, *_draw_cache(metadata, head_size), metadata, config)


def launch_layers(tree_size: int, candidate_index: int) -> None:
    """Two layers on one of the autotuner's candidates. No size is a multiple of a tile, and the inputs are split."""
    from fastdecode_kernels.layers.candidates import list_attention_candidates, list_candidates
    from fastdecode_kernels.layers.stack import run_stack

    hidden_size, intermediate_size, head_size = 520, 1040, 64
    draw_weight = partial(_draw_normal, std=0.02)
    norm, head_norm = (Norm(draw_weight(size) + 1, None, 1e-5) for size in (hidden_size, head_size))
    sizes = [count * head_size for count in (HEAD_COUNT, KV_HEAD_COUNT, KV_HEAD_COUNT)]
    projections = {
        "qkv": Linear(tuple(draw_weight(size, hidden_size) for size in sizes), tuple(map(draw_weight, sizes))),
        "out": Linear((draw_weight(hidden_size, sizes[0]),)),
        "up": Linear(tuple(draw_weight(intermediate_size, hidden_size) for _ in range(2)), None, "silu", True),
        "down": Linear((draw_weight(hidden_size, intermediate_size),)),
    }
    layer = LayerSpec(*projections.values(), KV_HEAD_COUNT, head_size, AttentionConfig(0.1), 0, norm, None, norm)
    layers = layer, layer._replace(attention_output_norm=norm, query_norm=head_norm, key_norm=head_norm)
    stack = StackSpec(layers, norm, (Rotary(torch.rand(head_size // 2, device=DEVICE)),))
    metadata = build_synthetic_metadata([(300, range(1, tree_size + 1)), (5, [1])], [], DEVICE)
    block_m = get_block_m(len(metadata.slots))
    candidates = {name: list_candidates(name, linear, block_m) for name, linear in projections.items()}
    candidates["attention"] = list_attention_candidates(layer, block_m)
    tiles = {name: options[candidate_index % len(options)] for name, options in candidates.items()}
    caches = [(*_draw_cache(metadata, head_size), metadata) for _ in layers]
    run_stack(stack, _draw_normal(len(metadata.slots), hidden_size), metadata.positions, caches.__getitem__, tiles)


def _draw_logits() -> Tensor:
    """The last rows are constant, mostly masked, and invalid."""
    logits = _draw_normal(9, 9008, std=3.0)
    logits[6], logits[7, 3:], logits[8, 5] = 0, -math.inf, math.nan
    return logits


def launch_sampler() -> None:
    """A different filter in each row."""
    logits = _draw_logits()
    columns = {
        "temperature": [0.7, 1, 0, 1.3, 1, 1, 1, 1, 1],
        "top_k": [50, 0, 0, 700, 0, 1, 5, 9, 0],
        "top_p": [0.9, 0.3, 1, 0.8, 1, 0.9, 0.5, 0.9, 0.9],
        "min_p": [0, 0, 0, 0, 0.1, 0, 0, 0, 0],
    }
    filters = {name: torch.tensor(column, device=DEVICE) for name, column in columns.items()}
    rows = torch.arange(len(logits), device=DEVICE)
    step.sample_tokens(logits, temperature=0.0)
    step.sample_tokens(logits, **filters, seeds=rows, offsets=rows)
    step.sample_tokens(logits, **filters, noise=step.generate_sampling_noise(*logits.shape, DEVICE))
    ops.filter_logits(logits, **filters)
    for k in (4, 300):
        step.select_top_candidates(logits, k)


def launch_truncation() -> None:
    """The token bitmask, the filters that depend on a row's entropy or variance, and logprobs."""
    logits = _draw_logits()
    rows, shape = torch.arange(len(logits), device=DEVICE), (len(logits), math.ceil(logits.shape[1] / 32))
    bitmask = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=DEVICE)
    ops.sample(logits, top_k=50, top_p=0.9, token_bitmask=bitmask, seeds=rows, offsets=rows)
    ops.sample(logits, typical_p=0.9, epsilon_cutoff=1e-4, eta_cutoff=1e-3, top_n_sigma=3.0, seeds=rows, offsets=rows)
    ops.compute_logprobs(logits, rows, 5)


def launch_penalties() -> None:
    """The degeneration penalty on dense and on paged contexts, and the token penalties."""
    draw_uniform = partial(torch.rand, device=DEVICE)
    block_tables = torch.randperm(20, dtype=torch.int32, device=DEVICE).view(4, 5)
    lengths = torch.tensor([0, 79, -1, 64], dtype=torch.int32, device=DEVICE)
    for hidden_size, k in ((272, 17), (100, 4)):
        probs, candidates, context = (
            draw_uniform(4, k),
            _draw_normal(4, k, hidden_size),
            _draw_normal(4, 80, hidden_size),
        )
        ops.contrastive_select(probs, candidates, context, 0.6, draw_uniform(4, 80) > 0.5)
        cache = context.flatten(0, 1), draw_uniform(4 * 80), block_tables, lengths
        for stats in ((None, None), draw_uniform(2, hidden_size)):
            step.select_and_append(probs, candidates, *cache, draw_uniform(4), *stats)
    tables = torch.ones(2, 1201, dtype=torch.int32, device=DEVICE), draw_uniform(2, 1201)
    step.apply_penalties(_draw_normal(3, 1201), torch.arange(-1, 2, device=DEVICE), *tables, *draw_uniform(3, 3))


WORKLOADS: dict[str, Callable[[], None]] = {
    "attention": launch_attention,
    "sampler": launch_sampler,
    "truncation": launch_truncation,
    "penalties": launch_penalties,
    **{f"layers-{size}-{index}": partial(launch_layers, size, index) for size in (3, 40) for index in range(4)},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    WORKLOADS[sys.argv[1]]()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
