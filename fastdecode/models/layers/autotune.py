"""Chooses among kernel configurations by timing them on first use, and caches the choice on disk."""

import functools
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fastdecode.models.compat.torch_internals import stall_stream
from fastdecode.models.disk_cache import get_cache_path, write_json

Choice = dict[str, Any]  # one candidate for each name

_REPEAT_COUNT = 5
_MIN_SPEEDUP = 1.005  # a later candidate must win by more than the timing noise


def measure_seconds(function: Callable[[], Any], device: torch.device) -> float:
    """The device time of `function`, without the host's launch overhead, as a graph replay would have it.

    The stream stalls while the host enqueues. A capture would break other threads' use of the default generator.
    """
    function()  # compiles
    with torch.cuda.device(device):
        start_time = time.perf_counter()
        function()
        host_seconds, milliseconds = time.perf_counter() - start_time, math.inf
        for _ in range(_REPEAT_COUNT):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            stall_stream(2 * host_seconds)
            start.record()
            function()
            end.record()
            end.synchronize()
            milliseconds = min(milliseconds, start.elapsed_time(end))
    return milliseconds / 1000


def _search_candidates(candidates: Mapping[str, Sequence[Any]], measure: Callable[[Choice], float]) -> dict[str, int]:
    """Coordinate descent from the first candidates. Kernels overlap, so each is timed among the others."""
    from triton.errors import TritonError

    def measure_indices(indices: dict[str, int]) -> float:
        try:
            return measure({name: candidates[name][index] for name, index in indices.items()})
        except TritonError:  # for example, the tiles exceed this GPU's shared memory
            return math.inf

    best = dict.fromkeys(candidates, 0)
    best_seconds = measure_indices(best)
    for name, options in candidates.items():
        for index in range(1, len(options)):
            if (seconds := measure_indices(best | {name: index})) * _MIN_SPEEDUP < best_seconds:
                best[name], best_seconds = index, seconds
    return best


def _read_indices(path: Path, candidates: Mapping[str, Sequence[Any]]) -> dict[str, int] | None:
    try:
        stored = json.loads(path.read_bytes())
        return {name: range(len(options)).index(stored[name]) for name, options in candidates.items()}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def select_fastest(
    workload: Any, candidates: Mapping[str, Sequence[Any]], run: Callable[[Choice], Any], device: torch.device
) -> Choice:
    """The `candidates` with which `run` is fastest. The repr of `workload` must identify `run` across processes."""
    import triton

    key = (workload, candidates, torch.cuda.get_device_name(device), torch.__version__, triton.__version__)
    path = get_cache_path("autotune", key)
    if (indices := _read_indices(path, candidates)) is None:
        indices = _search_candidates(candidates, lambda choice: measure_seconds(functools.partial(run, choice), device))
        write_json(path, indices)
    return {name: candidates[name][index] for name, index in indices.items()}
