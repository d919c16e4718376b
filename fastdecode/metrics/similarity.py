"""Cosine similarity of hidden states, which the contrastive search penalty is based on."""

from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastdecode.models.evaluation import SequenceEvaluator

Stats = tuple[Tensor, Tensor]  # mean and std, as returned by `fastdecode.calibrate`


def token_similarity(model: Any, ids: Any, *, source: Any = None, hidden_stats: Stats | None = None) -> Tensor:
    """[T, T] float32, on the CPU: the cosines between the last hidden states of one text's token `ids` [T].

    For an encoder-decoder `ids` are the decoder's, and `source` is the encoder input, which defaults to `ids`.
    """
    evaluator = SequenceEvaluator(model)
    if source is not None and not evaluator.is_encoder_decoder:
        raise ValueError(f"source is for an encoder, which {type(model).__name__} does not have. Prepend it to ids.")
    return _compute_cosines(evaluator.evaluate_sequence(ids, source).hidden_states, hidden_stats)


def isotropy(model: Any, rows: Iterable[Any], *, hidden_stats: Stats | None = None) -> float:
    """1 minus the mean cosine between different tokens of a text, averaged over `rows` of ids without padding."""
    evaluator, means = SequenceEvaluator(model), []
    for row in rows:
        cosines = _compute_cosines(evaluator.evaluate_sequence(row).hidden_states, hidden_stats)
        if (token_count := len(cosines)) > 1:
            means.append(float(cosines.sum() - cosines.trace()) / (token_count * (token_count - 1)))
    if not means:
        raise ValueError("rows must contain a sequence of at least two tokens.")
    return 1 - sum(means) / len(means)


def _compute_cosines(states: Tensor, stats: Stats | None) -> Tensor:
    states = states.float().cpu()
    if stats is not None:
        mean, std = (tensor.float().cpu() for tensor in stats)
        if mean.shape != states.shape[1:]:
            raise ValueError(f"hidden_stats has size {len(mean)}, not {states.shape[1]}. Calibrate on this model.")
        states = (states - mean) / std
    normalized = F.normalize(states, dim=1)
    return normalized @ normalized.T
