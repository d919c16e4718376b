"""PEFT adapters that depend on the batch row: `adapter_names` and activated LoRA."""

import copy

import peft
import pytest
import torch

import fastdecode
from tests import reference, tiny

CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 6}
ADAPTER_NAMES = ["second", "__base__", "default"]
INVOCATION = [7, 8]
# The invocation starts at a different position in each of the first two prompts, and is absent from the third.
INPUT_IDS = torch.tensor([[5, 7, 8, 9, 10, 11], [0, 0, 12, 13, 7, 8], [0, 14, 15, 16, 17, 18]])
INPUTS = {"input_ids": INPUT_IDS, "attention_mask": (INPUT_IDS > 0).long()}


def build_peft_model(family="llama", **options):
    torch.manual_seed(0)
    seq2seq = family == "t5"
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM", init_lora_weights=False, **options)
    model = peft.get_peft_model(tiny.build_model(family, seq2seq), config)
    model.add_adapter("second", config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.2)
    return model.eval()


def bind_entry_point(model, entry_point):
    if entry_point == "generate":
        return lambda **arguments: fastdecode.generate(model, **arguments)
    return (fastdecode.Decoder(model) if entry_point == "decoder" else fastdecode.patch(model)).generate


parametrize_entry_points = pytest.mark.parametrize("entry_point", ["generate", "decoder", "patch"])


@parametrize_entry_points
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_contrastive_search_applies_each_rows_adapter(family, entry_point):
    model, expected = build_peft_model(family), []
    inputs = tiny.build_batch(model)
    for row, name in enumerate(ADAPTER_NAMES):
        clone = copy.deepcopy(model)
        merged = clone.unload() if name == "__base__" else clone.merge_and_unload(adapter_names=[name])
        expected.append(reference.run_batch_search(merged, inputs, 6)[0][row].tolist())
    actual = bind_entry_point(model, entry_point)(**inputs, **CONTRASTIVE, adapter_names=ADAPTER_NAMES)
    assert actual[:, -6:].tolist() == expected


@parametrize_entry_points
@pytest.mark.parametrize("method", [{}, {"num_beams": 3}], ids=["greedy", "beam"])
def test_adapter_names_match_peft(method, entry_point):
    model, arguments = build_peft_model(), {**INPUTS, **method, "adapter_names": ADAPTER_NAMES, "max_new_tokens": 6}
    expected = model.generate(**arguments)
    assert bind_entry_point(model, entry_point)(**arguments).equal(expected)


@parametrize_entry_points
@pytest.mark.parametrize("method", [{}, CONTRASTIVE], ids=["greedy", "contrastive"])
def test_activated_lora_starts_at_each_rows_invocation(method, entry_point):
    model, expected = build_peft_model(alora_invocation_tokens=INVOCATION), []
    for row, invocation_start in zip(INPUT_IDS, (1, 2, None), strict=True):

        def forward(sequences, start=invocation_start):
            offsets = [None if start is None else sequences.shape[1] - start] * len(sequences)
            outputs = model(sequences, alora_offsets=offsets, output_hidden_states=True, use_cache=False)
            return outputs.logits, outputs.hidden_states[-1]

        expected.append(reference.run_search(forward, row[row > 0], 6, k=method.get("top_k", 1))[0].tolist())
    actual = bind_entry_point(model, entry_point)(**INPUTS, **method | {"max_new_tokens": 6})
    assert actual[:, 6:].tolist() == expected


def test_a_layer_without_a_batch_dimension_raises_pefts_error():
    model = build_peft_model("opt", target_modules=["fc1"])
    with pytest.raises(ValueError, match="Length of `adapter_names`"):
        fastdecode.generate(model, **INPUTS, **CONTRASTIVE, adapter_names=ADAPTER_NAMES)


def test_the_engine_rejects_activated_lora():
    with pytest.raises(ValueError, match="activated LoRA"):
        fastdecode.Engine(build_peft_model(alora_invocation_tokens=INVOCATION))


def test_contrastive_search_rejects_row_adapters_on_a_model_with_hooks():
    model = build_peft_model()
    model.get_base_model().model.norm.register_forward_hook(lambda module, args, output: output)
    with pytest.raises(ValueError, match=r"adapter_names .* has a hook"):
        fastdecode.generate(model, **INPUTS, **CONTRASTIVE, adapter_names=ADAPTER_NAMES)
