"""A whole speculative step by the size of its tree: drafting, the forward pass, sampling and acceptance."""

import torch

from benchmarks.gpu.context import JobContext
from benchmarks.gpu.step import CONTEXT_LENGTH
from fastdecode.runtime.loaded_model import LoadedModel
from fastdecode.runtime.pass_costs import create_device_timer, create_host_timer

_TOKEN_COUNTS = {1: "no draft", 2: "2 nodes", 4: "4 nodes", 8: "8 nodes", 16: "16 nodes", 64: "4 rows of 16 nodes"}


def measure_drafted_steps(context: JobContext, model_name: str) -> None:
    """Random weights say nothing about acceptance, so this reports no tokens per second."""
    context.wait_for_gpu()
    model = LoadedModel(context.get_model_source(model_name).load_model()).causal_lm
    with torch.inference_mode():
        time_pass = (create_host_timer if context.is_toy else create_device_timer)(model, 1)
        for token_count, label in _TOKEN_COUNTS.items():
            with context.record_errors(label):
                seconds = min(time_pass(token_count, CONTEXT_LENGTH) for _ in range(5))
                context.write_row({"model": model_name, "tree": label, "us": round(1e6 * seconds, 1)})
