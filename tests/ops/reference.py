"""Reference implementations in float64 and Python integers. They share no code with the package."""

import math

import torch
from hypothesis import HealthCheck, Phase, settings

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def limit_examples(count):
    """The same examples on every run. Shrinking through the interpreter would take minutes."""
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def pack_bitmask(is_allowed):
    """[B, V] bool as [B, ceil(V / 32)] int32."""
    chunks = [[chunk.tolist() for chunk in row.split(32)] for row in is_allowed]
    words = [[sum(bit << index for index, bit in enumerate(chunk)) for chunk in row] for row in chunks]
    return torch.tensor(words).to(torch.int32)


def compute_keep_mask(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, tolerance=0.0):
    """The kept tokens of one row. A positive `tolerance` widens each threshold by that fraction of the mass."""
    row = row.double().cpu()
    if temperature < 1e-5 or top_k == 1:
        return torch.arange(len(row)) == int((row == row.max()).nonzero()[0])
    keep_mask = row > -math.inf
    if 0 < top_k < len(row):
        keep_mask &= row >= row.sort().values[-top_k]
    probs = (row / temperature).masked_fill(~keep_mask, -math.inf).softmax(0)
    if top_p < 1:
        order = row.sort(stable=True).indices.flip(0)
        mass_above = probs[order].cumsum(0) - probs[order]
        keep_mask[order[1:]] &= mass_above[1:] < top_p + tolerance
    return keep_mask & ((probs >= (min_p - tolerance * min_p) * probs.max()) | (row == row.max()))


def assert_filtered(filtered, row, **filters):
    actual_mask = filtered.cpu() > -math.inf
    required_mask, allowed_mask = (
        compute_keep_mask(row, **filters, tolerance=-1e-5),
        compute_keep_mask(row, **filters, tolerance=1e-5),
    )
    assert not (required_mask & ~actual_mask).any(), (
        f"dropped {(required_mask & ~actual_mask).nonzero().flatten().tolist()[:10]} with {filters}"
    )
    assert not (actual_mask & ~allowed_mask).any(), (
        f"kept {(actual_mask & ~allowed_mask).nonzero().flatten().tolist()[:10]} with {filters}"
    )
    temperature = filters.get("temperature", 1.0)
    expected = row.double().cpu() / (temperature if temperature >= 1e-5 else 1)
    torch.testing.assert_close(filtered.cpu()[actual_mask], expected[actual_mask].float(), rtol=1e-6, atol=0)


def _mix_bits(state):
    state %= 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def compute_seeded_noise(seed, offset, token):
    """As docs/ops.md defines it."""
    gamma = 0x9E3779B97F4A7C15
    key = _mix_bits(_mix_bits(seed + gamma) + offset * gamma)
    group, slot = token // 8192 * 64 + token // 16 % 64, token % 8192 // 1024 * 16 + token % 16
    group_bits, token_bits = _mix_bits(key - (1 + group) * gamma), _mix_bits(key + token * gamma)
    minimum, excess = (-math.log1p(-(bits >> 11) / 2**53) for bits in (group_bits, token_bits))
    return minimum / 128 + (0 if slot == group_bits % 128 else excess)


def compute_gumbel_argmax(row, noise, tolerance=0.0, **filters):
    """The kept token with the highest probability / noise. `noise` maps a token to its exponential."""
    tokens = compute_keep_mask(row, **filters, tolerance=tolerance).nonzero().flatten().tolist()
    logits, temperature = row.double().tolist(), max(filters.get("temperature", 1.0), 1e-5)
    return max(tokens, key=lambda token: logits[token] / temperature - math.log(noise(token)))


def compute_penalties(candidates, context, mask=None):
    """[B, K]: the maximum cosine with an unmasked state, or 0."""
    candidates, context = candidates.double().cpu(), context.double().cpu()
    result = torch.zeros(candidates.shape[:2], dtype=torch.float64)
    for row, states in enumerate(context):
        states = states if mask is None else states[mask[row].cpu()]
        if len(states):
            result[row] = torch.cosine_similarity(candidates[row, :, None], states[None], dim=2, eps=1e-12).amax(1)
    return result


def assert_winners(winners, probs, penalty, alpha):
    alpha = torch.as_tensor(alpha).double().cpu().reshape(-1, 1)
    scores = ((1 - alpha) * probs.double().cpu() - alpha * penalty).masked_fill(probs.cpu() < 0, -math.inf)
    assert winners.dtype == torch.int64
    torch.testing.assert_close(scores.gather(1, winners.cpu()[:, None])[:, 0], scores.amax(1), rtol=0, atol=1e-5)
