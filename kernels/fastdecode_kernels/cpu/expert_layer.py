"""The routed experts of the stack kernel."""

from typing import Any

import numba

from fastdecode_kernels.cpu.elementwise import compute_exp
from fastdecode_kernels.cpu.experts import add_gated_experts
from fastdecode_kernels.cpu.memory import FLOAT32, INT64, get_record, get_row, to_row_pointer
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS, get_thread_count, get_thread_index, wait_for_threads
from fastdecode_kernels.cpu.records import BATCH, LAYER, ROUTING_BYTES


@numba.njit(**JIT_OPTIONS)
def _select_experts(layer: Any, values: Any, expert_ids: Any, scores: Any) -> None:
    """From a token's router logits in `values`, which it overwrites. With a NaN, the ids are still in range."""
    maximum, total, selected_total = values[0], FLOAT32, FLOAT32
    for expert in range(layer.expert_count):
        maximum = max(maximum, values[expert])
    for expert in range(layer.expert_count):
        values[expert] = compute_exp(values[expert] - maximum)
        total += values[expert]
    for rank in range(layer.top_k):
        best = 0
        for expert in range(layer.expert_count):
            best = expert if values[expert] > values[best] else best
        expert_ids[rank], scores[rank], values[best] = best, values[best], -1
        selected_total += scores[rank]
    for rank in range(layer.top_k):
        scores[rank] /= selected_total if layer.normalizes_scores and total == total else total


def add_routed_experts(arguments: Any) -> None:
    # The threads share the routing by tokens, and the first one sorts the (token, expert) pairs by expert.
    # They read `batch.inputs`, the router's `logits` and the selected experts.
    # They add the experts' outputs to the residual.
    batch = get_record(arguments[0], 0, BATCH)
    layer = get_record(batch.layers, arguments[1], LAYER)
    logits, logit_stride, hidden_size = arguments[2], arguments[3], arguments[4]
    top_k, pair_count, expert_ids = layer.top_k, batch.token_count * layer.top_k, batch.expert_workspace
    order, scores = expert_ids + 8 * pair_count, expert_ids + 16 * pair_count
    for token in range(get_thread_index(), batch.token_count, get_thread_count()):
        token_ids = to_row_pointer(expert_ids, token, top_k, INT64)
        _select_experts(layer, get_row(logits, token, logit_stride), token_ids, get_row(scores, token, top_k))
    wait_for_threads()
    sorted_count = 0
    for expert in range(layer.expert_count if get_thread_index() == 0 else 0):
        for pair in range(pair_count):
            if to_row_pointer(expert_ids, 0, 0, INT64)[pair] == expert:
                to_row_pointer(order, 0, 0, INT64)[sorted_count], sorted_count = pair, sorted_count + 1
    wait_for_threads()
    weights, rows = (layer.expert_gate_up, layer.expert_down), expert_ids + ROUTING_BYTES * pair_count
    sizes = batch.token_count, top_k, hidden_size, layer.expert_size
    add_gated_experts(batch.inputs, (expert_ids, order, scores), weights, rows, batch.residual, sizes, layer.activation)
