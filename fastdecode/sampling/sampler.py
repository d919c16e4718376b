"""Turns logits into each row's next candidates. It never reads from the device, so a CUDA graph can capture it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdecode.cache.memory import allocate_zeros
from fastdecode.ops.step import apply_penalties, generate_sampling_noise, sample_tokens, select_top_candidates
from fastdecode.sampling.logprobs import LogprobTensors, compute_logprobs
from fastdecode.sampling.metadata import SamplingMetadata, SamplingParams

INVALID_LOGITS = (
    "contain NaN or +inf, or are all -inf. Either the model overflowed (try float32 or bfloat16), or logits "
    "processors such as bad_words_ids banned every token."
)


class SamplerOutput(NamedTuple):
    token_ids: Tensor  # [B]: the first candidate, which is the next token of a row with one candidate
    is_invalid: Tensor  # [B] bool
    logprobs: LogprobTensors | None  # of the candidates


class NodeInputs(NamedTuple):
    """What differs among the T nodes of draft trees, other than their output indices."""

    paths: tuple[Tensor, Tensor] | None  # token ids [T, N], and which of them each node's penalties must count
    noise: Tensor | None  # [T, V], from torch's generator


class Sampler:
    """Holds what each row keeps on the device between steps: its candidates, token counts and logit bias.

    Row `row_count` is a scratch row for padding. The tables never move once allocated, since graphs hold them.
    """

    def __init__(self, row_count: int, max_candidate_count: int, vocab_size: int, device: torch.device) -> None:
        self.row_count, self.vocab_size, self.device = row_count, vocab_size, device
        self.candidates = torch.zeros(row_count + 1, max_candidate_count, dtype=torch.int64, device=device)
        self.candidate_probs = torch.zeros_like(self.candidates, dtype=torch.float32)
        self._token_counts: Tensor | None = None  # 2 * occurrences in the output + 1 if the token is in the prompt
        self._logit_bias: Tensor | None = None
        self._noise: Tensor | None = None
        self._noise_rings: dict[tuple[int, int], Tensor] = {}

    def get_mutable_state(self) -> list[Tensor]:
        """The tensors that a step both reads and writes."""
        return [table for table in (self.candidates, self.candidate_probs, self._token_counts) if table is not None]

    def initialize_row(self, index: int, params: SamplingParams, prompt: Sequence[int], output: Sequence[int]) -> None:
        """Prepares row `index` for a sequence whose cache holds, or is about to hold, `prompt` and `output`."""
        if params.candidate_count > 1:
            self.candidate_probs[index, params.candidate_count :].fill_(-1.0)  # columns that only other rows use
        if params.logit_bias and self._logit_bias is None:
            self._logit_bias = self._allocate_table(torch.float32)
        if params.has_token_penalties and self._token_counts is None:
            self._token_counts = self._allocate_table(torch.int32)
        if self._logit_bias is not None and params.logit_bias:
            bias = np.zeros(self.vocab_size, np.float32)
            bias[list(params.logit_bias)] = list(params.logit_bias.values())
            self._logit_bias[index].copy_(torch.from_numpy(bias), non_blocking=True)
        elif self._logit_bias is not None:
            self._logit_bias[index].zero_()
        if self._token_counts is not None and params.has_token_penalties:
            counts = 2 * np.bincount(np.array(output, np.int64), minlength=self.vocab_size).astype(np.int32)
            counts[list(prompt)] |= 1
            self._token_counts[index].copy_(torch.from_numpy(counts), non_blocking=True)

    def generate_noise(self, row_count: int) -> None:
        """Advances torch's default generator as `torch.multinomial` does for the first `row_count` rows."""
        if self._noise is None:  # the dtype depends on the device; drawing no rows leaves the generator unchanged
            self._noise = self._allocate_table(generate_sampling_noise(0, 0, self.device).dtype)
        generate_sampling_noise(row_count, self.vocab_size, self.device, out=self._noise[:row_count])

    def get_noise_ring(self, length: int, row_count: int) -> Tensor:
        """A buffer [length, row_count, V] for the noise of several output indices."""
        if (shape := (length, row_count)) not in self._noise_rings:
            dtype = generate_sampling_noise(0, 0, self.device).dtype
            self._noise_rings[shape] = torch.ones(*shape, self.vocab_size, dtype=dtype, device=self.device)
        return self._noise_rings[shape]

    def get_candidate_probs(self, row_indices: Tensor, count: int) -> Tensor:
        """[B, count]. A row with one candidate has an arbitrary value, which cannot change its winner."""
        return self.candidate_probs[:, :count][row_indices]

    def record_tokens(self, token_ids: Tensor, metadata: SamplingMetadata, mask: Tensor | None = None) -> None:
        """Counts the tokens that the first `len(token_ids)` rows have accepted, where `mask` is true."""
        if metadata.has_token_penalties and self._token_counts is not None:
            indices = token_ids.add(metadata.row_indices[: len(token_ids)], alpha=self.vocab_size)
            counts = torch.full_like(indices, 2, dtype=torch.int32) if mask is None else 2 * mask.int()
            self._token_counts.view(-1).scatter_add_(0, indices, counts)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
        """Stores each row's next candidates. It may overwrite `logits` [B, V]."""
        logits = logits.float() if logits.dtype == torch.float64 else logits
        scores = self._process_logits(logits, metadata)
        if metadata.candidate_count == 1:
            token_ids, is_invalid = self._sample_tokens(scores, metadata)
            candidates = token_ids[:, None]
        else:
            probs, candidates, is_invalid = self._select_candidates(scores, metadata)
            self.candidate_probs[:, : probs.shape[1]].index_copy_(0, metadata.row_indices, probs)
        self.candidates[:, : candidates.shape[1]].index_copy_(0, metadata.row_indices, candidates)
        top_count = metadata.logprob_count
        logprobs = None if top_count is None else compute_logprobs(logits, candidates, top_count)
        return SamplerOutput(candidates[:, 0], is_invalid, logprobs)

    def sample_nodes(self, logits: Tensor, metadata: SamplingMetadata, nodes: NodeInputs) -> SamplerOutput:
        """A token for each node of draft trees, which `metadata` describes as rows. It changes no row's state."""
        logits = logits.float() if logits.dtype == torch.float64 else logits
        token_ids, is_invalid = self._sample_tokens(
            self._process_logits(logits, metadata, nodes.paths), metadata, nodes.noise
        )
        top_count = metadata.logprob_count
        logprobs = None if top_count is None else compute_logprobs(logits, token_ids[:, None], top_count)
        return SamplerOutput(token_ids, is_invalid, logprobs)

    def _allocate_table(self, dtype: torch.dtype) -> Tensor:
        return allocate_zeros((self.row_count + 1, self.vocab_size), dtype, self.device)

    def _process_logits(
        self, logits: Tensor, metadata: SamplingMetadata, paths: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        scores = logits
        if (rows := metadata.penalty_row_indices) is not None and metadata.penalties is not None:
            counts = self._token_counts if metadata.has_token_penalties else None
            bias = self._logit_bias if metadata.has_logit_bias else None
            if paths is not None and counts is not None:
                counts, bias = (
                    counts[rows].scatter_add_(1, paths[0], 2 * paths[1].int()),
                    None if bias is None else bias[rows],
                )
                rows = torch.where(rows < 0, rows, torch.arange(len(rows), device=rows.device))
            scores = apply_penalties(logits, rows, counts, bias, *metadata.penalties)
        if metadata.bias_indices is not None and metadata.biases is not None:
            scores = scores.to(torch.float32, copy=scores is logits).contiguous()
            scores.view(-1).scatter_add_(0, metadata.bias_indices, metadata.biases)
        if metadata.eos_token_ids is not None and metadata.eos_biases is not None:
            if scores is logits and metadata.logprob_count is not None:
                scores = logits.clone()
            scores.scatter_add_(1, metadata.eos_token_ids, metadata.eos_biases.to(scores.dtype))
        return scores

    def _sample_tokens(
        self, scores: Tensor, metadata: SamplingMetadata, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if metadata.temperature is None:
            return sample_tokens(scores, temperature=0.0, token_bitmask=metadata.token_bitmask)
        filters: dict[str, Any] = {**metadata.get_filter_arguments(), "token_bitmask": metadata.token_bitmask}
        if metadata.seeds is not None:
            return sample_tokens(scores, seeds=metadata.seeds, offsets=metadata.output_indices, **filters)
        noise = self._noise if noise is None else noise
        assert noise is not None
        return sample_tokens(scores, noise=noise[: len(scores)], **filters)

    def _select_candidates(self, scores: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor, Tensor]:
        probs, candidates, is_invalid = select_top_candidates(scores, metadata.candidate_count, metadata.token_bitmask)
        if (counts := metadata.candidate_counts) is not None:
            if metadata.temperature is not None:
                candidates[:, 0] = torch.where(counts == 1, self._sample_tokens(scores, metadata)[0], candidates[:, 0])
            probs.masked_fill_(torch.arange(probs.shape[1], device=probs.device) >= counts[:, None], -1.0)
        return probs, candidates, is_invalid
