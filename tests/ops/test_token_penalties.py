"""`apply_penalties` against transformers' repetition penalty and the OpenAI API's formula."""

import math

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from fastdecode.ops import step
from tests.ops.reference import sample_normal


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "has_counts", "has_bias"),
    [
        (1200, torch.float32, True, True),
        (1031, torch.bfloat16, True, False),
        (48, torch.float16, False, True),
        (48, torch.float32, False, False),
    ],
)
def test_penalized_logits_are_bit_exact(backend, device, vocab_size, dtype, has_counts, has_bias):
    generator = torch.Generator().manual_seed(0)
    prompts, outputs = torch.randint(vocab_size, (2, 3, vocab_size // 2), generator=generator)
    logits, bias = (sample_normal(4, 2, vocab_size) * 5).to(dtype), sample_normal(3, vocab_size, seed=1)
    logits[:, :, outputs[:, 0]] = -math.inf
    output_counts = torch.stack([tokens.bincount(minlength=vocab_size) for tokens in outputs])
    token_counts = (2 * output_counts + torch.zeros_like(output_counts).scatter_(1, prompts, 1)).int()
    row_indices, penalties = [2, -1, 0, 2], [(1.3, 0.7, 0.1), (2.0, 1.0, 1.0), (0.9, 0.0, 0.0), (1.0, -0.3, -1.7)]
    expected = logits[:, -1].float().clone()
    for scores, index, (repetition, presence, frequency) in zip(expected, row_indices, penalties, strict=True):
        if index >= 0 and has_bias:
            scores += bias[index]
        if index >= 0 and has_counts:
            input_ids = torch.cat([prompts[index], outputs[index]])
            scores.copy_(RepetitionPenaltyLogitsProcessor(repetition)(input_ids[None], scores[None])[0])
            scores -= frequency * output_counts[index].float() + presence * (output_counts[index] > 0)
    storage = logits.to(device, copy=True)

    actual = step.apply_penalties(
        storage[:, -1],
        torch.tensor(row_indices, device=device),
        token_counts.to(device) if has_counts else None,
        bias.to(device) if has_bias else None,
        *torch.tensor(penalties, device=device).T,
    )

    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)
    actual.zero_()
    assert torch.equal(storage.cpu(), logits)
