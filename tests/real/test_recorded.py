"""Real checkpoints, downloaded from the Hub."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastdecode
from tests.models.assertions import run_engine
from tests.models.hub_kernels import load_with_kernels
from tests.real import record


@pytest.mark.parametrize("name", record.CASES)
def test_contrastive_search_gives_the_tokens_of_transformers_4(name, device):
    model, inputs = record.load_case(name)
    inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
    expected = json.loads(record.RECORD_PATH.read_text(encoding="utf-8"))[name]
    assert fastdecode.generate(model.to(device), **inputs, **record.CONTRASTIVE).tolist() == expected
    assert fastdecode.Decoder(model).generate(**inputs, **record.CONTRASTIVE).tolist() == expected


@pytest.mark.parametrize("method", [{}, {"do_sample": True, "top_k": 0, "top_p": 0.95}, {"do_sample": True}])
def test_greedy_and_sampling_give_the_installed_transformers_tokens(method):
    model, inputs = record.load_case("openai-community/gpt2")
    torch.manual_seed(0)
    expected = model.generate(**inputs, max_new_tokens=12, **method)
    torch.manual_seed(0)
    assert fastdecode.generate(model, **inputs, max_new_tokens=12, **method).equal(expected)


def test_smollm2_with_hub_kernels_runs_on_the_tuned_layers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, prompt = load_with_kernels(name), AutoTokenizer.from_pretrained(name)(record.TEXTS[1]).input_ids
    input_ids, decoder, engine = torch.tensor([prompt]), fastdecode.Decoder(model), fastdecode.Engine(model)
    recorded = json.loads(record.RECORD_PATH.read_text(encoding="utf-8"))[name][1]
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
    for method in ({"penalty_alpha": 0.6, "top_k": 4}, {}, {"do_sample": True, "top_k": 0, "top_p": 0.9}):
        settings = method | lengths
        assert all(fastdecode.explain(target, **settings).tuned_layers for target in (model, decoder, engine))
        torch.manual_seed(0)
        expected = recorded[:-16] if "penalty_alpha" in method else model.generate(input_ids, **settings)[0].tolist()
        for generate in (functools.partial(fastdecode.generate, model), decoder.generate):
            torch.manual_seed(0)
            assert generate(input_ids, **settings)[0].tolist() == expected
        if "do_sample" not in method:  # the engine samples with per-request seeds
            assert run_engine(engine, prompt, **settings) == expected[-4:]


@pytest.fixture(scope="module")
def gpt2_large(device):
    if not os.environ.get("FASTDECODE_LARGE"):
        pytest.skip("set FASTDECODE_LARGE=1 to download gpt2-large")
    name = "openai-community/gpt2-large"
    return AutoModelForCausalLM.from_pretrained(name).to(device), AutoTokenizer.from_pretrained(name)


def test_gpt2_large_continues_as_published(gpt2_large):
    model, tokenizer = gpt2_large
    ids = tokenizer("DeepMind Company is", return_tensors="pt").input_ids.to(model.device)
    text = tokenizer.decode(fastdecode.generate(model, ids, penalty_alpha=0.6, top_k=4, max_new_tokens=32)[0])
    assert text.startswith(
        "DeepMind Company is a leader in artificial intelligence (AI). We have a long history of working with "
        "companies such as Google, Facebook, Amazon, and Microsoft"
    )


@pytest.mark.skipif("FASTDECODE_WEBTEXT" not in os.environ, reason="needs Su and Collier's published texts")
def test_gpt2_large_gives_the_papers_texts(gpt2_large):
    """FASTDECODE_WEBTEXT names a JSONL file with a `prefix` and its `contrastive` continuation on each line."""
    model, tokenizer = gpt2_large
    rows = map(json.loads, Path(os.environ["FASTDECODE_WEBTEXT"]).read_text(encoding="utf-8").splitlines())
    rows = [row for row in rows if len(tokenizer(row["prefix"]).input_ids) == 40][:24]
    inputs = tokenizer([row["prefix"] for row in rows], return_tensors="pt").to(model.device)
    tokens = fastdecode.generate(model, **inputs, penalty_alpha=0.6, top_k=5, max_new_tokens=48)[:, 40:]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def remove_whitespace(text):  # the published texts lost spaces before punctuation
        return "".join(text.split()).rstrip("\ufffd")

    matches = sum(
        remove_whitespace(row["contrastive"]).startswith(remove_whitespace(text))
        for row, text in zip(rows, texts, strict=True)
    )
    print(f"{matches} of {len(rows)} match")
    assert matches >= 23
