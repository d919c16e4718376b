"""Multimodal checkpoints: transformers prefills the images, and the shared cache decodes."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fastdecode
from fastdecode.dropin import media_prefill
from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD
from fastdecode.runtime.model_runner import ModelRunner
from tests import tiny
from tests.engine.helpers import build_prompt, run_transformers
from tests.models.assertions import run_engine

FAMILIES = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_vl")
WITH_LOGITS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}

get_model = functools.cache(tiny.build_multimodal_model)


@pytest.fixture
def paged_passes(monkeypatch):
    """Whether each pass on the shared cache had a prefill row."""
    passes, launch = [], ModelRunner._launch_function

    def record_pass(self, function, rows, *args):
        passes.append(rows[-1].prefill_inputs is not None)
        return launch(self, function, rows, *args)

    monkeypatch.setattr(ModelRunner, "_launch_function", record_pass)
    return passes


def assert_same_output(actual, expected):
    assert actual.sequences.equal(expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_after_images_runs_on_the_shared_cache_and_matches(family, paged_passes):
    model = get_model(family)
    inputs = tiny.build_image_batch(model)
    assert fastdecode.explain(model, **inputs).path == "shared cache"
    for options in ({"speculate": False}, {"speculate": 4}):
        paged_passes.clear()
        assert_same_output(
            fastdecode.generate(model, **inputs, **WITH_LOGITS, **options), model.generate(**inputs, **WITH_LOGITS)
        )
        assert len(paged_passes) > 1 and not any(paged_passes)
    beams = {"num_beams": 2, "max_new_tokens": 4}
    assert fastdecode.generate(model, **inputs, **beams).equal(model.generate(**inputs, **beams))


def test_decoding_after_audio_runs_on_the_shared_cache_and_matches(paged_passes):
    model = tiny.get_cached_model("voxtral", True)
    audio, inputs = model.config.audio_config, tiny.build_batch(model, (9,))
    model = tiny.build_model("voxtral", True, audio_config=audio.to_dict() | {"max_source_positions": 6}).to(
        model.device
    )
    inputs["input_ids"][0, 2:6] = model.config.audio_token_id = 1  # 6 frames of 32 features are 4 tokens of 48
    features = torch.randn(1, audio.num_mel_bins, 12, generator=torch.Generator().manual_seed(0))
    arguments = inputs | WITH_LOGITS | {"input_features": features.to(model.device)}
    assert_same_output(fastdecode.generate(model, **arguments, speculate=False), model.generate(**arguments))
    assert len(paged_passes) > 1 and not any(paged_passes)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_contrastive_search_after_images_matches_the_copied_cache(family, paged_passes):
    model = get_model(family)
    arguments = tiny.build_image_batch(model) | WITH_LOGITS | {"penalty_alpha": 0.6, "top_k": 3}
    expected = fastdecode.generate(model, **arguments, output_hidden_states=True)
    assert not paged_passes
    assert_same_output(fastdecode.Decoder(model).generate(**arguments), expected)
    assert paged_passes


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_text_turn_continues_from_the_cache_of_an_image_turn(family):
    model = get_model(family)
    inputs, outputs = tiny.build_image_batch(model), []
    for generate in (functools.partial(fastdecode.generate, model), model.generate):
        first = generate(**inputs, **WITH_LOGITS)
        token_ids, mask = F.pad(first.sequences, (0, 2), value=5), F.pad(inputs["attention_mask"], (0, 8), value=1)
        outputs.append(generate(token_ids, attention_mask=mask, **{CACHE_KEYWORD: first[-1]}, **WITH_LOGITS))
    assert_same_output(*outputs)


def test_inputs_that_change_the_decode_step_stay_on_the_copied_cache(monkeypatch, paged_passes):
    model = get_model("qwen3_vl")
    inputs = tiny.build_image_batch(model)
    monkeypatch.setattr(media_prefill, "_verified_inputs", {})
    monkeypatch.setattr(media_prefill, "_find_position_offsets", lambda _, lengths: [0] * len(lengths))
    for _ in range(2):
        assert_same_output(fastdecode.generate(model, **inputs, **WITH_LOGITS), model.generate(**inputs, **WITH_LOGITS))
    assert len(paged_passes) == 1  # the check


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_serves_the_text_of_a_multimodal_model(family):
    model, prompt = get_model(family), build_prompt(9)
    expected = run_transformers(model, prompt, max_new_tokens=6)
    assert run_engine(fastdecode.Engine(model, speculate=False), prompt, max_new_tokens=6) == expected


def test_a_placeholder_without_an_image_is_embedded_as_the_wrapper_does():
    model = tiny.get_cached_model("gemma4")
    inputs = tiny.build_batch(model, (9,))
    inputs["input_ids"][0, 7] = model.config.image_token_id
    assert_same_output(fastdecode.generate(model, **inputs, **WITH_LOGITS), model.generate(**inputs, **WITH_LOGITS))
