"""`generate` on the paged cache: its memory, forks, long contexts, and a cache that is passed back."""

import copy

import pytest
import torch
from transformers import DynamicCache

import fastdecode
from fastdecode.cache.kv_cache import PagedKVCache
from fastdecode.models.causal_lm import CausalLM
from tests import reference, tiny, tracing

CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 4}


@pytest.fixture
def block_counts(monkeypatch):
    """The blocks of each group, for each cache that is allocated or grown."""
    tracing.disable_graphs(monkeypatch)  # a runner that is kept for its graphs has a minimum size
    counts = []

    class RecordingCache(PagedKVCache):
        def _index_layers(self):
            counts.append(self.block_counts)
            super()._index_layers()

    monkeypatch.setattr("fastdecode.runtime.model_runner.PagedKVCache", RecordingCache)
    return counts


@pytest.fixture
def token_counts(monkeypatch):
    """The tokens of each pass on the paged cache."""
    tracing.disable_graphs(monkeypatch)
    counts, forward = [], CausalLM.forward
    monkeypatch.setattr(
        CausalLM, "forward", lambda self, ids, *args: counts.append(len(ids)) or forward(self, ids, *args)
    )
    return counts


def test_candidates_and_repeated_prompts_share_the_prompts_blocks(block_counts):
    model = tiny.get_cached_model("gpt2")
    inputs = tiny.build_batch(model, (320,)) | {"max_new_tokens": 15}
    for method in ({}, CONTRASTIVE | {"top_k": 64}, {"do_sample": True, "num_return_sequences": 8}):
        fastdecode.generate(model, **inputs, **method, speculate=False)
    assert block_counts == [[1 + 20 + 1], [1 + 20 + 5], [1 + 20 + 8]]


def test_max_new_tokens_is_not_preallocated(block_counts):
    model = tiny.build_model("llama", max_position_embeddings=10**9)
    inputs = tiny.build_batch(model, (9,))
    eos = int(model.generate(**inputs, max_new_tokens=3)[0, -1])
    assert fastdecode.generate(model, **inputs, max_new_tokens=10**8, eos_token_id=eos, speculate=False).shape[1] <= 12
    assert block_counts == [[1 + 65]]


def test_sliding_window_layers_reuse_their_blocks(block_counts, monkeypatch):
    tiny.use_small_caches(monkeypatch, prefill_token_budget=32)
    model = tiny.get_cached_model("gemma2")
    inputs = tiny.build_batch(model, (200,)) | {"max_new_tokens": 100}
    assert fastdecode.generate(model, **inputs, speculate=False).equal(model.generate(**inputs))
    full_count, window_count = block_counts[-1]
    assert full_count > 19 and window_count <= 7


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("lengths", [(300,), (290, 320)])
@pytest.mark.parametrize("method", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}, {}])
def test_long_prompts_in_chunks_and_forks_give_transformers_logits(family, lengths, method, monkeypatch):
    tiny.use_small_caches(monkeypatch, prefill_token_budget=130)
    model, outputs = tiny.get_cached_model(family), []
    arguments = tiny.build_batch(model, lengths) | method | {"max_new_tokens": 36}
    for generate in (model.generate, lambda **kwargs: fastdecode.generate(model, **kwargs)):
        torch.manual_seed(0)
        outputs.append(generate(**arguments, return_dict_in_generate=True, output_logits=True))
    expected, actual = outputs
    assert actual.sequences.equal(expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=1e-4)


def test_contrastive_search_over_several_runs_of_blocks(monkeypatch):
    tiny.use_small_caches(monkeypatch)
    model = tiny.get_cached_model("llama")
    inputs = tiny.build_batch(model, (270, 150))
    expected, _ = reference.run_batch_search(model, inputs, 24)
    assert fastdecode.generate(model, **inputs, **CONTRASTIVE, max_new_tokens=24)[:, -24:].equal(expected)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("method", [{}, {"do_sample": True}], ids=["greedy", "sampling"])
def test_a_cache_that_is_passed_back_prefills_only_the_new_tokens(family, method, token_counts):
    model = tiny.get_cached_model(family)
    inputs, caches = tiny.build_batch(model, (30, 11)), [DynamicCache(config=model.config) for _ in range(2)]
    for turn in range(3):
        arguments = inputs | method | {"max_new_tokens": 4}
        assert fastdecode.explain(model, **arguments, past_key_values=caches[0]).path == "shared cache"
        token_counts.clear()
        torch.manual_seed(turn)
        sequences = fastdecode.generate(model, **arguments, past_key_values=caches[0])
        torch.manual_seed(turn)
        assert sequences.equal(model.generate(**arguments, past_key_values=caches[1]))
        assert token_counts == [2 * (1 + 3) if turn else 30 + 11, 2, 2, 2]
        assert caches[0].get_seq_length() == caches[1].get_seq_length()
        for actual, expected in zip(*(cache.layers for cache in caches), strict=True):
            torch.testing.assert_close(actual.keys[0], expected.keys[0], atol=1e-4, rtol=1e-4)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4 + 3), value=1)
        inputs = {"input_ids": torch.cat([sequences, sequences[:, -3:]], 1), "attention_mask": mask}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_with_only_the_new_tokens_beside_it_gives_transformers_tokens():
    model = tiny.get_cached_model("llama")
    first = model.generate(**tiny.build_batch(model, (9,)), max_new_tokens=3, return_dict_in_generate=True)
    arguments = {"input_ids": first.sequences[:, -1:], "attention_mask": torch.ones_like(first.sequences)}
    expected = model.generate(**arguments, past_key_values=copy.deepcopy(first[-1]), max_new_tokens=5)
    assert fastdecode.generate(model, **arguments, past_key_values=first[-1], max_new_tokens=5).equal(expected)
