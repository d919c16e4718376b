"""The benchmark of `ops.sample` against the equivalent transformers code."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from fastdecode import ops
from fastdecode.bench.harness import measure_min_seconds
from fastdecode.bench.runner import BenchmarkRunner

FILTERS: dict[str, dict[str, Any]] = {
    "top-p 0.95": {"top_p": 0.95},
    "top-k 50, top-p 0.95": {"top_k": 50, "top_p": 0.95},
}


def build_transformers_sampler(top_k: int = 0, top_p: float = 1.0) -> Callable[[Tensor], Tensor]:
    warpers = [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers.append(transformers.TopPLogitsWarper(top_p))

    def sample_tokens(logits: Tensor) -> Tensor:
        scores = logits.float()
        for warper in warpers:
            scores = warper(None, scores)
        return scores.softmax(-1).multinomial(1)[:, 0]

    return sample_tokens


def compute_corpus_logits(runner: BenchmarkRunner, row_count: int) -> Tensor:
    """[row_count, V]: the model's logits at consecutive positions of the corpus."""
    with torch.no_grad():
        input_ids = torch.tensor([runner.corpus[: 32 + row_count]], device=runner.model.device)
        return runner.model(input_ids).logits[0, 32:].clone()


def measure_sampling(runner: BenchmarkRunner, row_count: int, filters: str, round_count: int = 5) -> dict[str, Any]:
    """Milliseconds per call, over 32 rows of logits in batches of `row_count`."""
    batches, arguments = compute_corpus_logits(runner, max(row_count, 32)).split(row_count), FILTERS[filters]
    samplers = {
        "ops": lambda logits: ops.sample(logits, **arguments),
        "transformers": build_transformers_sampler(**arguments),
    }
    seconds, token_ids = dict.fromkeys(samplers, float("inf")), {}
    for _ in range(round_count):
        for name, sampler in samplers.items():

            def sample_batches(name: str = name, sampler: Callable[[Tensor], Tensor] = sampler) -> None:
                token_ids[name] = [sampler(logits) for logits in batches]

            torch.manual_seed(0)
            seconds[name] = min(seconds[name], measure_min_seconds(sample_batches, runner.model.device, 1))
    timings = {f"{name}_ms": round(1e3 * value / len(batches), 3) for name, value in seconds.items()}
    is_same = torch.cat(token_ids["ops"]).equal(torch.cat(token_ids["transformers"]))
    return {"model": runner.source.name, "filters": filters, "rows": row_count, **timings, "same": is_same}
