"""Measuring a model's hidden states, for the standardised penalty."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from fastdecode import ops
from fastdecode.cache.hidden_states import HiddenStats
from fastdecode.models.evaluation import SequenceEvaluator
from fastdecode.models.recurrent import Recurrent

_ROWS, _TOKENS = 8, 80  # of the model's own samples
_SOURCE_TOKENS = 16  # that an encoder is given, where the caller gives none
_LEAST_STD = 1e-3  # as a share of the mean: a dimension that never moves must not magnify its rounding errors


def calibrate(
    model: Any, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, *, seed: int = 0
) -> HiddenStats:
    """The mean and standard deviation of each dimension of the last hidden state, to pass as `hidden_stats`.

    They are measured on `input_ids` [B, T], of which some 600 tokens are enough, or else on the model's own samples.
    An encoder-decoder is measured on the answers that it samples for `input_ids`. `seed` fixes all samples; the model
    and torch's random state are left as they were.
    """
    reader = SequenceEvaluator(model)
    given = _split_rows(input_ids, attention_mask)
    if reader.is_encoder_decoder:
        vocab, generator = reader.base_model.config.get_text_config().vocab_size, torch.Generator().manual_seed(seed)
        if input_ids is None:
            input_ids = torch.randint(vocab, (_ROWS, _SOURCE_TOKENS), generator=generator)
        texts = _sample_texts(reader, input_ids, attention_mask, seed)
        states = [reader.evaluate_sequence(*pair).hidden_states for pair in zip(texts, given or input_ids, strict=True)]
    else:
        texts = given or _sample_texts(reader, torch.full((_ROWS, 1), reader.start_token_id), None, seed)
        states = [
            reader.evaluate_sequence(part).hidden_states
            for text in texts
            for part in text.split(reader.context_limit or len(text))
        ]
    return _compute_stats(torch.cat([text[1:] for text in states]).float())  # a text's first state is like no other


def _split_rows(input_ids: Tensor | None, mask: Tensor | None) -> list[Tensor]:
    """The texts without their padding."""
    if input_ids is None:
        if mask is not None:
            raise ValueError("attention_mask was given without input_ids. Pass both, or neither.")
        return []
    if not isinstance(input_ids, Tensor):
        raise TypeError(f"input_ids must be a tensor, got {type(input_ids).__name__}. Use return_tensors='pt'.")
    mask = torch.ones_like(input_ids) if mask is None else mask
    if input_ids.dim() != 2 or not input_ids.numel() or mask.shape != input_ids.shape:
        raise ValueError(
            "input_ids must have shape [batch, tokens], and attention_mask the same, got "
            f"{list(input_ids.shape)} and {list(mask.shape)}."
        )
    if not mask.any(1).all():
        raise ValueError(f"attention_mask is all 0 in row {mask.any(1).tolist().index(False)}. Leave that row out.")
    return [row[real.bool()] for row, real in zip(input_ids, mask, strict=True)]


@torch.no_grad()
def _sample_texts(reader: SequenceEvaluator, ids: Tensor, mask: Tensor | None, seed: int) -> list[Tensor]:
    """Texts from the model's whole distribution, none of which ends early."""
    model, ids = reader.base_model, ids.to(reader.base_model.device)
    steps = min(_TOKENS, (reader.context_limit or _TOKENS + 1) - 1)
    eos = model.generation_config.eos_token_id
    banned = torch.tensor([] if eos is None else eos, dtype=torch.int64, device=ids.device)
    seeds = torch.arange(len(ids), device=ids.device) + seed * len(ids)

    def draw_tokens(texts: Tensor, logits: Tensor) -> Tensor:
        offsets = torch.full_like(seeds, texts.shape[1])
        return ops.sample(logits.index_fill(1, banned, -torch.inf), seeds=seeds, offsets=offsets)[:, None]

    if isinstance(model, Recurrent):
        state = None
        for _ in range(steps):
            hidden, state = model.body(ids[:, -1:], state)
            ids = torch.cat([ids, draw_tokens(ids, model.head(hidden[:, -1]))], 1)
        return list(ids)

    def only_the_drawn(texts: Tensor, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, draw_tokens(texts, logits), 1.0)

    # transformers would sample from the global generator, so it is asked for a greedy search that has no choice.
    start = reader.start_token_id if reader.is_encoder_decoder else None
    model.generation_config = GenerationConfig(max_new_tokens=steps, decoder_start_token_id=start)  # on the view
    mask = torch.ones_like(ids) if mask is None else mask.to(ids.device)
    processors = LogitsProcessorList([only_the_drawn])
    return list(reader.view.generate(input_ids=ids, attention_mask=mask, logits_processor=processors))


def _compute_stats(states: Tensor) -> HiddenStats:
    if len(states) < 2:
        raise ValueError(f"input_ids gives {len(states)} states to measure. Pass some 600 tokens, or none at all.")
    std, mean = torch.std_mean(states, 0)
    if not (std.isfinite().all() and std.any()):
        raise ValueError(
            f"The hidden states have a mean standard deviation of {std.mean():g}. If the model overflowed, load it in "
            "float32 or bfloat16; otherwise pass input_ids of ordinary text."
        )
    return HiddenStats(mean, std.clamp_min(_LEAST_STD * std.mean()))
