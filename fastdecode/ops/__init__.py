"""Sampling and the contrastive penalty as stateless functions on tensors."""

from fastdecode.ops.public import compute_logprobs, contrastive_select, filter_logits, max_cosine_similarity, sample

__all__ = ["compute_logprobs", "contrastive_select", "filter_logits", "max_cosine_similarity", "sample"]
