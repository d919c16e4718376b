"""Speculation inside the graph: a step drafts, verifies and accepts with no wait for the host.

The host launches a step before it knows how many tokens the previous one accepted. So a row's length is on the
device, and its `SequenceState.length` is a lower bound until `DraftedStep.get_results` has corrected it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.runtime.forward_batch import ForwardBatch
from fastdecode.runtime.input_batch import InputBatch, round_up_to_power_of_two
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.runtime.step_output import StepOutput
from fastdecode.runtime.transfer import AsyncHostCopy
from fastdecode.sampling.metadata import SamplingMetadata, build_sampling_metadata
from fastdecode.sampling.sampler import NodeInputs
from fastdecode.speculative import controller
from fastdecode.speculative.config import SpeculationConfig
from fastdecode.speculative.context import DraftContext, SpeculationStats
from fastdecode.speculative.device_drafter import DeviceDrafter, DeviceTrees, DraftInputs, build_draft_inputs
from fastdecode.speculative.warm_table import load_warm_table
from fastdecode_kernels.speculative.constants import ACCEPTED, PADDING


class _MinLengths(NamedTuple):
    min_new_tokens: Tensor | None  # [T, 1] int64


class DraftedStep(NamedTuple):
    sequences: list[SequenceState]
    contexts: list[DraftContext]
    node_count: int
    host_copy: AsyncHostCopy

    def get_results(self, stats: SpeculationStats) -> tuple[StepOutput, list[list[int]]]:
        """Waits for the step. Returns an output with a row for each node, and each row's accepted nodes, if any."""
        (token_ids, is_invalid, statuses), *logprobs = self.host_copy.get_lists()
        paths = []
        for row, (sequence, context) in enumerate(zip(self.sequences, self.contexts, strict=True)):
            nodes = range(row * self.node_count, (row + 1) * self.node_count)
            paths.append(path := [node for node in nodes if statuses[node] == ACCEPTED])
            sequence.length += len(path) - 1
            if path and (tree_size := sum(statuses[node] != PADDING for node in nodes)) > 1:
                context.record_drafts(controller.estimate_accepted_count(tree_size))
                context.record_accepted(len(path) - 1)
                stats.draft_token_count += tree_size - 1
                stats.accepted_draft_token_count += len(path) - 1
        return StepOutput(token_ids, is_invalid, [], *(logprobs or ([], []))), paths


class DeviceSpeculator:
    """For rows with one candidate that do not need the host."""

    def __init__(self, runner: ModelRunner, config: SpeculationConfig) -> None:
        if runner.device_drafter is None:
            runner.device_drafter = DeviceDrafter(runner.sampler.row_count, runner.model.vocab_size, runner.device)
        self._runner, self._config, self._drafter = runner, config, runner.device_drafter
        self._drafter.set_warm_table(load_warm_table(runner.model.config))
        self._indexed: dict[int, tuple[SequenceState, int]] = {}  # by row: its sequence, and its indexed tokens

    def upload_rows(self, sequences: Sequence[SequenceState], contexts: Sequence[DraftContext]) -> None:
        """Precedes a drafted step that follows any other step. The host must have read all tokens."""
        known = [self._indexed.get(sequence.row_index, (None, 0)) for sequence in sequences]
        starts = [count if old is sequence else 0 for sequence, (old, count) in zip(sequences, known, strict=True)]
        self._drafter.upload_rows([sequence.row_index for sequence in sequences], contexts, starts)
        self._indexed |= {s.row_index: (s, len(c.token_ids)) for s, c in zip(sequences, contexts, strict=True)}

    def execute_step(
        self,
        sequences: list[SequenceState],
        contexts: list[DraftContext],
        max_lengths: Sequence[int],
        tree_size: int,
        noise: Tensor | None = None,
    ) -> DraftedStep:
        """A row accepts no token at or after its index in `max_lengths`. The caller allocates slots for the tree and
        for a step in flight. `noise` [N, rows, V] has the generator's noise for output index i at i % N."""
        runner, first, node_count = self._runner, sequences[0], round_up_to_power_of_two(tree_size)
        padding_count = round_up_to_power_of_two(len(sequences)) - len(sequences)
        padding = SequenceState(runner.sampler.row_count, [[0] * 4 for _ in first.block_tables], 0, first.params)
        padded = sequences + [padding] * padding_count
        rows = [ScheduledRow(sequence, node_count) for sequence in padded]
        batch = InputBatch(rows, padding.row_index, 0, is_padded=True).build_forward_batch()
        params = [sequence.params for sequence in padded for _ in range(node_count)]
        row_indices = [sequence.row_index for sequence in padded for _ in range(node_count)]
        metadata = build_sampling_metadata(params, row_indices, [0] * len(params))
        min_new_tokens = torch.tensor([[p.min_new_tokens] for p in params], device="cpu")
        draft_inputs = build_draft_inputs(
            [(sequence.row_index, sequence.prompt_length) for sequence in padded],
            contexts + contexts[:1] * padding_count,
            [*max_lengths, *[0] * padding_count],
            self._config.max_depth,
            tree_size,
        )
        inputs = batch, metadata, draft_inputs, _MinLengths(None if metadata.eos_biases is None else min_new_tokens)
        tensors = [self._drafter.warm_table, *([] if noise is None else [noise])]
        variant = "drafted", *((tensor.data_ptr(), tensor.shape) for tensor in tensors)
        outputs = runner.run_drafted_function(functools.partial(self._compute_step, noise), inputs, variant)
        for sequence in sequences:
            sequence.length += 1
        return DraftedStep(sequences, contexts, node_count, AsyncHostCopy(outputs))

    def _compute_step(
        self,
        noise: Tensor | None,
        batch: ForwardBatch,
        metadata: SamplingMetadata,
        inputs: DraftInputs,
        min_lengths: _MinLengths,
    ) -> list[Tensor]:
        runner, sampler, node_count = self._runner, self._runner.sampler, batch.max_tree_size
        trees = self._drafter.build_trees(inputs, batch.block_tables, node_count)
        token_ids, positions, output_indices = trees.node_columns
        batch = batch._replace(
            positions=positions,
            subtree_ends=trees.subtree_ends,
            context_lengths=trees.context_lengths,
            slots=trees.slots,
        )
        logits = runner.model.lm_head(runner.model.forward(token_ids, positions, runner.create_attention(batch), True))

        if metadata.output_indices is not None:
            metadata = metadata._replace(output_indices=output_indices)
        if metadata.eos_biases is not None and min_lengths.min_new_tokens is not None:
            eos_biases = metadata.eos_biases.masked_fill(output_indices[:, None] >= min_lengths.min_new_tokens, 0)
            metadata = metadata._replace(eos_biases=eos_biases)
        if noise is not None:
            noise = noise[output_indices % len(noise), metadata.row_indices % noise.shape[1]]
        paths = _build_paths(trees, node_count) if metadata.has_token_penalties else None
        sampled = sampler.sample_nodes(logits, metadata, NodeInputs(paths, noise))

        results, moves = self._drafter.accept_paths(inputs, trees, sampler.candidates, *sampled[:2])
        sampler.record_tokens(token_ids, metadata, results[2] == ACCEPTED if metadata.has_token_penalties else None)
        if node_count > 1:
            for group, (sources, targets) in enumerate(moves):
                runner.kv_cache.copy_slots(group, sources, targets)
            self._drafter.recycle_outputs(inputs, trees, results, logits)
        return [results, *(sampled.logprobs or ())]


def _build_paths(trees: DeviceTrees, node_count: int) -> tuple[Tensor, Tensor]:
    """For each node: the token ids [T, N] of its tree, and which of them are on its path."""
    nodes, ends = torch.arange(node_count, device=trees.slots.device), trees.subtree_ends.view(-1, 1, node_count)
    is_on_path = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)
    token_ids = trees.node_columns[0].view(-1, 1, node_count).expand_as(is_on_path)
    return token_ids.flatten(0, 1), is_on_path.flatten(0, 1)
