"""Latency and peak memory of one generation. Also runs on transformers 4, so it imports no other fastdecode module."""

import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

TokenCallback = Callable[[], None]  # called once per decoding step

_PROC_STATUS, _PROC_CLEAR_REFS = Path("/proc/self/status"), Path("/proc/self/clear_refs")


class Measurement(NamedTuple):
    seconds: float
    first_token_seconds: float | None
    peak_bytes: int | None  # above the memory in use before the call
    output_ids: list[list[int]]


def _read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", _PROC_STATUS.read_text())[0])


def _track_peak_memory(device: torch.device) -> Callable[[], int | None]:
    """Reset the peak and return a function that reads it. On a CPU this requires Linux and glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - initial_bytes
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        _PROC_CLEAR_REFS.write_text("5")
    except OSError:
        return lambda: None
    initial_bytes = _read_status_bytes("VmRSS")
    return lambda: max(0, _read_status_bytes("VmHWM") - initial_bytes)


def measure_call(function: Callable[[TokenCallback], list[list[int]]], device: torch.device) -> Measurement:
    timestamps: list[float] = []
    get_peak_bytes = _track_peak_memory(device)
    torch.manual_seed(0)
    start = time.perf_counter()
    output_ids = function(lambda: timestamps.append(time.perf_counter()))
    seconds = time.perf_counter() - start
    return Measurement(seconds, timestamps[0] - start if timestamps else None, get_peak_bytes(), output_ids)


class _CallbackAdapter:
    """A streamer. Beam search accepts no streamer, so this is also a stopping criterion that always returns False."""

    def __init__(self, on_token: TokenCallback) -> None:
        self.on_token, self.has_prompt = on_token, False

    def put(self, _: Any) -> None:
        if self.has_prompt:
            self.on_token()
        self.has_prompt = True

    def end(self) -> None:
        pass

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.on_token()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def add_token_callback(settings: dict[str, Any], on_token: TokenCallback) -> dict[str, Any]:
    adapter = _CallbackAdapter(on_token)
    return settings | ({"stopping_criteria": [adapter]} if settings["num_beams"] > 1 else {"streamer": adapter})


def measure_generate(
    generate: Callable[..., Any], device: torch.device, prompts: list[list[int]], settings: dict[str, Any]
) -> Measurement:
    """Measure any function with the signature of transformers' `generate`."""
    input_ids = torch.tensor(prompts, device=device)
    # The callback's stopping criterion would make beam search wait for the device at each step.
    has_captured_beams = device.type == "cuda" and settings["num_beams"] > 1

    def run_generate(on_token: TokenCallback) -> list[list[int]]:
        arguments = settings if has_captured_beams else add_token_callback(settings, on_token)
        output = generate(input_ids, attention_mask=torch.ones_like(input_ids), pad_token_id=0, **arguments)
        return output[:, -settings["max_new_tokens"] :].tolist()

    return measure_call(run_generate, device)
