"""`fastdecode.generate` returns the same result as `model.generate` for any valid arguments."""

import random

import pytest
import torch
import transformers
from transformers import AutoTokenizer, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

import fastdecode
from fastdecode.dropin import fields
from tests import tiny


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in expected:
            assert_same(actual[name], expected[name])
    elif isinstance(expected, transformers.Cache):
        assert actual.get_seq_length() == expected.get_seq_length()
        assert [layer[0].shape for layer in actual] == [layer[0].shape for layer in expected]
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
        assert expected is None or not actual.is_inference()


def draw_random_values(device):
    return torch.rand(3, device=device)


def assert_matches_transformers(model, *args, generate=None, **kwargs):
    torch.manual_seed(1)
    expected, next_values = model.generate(*args, **kwargs), draw_random_values(model.device)
    torch.manual_seed(1)
    assert_same(generate(*args, **kwargs) if generate else fastdecode.generate(model, *args, **kwargs), expected)
    assert draw_random_values(model.device).equal(next_values)


def test_every_field_and_argument_is_classified_once():
    assert fields.UNCLASSIFIED_FIELDS == []
    categories = fields.ACCELERATED_FIELDS, set(fields.FALLBACK_FIELDS), fields.FALLBACK_OPTIONS
    assert sum(map(len, categories)) == len(set().union(*categories))
    assert {"top_k", "streamer"} <= fields.CONFIG_FIELDS.union(fields.PARAMETERS)


COMMON_OPTIONS = {
    "min_new_tokens": [3],
    "repetition_penalty": [1.4],
    "encoder_repetition_penalty": [1.3],
    "no_repeat_ngram_size": [1, 2],
    "encoder_no_repeat_ngram_size": [1],
    "bad_words_ids": [[[5], [7, 8]]],
    "sequence_bias": [[[[9], 2.0]]],
    "suppress_tokens": [list(range(60, 80))],
    "begin_suppress_tokens": [list(range(20, 50))],
    "forced_bos_token_id": [4],
    "forced_eos_token_id": [3],
    "renormalize_logits": [True],
    "remove_invalid_values": [True],
    "prefix_allowed_tokens_fn": [lambda row, ids: list(range(row + len(ids) % 3, 90, 2))],
    "max_time": [1e6],
    "watermarking_config": [transformers.WatermarkingConfig()],
}
SAMPLING_OPTIONS = {
    "temperature": [0.3, 1.7],
    "top_k": [0, 1, 7, 500],
    "top_p": [0.0, 0.5, 0.95],
    "min_p": [0.1],
    "typical_p": [0.8],
    "epsilon_cutoff": [0.01],
    "eta_cutoff": [0.01],
    "top_h": [0.6],
    "num_return_sequences": [2],
}
BEAM_OPTIONS = {"length_penalty": [0.0, 2.0], "early_stopping": [True, "never"], "num_return_sequences": [2]}
OUTPUT_OPTIONS = {"output_scores": [True], "output_logits": [True], "output_hidden_states": [True]}
MODELS = [("gpt2", False), ("llama", False), ("gemma2", False), ("bloom", False), ("t5", True), ("bart", True)]


def sample_options(options, rng, probability):
    return {name: rng.choice(values) for name, values in options.items() if rng.random() < probability}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["greedy", "sampling", "beam", "beam sampling"])
@pytest.mark.parametrize("seed", range(30))
def test_random_arguments_give_transformers_result(method, seed):
    rng = random.Random(f"{method} {seed}")
    model = tiny.get_cached_model(*MODELS[seed % len(MODELS)])
    settings = {"max_new_tokens": rng.choice([1, 6, 12])} | sample_options(COMMON_OPTIONS, rng, 0.15)
    if rng.random() < 0.6:
        settings["eos_token_id"] = rng.sample(
            range(3, tiny.VOCAB_SIZE), rng.choice([1, 1, 4] if "beam" in method else [1, 15])
        )
    if method == "sampling":
        settings |= {"do_sample": True} | sample_options(SAMPLING_OPTIONS, rng, 0.35)
    if "beam" in method:
        settings |= {"num_beams": rng.choice([2, 4]), "do_sample": method != "beam"} | sample_options(
            BEAM_OPTIONS, rng, 0.4
        )
        settings.pop("encoder_repetition_penalty", None)  # transformers cannot combine the two
    if rng.random() < 0.6:
        settings |= {"return_dict_in_generate": True} | sample_options(OUTPUT_OPTIONS, rng, 0.5)
    lengths = (9, 9) if "output_hidden_states" in settings else rng.choice([(5,), (9, 4, 7), (6, 6)])
    generate = fastdecode.Decoder(model).generate if rng.random() < 0.3 else None
    assert_matches_transformers(model, generate=generate, **tiny.build_batch(model, lengths, seed), **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"prefill_chunk_size": 2},
        {"num_beams": 2, "output_hidden_states": True, "return_dict_in_generate": True},
        {"custom_generate": lambda model, input_ids, **_: input_ids + 1},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_unsupported_arguments_fall_back_to_transformers(settings):
    model = tiny.get_cached_model("llama")
    assert fastdecode.explain(model, **settings).path == "transformers"
    assert_matches_transformers(model, **tiny.build_batch(model, (6,)), max_new_tokens=5, **settings)


@pytest.mark.parametrize("method", [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}])
def test_unusual_inputs_match_transformers(method):
    model = tiny.get_cached_model("gpt2")
    inputs, settings = tiny.build_batch(model), {"max_new_tokens": 5, **method}
    ids, mask = inputs.values()
    assert_matches_transformers(model, ids, **settings)  # the mask is inferred from the pads
    assert_matches_transformers(model, ids.int()[:1], **settings)
    assert_matches_transformers(model, bos_token_id=1, **settings)
    assert_matches_transformers(model, ids, attention_mask=mask.flip(1), **settings)
    assert_matches_transformers(model, **inputs, position_ids=mask.cumsum(1) + 20, **settings)
    assert_matches_transformers(model, **inputs, token_type_ids=mask, **settings)
    assert_matches_transformers(model, inputs_embeds=model.transformer.wte(ids), attention_mask=mask, **settings)
    assert_matches_transformers(model, **inputs, inputs_embeds=model.transformer.wte(ids) * 2, **settings)
    assert_matches_transformers(model, ids[:1], guidance_scale=1.5 if not method else None, **settings)


def test_keywords_override_the_generation_config_which_overrides_the_models():
    model = tiny.build_model("gpt2")
    model.generation_config.update(do_sample=True, temperature=0.2, top_k=3, max_new_tokens=9)
    ids = tiny.build_batch(model, (5,))["input_ids"]
    assert_matches_transformers(model, ids)
    assert_matches_transformers(model, ids, GenerationConfig(do_sample=True, top_k=20, max_new_tokens=6))
    assert_matches_transformers(model, ids, GenerationConfig(do_sample=True, top_k=20), top_k=5, temperature=3.0)
    assert_matches_transformers(model, ids, GenerationConfig(num_beams=2), do_sample=False)


def test_dropout_in_training_mode_matches_transformers():
    model = tiny.build_model("gpt2").train()
    assert_matches_transformers(model, **tiny.build_batch(model), max_new_tokens=5, do_sample=True)


def test_autocast_matches_transformers():
    model = tiny.build_model("llama")
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches_transformers(
            model, **tiny.build_batch(model), max_new_tokens=4, return_dict_in_generate=True, output_logits=True
        )


@pytest.mark.parametrize("method", [{}, {"do_sample": True}, {"penalty_alpha": 0.6, "top_k": 3}])
def test_user_callbacks_run_once_per_token_on_tensors_that_are_not_overwritten(method):
    model, calls = tiny.get_cached_model("llama"), []

    def process_scores(ids, scores):
        scores[:, 4] += 1
        calls.append((ids, ids.clone(), scores, scores.clone()))
        return scores

    def should_stop(ids, scores, **_):
        calls.append((ids, ids.clone(), scores[-1], scores[-1].clone()))
        return torch.tensor([ids.shape[1] >= 11, ids.shape[1] >= 14, True], device=ids.device)

    callbacks = {
        "logits_processor": LogitsProcessorList([process_scores]),
        "stopping_criteria": StoppingCriteriaList([should_stop]),
    }
    flags = {"return_dict_in_generate": True, "output_scores": True}
    output = fastdecode.generate(model, **tiny.build_batch(model), max_new_tokens=40, **callbacks, **flags, **method)
    assert output.sequences.shape[1] == 14
    assert [ids.shape[1] for ids, *_ in calls] == [9, 10, 10, 11, 11, 12, 12, 13, 13, 14]
    assert all(ids.equal(ids_copy) and scores.equal(scores_copy) for ids, ids_copy, scores, scores_copy in calls)


@pytest.fixture(scope="module")
def gpt2_with_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left", pad_token="<|endoftext|>")
    model = tiny.build_model("gpt2", vocab_size=len(tokenizer))
    model.generation_config.update(eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    return model, tokenizer, tokenizer(["One two thr", "Four"], padding=True, return_tensors="pt")


def test_stop_strings_stop_each_row(gpt2_with_tokenizer):
    model, tokenizer, inputs = gpt2_with_tokenizer
    search = {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 8}
    unstopped = fastdecode.generate(model, **inputs, **search)[:, 3:]
    stop_strings = [tokenizer.decode(unstopped[0, :2]), tokenizer.decode(unstopped[1, 3:5])]
    stopped = fastdecode.generate(model, **inputs, **search, stop_strings=stop_strings, tokenizer=tokenizer)[:, 3:]
    assert stopped.tolist() == [unstopped[0, :2].tolist() + [tokenizer.pad_token_id] * 3, unstopped[1, :5].tolist()]
    greedy = tokenizer.decode(model.generate(**inputs, max_new_tokens=3)[0, -2:])
    config = GenerationConfig(stop_strings=[greedy], max_new_tokens=8)
    assert_matches_transformers(model, **inputs, generation_config=config, tokenizer=tokenizer)


class RecordingStreamer:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("settings", [{}, {"use_cache": False}])
def test_a_streamer_receives_the_same_calls_as_in_transformers(settings):
    model, actual, expected = tiny.get_cached_model("gpt2"), RecordingStreamer(), RecordingStreamer()
    fastdecode.generate(model, **tiny.build_batch(model), max_new_tokens=4, streamer=actual, **settings)
    model.generate(**tiny.build_batch(model), max_new_tokens=4, streamer=expected, **settings)
    assert actual.calls == expected.calls


@pytest.mark.parametrize("settings", [{"penalty_alpha": 0.6}, {"use_cache": False}, {"penalty_alpha": -1}])
def test_an_exception_propagates_and_ends_the_streamer(settings):
    model, streamer = tiny.get_cached_model("gpt2"), RecordingStreamer()

    def raise_error(ids, scores):
        raise ValueError("raised by the processor")

    with pytest.raises(ValueError, match=r"raised by the processor|penalty_alpha"):
        fastdecode.generate(
            model,
            **tiny.build_batch(model),
            max_new_tokens=4,
            streamer=streamer,
            logits_processor=[raise_error],
            **settings,
        )
    assert streamer.calls.count("end") == 1


IDS = torch.tensor([[4, 5, 6]])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"penalty_alpha": -0.1}, ValueError, r"penalty_alpha .* -0\.1"),
        ({"penalty_alpha": float("nan")}, ValueError, "penalty_alpha .* nan"),
        ({"penalty_alpha": "0.6"}, TypeError, r"penalty_alpha .* '0\.6'"),
        ({"penalty_alpha": 0.6, "top_k": -2}, ValueError, "top_k .* -2"),
        ({"penalty_alpha": 0.6, "top_k": 2.5}, TypeError, r"top_k .* 2\.5"),
        ({"penalty_alpha": 0.6, "top_k": 1025}, ValueError, "top_k .*1024.* 1025"),
        ({"penalty_alpha": 0.6, "num_return_sequences": 2}, ValueError, "num_return_sequences=2"),
        ({"penalty_alpha": 0.6, "synced_gpus": True}, ValueError, "synced_gpus=True"),
        ({"penalty_alpha": 0.6, "cache_implementation": "quantized"}, ValueError, "cache_implementation='quantized'"),
        ({"do_sample": True, "top_p": 95}, ValueError, r"top_p .* 95.* 0\.95"),
        ({"do_sample": True, "temperature": 0}, ValueError, "temperature .* 0"),
        ({"do_sample": True, "temperature": -1.0}, ValueError, "temperature .* -1"),
        ({"do_sample": True, "min_p": 2.0}, ValueError, "min_p .* 2"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens .* 0"),
        ({"top_kk": 3}, ValueError, "top_kk"),
        ({"input_ids": IDS[:, :0]}, ValueError, r"input_ids is empty.*\[1, 0\]"),
        ({"input_ids": IDS[0]}, ValueError, r"input_ids .*\[3\]"),
        ({"input_ids": IDS.float()}, TypeError, "input_ids .*float32"),
        ({"input_ids": IDS.tolist()}, TypeError, "input_ids .* list"),
        ({"input_ids": IDS.to("meta")}, ValueError, "input_ids .* meta"),
        ({"input_ids": IDS + 60000}, ValueError, "input_ids .* 60006"),
        ({"attention_mask": torch.ones(1, 2)}, ValueError, r"attention_mask .*\[1, 2\]"),
        ({"attention_mask": torch.zeros(1, 3)}, ValueError, "attention_mask .* row 0"),
    ],
)
def test_invalid_input_raises_an_error_that_names_it(gpt2_with_tokenizer, arguments, error, message):
    with pytest.raises(error, match=message):
        fastdecode.generate(gpt2_with_tokenizer[0], **{"input_ids": IDS, "max_new_tokens": 2} | arguments)


def test_a_module_that_cannot_generate_is_rejected():
    with pytest.raises(TypeError, match=r"got LSTM.*Recurrent"):
        fastdecode.generate(torch.nn.LSTM(2, 2), IDS)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("method", [{}, {"do_sample": True}, {"penalty_alpha": 0.6, "top_k": 3}])
def test_invalid_scores_raise_an_error_that_names_the_row(method, value):
    model = tiny.get_cached_model("gpt2")

    def corrupt_scores(ids, scores):
        scores[1, : None if value < 0 else 1] = value
        return scores

    with pytest.raises(ValueError, match=r"row 1 contain NaN or \+inf"):
        fastdecode.generate(
            model, **tiny.build_batch(model), max_new_tokens=3, logits_processor=[corrupt_scores], **method
        )
