"""Samples have the right distribution, and with a generator they equal those of transformers."""

from functools import partial

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fastdecode import ops
from fastdecode.ops import noise, step
from tests.ops import reference
from tests.ops.reference import sample_normal

WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


@pytest.fixture
def skip_interpreter(backend, device):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too slow to interpret; other tests compare the kernel's tokens with the reference")


@pytest.mark.parametrize("vocab_size", [50, 5003])
@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 1}, {"top_p": 0.5}, {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.02}]
)
def test_tokens_and_generator_state_are_those_of_transformers(backend, device, vocab_size, filters):
    logits = (sample_normal(3 if backend == "triton" else 40, vocab_size) * 2).to(device)
    scores = logits
    for name, value in filters.items():
        scores = WARPERS[name](value)(None, scores)
    expected_generator, actual_generator = (torch.Generator(device).manual_seed(5) for _ in range(2))
    expected = torch.multinomial(scores.softmax(1), 1, generator=expected_generator)[:, 0]
    assert torch.equal(ops.sample(logits, **filters, generator=actual_generator), expected)
    assert torch.equal(actual_generator.get_state(), expected_generator.get_state())


def test_the_default_generator_advances_as_under_multinomial(device):
    logits, outcomes = sample_normal(4, 77).to(device), []
    for sample in (lambda: ops.sample(logits), lambda: torch.multinomial(logits.softmax(1), 1)[:, 0]):
        torch.manual_seed(3)
        outcomes.append((sample(), sample(), torch.rand(2, device=device)))
    assert all(map(torch.equal, *outcomes))


def test_sampling_noise_fills_a_buffer_with_the_exponentials_of_multinomial(device):
    expected_generator, actual_generator = (torch.Generator(device).manual_seed(5) for _ in range(2))
    buffer = step.generate_sampling_noise(3, 1000, device)
    assert step.generate_sampling_noise(3, 1000, device, actual_generator, out=buffer) is buffer
    assert torch.equal(
        noise.convert_to_exponentials(buffer),
        torch.empty(3, 1000, device=device).exponential_(generator=expected_generator),
    )


def test_greedy_and_seeded_sampling_preserve_the_generator_state(backend, device):
    logits, ids = sample_normal(1, 20).to(device), torch.zeros(1, dtype=torch.int32, device=device)
    torch.manual_seed(0)
    expected = torch.rand(1, device=device)
    torch.manual_seed(0)
    ops.sample(logits, temperature=0)
    ops.sample(logits, seeds=ids, offsets=ids)
    assert torch.rand(1, device=device) == expected


@pytest.mark.parametrize("varied", ["seeds", "offsets", "generator"])
@pytest.mark.parametrize("filters", [{"temperature": 2.0}, {"top_k": 30, "top_p": 0.8}])
def test_samples_pass_a_chi_square_test(skip_interpreter, device, varied, filters):
    sample_count, row = 12000, sample_normal(40)
    noise_arguments = {"generator": torch.Generator(device).manual_seed(1)}
    if varied != "generator":
        constant = torch.full((sample_count,), 11, device=device)
        noise_arguments = {"seeds": constant, "offsets": constant, varied: torch.arange(sample_count, device=device)}
    counts = (
        ops.sample(row.to(device).expand(sample_count, -1), **filters, **noise_arguments).bincount(minlength=40).cpu()
    )
    keep_mask = reference.compute_keep_mask(row, **filters)
    probs = (row.double()[keep_mask] / filters.get("temperature", 1)).softmax(0)
    assert counts[~keep_mask].sum() == 0
    assert stats.chisquare(counts[keep_mask], probs * sample_count).pvalue > 1e-3


def test_seeded_noise_is_exponential_and_independent_within_a_group():
    tokens = torch.tensor([0, 1, 15, 1024, 7183])  # all of one group
    values = noise.compute_seeded_noise(torch.arange(40000)[:, None], torch.zeros(1, 1, dtype=torch.int64), tokens)
    assert min(stats.kstest(column, "expon").pvalue for column in values.T) > 1e-3
    assert stats.kstest(values.amin(1) * len(tokens), "expon").pvalue > 1e-3
    assert (torch.corrcoef(values.T) - torch.eye(len(tokens))).abs().max() < 0.02


def test_minimum_noise_of_a_large_vocabulary_is_not_quantized_to_24_bits():
    tokens, seeds = torch.arange(262144), torch.arange(24)[:, None]
    min_noise, winners = noise.compute_seeded_noise(seeds, seeds * 0, tokens).min(1)
    exact = [reference.compute_seeded_noise(seed, 0, token) for seed, token in enumerate(winners.tolist())]
    torch.testing.assert_close(min_noise, torch.tensor(exact), rtol=1e-6, atol=0)
    assert stats.kstest(min_noise * len(tokens), "expon").pvalue > 1e-3
    assert stats.kstest(winners / len(tokens), "uniform").pvalue > 1e-3


def test_each_row_uses_its_own_seed_and_each_step_new_noise(backend, device):
    pairs = [(0, 0), (0, 1), (1, 0), (-(2**63), 2**40), (2**63 - 1, 5), (0, 1)]
    seeds, offsets = torch.tensor(pairs, device=device).T
    logits = torch.zeros(len(pairs), 3000, device=device)
    tokens = ops.sample(logits, seeds=seeds, offsets=offsets).tolist()
    assert tokens == [
        reference.compute_gumbel_argmax(logits[0], partial(reference.compute_seeded_noise, *pair)) for pair in pairs
    ]
    assert len(set(tokens)) == len(set(pairs))


def test_argmax_is_exact_when_no_score_reaches_the_initial_bound(backend, device):
    # The first iteration scores only tokens that might reach 1/4 or 1/8 of the mass. With these seeds none does.
    tokens, seeds = torch.arange(400), torch.arange(12000)[:, None]
    seeds = seeds[noise.compute_seeded_noise(seeds, seeds * 0, tokens).amin(1).topk(3).indices, 0].to(device)
    logits = torch.zeros(len(seeds), len(tokens), device=device)
    expected = [
        reference.compute_gumbel_argmax(logits[0], partial(reference.compute_seeded_noise, seed, 0))
        for seed in seeds.tolist()
    ]
    assert reference.compute_seeded_noise(seeds[0].item(), 0, expected[0]) * len(tokens) > 8
    assert ops.sample(logits, seeds=seeds, offsets=seeds * 0).tolist() == expected


@pytest.mark.parametrize("top_k", [0, 9000])
@pytest.mark.parametrize("noise_scale", [1.0, 100.0], ids=["bound reached", "bound not reached"])
def test_the_kernel_skips_no_group_that_has_the_winner_of_a_generators_noise(device, top_k, noise_scale):
    sampler = pytest.importorskip("fastdecode_kernels.sampling.sampler")
    logits = sample_normal(2, 9001)
    logits[:, -1] = -100.0  # the one token that top-k drops
    exponentials = torch.empty(9001, 2).exponential_(generator=torch.Generator().manual_seed(0)).t() * noise_scale
    token_ids, _ = sampler.sample_with_noise(logits.to(device), (1.0, top_k, 1.0, 0.0), exponentials.to(device))
    assert token_ids.tolist() == (logits.double().softmax(1) / exponentials).argmax(1).tolist()
