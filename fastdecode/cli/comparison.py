"""Runs prompts through several decoding methods and measures the outputs. Imports torch."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

import fastdecode
from fastdecode import metrics
from fastdecode.cli.anisotropy import resolve_hidden_stats
from fastdecode.cli.methods import Settings, is_contrastive
from fastdecode.cli.streaming import get_special_token_settings
from fastdecode.config import check_contrastive_parameters
from fastdecode.models.families import get_context_limit
from fastdecode.tokenization.prompt_encoder import PromptEncoder
from fastdecode.tokenization.text_stream import TextStream

_WARMUP_TOKEN_COUNT = 2


class NamedModel(NamedTuple):
    name: str
    model: Any
    tokenizer: Any


class Completion(NamedTuple):
    token_ids: list[int]  # includes the EOS
    text: str


@dataclass
class MethodResult:
    label: str
    settings: Settings
    completions: list[Completion]
    metrics: dict[str, float]


@dataclass
class Comparison:
    model: str
    judge: str
    prompts: list[str]
    results: list[MethodResult]

    def to_dict(self) -> dict[str, Any]:
        methods = [
            {
                "method": result.label,
                "settings": {name: value for name, value in result.settings.items() if name != "hidden_stats"},
                "standardized": "hidden_stats" in result.settings,
                **{name: value if math.isfinite(value) else None for name, value in result.metrics.items()},
                "tokens": [len(completion.token_ids) for completion in result.completions],
                "texts": [completion.text for completion in result.completions],
            }
            for result in self.results
        ]
        return {"model": self.model, "judge": self.judge, "prompts": self.prompts, "methods": methods}


def complete_batch(
    generate: Callable[..., Tensor],
    generator: NamedModel,
    prompts: Sequence[list[int]],
    settings: Settings,
    chat: bool = False,
) -> list[Completion]:
    """`generate` is bound to the model of `generator`."""
    _, model, tokenizer = generator
    inputs = tokenizer.pad({"input_ids": list(prompts)}, return_tensors="pt").to(model.device)
    special_tokens = get_special_token_settings(model, tokenizer)
    sequences = generate(**inputs, **special_tokens, **settings)
    is_encoder_decoder, eos_token_ids = model.config.is_encoder_decoder, special_tokens["eos_token_id"] or []
    output_start = 1 if is_encoder_decoder else inputs["input_ids"].shape[1]
    completions = []
    for prompt_ids, row in zip(prompts, sequences[:, output_start:].tolist(), strict=True):
        token_ids = row[: next((index + 1 for index, token_id in enumerate(row) if token_id in eos_token_ids), None)]
        stream = TextStream(tokenizer, [] if chat or is_encoder_decoder else prompt_ids)
        completions.append(Completion(token_ids, stream.decode_tokens(token_ids) + stream.flush_text()))
    return completions


def compute_quality(judge: NamedModel, prefixes: Sequence[str | list[int]], texts: list[str]) -> dict[str, float]:
    return {f"rep_{n}": metrics.rep_n(texts, n) for n in (2, 3, 4)} | {
        "diversity": metrics.diversity(texts),
        "coherence": metrics.coherence(judge.model, judge.tokenizer, prefixes, texts),
    }


class ComparisonRunner:
    """`prompts` are (location, text) pairs. The constructor validates all of them, and errors name the location."""

    def __init__(
        self,
        generator: NamedModel,
        judge: NamedModel,
        prompts: list[tuple[str, str]],
        chat: bool,
        max_new_tokens: int,
        batch_size: int,
        seed: int,
    ) -> None:
        self.generator, self.judge, self.chat = generator, judge, chat
        self.max_new_tokens, self.seed = max_new_tokens, seed
        self.encoder, judge_encoder = PromptEncoder(generator.tokenizer), PromptEncoder(judge.tokenizer)
        self.prompts = [text for _, text in prompts]
        self.prompt_ids = [self._encode_prompt(location, text) for location, text in prompts]
        self.batches = [self.prompt_ids[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
        self.prefixes = [judge_encoder.encode_user_prompt(text, chat) if chat else text for text in self.prompts]
        self.generate = functools.partial(fastdecode.generate, generator.model)
        if generator.model.device.type == "cpu":  # a GPU may lack the memory for a second, packed copy of the weights
            self.generate = functools.partial(fastdecode.Decoder(generator.model).generate)

    def _encode_prompt(self, location: str, text: str) -> list[int]:
        config = self.generator.model.config
        limit = get_context_limit(config)
        try:
            token_ids = self.encoder.encode_user_prompt(text, self.chat, limit)
        except ValueError as error:
            raise ValueError(error if location == "The prompt" else f"{location}: {error}") from None
        length = len(token_ids) + self.max_new_tokens
        if config.is_encoder_decoder:
            length = max(len(token_ids), self.max_new_tokens + 1)
        if limit is not None and length > limit:
            raise ValueError(
                f"{location} has {len(token_ids)} tokens, which with --max-new-tokens {self.max_new_tokens} exceeds "
                f"the model's context of {limit}. Reduce one of them."
            )
        return token_ids

    def run_methods(self, settings_by_label: dict[str, Settings], standardize: bool) -> Comparison:
        """With `standardize`, each contrastive search runs twice: without and with `hidden_stats`."""
        _, model, tokenizer = self.generator
        for settings in settings_by_label.values():
            check_contrastive_parameters(settings["penalty_alpha"], settings.get("top_k"), len(tokenizer))
        contrastive = {label: settings for label, settings in settings_by_label.items() if is_contrastive(settings)}
        if contrastive and (stats := resolve_hidden_stats(model, tokenizer, standardize)):
            settings_by_label = settings_by_label | {
                f"{label}, standardised": settings | {"hidden_stats": stats} for label, settings in contrastive.items()
            }
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("", total=len(settings_by_label) * (len(self.batches) + 1))
            results = []
            for label, settings in settings_by_label.items():
                progress.update(task, description=label)
                results.append(self._run_method(label, settings, functools.partial(progress.advance, task)))
        return Comparison(self.generator.name, self.judge.name, self.prompts, results)

    def _run_method(self, label: str, settings: Settings, advance_progress: Callable[[], None]) -> MethodResult:
        settings = settings | {"max_new_tokens": self.max_new_tokens}
        warmup_settings = settings | {"max_new_tokens": min(self.max_new_tokens, _WARMUP_TOKEN_COUNT)}
        complete_batch(self.generate, self.generator, self.prompt_ids[:1], warmup_settings)
        torch.manual_seed(self.seed)
        completions, start = [], time.perf_counter()
        for batch in self.batches:
            completions += complete_batch(self.generate, self.generator, batch, settings, self.chat)
            advance_progress()
        throughput = sum(len(completion.token_ids) for completion in completions) / (time.perf_counter() - start)
        quality = compute_quality(self.judge, self.prefixes, [completion.text for completion in completions])
        advance_progress()
        return MethodResult(label, settings, completions, quality | {"tokens_per_second": throughput})

    def compute_similarities(self, comparison: Comparison) -> dict[str, Tensor]:
        """Each method's token similarity matrix for the first prompt, with that method's `hidden_stats`."""
        model, prompt_ids = self.generator.model, self.prompt_ids[0]
        matrices = {}
        for result in comparison.results:
            output_ids, stats = result.completions[0].token_ids, result.settings.get("hidden_stats")
            token_ids, source = prompt_ids + output_ids, None
            if model.config.is_encoder_decoder:
                token_ids, source = [model.generation_config.decoder_start_token_id, *output_ids], prompt_ids
            matrices[result.label] = metrics.token_similarity(model, token_ids, source=source, hidden_stats=stats)
        return matrices
