"""Loads a model and its tokenizer from a Hub id or a directory, for `LLM` and the command line."""

from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)
from transformers.utils import cached_file, find_adapter_config_file


def resolve_device(name: str | torch.device) -> torch.device:
    default = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = default if name == "auto" else torch.device(name)
    except RuntimeError:
        raise ValueError(f"device must be auto or a torch device such as cpu or cuda:0, got {name!r}.") from None
    if device.type == "cpu" or (device.type == default.type and (device.index or 0) < torch.accelerator.device_count()):
        return device
    raise ValueError(f"device is {name!r}, but this machine has no such device. Use {default.type}.")


def load_pretrained(
    name: str, device: str | torch.device = "auto", dtype: str | torch.dtype = "auto", tokenizer: Any = None
) -> tuple[Any, Any]:
    """Returns the model, and `tokenizer` or else the model's own. On a CPU, a `dtype` of "auto" is float32.

    A PEFT adapter is applied to its base model. A multimodal model is reduced to its text decoder where possible.
    """
    torch_device = resolve_device(device)
    if dtype == "auto" and torch_device.type == "cpu":
        dtype = "float32"
    try:
        load = _load_adapter if find_adapter_config_file(name) else _load_checkpoint
        model, tokenizer = load(name, dtype, tokenizer)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(f"Cannot load the model {name!r} as a Hub id or a directory: {cause}") from None
    model = model.to(torch_device)
    if isinstance(model, transformers.PreTrainedModel) and _is_multimodal(model.config):
        model = _extract_text_decoder(model)
    return model, tokenizer


def is_text_checkpoint(name: str) -> bool:
    """Whether `name` is neither an adapter nor multimodal, so that other libraries load it as we do."""
    return not find_adapter_config_file(name) and not _is_multimodal(AutoConfig.from_pretrained(name))


def _is_multimodal(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def _load_checkpoint(name: str, dtype: str | torch.dtype, tokenizer: Any) -> tuple[Any, Any]:
    config = AutoConfig.from_pretrained(name)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if _is_multimodal(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        auto_class = AutoModelForImageTextToText
    model = auto_class.from_pretrained(name, dtype=dtype)
    return model, AutoTokenizer.from_pretrained(name) if tokenizer is None else tokenizer


def _load_adapter(name: str, dtype: str | torch.dtype, tokenizer: Any) -> tuple[Any, Any]:
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"{error}. Install it with: pip install peft") from error
    config = peft.PeftConfig.from_pretrained(name)
    if not (base_name := config.base_model_name_or_path):
        raise ValueError("its adapter_config.json has no base_model_name_or_path. Set it to the base model.")
    try:
        base_model, own_tokenizer = _load_checkpoint(base_name, dtype, tokenizer)
    except (OSError, ValueError) as error:
        raise ValueError(f"the adapter's base model {base_name!r} failed to load: {error}") from None
    if cached_file(name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False):
        own_tokenizer = AutoTokenizer.from_pretrained(name)
        if len(own_tokenizer) > base_model.get_input_embeddings().num_embeddings:  # fine-tuning added tokens
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # rows that the adapter does not store must be the same in every run
                base_model.resize_token_embeddings(len(own_tokenizer))
    tokenizer = own_tokenizer if tokenizer is None else tokenizer
    model = peft.PeftModel.from_pretrained(base_model, name, torch_device="cpu").eval()  # its default is GPU 0
    if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
        return model, tokenizer  # the PEFT wrapper preprocesses the inputs
    # Merging into 16-bit weights would round away part of the update.
    return model.merge_and_unload() if base_model.dtype == torch.float32 else model.get_base_model(), tokenizer


@torch.no_grad()
def _extract_text_decoder(model: Any) -> Any:
    """A causal LM that shares the text modules of `model`, or `model` itself if none computes the same logits."""
    text_config = model.config.get_text_config(decoder=True)
    if text_config is model.config or type(text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return model
    with torch.device("meta"):
        causal_lm = MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)](text_config)
    decoder = model.get_decoder()
    for name, child in list(causal_lm.named_children()):  # `set_decoder` has no effect on most causal LMs
        if type(child) is type(decoder):
            setattr(causal_lm, name, decoder)
    causal_lm.set_output_embeddings(model.get_output_embeddings())
    causal_lm.generation_config = model.generation_config
    if any(parameter.is_meta for parameter in causal_lm.parameters()):
        return model
    # A wrapper may use its own attention mask, position offset or logit scale.
    input_ids = torch.arange(8, 16, device=model.device)[None]
    expected, actual = (module(input_ids=input_ids, use_cache=False).logits for module in (model, causal_lm.eval()))
    return causal_lm if torch.allclose(actual.float(), expected.float(), rtol=1e-4, atol=1e-4) else model
