"""Log-probabilities under the model's own distribution, before penalties, temperature and filters."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.ops import step

_MIN_LOGPROB = -9999.0  # for a logit of -inf, which JSON cannot represent


class LogprobTensors(NamedTuple):
    """The requested tokens [B, K], followed by the N most likely ones."""

    token_ids: Tensor  # [B, K + N] int64
    logprobs: Tensor  # [B, K + N] float32; NaN in a row with invalid logits


def compute_logprobs(logits: Tensor, token_ids: Tensor, top_count: int) -> LogprobTensors:
    """For `token_ids` [B, K] and the `top_count` most likely tokens of `logits` [B, V]."""
    logprobs, top_logprobs, top_ids = step.compute_logprobs(logits, token_ids, min(top_count, logits.shape[1]))
    if top_count:
        token_ids, logprobs = torch.cat([token_ids, top_ids], 1), torch.cat([logprobs, top_logprobs], 1)
    return LogprobTensors(token_ids, logprobs.clamp_(min=_MIN_LOGPROB))
