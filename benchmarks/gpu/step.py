"""One captured forward pass by the size of its token tree: the embedding, the layers and the LM head."""

import torch

from benchmarks.gpu.context import JobContext
from benchmarks.gpu_kernels import measure_call_seconds
from benchmarks.layers import TREES
from fastdecode.bench.harness import count_weight_bytes
from fastdecode.cache.kv_cache import PagedKVCache
from fastdecode.models.causal_lm import CausalLM
from fastdecode.ops.paged_attention import build_synthetic_metadata, uses_attention_kernel
from fastdecode.runtime.attention import PagedAttention
from fastdecode.runtime.forward_batch import ForwardBatch
from fastdecode.runtime.loaded_model import LoadedModel

CONTEXT_LENGTH = 200


def _measure_tree_seconds(model: CausalLM, subtree_ends: list[int], device: torch.device) -> float:
    metadata = build_synthetic_metadata([(CONTEXT_LENGTH, subtree_ends)], [], device)
    group_fields = {"block_tables": metadata.block_tables[None], "slots": metadata.slots[None]}
    batch = ForwardBatch(**dict.fromkeys(ForwardBatch._fields) | metadata._asdict() | group_fields)
    cache = PagedKVCache(model.cache_spec, [metadata.block_tables.numel() + 1])
    for tensor in cache.tensors:
        tensor.normal_()
    uses_kernel = uses_attention_kernel(cache.layers[0][1])
    token_ids = torch.randint(model.vocab_size, (len(subtree_ends),), device=device)

    def run_forward(_: int) -> None:
        model.lm_head(model.forward(token_ids, batch.positions, PagedAttention(cache, batch, uses_kernel), True))

    return measure_call_seconds(run_forward, device, call_count=1)


def measure_steps(context: JobContext, model_name: str) -> None:
    context.wait_for_gpu()
    model = context.get_model_source(model_name).load_model()
    weight_bytes, causal_lm = count_weight_bytes(model), LoadedModel(model).causal_lm
    # The other warm-up jobs compile the kernels of small trees first.
    for tree in reversed(TREES) if context.is_warmup else TREES:
        with context.record_errors(tree), torch.inference_mode():
            seconds = _measure_tree_seconds(causal_lm, TREES[tree], context.device)
            percent = context.get_bandwidth_percent(weight_bytes, seconds)
            context.write_row(
                {"model": model_name, "tree": tree, "us": round(1e6 * seconds, 1), "bandwidth_percent": percent}
            )
