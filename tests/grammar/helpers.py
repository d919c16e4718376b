"""A tiny text model, random JSON Schemas, and a masked decoder that uses neither fastdecode nor llguidance."""

import functools
import math

import regex
import torch

from tests import tiny
from tests.serving.fixtures import EOS, build_tokenizer

SURPLUS_COUNT = 45  # logits beyond the tokenizer's tokens
PATTERN = "[a-z ]{3,9}[.!][0-9]{0,3}"
SCHEMA = {
    "type": "object",
    "properties": {"the quick fox": {"type": "boolean"}, "größe": {"enum": ["lazy dog", "名前"]}},
    "required": ["the quick fox", "größe"],
    "additionalProperties": False,
}
_TEXTS = ["a", "the dog", "größe", "名前", 'q"\\', "<|end|>", "e\u0301", "", "\n"]


@functools.cache
def build_model(architecture="llama"):
    model = tiny.build_model(architecture, vocab_size=len(build_tokenizer()) + SURPLUS_COUNT).to(tiny.DEVICE)
    model.generation_config.update(eos_token_id=EOS, pad_token_id=EOS)
    return model


def encode_text(text):
    return build_tokenizer()(text)["input_ids"]


def decode_output(token_ids):
    """The text before the EOS token, which must be the last."""
    assert token_ids.index(EOS) == len(token_ids) - 1
    return build_tokenizer().decode(token_ids[:-1])


@torch.no_grad()
def decode_with_regex(model, prompt_ids, pattern, max_new_tokens):
    """Greedy search with no cache, for an ASCII `pattern` that forces no text."""
    tokenizer, output = build_tokenizer(), []
    while len(output) < max_new_tokens and EOS not in output:
        logits, text = (
            model(torch.tensor([prompt_ids + output], device=model.device)).logits[0, -1],
            tokenizer.decode(output),
        )
        for token_id in logits.argsort(descending=True).tolist():
            if token_id == EOS:
                if regex.fullmatch(pattern, text):
                    break
            elif token_id < len(tokenizer) and regex.fullmatch(
                pattern, text + tokenizer.decode(token_id), partial=True
            ):
                break
        output.append(token_id)
    return output


def generate_schema(rng, depth=2):
    """A satisfiable schema. Its `$ref`s need `add_definitions`."""

    def generate_child():
        return generate_schema(rng, depth - 1)

    def generate_object():
        names = rng.sample(_TEXTS, rng.randint(0, 3))
        return {
            "type": "object",
            "properties": {name: generate_child() for name in names},
            "required": [name for name in names if rng.random() < 0.7],
            "additionalProperties": rng.choice([False, False, {"type": "boolean"}]),
        }

    low = rng.randint(-200, 200)
    leaves = [
        lambda: {"type": rng.choice(["boolean", "null", "integer", "number", "string", ["integer", "null"]])},
        lambda: {"type": "integer", "minimum": low, "exclusiveMaximum": low + 20, "multipleOf": rng.randint(1, 7)},
        lambda: {"type": "number", "exclusiveMinimum": low / 8, "maximum": low / 8 + rng.choice([0.5, 100])},
        lambda: {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 5)},
        lambda: {"type": "string", "pattern": rng.choice([r"^[a-f]{2}-\d$", "^[äö]+$", "^(x|名前)$", "dog$"])},
        lambda: {"type": "string", "format": rng.choice(["date", "ipv4"])},
        lambda: {"enum": rng.sample([*_TEXTS, 1.5, None, [1], {"é": True}], 3)},
        lambda: {"const": rng.choice(_TEXTS)},
        lambda: {"$ref": "#/$defs/node"},
    ]
    branches = [
        generate_object,
        generate_object,
        lambda: {"type": "array", "items": generate_child(), "minItems": rng.randint(0, 2), "maxItems": 3},
        lambda: {"type": "array", "prefixItems": [generate_child(), generate_child()], "items": False},
        lambda: {"anyOf": [generate_child(), generate_child()]},
        lambda: {"oneOf": [generate_object(), {"type": "null"}]},
        lambda: {"allOf": [generate_object(), {"type": ["object", "string"]}]},
    ]
    return rng.choice(branches if rng.random() < math.tanh(depth) else leaves)()


def add_definitions(schema):
    node = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1}]}
    return schema | {"$defs": {"node": node}}
