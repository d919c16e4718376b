"""A sample of the architectures against searches without a cache. `benchmarks/model_sweep.py` runs all of them."""

import pytest
import torch

import fastdecode
from fastdecode.models import families
from tests import tiny
from tests.models import sweep
from tests.models.sweep import CONTRASTIVE

SHARED_CACHE_TYPES = """apertus biogpt cohere2 ernie4_5_moe exaone4 gemma gemma2 gemma3_text glm4_moe gpt2 gpt_neox
    gpt_oss granite granitemoe llama mistral mixtral nemotron_h olmo olmo2 olmo3 olmoe opt phi phi3 qwen2 qwen2_moe
    qwen3 qwen3_moe smollm3 starcoder2 falcon_h1 mamba stablelm""".split()
OTHER_TYPES = """bloom mpt gpt_neo gptj falcon rwkv git recurrent_gemma trocr openai-gpt umt5 prophetnet fsmt diffllama
    gemma4_unified mimo_v2_flash glm_moe_dsa qwen4_text bert""".split()
TYPES = families.SHARED_CROSS_ATTENTION_TYPES.union(
    families.CONTRASTIVE_UNSUPPORTED_REASONS.keys() - {"gemma3n"}, SHARED_CACHE_TYPES, OTHER_TYPES
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "seq2seq"), [entry for entry in sweep.ARCHITECTURES if entry[0] in TYPES])
def test_contrastive_search_matches_the_reference_or_is_rejected(name, seq2seq):
    model = sweep.check_architecture(name, seq2seq, is_thorough=False)
    assert name not in SHARED_CACHE_TYPES or fastdecode.explain(model).path == "shared cache"


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_runs_once_and_its_cache_is_never_copied(family, monkeypatch):
    model = tiny.get_cached_model(family, True)
    encoder, calls, cross_attention_keys = type(model.get_encoder()), [], []
    forward = encoder.forward

    def record_forward(self, *args, **kwargs):
        calls.append(getattr(self, "is_decoder", False))
        return forward(self, *args, **kwargs)

    attend = torch.nn.functional.scaled_dot_product_attention

    def record_attention(query, key, *args, **kwargs):
        if key.shape[2] == 11 and query.shape[2] != 11:
            cross_attention_keys.append((key.data_ptr(), len(key)))
        return attend(query, key, *args, **kwargs)

    monkeypatch.setattr(encoder, "forward", record_forward)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_attention)
    fastdecode.generate(model, **tiny.build_batch(model, (11, 4)), **CONTRASTIVE)
    assert calls.count(False) == 1
    assert len(cross_attention_keys) == 2 * 6
    assert [rows for _, rows in set(cross_attention_keys)] == [2, 2]


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("method", [{"num_beams": 4}, {"do_sample": True, "num_return_sequences": 4}])
def test_a_prompt_is_prefilled_once_for_all_its_beams_or_samples(family, method, monkeypatch):
    model, token_counts = tiny.get_cached_model(family), []
    embed = torch.nn.functional.embedding
    monkeypatch.setattr(
        torch.nn.functional, "embedding", lambda ids, *rest: token_counts.append(ids.numel()) or embed(ids, *rest)
    )
    fastdecode.generate(model, **tiny.build_batch(model, (20, 20)), max_new_tokens=3, **method)
    assert token_counts == [40, 8, 8]
