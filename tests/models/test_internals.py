"""Fails when a private name of torch or transformers that fastdecode uses moves or changes its meaning."""

import pytest
import torch
from torch import nn
from transformers import DynamicCache, GenerationConfig

from fastdecode.models.compat import torch_internals, transformers_internals
from tests import tiny


def test_a_shallow_copy_shares_tensors_but_not_hooks_or_attributes():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Sequential(nn.ReLU()))
    assert set(torch_internals.iterate_modules(module)) == set(module.modules())
    assert [torch_internals.is_leaf(child) for child in module] == [True, False]
    clone = torch_internals.shallow_copy(module[0])
    assert clone.weight is module[0].weight
    clone.register_forward_hook(print, with_kwargs=True, always_call=True)
    clone.running_mean = torch.ones(2)
    assert (torch_internals.get_forward_hooks(clone), torch_internals.get_forward_hooks(module[0])) == (
        [print],
        [],
    )
    assert module[0].running_mean.tolist() == [0, 0]


def test_compiled_modules_are_recognised():
    module = nn.Linear(2, 2)
    assert torch_internals.unwrap_compiled(torch.compile(module, backend="eager")) is module
    assert torch_internals.unwrap_compiled(module) is module
    assert not torch_internals.is_compiled(module)
    module.compile(backend="eager")
    assert torch_internals.is_compiled(module)


@pytest.mark.skipif(not torch_internals.is_onednn_supported(torch.float32), reason="this torch has no oneDNN")
def test_onednn_multiplies_plain_and_packed_weights():
    x, weight, bias = torch.randn(2, 3, 20), torch.randn(7, 20), torch.randn(7)
    for form in (weight, weight.t().contiguous().t(), torch_internals.pack_onednn_weight(weight)):
        torch.testing.assert_close(torch_internals.onednn_linear(x, form, bias), x @ weight.t() + bias)


def test_the_cache_keyword_is_one_that_models_use():
    model, cache = tiny.build_model("llama"), DynamicCache()
    model(torch.tensor([[4, 5]]), **{transformers_internals.CACHE_KEYWORD: cache})
    assert cache.get_seq_length() == 2


def test_private_attributes_of_models_and_configs_keep_their_meaning():
    model = tiny.build_model("llama")
    assert transformers_internals.GENERATION_DEFAULTS["top_k"] == 50
    assert transformers_internals.has_standard_cache(model)
    assert not transformers_internals.has_standard_cache(tiny.build_model("rwkv"))
    assert not transformers_internals.has_custom_decoding(model)
    other = transformers_internals.copy_config_with_attention(model.config, "other")
    assert [transformers_internals.get_attention_implementation(config) for config in (other, model.config)] == [
        "other",
        "sdpa",
    ]

    def return_pad_token(model, input_ids, generation_config, **_):
        return transformers_internals.get_pad_token(generation_config)

    config = GenerationConfig(pad_token_id=7, max_new_tokens=1)
    assert model.generate(torch.tensor([[4]]), config, custom_generate=return_pad_token) == 7
