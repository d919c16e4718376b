"""Interleaved runs of fastdecode's interfaces and of baseline implementations on one model."""

import dataclasses
import functools
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import transformers

import fastdecode
from fastdecode.bench.cases import BenchmarkCase, build_prompts, tokenize_corpus
from fastdecode.bench.measurement import Measurement, TokenCallback, add_token_callback, measure_call, measure_generate
from fastdecode.bench.model_source import ModelSource
from fastdecode.bench.worker import Implementation, SubprocessImplementation
from fastdecode.dropin.generate import run_generate
from fastdecode.dropin.speculation import SpeculationState
from fastdecode.models.families import get_context_limit

REFERENCE = "transformers 4.55.4"
# The others do not speculate: the outputs ignore EOS and often loop, which drafts would count as a gain.
SPECULATIVE = "generate, speculative"
SUBPROCESS_BASELINES = (REFERENCE, "ctranslate2")  # these load the checkpoint themselves
_WHOLE_PROCESS = ("command line", "script")
_COMPILED = ("Decoder, compiled", "transformers, compiled")

# The baseline of `fastdecode generate`: the shortest equivalent transformers program.
_BASELINE_SCRIPT = """import sys, json, torch, transformers as t
name, dtype, prompt, settings = json.loads(sys.argv[1])
tokenizer = t.AutoTokenizer.from_pretrained(name)
model = t.AutoModelForCausalLM.from_pretrained(name, torch_dtype=dtype)
model.generate(**tokenizer(prompt, return_tensors="pt"), streamer=t.TextStreamer(tokenizer), **settings)"""


def find_reference_python() -> str | None:
    """The interpreter that has transformers 4.55.4, as created by benchmarks/make_reference.py."""
    default = Path(".venv-reference", "Scripts/python.exe" if os.name == "nt" else "bin/python")
    return os.environ.get("FASTDECODE_REFERENCE_PYTHON") or (str(default) if default.exists() else None)


class BenchmarkRunner:
    """Creates each implementation on first use. As a context manager, it terminates the worker processes on exit."""

    def __init__(self, source: ModelSource, model: Any = None, tokenizer: Any = None) -> None:
        self.source, self.model = source, source.load_model() if model is None else model
        if source.config is None:
            self.tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(source.name, padding_side="left")
            self.corpus = tokenize_corpus(self.tokenizer)
        else:
            generator = torch.Generator().manual_seed(0)
            vocab_size = self.model.config.get_text_config(decoder=True).vocab_size
            self.corpus = torch.randint(3, vocab_size, (50000,), generator=generator).tolist()
        self.implementations: dict[str, Implementation] = {}
        self._speculation = SpeculationState()  # of the latest speculative call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for implementation in self.implementations.values():
            if isinstance(implementation, SubprocessImplementation):
                implementation.close()
        self.implementations.clear()

    def check_context_length(self, case: BenchmarkCase) -> None:
        config = self.model.config
        length = (1 if config.is_encoder_decoder else case.prompt_length) + case.output_length
        if (limit := get_context_limit(config)) is not None and length > limit:
            raise ValueError(f"The prompt and the output total {length} tokens, above the model's context of {limit}.")

    def find_baselines(self, case: BenchmarkCase) -> list[str]:
        """The installed baselines that support `case`. The first is the reference for the output tokens."""
        if case.is_contrastive:
            return [REFERENCE] if find_reference_python() else []
        is_convertible = self.source.config is None and self.model.config.model_type in ("gpt2", "llama")
        if is_convertible and self.source.dtype == "float32" and importlib.util.find_spec("ctranslate2"):
            return ["transformers", "ctranslate2"]
        return ["transformers"]

    def get_implementation(self, name: str) -> Implementation:
        if name not in self.implementations:
            self.implementations[name] = self._create_implementation(name)
        return self.implementations[name]

    def run_case(
        self, case: BenchmarkCase, names: list[str], round_count: int, on_run: Callable[[], Any] = lambda: None
    ) -> list[dict[str, Any]]:
        """One result row per implementation, from its fastest round. Tokens are compared with those of `names[0]`."""
        prompts = build_prompts(self.corpus, case)
        short_case = dataclasses.replace(case, prompt_length=min(case.prompt_length, 8), output_length=2)
        for name in names:
            if name not in _WHOLE_PROCESS:
                # Compilation and graph capture depend on the shapes, and a short call measures no pass costs.
                needs_full_case = name in (*_COMPILED, SPECULATIVE) or self.model.device.type != "cpu"
                warmup_case = case if needs_full_case else short_case
                self.get_implementation(name)(build_prompts(self.corpus, warmup_case), warmup_case.settings)
        measurements: dict[str, list[Measurement]] = {name: [] for name in names}
        for _ in range(round_count):
            for name in names:
                measurements[name].append(self.get_implementation(name)(prompts, case.settings))
                on_run()
        labels: dict[str, Any] = {"model": self.source.name, "dtype": self.source.dtype, "method": case.method}
        labels |= {"batch": case.batch_size, "prompt": case.prompt_length, "new": case.output_length}
        reference, tokens_per_pass = measurements[names[0]][0], round(self._speculation.stats.tokens_per_pass, 2)
        return [
            labels
            | {"contender": name, "tokens_per_pass": tokens_per_pass if name == SPECULATIVE else 1.0}
            | _summarize_rounds(measurements[name], reference, case.output_length)
            for name in names
        ]

    def _create_implementation(self, name: str) -> Implementation:
        model = self.model
        if name in SUBPROCESS_BASELINES:
            python = (find_reference_python() if name == REFERENCE else None) or sys.executable
            return SubprocessImplementation(python, name, self.source)
        if name.endswith("pipeline"):
            return functools.partial(self._measure_pipeline, name == "pipeline")
        if name in _WHOLE_PROCESS:
            return functools.partial(self._measure_process, name)
        factories = {
            "generate": lambda: functools.partial(fastdecode.generate, model, speculate=False),
            SPECULATIVE: lambda: self._generate_with_drafts,
            "Decoder": lambda: fastdecode.Decoder(model, speculate=False).generate,
            "Decoder, compiled": lambda: fastdecode.Decoder(model, compile=True, speculate=False).generate,
            "transformers": lambda: model.generate,
            "transformers, compiled": lambda: functools.partial(model.generate, cache_implementation="static"),
        }
        return functools.partial(measure_generate, factories[name](), model.device)

    def _generate_with_drafts(self, *args: Any, **kwargs: Any) -> Any:
        self._speculation = SpeculationState()
        return run_generate(self.model, args, kwargs, speculation=self._speculation)

    def _measure_pipeline(self, is_patched: bool, prompts: list[list[int]], settings: dict[str, Any]) -> Measurement:
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        pipe = transformers.pipeline("text-generation", self.model, tokenizer=self.tokenizer, device=self.model.device)
        texts, settings = self.tokenizer.batch_decode(prompts), settings | ({"speculate": False} if is_patched else {})

        def run_pipeline(on_token: TokenCallback) -> list[list[int]]:
            outputs = pipe(texts, batch_size=len(texts), return_tensors=True, **add_token_callback(settings, on_token))
            return [output[0]["generated_token_ids"][-settings["max_new_tokens"] :] for output in outputs]

        try:
            if is_patched:
                fastdecode.patch(self.model)
            return measure_call(run_pipeline, self.model.device)
        finally:
            fastdecode.unpatch(self.model)

    def _measure_process(self, name: str, prompts: list[list[int]], settings: dict[str, Any]) -> Measurement:
        """Includes startup. The bytes of stdout are compared instead of token ids, and EOS is not suppressed."""
        source, prompt = self.source, self.tokenizer.decode(prompts[0])
        settings = {key: value for key, value in settings.items() if key not in ("min_new_tokens", "num_beams")}
        if name == "script":
            python = find_reference_python() if "penalty_alpha" in settings else sys.executable
            command = [str(python), "-c", _BASELINE_SCRIPT, json.dumps([source.name, source.dtype, prompt, settings])]
        else:
            options = {"model": source.name, "dtype": source.dtype, "device": source.device, "penalty_alpha": 0}
            options |= settings
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if key != "do_sample"]
            command = [sys.executable, "-m", "fastdecode", "generate", "--no-speculate", *flags, "--", prompt]

        def run_process(_: TokenCallback) -> list[list[int]]:
            return [list(b"".join(subprocess.run(command, capture_output=True, check=True).stdout.split()))]

        return measure_call(run_process, self.model.device)._replace(peak_bytes=None)


def _summarize_rounds(rounds: list[Measurement], reference: Measurement, output_length: int) -> dict[str, Any]:
    fastest = min(rounds, key=lambda measurement: measurement.seconds)
    peaks = [measurement.peak_bytes for measurement in rounds if measurement.peak_bytes is not None]
    first_token_ms = later_token_ms = None
    if fastest.first_token_seconds is not None:
        first_token_ms = round(1e3 * fastest.first_token_seconds, 2)
        if output_length > 1:
            later_token_ms = round(1e3 * (fastest.seconds - fastest.first_token_seconds) / (output_length - 1), 3)
    row_pairs = zip(fastest.output_ids, reference.output_ids, strict=True)
    return {
        "ms_per_token": round(1e3 * fastest.seconds / output_length, 3),  # prefill included
        "rounds_ms_per_token": [round(1e3 * measurement.seconds / output_length, 3) for measurement in rounds],
        "first_token_ms": first_token_ms,
        "later_token_ms": later_token_ms,
        "peak_mb": round(min(peaks) / 2**20, 1) if peaks else None,
        "same_rows": sum(actual == expected for actual, expected in row_pairs),
    }
