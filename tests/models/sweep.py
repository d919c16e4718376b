"""Checks one tiny architecture against searches without a cache. `benchmarks/model_sweep.py` runs all of them."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers.models.auto import modeling_auto

import fastdecode
from fastdecode import DecodingParams
from fastdecode.models import families
from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD
from tests import reference, tiny
from tests.engine.helpers import collect_tokens, run_transformers

STEP_COUNT = 5
CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 3, "max_new_tokens": STEP_COUNT}
# (model type, whether it is built as an encoder-decoder)
ARCHITECTURES = [
    *((name, False) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    *((name, True) for name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
]


class BuildError(Exception):
    """The architecture has no tiny model that runs on text alone."""


def check_architecture(name, seq2seq, is_thorough=True):
    """Returns the model. Raises if a result is wrong. `is_thorough` adds transformers' greedy search and `Engine`."""
    is_refused = families.get_contrastive_unsupported_reason(name) is not None
    try:
        model = tiny.build_model(name, seq2seq)
        inputs = tiny.build_batch(model, (9, 4))  # the short row outgrows the sliding window
        expected = None if is_refused else reference.run_batch_search(model, inputs, STEP_COUNT, k=3)
    except Exception as error:
        raise BuildError(f"{type(error).__name__}: {str(error).strip()[:80]}") from error
    is_shared = not model.config.is_encoder_decoder and fastdecode.explain(model, **inputs).path == "shared cache"
    if is_refused:
        with pytest.raises(ValueError, match=f"cannot be used with {type(model).__name__}"):
            fastdecode.generate(model, **inputs, **CONTRASTIVE)
    else:
        _check_contrastive_search(lambda **arguments: fastdecode.generate(model, **arguments), inputs, *expected)
        if is_shared or name in families.SHARED_CROSS_ATTENTION_TYPES:
            _check_contrastive_search(fastdecode.Decoder(model).generate, inputs, *expected)
    if is_shared:
        _check_returned_cache(model, inputs)
    if is_shared and is_thorough:
        _check_greedy_search_and_engine(model, inputs, None if is_refused else expected[0].tolist())
    return model


def _check_contrastive_search(generate, inputs, expected_tokens, expected_logits):
    logits = []
    sequences = generate(**inputs, **CONTRASTIVE, logits_processor=[lambda _, x: logits.append(x.clone()) or x])
    assert sequences[:, -STEP_COUNT:].equal(expected_tokens)
    tolerance = 1e-3 * expected_logits[expected_logits > -1e4].abs().max().item()
    torch.testing.assert_close(torch.stack(logits, 1), expected_logits, atol=tolerance, rtol=0)


def _check_returned_cache(model, inputs):
    output = fastdecode.generate(model, **inputs, max_new_tokens=3, return_dict_in_generate=True, speculate=False)
    mask = F.pad(inputs["attention_mask"], (0, 3), value=1)
    turn = {"input_ids": output.sequences, "attention_mask": mask, "max_new_tokens": 3}
    keyword = "cache_params" if "cache_params" in inspect.signature(model.forward).parameters else CACHE_KEYWORD
    assert model.generate(**turn, **{keyword: output[-1]}).equal(model.generate(**turn))


def _check_greedy_search_and_engine(model, inputs, contrastive_tokens):
    greedy = model.generate(**inputs, max_new_tokens=8)
    assert fastdecode.generate(model, **inputs, max_new_tokens=8, speculate=4).equal(greedy)
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(*inputs.values(), strict=True)]
    requests = [(prompt, DecodingParams(max_new_tokens=8)) for prompt in prompts]
    requests += [(prompt, DecodingParams(**CONTRASTIVE)) for prompt in prompts if contrastive_tokens]
    outputs = collect_tokens(fastdecode.Engine(model, prefill_chunk=6, speculate=4), requests)
    expected = [greedy[0, -8:].tolist(), run_transformers(model, prompts[1], max_new_tokens=8)]  # without padding
    assert outputs == expected + (contrastive_tokens or [])
