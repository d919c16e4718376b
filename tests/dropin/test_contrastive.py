"""Contrastive search through `generate`, against a search that recomputes everything."""

import copy
import warnings

import pytest
import torch
import transformers
from transformers import DynamicCache, GenerationConfig, StaticCache

import fastdecode
from tests import reference, tiny

CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 8}
parametrize_paths = pytest.mark.parametrize(
    "family", ["gpt2", "llama", "bloom"]
)  # two with tuned layers, and the copied cache


def generate_new_tokens(model, inputs, **settings):
    settings = CONTRASTIVE | settings
    return fastdecode.generate(model, **inputs, **settings)[:, -settings["max_new_tokens"] :]


def compute_expected_tokens(model, inputs, steps=8, **settings):
    return reference.run_batch_search(model, inputs, steps, **settings)[0]


@parametrize_paths
@pytest.mark.parametrize(("k", "alpha"), [(2, 0.3), (4, 0.6), (70, 0.9), (5, 1.0), (4, 1.5), (5000, 0.6)])
def test_each_row_of_a_padded_batch_matches_the_reference_search(family, k, alpha):
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model)
    assert generate_new_tokens(model, inputs, top_k=k, penalty_alpha=alpha).equal(
        compute_expected_tokens(model, inputs, k=k, alpha=alpha)
    )


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "bloom"])
def test_chunked_prefill_and_cache_growth_do_not_change_the_tokens(family, monkeypatch):
    tiny.use_small_caches(monkeypatch, prefill_token_budget=7)
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model, (3, 3, 3, 27, 7, 1))
    assert generate_new_tokens(model, inputs).equal(compute_expected_tokens(model, inputs))


@pytest.mark.parametrize("overrides", [{"penalty_alpha": 0}, {"top_k": 1}, {"top_k": 0}, {"top_k": None}])
def test_zero_alpha_or_one_candidate_is_greedy_search(overrides):
    model = tiny.get_cached_model("gpt2")
    inputs = tiny.build_batch(model)
    assert fastdecode.generate(model, **inputs, **CONTRASTIVE | overrides).equal(
        model.generate(**inputs, max_new_tokens=8)
    )


@pytest.mark.parametrize("state", [0.0, torch.nan])
def test_the_hidden_state_of_padding_has_no_effect(state):
    model = tiny.build_model("llama")
    inputs = tiny.build_batch(model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight.data[0] = state
    suppress = transformers.SuppressTokensLogitsProcessor([0])
    assert generate_new_tokens(model, inputs, suppress_tokens=[0]).equal(
        compute_expected_tokens(model, inputs, process=suppress)
    )


@parametrize_paths
@pytest.mark.parametrize("alpha", [0.6, 1.0, 2.0])
def test_a_banned_token_is_never_selected(family, alpha):
    model = tiny.get_cached_model(family)
    inputs, banned = tiny.build_batch(model), [[token] for token in range(tiny.VOCAB_SIZE) if token not in (7, 50)]
    tokens = generate_new_tokens(model, inputs, bad_words_ids=banned, penalty_alpha=alpha)
    assert set(tokens.flatten().tolist()) <= {7, 50}
    assert tokens.equal(
        compute_expected_tokens(model, inputs, alpha=alpha, process=transformers.NoBadWordsLogitsProcessor(banned))
    )


def test_min_new_tokens_bans_eos_even_among_the_candidates():
    model = tiny.get_cached_model("gpt2")
    eos = list(range(2, tiny.VOCAB_SIZE))
    tokens = fastdecode.generate(model, **tiny.build_batch(model), **CONTRASTIVE, eos_token_id=eos, min_new_tokens=5)
    assert (tokens[:, 9:14] < 2).all()


@parametrize_paths
def test_rows_stop_at_their_own_eos_and_are_padded(family):
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model)
    unstopped = compute_expected_tokens(model, inputs)
    eos = [int(unstopped[0, 1]), int(unstopped[1, 3]), int(unstopped[2, 5])]
    is_after_eos = torch.isin(unstopped, unstopped.new_tensor(eos)).cumsum(1).bool().roll(1, 1)
    is_after_eos[:, 0] = False
    expected = unstopped.masked_fill(is_after_eos, 0)[:, : int((~is_after_eos).sum(1).max())]
    assert fastdecode.generate(model, **inputs, **CONTRASTIVE, eos_token_id=eos)[:, 9:].equal(expected)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neo"])
def test_generation_reaches_the_context_limit_and_rejects_one_more_token(family):
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model, (638,))
    assert generate_new_tokens(model, inputs, max_new_tokens=2).equal(compute_expected_tokens(model, inputs, 2))
    assert fastdecode.generate(model, **inputs, max_new_tokens=3).equal(model.generate(**inputs, max_new_tokens=3))
    for settings in (CONTRASTIVE | {"max_new_tokens": 3}, {"max_new_tokens": 4}, {"max_new_tokens": 4, "num_beams": 2}):
        for eos in (None, tiny.VOCAB_SIZE):  # with an EOS, the sequence could end before the limit
            with pytest.raises(ValueError, match="context of 640"):
                fastdecode.generate(model, **inputs, **settings, eos_token_id=eos)
    with pytest.raises(ValueError, match=r"641 tokens.*context of 640"):
        fastdecode.generate(model, **tiny.build_batch(model, (641,)), max_new_tokens=1)


@parametrize_paths
def test_embeddings_give_the_tokens_of_their_ids(family):
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model)
    embedded = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
    tokens = fastdecode.generate(model, **embedded, attention_mask=inputs["attention_mask"], **CONTRASTIVE)
    assert tokens.equal(compute_expected_tokens(model, inputs))


@parametrize_paths
def test_scores_are_processed_and_logits_raw_one_per_step(family):
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model)
    flags = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    output = fastdecode.generate(model, **inputs, **CONTRASTIVE, **flags, suppress_tokens=[5])
    _, logits = reference.run_batch_search(model, inputs, 8, process=transformers.SuppressTokensLogitsProcessor([5]))
    torch.testing.assert_close(torch.stack(output.logits, 1), logits, atol=1e-4, rtol=1e-4)
    logits[:, :, 5] = -torch.inf
    torch.testing.assert_close(torch.stack(output.scores, 1), logits, atol=1e-4, rtol=1e-4)


def test_hidden_states_and_attentions_belong_to_the_selected_candidates():
    model = tiny.build_model("llama", attn_implementation="eager")
    inputs = tiny.build_batch(model, (6, 6))
    flags = {"output_hidden_states": True, "output_attentions": True}
    output = fastdecode.generate(model, **inputs, **CONTRASTIVE, **flags, return_dict_in_generate=True)
    full_output = model(output.sequences[:, :-1], **flags)
    for layer, states in enumerate(full_output.hidden_states):
        torch.testing.assert_close(torch.cat([step[layer] for step in output.hidden_states], 1), states)
    torch.testing.assert_close(output.attentions[-1][1], full_output.attentions[1][:, :, -1:])


@pytest.mark.parametrize("family", ["gpt2", "mistral", "bloom", "jamba"])
@pytest.mark.parametrize("next_turn", [CONTRASTIVE, {"max_new_tokens": 8}], ids=["search", "greedy"])
def test_a_returned_cache_is_reusable_in_the_next_turn(family, next_turn):
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model)
    first = fastdecode.generate(model, **inputs, **CONTRASTIVE, return_dict_in_generate=True)
    cache = first[-1]
    assert cache.get_seq_length() == 16
    turn_inputs = {
        "input_ids": first.sequences,
        "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1),
    }
    expected = fastdecode.generate(model, **turn_inputs, **next_turn)
    assert fastdecode.generate(model, **turn_inputs, **next_turn, past_key_values=cache).equal(expected)
    assert cache.get_seq_length() == 24


@pytest.mark.parametrize("family", ["mistral", "bloom"])
def test_a_static_cache_gives_the_same_tokens_and_is_filled(family):
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model, (9,))
    expected = compute_expected_tokens(model, inputs)
    assert generate_new_tokens(model, inputs, cache_implementation="static").equal(expected)
    cache = StaticCache(model.config, max_cache_len=40)
    sequences = fastdecode.generate(model, **inputs, **CONTRASTIVE, past_key_values=cache)
    assert sequences[:, 9:].equal(expected)
    turn_inputs = {"input_ids": sequences, "attention_mask": torch.ones_like(sequences), "max_new_tokens": 5}
    assert fastdecode.generate(model, **turn_inputs, cache=cache).equal(model.generate(**turn_inputs))


def test_a_cache_without_its_token_ids_is_rejected():
    model = tiny.get_cached_model("gpt2")
    ids = tiny.build_batch(model, (9,))["input_ids"]
    with pytest.raises(ValueError, match="whole sequence in input_ids"):
        fastdecode.generate(model, ids[:, 5:], attention_mask=torch.ones_like(ids), cache=DynamicCache(), **CONTRASTIVE)


@pytest.mark.parametrize("in_config", [False, True])
def test_penalty_alpha_overrides_do_sample_with_one_warning(in_config):
    model = tiny.get_cached_model("gpt2")
    inputs, settings = tiny.build_batch(model), CONTRASTIVE | {"do_sample": True, "temperature": 0.05, "top_p": 0.3}
    config = GenerationConfig(**settings)
    before = copy.deepcopy(config)
    with pytest.warns(UserWarning, match="do_sample=True, temperature, top_p") as records:
        tokens = fastdecode.generate(model, **inputs, **({"generation_config": config} if in_config else settings))
    assert len(records) == 1
    assert records[0].filename == __file__
    assert tokens[:, 9:].equal(compute_expected_tokens(model, inputs))
    assert config == before


def test_checkpoint_sampling_defaults_are_ignored_without_a_warning(caplog):
    model = tiny.build_model("llama")
    model.generation_config.update(do_sample=True, temperature=0.05, top_p=0.3, min_p=0.5)
    inputs = tiny.build_batch(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert generate_new_tokens(model, inputs).equal(compute_expected_tokens(model, inputs))


def test_penalty_alpha_in_the_models_config_searches_unless_the_call_samples():
    model = tiny.build_model("gpt2")
    model.generation_config.update(**CONTRASTIVE)
    inputs = tiny.build_batch(model)
    assert fastdecode.generate(model, **inputs)[:, 9:].equal(compute_expected_tokens(model, inputs))
    assert fastdecode.explain(model, do_sample=True).strategy == "sampling"


@pytest.mark.parametrize(
    "extra",
    [{"low_memory": True}, {"use_cache": False}, {"custom_generate": "transformers-community/contrastive-search"}],
)
def test_arguments_of_transformers_4_keep_their_meaning(extra):
    model = tiny.get_cached_model("gpt2")
    inputs = tiny.build_batch(model)
    assert generate_new_tokens(model, inputs, **extra).equal(compute_expected_tokens(model, inputs))


def test_guidance_applies_before_the_search():
    model = tiny.get_cached_model("gpt2")
    inputs = tiny.build_batch(model, (6,))
    processor = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor(2.0, model)
    assert generate_new_tokens(model, inputs, guidance_scale=2.0).equal(
        compute_expected_tokens(model, inputs, process=processor)
    )


def test_num_beams_overrides_penalty_alpha_with_a_warning():
    model = tiny.get_cached_model("gpt2")
    inputs = tiny.build_batch(model)
    with pytest.warns(UserWarning, match="select beam search"):
        tokens = fastdecode.generate(model, **inputs, **CONTRASTIVE, num_beams=2)
    assert tokens.equal(model.generate(**inputs, num_beams=2, max_new_tokens=8))


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2"])
def test_the_triton_backend_generates_the_tokens_of_the_pytorch_backend(family, monkeypatch):
    pytest.importorskip("triton")
    model = tiny.get_cached_model(family)
    inputs, runs = tiny.build_batch(model, (7, 3)), {}
    for name in ("torch", "triton"):
        monkeypatch.setenv("FASTDECODE_BACKEND", name)
        torch.manual_seed(0)
        methods = CONTRASTIVE, {}, {"do_sample": True, "top_p": 0.9, "top_k": 20}
        runs[name] = [
            fastdecode.generate(model, **inputs, **method | {"max_new_tokens": 3}).tolist() for method in methods
        ]
    assert runs["triton"] == runs["torch"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2"])
def test_other_dtypes_match_the_logits_of_transformers(family, dtype):
    model = tiny.build_model(family).to(dtype)
    inputs = tiny.build_batch(model, (9, 9))
    for generate in (lambda **arguments: fastdecode.generate(model, **arguments), fastdecode.Decoder(model).generate):
        output = generate(**inputs, **CONTRASTIVE, return_dict_in_generate=True, output_logits=True)
        logits = model(output.sequences).logits[:, 8:-1].float()
        torch.testing.assert_close(torch.stack(output.logits, 1), logits, atol=0.15, rtol=0.05)
        chosen = torch.stack(output.logits, 1).gather(2, output.sequences[:, 9:, None])
        assert (chosen >= torch.stack(output.logits, 1).topk(4).values[:, :, -1:]).all()
