"""PEFT adapters and multimodal checkpoints as `--model`."""

import json

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from fastdecode.cli.loading import load_model
from tests import tiny
from tests.cli.helpers import GREEDY, generate_expected_text
from tests.tiny_text import run_cli, save_checkpoint

TEXT_CONFIG = {"vocab_size": tiny.VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT_CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_adapter(checkpoint, directory, config, dtype="float32"):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype), config).eval()
    adapted.save_pretrained(directory)
    return adapted


def save_multimodal_model(directory, model_type, text_config, vision_config=VISION_CONFIG):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TEXT_CONFIG | text_config, vision_config=dict(vision_config)
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    save_checkpoint(directory, model)
    return model


def run_greedy(directory, *flags):
    run = run_cli("generate", "Hello", "--model", directory, "--max-new-tokens", 6, *GREEDY, *flags)
    assert run.code == 0, run.err
    return run.out.removeprefix("Hello").removesuffix("\n")


def check_every_command(directory, expected, batch):
    assert run_greedy(directory) == expected
    flags = "--max-new-tokens", 6, "--json"
    comparison = run_cli("compare", "Hello", "--model", directory, "--methods", "greedy,contrastive", *flags)
    assert json.loads(comparison.out)["methods"][0]["texts"] == [expected]
    benchmark = run_cli("bench", directory, "--method", "greedy", "--rounds", 1, *flags)
    assert [row["same_rows"] for row in json.loads(benchmark.out)["rows"]] == [1, 1, 1, 1]
    batch.checkpoint = directory
    batch.write_prompts("Hello")
    batch.run(*GREEDY)
    assert batch.read_values("text") == [expected]


def test_a_lora_directory_runs_as_in_peft(model, checkpoint, batch, tmp_path):
    adapted = save_adapter(checkpoint, tmp_path / "lora", peft.LoraConfig(lora_alpha=64, init_lora_weights=False))
    expected = generate_expected_text(adapted, "Hello")
    assert expected != generate_expected_text(model, "Hello")
    check_every_command(tmp_path / "lora", expected, batch)


def test_lora_is_not_merged_into_16_bit_weights(checkpoint, batch, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False)
    adapted = save_adapter(checkpoint, tmp_path / "lora", config, "bfloat16")
    input_ids = torch.tensor([[5, 6, 7]])
    assert load_model(str(tmp_path / "lora"), "cpu", "bfloat16")[0](input_ids).logits.equal(adapted(input_ids).logits)
    batch.checkpoint = tmp_path / "lora"
    batch.write_prompts("Hello")
    assert batch.run("--dtype", "bfloat16").code == 0


def test_a_prompt_tuning_directory_runs_as_in_peft(checkpoint, tmp_path):
    adapted = save_adapter(checkpoint, tmp_path, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert run_greedy(tmp_path) == generate_expected_text(adapted, "Hello")


def test_a_missing_base_model_is_reported(checkpoint, tmp_path):
    save_adapter(checkpoint, tmp_path, peft.LoraConfig())
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "./no/such/base"}))
    assert "base model './no/such/base'" in run_cli("generate", "Hello", "--model", tmp_path).err


@pytest.mark.parametrize(
    ("model_type", "text_type"), [("mistral3", "mistral"), ("llava", "llama"), ("gemma3", "gemma3_text")]
)
def test_a_multimodal_checkpoint_runs_its_text_decoder(model_type, text_type, batch, tmp_path):
    model = save_multimodal_model(tmp_path / "model", model_type, {"model_type": text_type})
    check_every_command(tmp_path / "model", generate_expected_text(model, "Hello"), batch)


def test_a_multimodal_checkpoint_without_a_causal_lm_class_runs_whole(batch, tmp_path):
    text_config = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    vision_config = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    model = save_multimodal_model(tmp_path / "model", "qwen3_vl", text_config, vision_config)
    check_every_command(tmp_path / "model", generate_expected_text(model, "Hello"), batch)
