"""The result of a step, on the device and on its way to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.runtime.transfer import AsyncHostCopy
from fastdecode.sampling.sampler import SamplerOutput


class StepOutput(NamedTuple):
    """Lists with an entry for each row."""

    sampled_token_ids: list[int]  # the new token of a row with one candidate
    is_invalid: list[int]  # whether the logits that were sampled from contain NaN or +inf, or are all -inf
    accepted_token_ids: list[int]  # the new token of a contrastive decode row; empty if the step has none
    logprob_token_ids: list[list[int]]  # each row's candidates, followed by its most likely tokens
    logprobs: list[list[float]]


def pack_step_output(sampled: SamplerOutput, accepted_token_ids: Tensor | None) -> list[Tensor]:
    """The tensors of an `AsyncStepOutput`: as few as possible, since each is a transfer."""
    parts = [sampled.token_ids, sampled.is_invalid] + ([] if accepted_token_ids is None else [accepted_token_ids])
    return [torch.cat(parts), *(sampled.logprobs or ())]


class AsyncStepOutput:
    def __init__(self, tensors: list[Tensor], row_count: int) -> None:
        """`tensors` come from `pack_step_output`, for `row_count` rows, padding included."""
        self._host_copy, self._row_count = AsyncHostCopy(tensors), row_count

    def get_result(self) -> StepOutput:
        """Waits for the step."""
        packed, *logprobs = self._host_copy.get_lists()
        count = self._row_count
        return StepOutput(packed[:count], packed[count : 2 * count], packed[2 * count :], *(logprobs or ([], [])))
