"""The models of the report, and the state of the process that runs one job."""

import contextlib
import json
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastdecode.bench.model_source import ModelSource


def _build_llama_config(
    hidden_size: int, intermediate_size: int, layer_count: int, head_count: int, kv_head_count: int, vocab_size: int
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "vocab_size": vocab_size,
    }


MODEL_CONFIGS = {
    "Llama-1B": _build_llama_config(2048, 8192, 16, 32, 8, 128256) | {"tie_word_embeddings": True},
    "Llama-8B": _build_llama_config(4096, 14336, 32, 32, 8, 128256),
    "SmolLM2-135M": _build_llama_config(576, 1536, 30, 9, 3, 49152) | {"tie_word_embeddings": True},
    "gpt2-large": {"model_type": "gpt2", "n_embd": 1280, "n_layer": 36, "n_head": 20},
}
TOY_CONFIGS = {
    "llama": _build_llama_config(32, 64, 2, 2, 1, 512),
    "gpt2": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 512},
}
_LAYER_COUNT_KEYS = {"llama": "num_hidden_layers", "gpt2": "n_layer"}


@dataclass(kw_only=True)
class JobContext:
    is_toy: bool  # tiny sizes on a CPU
    is_warmup: bool  # the job only fills Triton's compilation cache, and its rows are discarded
    bandwidth: float  # bytes per second
    rows_path: str  # JSON Lines
    worker_count: int  # of pytest

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.is_toy else "cuda")

    def wait_for_gpu(self) -> None:
        """Blocks until the report lets this job run. A job may import and start processes before, but not use CUDA."""
        input()

    def get_model_source(self, name: str) -> ModelSource:
        """Random bfloat16 weights. There is no EOS token, so every implementation generates the requested length."""
        config = MODEL_CONFIGS[name]
        if self.is_toy:
            config = TOY_CONFIGS[config["model_type"]]
        elif self.is_warmup:
            config = config | {_LAYER_COUNT_KEYS[config["model_type"]]: 3}
        return ModelSource(name, "bfloat16", str(self.device), config | {"bos_token_id": None, "eos_token_id": None})

    def get_bandwidth_percent(self, byte_count: int, seconds: float) -> float:
        return round(100 * byte_count / seconds / self.bandwidth, 1)

    def write_row(self, row: dict[str, Any], replaces_previous: bool = False) -> None:
        with Path(self.rows_path).open("w" if replaces_previous else "a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)

    @contextlib.contextmanager
    def record_errors(self, label: str) -> Iterator[None]:
        """Turns an exception into an error row, so that the job continues with its next measurement."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.write_row({"error": f"{label}: {type(error).__name__}: {str(error)[:300]}"})
