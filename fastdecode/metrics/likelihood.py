"""The likelihood of texts under a judge model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.metrics.arguments import Texts, to_text_list
from fastdecode.models.evaluation import SequenceEvaluator

Prefixes = str | Iterable[str | Sequence[int]]  # text, or token ids, such as those of a chat template


def coherence(judge: Any, tokenizer: Any, prefixes: Prefixes, texts: Texts) -> float:
    """The mean log-probability of a text's tokens given its prefix, averaged over the non-empty texts."""
    logprobs = _compute_logprobs(judge, tokenizer, prefixes, texts)
    return float(torch.tensor([float(text.mean()) for text in logprobs]).nanmean())


def perplexity(judge: Any, tokenizer: Any, texts: Texts, prefixes: Prefixes | None = None) -> float:
    """exp of minus the mean log-probability of all the texts' tokens. Prefixes are context, and are not scored."""
    texts = to_text_list("texts", texts)
    logprobs = _compute_logprobs(judge, tokenizer, [""] * len(texts) if prefixes is None else prefixes, texts)
    return float(torch.cat([torch.empty(0), *logprobs]).mean().neg().exp())


def _compute_logprobs(judge: Any, tokenizer: Any, prefixes: Prefixes, texts: Texts) -> list[Tensor]:
    texts, prefix_list = to_text_list("texts", texts), [prefixes] if isinstance(prefixes, str) else list(prefixes)
    if len(prefix_list) != len(texts):
        raise ValueError(f"prefixes and texts must have the same length, got {len(prefix_list)} and {len(texts)}.")
    evaluator = SequenceEvaluator(judge)
    return [
        _score_tokens(evaluator, *_encode_pair(evaluator, tokenizer, *pair))
        for pair in zip(prefix_list, texts, strict=True)
    ]


def _encode_pair(
    evaluator: SequenceEvaluator, tokenizer: Any, prefix: str | Sequence[int], text: str
) -> tuple[list[int], list[int], list[int] | None]:
    """The context ids, the target ids, and the encoder input ids."""

    def encode_text(string: str, add_special_tokens: bool) -> list[int]:
        return tokenizer(string, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    start = [evaluator.start_token_id]
    context = encode_text(prefix, True) if isinstance(prefix, str) else list(prefix)
    if evaluator.is_encoder_decoder:
        return start, encode_text(text, False), context or start
    if not isinstance(prefix, str) or not text:
        return context or start, encode_text(text, False), None
    # Tokenized jointly: separately, the text might gain a leading space, or split a word that the prefix began.
    joint_ids = encode_text(prefix + text, True)
    common_length = next(
        (i for i, (left, right) in enumerate(zip(context, joint_ids, strict=False)) if left != right), len(context)
    )
    return joint_ids[:common_length] or start, joint_ids[common_length:], None


def _score_tokens(
    evaluator: SequenceEvaluator, context: list[int], target_ids: list[int], source: list[int] | None
) -> Tensor:
    """A sequence longer than the judge's context is scored in windows that overlap by half."""
    ids, scored_end = context + target_ids, len(context)
    window = evaluator.context_limit or len(ids)
    logprobs = [torch.empty(0)]
    while scored_end < len(ids):
        end = min(len(ids), max(window + 1, scored_end + max(1, window // 2)))
        logits = evaluator.evaluate_sequence(ids[max(0, end - 1 - window) : end - 1], source).logits[scored_end - end :]
        targets = torch.tensor(ids[scored_end:end], device=logits.device)
        logprobs.append(-F.cross_entropy(logits.float(), targets, reduction="none").cpu())
        scored_end = end
    return torch.cat(logprobs)
