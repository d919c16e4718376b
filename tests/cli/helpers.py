"""Runs `fastdecode generate --input` on files in a temporary directory."""

import json

from tests.tiny_text import build_ascii_tokenizer, run_cli

GREEDY = "--penalty-alpha", "0"


def parse_strict_json(line):
    def reject_constant(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(line, parse_constant=reject_constant)


def generate_expected_text(model, prompt, max_new_tokens=6, **settings):
    """The output of transformers' own `generate`."""
    tokenizer = build_ascii_tokenizer()
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, eos_token_id=tokenizer.eos_token_id, **settings)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


class BatchCommand:
    def __init__(self, checkpoint, directory):
        self.checkpoint = checkpoint
        self.input_path, self.output_path = directory / "in.jsonl", directory / "out.jsonl"

    def write_lines(self, lines):
        self.input_path.write_text("\n".join(lines), encoding="utf-8")

    def write_prompts(self, *prompts):
        self.write_lines(json.dumps({"prompt": prompt}) for prompt in prompts)

    def build_arguments(self, *flags):
        paths = ["--input", self.input_path, *(["--output", self.output_path] if self.output_path else [])]
        return ["generate", "--model", self.checkpoint, "--max-new-tokens", 6, *paths, *flags]

    def run(self, *flags):
        return run_cli(*self.build_arguments(*flags))

    def read_results(self):
        return [parse_strict_json(line) for line in self.output_path.read_bytes().splitlines()]

    def read_values(self, key):
        return [result["generation"][key] for result in self.read_results()]
