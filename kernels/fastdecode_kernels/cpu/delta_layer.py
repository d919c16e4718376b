"""The gated delta rule layers of the stack kernel, for decode trees of one size."""

from typing import Any

import numpy as np
from torch import Tensor

from fastdecode_kernels.cpu.elementwise import apply_norm, apply_silu_gate, compute_sigmoid
from fastdecode_kernels.cpu.memory import get_record, get_row
from fastdecode_kernels.cpu.parallel import get_thread_count, get_thread_index, wait_for_threads
from fastdecode_kernels.cpu.records import BATCH, LAYER, NORM, RECURRENT_BATCH
from fastdecode_kernels.cpu.recurrent import convolve_nodes, scan_nodes

_SOFTPLUS_THRESHOLD = np.float32(20)


class RecurrentBatch:
    """The states that a pass reads, and the `updates` [layers, tokens, ...] that it writes. All are contiguous.

    `convolution_states` is [layers, slots, kernel size, C], and `matrix_states` [layers, slots, H, K, V]. `slots` [B]
    is int64, and `parents` is that of `recurrent`.
    """

    def __init__(
        self, convolution_states: Tensor, matrix_states: Tensor, slots: Tensor, parents: Tensor | None, token_count: int
    ) -> None:
        layer_count, slot_count, head_count, key_size, value_size = matrix_states.shape
        channels, keys, values = convolution_states.shape[3:], (head_count, key_size), (head_count, value_size)
        shapes = channels, (head_count, 1, 1), keys, values
        self.updates = [matrix_states.new_empty(layer_count, token_count, *shape) for shape in shapes]
        scratch = [matrix_states.new_empty(token_count, *shape) for shape in (channels, (head_count,), values)]
        self._tensors = slots, parents, *scratch, convolution_states, matrix_states, *self.updates
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in self._tensors)
        self.record = np.array([(slot_count, *addresses)], RECURRENT_BATCH)


def compute_delta_layer(arguments: Any) -> None:
    # The threads share the convolution by channels, the scan by heads, and all else by tokens.
    # They read the projections in `batch.outputs`, and the states of the recurrent layer `index`.
    # They write that layer's updates, and the gated heads to `batch.inputs`.
    batch, index, projection_size = get_record(arguments[0], 0, BATCH), arguments[3], arguments[4]
    layer, output_norm = get_record(batch.layers, arguments[1], LAYER), get_record(batch.norms, arguments[2], NORM)
    recurrent = get_record(batch.recurrent_batch, 0, RECURRENT_BATCH)
    head_count, key_size, value_size = layer.head_count, layer.head_size, layer.value_size
    key_features, value_features = layer.kv_head_count * key_size, head_count * value_size
    channel_count, first_token = 2 * key_features + value_features, index * batch.token_count
    inputs = recurrent.convolution_inputs + 4 * first_token * channel_count
    decays = recurrent.decays + 4 * first_token * head_count
    for token in range(get_thread_index(), batch.token_count, get_thread_count()):
        projections, target = get_row(batch.outputs, token, projection_size), get_row(inputs, token, channel_count)
        for channel in range(channel_count):
            target[channel] = projections[channel]
        for head in range(head_count):
            column = channel_count + value_features + head
            get_row(recurrent.betas, token, head_count)[head] = compute_sigmoid(projections[column])
            time_step = projections[column + head_count] + get_row(layer.time_step_biases, 0, 0)[head]
            time_step = time_step if time_step > _SOFTPLUS_THRESHOLD else np.log1p(np.exp(time_step))
            get_row(decays, token, head_count)[head] = -np.exp(get_row(layer.log_decay_rates, 0, 0)[head]) * time_step
    wait_for_threads()

    trees = recurrent.slots, recurrent.parents, batch.row_count, batch.token_count // batch.row_count
    first_slot, kernel_size, queries = index * recurrent.slot_count, layer.kernel_size, recurrent.convolution_outputs
    states = recurrent.convolution_states + 4 * first_slot * kernel_size * channel_count
    sizes = channel_count, kernel_size, kernel_size
    convolve_nodes(trees, (inputs, states, layer.convolution_weight, 0), queries, sizes, True)
    wait_for_threads()

    states = recurrent.matrix_states + 4 * first_slot * key_size * value_features
    sources = queries, queries + 4 * key_features, queries + 8 * key_features, decays, recurrent.betas, states
    keys = recurrent.keys + 4 * first_token * head_count * key_size
    targets = recurrent.head_outputs, decays, keys, recurrent.written + 4 * first_token * value_features
    heads = head_count, value_size, layer.kv_head_count, key_size
    scan_nodes(trees, sources, targets, heads, (channel_count, channel_count), False)
    wait_for_threads()

    for pair in range(get_thread_index(), batch.token_count * head_count, get_thread_count()):
        (token, head), output = divmod(pair, head_count), get_row(batch.inputs, pair, value_size)
        apply_norm(output_norm, get_row(recurrent.head_outputs, pair, value_size), output, value_size)
        gates = get_row(batch.outputs + 4 * (channel_count + head * value_size), token, projection_size)
        apply_silu_gate(gates, output, value_size)
