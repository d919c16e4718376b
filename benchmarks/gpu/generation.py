"""Whole generations at batch size 1: `generate` and `Decoder` beside transformers."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
from typing import Any

from benchmarks.gpu.captured_transformers import CapturedTransformers
from benchmarks.gpu.context import JobContext
from fastdecode.bench.cases import BenchmarkCase, build_prompts
from fastdecode.bench.harness import count_weight_bytes
from fastdecode.bench.measurement import Measurement, measure_generate
from fastdecode.bench.runner import REFERENCE, BenchmarkRunner, find_reference_python
from fastdecode.bench.worker import Implementation, SubprocessImplementation
from fastdecode.runtime.cuda_graph import EAGER_RUN_COUNT

METHODS = ("greedy", "contrastive-4", "top-p", "beam")
EAGER, CAPTURED, COMPILED = "transformers", "transformers, CUDA graph", "transformers, compiled"
_MAX_CALL_COUNT, _MIN_SECONDS = 5, 1.0  # timed calls are repeated until either is reached


def _build_case(context: JobContext, method: str) -> BenchmarkCase:
    return BenchmarkCase(method, 1, 32, 6 if context.is_toy or context.is_warmup else 128)


class _GenerationTimer:
    def __init__(self, context: JobContext, model_name: str) -> None:
        self.context, self.runner = context, BenchmarkRunner(context.get_model_source(model_name))
        self.weight_bytes = count_weight_bytes(self.runner.model)
        self.expected_ids: dict[str, list[int]] = {}  # by method: the tokens of its first implementation

    def measure_implementation(self, method: str, name: str, implementation: Implementation | None = None) -> None:
        context, case = self.context, _build_case(self.context, method)
        with context.record_errors(f"{method}, {name}"):
            implementation = implementation or self._get_implementation(case, name)
            prompts, is_eager = build_prompts(self.runner.corpus, case), name in (EAGER, REFERENCE)
            first_case = dataclasses.replace(case, output_length=8) if is_eager else case
            implementation(prompts, first_case.settings)
            # The second call is still eager in its prefill, and the third captures it.
            early_calls = [] if is_eager else [implementation(prompts, case.settings) for _ in range(EAGER_RUN_COUNT)]
            calls: list[Measurement] = []
            while len(calls) < _MAX_CALL_COUNT and sum(call.seconds for call in calls) < _MIN_SECONDS:
                calls.append(implementation(prompts, case.settings))
            labels = {"model": self.runner.source.name, "method": method, "implementation": name}
            second_call = {"second_call_ms": round(1e3 * [*early_calls, *calls][0].seconds, 2)}
            context.write_row(labels | self._summarize_calls(case, calls) | second_call)

    def _get_implementation(self, case: BenchmarkCase, name: str) -> Implementation:
        if name != CAPTURED:
            return self.runner.get_implementation(name)
        model, max_length = self.runner.model, case.prompt_length + case.output_length
        captured = CapturedTransformers(model, max_length, case.settings.get("top_p"))
        return functools.partial(measure_generate, captured.generate, model.device)

    def _summarize_calls(self, case: BenchmarkCase, calls: list[Measurement]) -> dict[str, Any]:
        seconds = statistics.median(call.seconds for call in calls)
        decode_seconds = statistics.median(call.seconds - (call.first_token_seconds or 0) for call in calls)
        step_seconds, token_ids = decode_seconds / (case.output_length - 1), calls[0].output_ids[0]
        pairs = zip(token_ids, self.expected_ids.setdefault(case.method, token_ids), strict=True)
        return {
            "tokens_per_s": round(case.output_length / seconds, 1),  # prefill included
            "call_ms": round(1e3 * seconds, 2),
            "step_ms": round(1e3 * step_seconds, 3),
            "bandwidth_percent": self.context.get_bandwidth_percent(self.weight_bytes, step_seconds),
            "common_prefix_length": len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))),
        }


def measure_generation(context: JobContext, model_name: str) -> None:
    with contextlib.ExitStack() as stack:
        reference = None
        if (python := find_reference_python()) and not context.is_warmup:
            reference = SubprocessImplementation(python, REFERENCE, context.get_model_source(model_name))
            stack.callback(reference.close)
        context.wait_for_gpu()
        timer = _GenerationTimer(context, model_name)
        for method, name in itertools.product(METHODS, ("generate", "Decoder")):
            timer.measure_implementation(method, name)
        if context.is_warmup:
            return
        for method in ("greedy", "top-p", "beam"):
            timer.measure_implementation(method, EAGER)
        if reference is not None:
            timer.measure_implementation("contrastive-4", REFERENCE, reference)
    for method in ("greedy", "top-p"):  # last, because a failed capture can leave the device's generator unusable
        timer.measure_implementation(method, CAPTURED)


def measure_compiled_generation(context: JobContext, model_name: str) -> None:
    """transformers' own fast path: a static cache, for which `generate` applies `torch.compile` and CUDA graphs."""
    context.wait_for_gpu()
    timer = _GenerationTimer(context, model_name)
    for method in ("greedy", "top-p"):
        timer.measure_implementation(method, COMPILED)
