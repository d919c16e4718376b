"""Timing primitives, the machine description, and the results file format."""

import json
import os
import platform
import re
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fastdecode.models.layers.linear import get_linear_weight


def measure_min_seconds(function: Callable[[], Any], device: torch.device, repeat_count: int) -> float:
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_read_seconds(byte_count: int, device: torch.device) -> float:
    """The minimum time in which `device` reads `byte_count` bytes of memory."""
    return measure_min_seconds(torch.ones(max(1, byte_count // 4), device=device).sum, device, 8)


def count_weight_bytes(model: Any) -> int:
    """The size of the decoder's linear layers, which every decoding step reads."""
    modules = (module for name, module in model.named_modules() if "encoder." not in name)
    return sum(weight.nbytes for module in modules if (weight := get_linear_weight(module)) is not None)


def measure_weight_read_ms(model: Any) -> float:
    """An estimate of the shortest decoding step."""
    return round(1e3 * measure_read_seconds(count_weight_bytes(model), model.device), 3)


def describe_machine(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    installed = {distribution.name: distribution.version for distribution in metadata.distributions()}
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else (names or [platform.machine()])[0],
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "versions": {"Python": platform.python_version()}  # the prompts depend on it
        | {name: installed.get(name) for name in ("torch", "transformers", "triton", "ctranslate2")},
    }


def save_results(results: dict[str, Any], path: Path) -> None:
    """Write JSON with one list element per line, so that two runs can be diffed."""

    def format_value(value: Any) -> str:
        if not isinstance(value, list) or not value:
            return json.dumps(value)
        return "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in value) + "\n ]"

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(f' "{key}": {format_value(value)}' for key, value in results.items()) + "\n}\n")
