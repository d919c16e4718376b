"""Times a forward pass of Llama-sized models with random weights in a CUDA graph, with and without the fused layers.

    python benchmarks/layers.py [--models 1B 8B] [--context-length 200]

A pass is the embedding, the layers and the LM head for one sequence. "cuBLAS" is the PyTorch stack with joined weights
and the Triton attention. The bandwidth is the weights' size over the time of the fused pass.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.snapshot import create_snapshot
from fastdecode.ops.paged_attention import build_synthetic_metadata, compute_kernel_attention
from fastdecode_kernels.constants import BLOCK_SIZE

MODEL_SIZES = {"1B": (2048, 8192, 16), "8B": (4096, 14336, 32)}  # hidden size, intermediate size, layers
TREES = {  # the end of each node's subtree
    "1 token": [1],
    "4 siblings": [1, 2, 3, 4],
    "16-node tree": [16, *(end for first in (1, 6, 11) for end in [first + 5] * 5)],
    "64-node tree": [64, *range(2, 65)],
}


class SyntheticAttention:
    def __init__(self, caches, metadata):
        self.caches, self.metadata, self.next_index = caches, metadata, 0

    def get_layer(self, index):
        return *self.caches[index], self.metadata

    def __call__(self, query, key, value, config):
        layer = self.get_layer(self.next_index)
        self.next_index += 1
        tokens = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return compute_kernel_attention(*tokens, *layer, config)[None]


def build_model(name):
    hidden_size, intermediate_size, layer_count = MODEL_SIZES[name]
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "num_hidden_layers": layer_count}
    config = LlamaConfig(vocab_size=128256, num_attention_heads=32, num_key_value_heads=8, **sizes)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def measure_microseconds(function):
    """The median of 50 graph replays."""
    function()
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(51)]
    with torch.cuda.graph(graph):
        function()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def benchmark_tree(fused, baseline, baseline_head, context_length, subtree_ends):
    """The microseconds of a fused pass and of a cuBLAS pass."""
    config, metadata = fused.config, build_synthetic_metadata([(context_length, subtree_ends)], [], "cuda")
    slot_count = (metadata.block_tables.numel() + 1) * BLOCK_SIZE
    shape = (config.num_hidden_layers, 2, config.num_key_value_heads, slot_count, config.head_dim)
    caches = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    token_ids = torch.randint(config.vocab_size, (len(subtree_ends),), device="cuda")

    def run_fused():
        fused.lm_head(fused.forward(token_ids, metadata.positions, SyntheticAttention(caches, metadata)))

    def run_baseline():
        inputs = baseline.embed_tokens(token_ids[None]), metadata.positions[None]
        baseline_head(baseline.layers(*inputs, SyntheticAttention(caches, metadata)))

    return measure_microseconds(run_fused), measure_microseconds(run_baseline)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODEL_SIZES, default=list(MODEL_SIZES))
    parser.add_argument("--context-length", type=int, default=200)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch.cuda.is_available() is False")
    print(f"{torch.cuda.get_device_name()}, bfloat16, context of {arguments.context_length} tokens\n")
    print("| model | pass | fused, us | cuBLAS, us | over 1 token | GB/s | wall time with tuning, s |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.models:
        model = build_model(name)
        fused, baseline, single_token_time = CausalLM(model), CausalLM(create_snapshot(model)), None
        weight_bytes = sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes
        for label, subtree_ends in TREES.items():
            start_time = time.perf_counter()
            fused_time, baseline_time = benchmark_tree(
                fused, baseline, model.lm_head, arguments.context_length, subtree_ends
            )
            single_token_time = single_token_time or fused_time
            print(
                f"| {name} | {label} | {fused_time:.0f} | {baseline_time:.0f} | {fused_time / single_token_time:.2f}x "
                f"| {weight_bytes / fused_time / 1000:.0f} | {time.perf_counter() - start_time:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
