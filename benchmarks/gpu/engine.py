"""`Engine` under load, beside transformers' continuous batching. All requests arrive at once."""

import random
import statistics
import time
from typing import Any, NamedTuple

from transformers import GenerationConfig

from benchmarks.gpu.context import JobContext
from fastdecode import DecodingParams, Engine

METHODS: dict[str, dict[str, Any]] = {
    "top-p": {"do_sample": True, "top_k": 0, "top_p": 0.95},
    "contrastive-4": {"penalty_alpha": 0.6, "top_k": 4},
}


class BenchmarkRequest(NamedTuple):
    token_ids: list[int]
    output_length: int


class LoadTiming(NamedTuple):
    seconds: float
    first_token_seconds: list[float]  # of each request
    token_count: int


def build_requests(context: JobContext, vocab_size: int, seed: int) -> list[BenchmarkRequest]:
    """The lengths are the same for each `seed`. The tokens differ, so no prefix is cached."""
    request_count, max_prompt_length, max_output_length = (4, 24, 8) if context.is_toy else (256, 512, 256)
    length_generator, token_generator = random.Random(0), random.Random(seed)
    return [
        BenchmarkRequest(
            token_generator.choices(
                range(vocab_size), k=length_generator.randint(max_prompt_length // 16, max_prompt_length)
            ),
            length_generator.randint(max_output_length // 8, max_output_length),
        )
        for _ in range(request_count)
    ]


def _summarize_load(requests: list[BenchmarkRequest], timing: LoadTiming) -> dict[str, Any]:
    if timing.token_count != (expected := sum(request.output_length for request in requests)):
        raise RuntimeError(f"The requests generated {timing.token_count} tokens, expected {expected}.")
    return {
        "request_count": len(requests),
        "tokens_per_s": round(timing.token_count / timing.seconds),
        "median_first_token_ms": round(1e3 * statistics.median(timing.first_token_seconds)),
        "max_first_token_ms": round(1e3 * max(timing.first_token_seconds)),
    }


def _run_engine(engine: Engine, requests: list[BenchmarkRequest], settings: dict[str, Any]) -> LoadTiming:
    start, first_token_seconds, token_count = time.perf_counter(), {}, 0
    for request in requests:
        engine.add(request.token_ids, DecodingParams(max_new_tokens=request.output_length, **settings))
    while engine.has_work:
        for update in engine.step():
            if update.error is not None:
                raise RuntimeError(update.error)
            if update.token_ids and update.request_id not in first_token_seconds:
                first_token_seconds[update.request_id] = time.perf_counter() - start
            token_count += len(update.token_ids)
    return LoadTiming(time.perf_counter() - start, list(first_token_seconds.values()), token_count)


def measure_engine(context: JobContext, model_name: str) -> None:
    """Times the second of two equal loads. The first tunes the kernels and captures the graphs."""
    context.wait_for_gpu()
    model = context.get_model_source(model_name).load_model()
    cache_bytes = 2**24 if context.is_toy else 2**31 if context.is_warmup else 2**33
    for method in METHODS:
        with context.record_errors(method):
            engine = Engine(model, max_batch=256, cache_bytes=cache_bytes, speculate=False)
            for seed in (1,) if context.is_warmup else (1, 2):
                requests = build_requests(context, engine.vocab_size, seed)
                timing = _run_engine(engine, requests, METHODS[method])
            labels = {"model": model_name, "method": method, "implementation": "Engine"}
            context.write_row(labels | _summarize_load(requests, timing))


def _run_transformers(manager: Any, requests: list[BenchmarkRequest]) -> LoadTiming:
    start, results = time.perf_counter(), []
    for request in requests:
        manager.add_request(request.token_ids, max_new_tokens=request.output_length, record_timestamps=True)
    while len(results) < len(requests):
        result = manager.get_result(timeout=1)
        if result is None and not manager.is_running():
            raise RuntimeError(f"transformers stopped after {len(results)} of {len(requests)} requests.")
        if result is not None and result.is_finished():
            if result.error is not None:
                raise RuntimeError(result.error)
            results.append(result)
    seconds, token_count = time.perf_counter() - start, sum(len(result.generated_tokens) for result in results)
    return LoadTiming(seconds, [result.timestamps[0] - start for result in results], token_count)


def measure_transformers_batching(context: JobContext, model_name: str) -> None:
    """The manager behind `generate_batch`, which gives each request its own length. Its startup is not timed."""
    from transformers import ContinuousBatchingConfig

    context.wait_for_gpu()
    model = context.get_model_source(model_name).load_model()
    options = {"num_blocks": 16, "max_batch_tokens": 64} if context.is_toy else {}
    with model.continuous_batching_context_manager(
        GenerationConfig(**METHODS["top-p"], eos_token_id=-1, pad_token_id=0),
        timeout=5,
        continuous_batching_config=ContinuousBatchingConfig(**options),
    ) as manager:
        warmup_requests = build_requests(context, model.config.vocab_size, 1)[:16]
        _run_transformers(manager, [request._replace(output_length=4) for request in warmup_requests])
        requests = build_requests(context, model.config.vocab_size, 2)
        timing = _run_transformers(manager, requests)
        name = f"transformers continuous batching, {model.config._attn_implementation.removeprefix('paged|')}"
        labels = {"model": model_name, "method": "top-p", "implementation": name}
        context.write_row(labels | _summarize_load(requests, timing))
