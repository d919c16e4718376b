"""Each layer's window is that of the mask which transformers builds for it, whatever the config suggests."""

import pytest
import torch
from transformers.masking_utils import create_causal_mask
from transformers.models.llama import modeling_llama

import fastdecode
from fastdecode.models import probe, structure
from fastdecode.models.causal_lm import CausalLM, get_layer_windows
from tests import reference, tiny
from tests.models.assertions import CONTRASTIVE, STEP_COUNT, assert_shared_cache_matches

WINDOW_CONFIG = {"use_sliding_window": True, "sliding_window": tiny.WINDOW}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_moe", {"max_window_layers": 2, "layer_types": None}),  # masks, and passes no window to attention
        ("smollm3", {"use_sliding_window": False, "layer_types": ["sliding_attention", "full_attention"]}),  # likewise
        ("olmoe", {}),  # passes a window to attention, and does not mask
        ("llama", {}),  # only its cache uses the window
    ],
)
def test_generation_follows_the_mask_where_the_config_or_the_attention_call_disagrees(family, options):
    model = tiny.build_model(family, **WINDOW_CONFIG | options)
    assert_shared_cache_matches(model, model)


@pytest.mark.parametrize("family", "gemma2 gemma3_text gpt_oss mistral olmoe phi3 qwen2_moe qwen3 cohere2".split())
def test_the_windows_match_the_attention_weights_of_transformers(family):
    model = tiny.build_model(family, attn_implementation="eager", **WINDOW_CONFIG)
    length = 3 * tiny.WINDOW
    attentions = model(**tiny.build_batch(model, (length,)), output_attentions=True, use_cache=False).attentions
    visible_counts = [int(weights[0, :, -1].sum(0).count_nonzero()) for weights in attentions]
    assert [window or length for window in CausalLM(model).windows] == visible_counts


def test_the_probe_runs_once_per_config(monkeypatch):
    probed_windows, compare_results = [], probe._compare_results

    def record_probe(model, model_structure):
        probed_windows.append(get_layer_windows(model_structure))
        return compare_results(model, model_structure)

    monkeypatch.setattr(probe, "_results", {})
    monkeypatch.setattr(probe, "_compare_results", record_probe)
    model = tiny.build_model("mistral")
    for window in (5, 5, 3, 3):
        model.config.sliding_window = window
        inputs = tiny.build_batch(model) | {"max_new_tokens": 4}
        assert fastdecode.generate(model, **inputs).equal(model.generate(**inputs))
    assert probed_windows == [(5, 5), (3, 3)]


def test_a_mask_that_is_not_a_sliding_window_selects_the_copied_cache(monkeypatch):
    def create_mask_without_second_token(**kwargs):
        return create_causal_mask(**kwargs, and_mask_function=lambda batch, head, query, key: key != 1)

    monkeypatch.setattr(structure, "_results", {})
    monkeypatch.setattr(modeling_llama, "create_causal_mask", create_mask_without_second_token)
    model = tiny.build_model("llama")
    inputs = tiny.build_batch(model, (9, 9))
    route = fastdecode.explain(model, **CONTRASTIVE)
    assert (route.path, "attention mask of its layer 0" in route.reason) == ("copied cache", True)
    expected, _ = reference.run_batch_search(model, inputs, STEP_COUNT)
    assert torch.equal(fastdecode.generate(model, **inputs, **CONTRASTIVE)[:, 9:], expected)
