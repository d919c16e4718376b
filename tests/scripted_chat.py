"""Tiny chat models that are scripted to reason and call tools in Qwen's and Gemma's formats."""

import functools
import itertools
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from fastdecode.models.compat.response_templates import find_response_template

REASONING, PREAMBLE, ANSWER = "Two cities, two calls.", "Let me check.", "It is sunny in both."
CITIES = ["Zürich", "Oslo"]

_QWEN_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if messages[-1].role == 'tool' or enable_thinking is false %}<think>\n\n</think>\n\n"
    "{% elif enable_thinking %}<think>{% endif %}{% endif %}"
)
_GEMMA_TEMPLATE = (
    "{% if tools %}<|turn>system\n{{ tools | tojson }}<turn|>\n{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}<|tool_response>response:{{ m.name }}{{ m.content }}<tool_response|>"
    "{% else %}<|turn>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}<|tool_call>call:"
    "{{ call.function.name }}{{ call.function.arguments.city }}<tool_call|>{% endfor %}<turn|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n{% endif %}"
)


class Family(NamedTuple):
    model_type: str
    template: str
    special_tokens: list[str]  # the first is the EOS token
    added_tokens: list[str]
    scripts: list[str]  # tokens, separated by "¦". Each script starts with the last token of the prompt


FAMILIES = {
    "qwen": Family(
        "qwen3",
        _QWEN_TEMPLATE,
        ["<|im_end|>", "<|im_start|>"],
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
        [
            '\n¦<think>¦\nTwo cities,¦ two calls.\n¦</think>¦\n\nLet me¦ check.\n¦<tool_call>¦\n{"name": "get_¦'
            'weather", "arguments": {"city": "Zürich"}}\n¦</tool_call>¦ \n¦<tool_call>¦'
            '\n{"name": "get_weather", "arguments": ¦{"city": "Oslo"}}\n¦</tool_call>¦<|im_end|>',
            "\n\n¦It is sunny¦ in both.¦<|im_end|>",
        ],
    ),
    "gemma": Family(
        "gemma4",
        _GEMMA_TEMPLATE,
        [
            *("<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
            *("<|tool_response>", "<tool_response|>", '<|"|>'),
        ],
        ["thought\n"],  # a grammar forces this text in the tokenizer's own encoding
        [
            "\n¦<|channel>¦thought\n¦Two cities,¦ two calls.¦<channel|>¦Let me¦ check.¦<|tool_call>¦call:get_¦"
            'weather{city:¦<|"|>¦Zürich¦<|"|>¦ }¦<tool_call|>¦ \n¦<|tool_call>¦call:get_weather{city:¦<|"|>¦Oslo¦<|"|>¦'
            "  }¦<tool_call|>¦<turn|>",
            "<tool_response|>¦It is sunny¦ in both.¦<turn|>",
        ],
    ),
}


def _to_byte_level(text):
    return "".join(piece for piece, _ in _create_pre_tokenizer().pre_tokenize_str(text))


def _create_pre_tokenizer():
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


@functools.cache
def build_chat_tokenizer(family_name):
    """A token for each byte, for "\\n\\n" and for each piece of a script. Encoding never produces the last kind."""
    family = FAMILIES[family_name]
    markers = family.special_tokens + family.added_tokens
    pieces = [piece for script in family.scripts for piece in script.split("¦") if piece not in markers]
    symbols = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *map(_to_byte_level, ["\n\n", *pieces])])
    backend = Tokenizer(models.BPE(dict(zip(symbols, itertools.count())), [(_to_byte_level("\n"),) * 2]))
    backend.pre_tokenizer, backend.decoder = _create_pre_tokenizer(), decoders.ByteLevel()
    backend.add_special_tokens(family.special_tokens)
    backend.add_tokens(family.added_tokens)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=family.special_tokens[0], chat_template=family.template
    )
    if family.model_type != "qwen3":  # the model is a Qwen3, so its type would select the wrong format
        tokenizer.response_template = find_response_template(tokenizer, family.model_type)
    return tokenizer


def build_chat_model(family_name):
    """The logits depend on the last token only. Of its successors, the repetition penalty selects the first unused.

    Where a grammar bans all of them, the model closes its JSON as soon as it can.
    """
    family, tokenizer = FAMILIES[family_name], build_chat_tokenizer(family_name)
    size, markers, vocabulary = len(tokenizer), tokenizer.get_added_vocab(), tokenizer.get_vocab()
    logits = torch.zeros(size, size)  # [next token, last token]
    for rank, token in enumerate([tokenizer.eos_token, *'}]"']):
        logits[vocabulary[token]] = 10 - rank
    for script in family.scripts:
        tokens = [piece if piece in markers else _to_byte_level(piece) for piece in script.split("¦")]
        for index, (last, token) in enumerate(itertools.pairwise(tokens)):
            logits[vocabulary[token], vocabulary[last]] = 240 if token in markers else 200 - index
    sizes = {"hidden_size": size, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    config = AutoConfig.for_model("qwen3", vocab_size=size, num_attention_heads=1, num_key_value_heads=1, **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.get_input_embeddings().weight.copy_(torch.eye(size))
        model.model.norm.weight.fill_(size**-0.5)
        model.lm_head.weight.copy_(logits)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=4.0, eos_token_id=tokenizer.eos_token_id)
    return model
