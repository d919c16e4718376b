"""Measures the time of a decode pass by its size, once for each model shape and device, and caches it on disk."""

import functools
import itertools
import json
import math
import platform
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import fastdecode
from fastdecode.cache.manager import KVCacheManager
from fastdecode.cache.spec import count_blocks
from fastdecode.models import families
from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.disk_cache import get_cache_path, write_json
from fastdecode.runtime.cuda_graph import EAGER_RUN_COUNT
from fastdecode.runtime.device_speculator import DeviceSpeculator
from fastdecode.runtime.host_speculator import HostSpeculator
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.recurrent_runner import create_model_runner
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.sampling.metadata import SamplingParams
from fastdecode.speculative.config import SpeculationConfig
from fastdecode.speculative.context import DraftContext, SpeculationStats
from fastdecode.speculative.controller import MAX_DEVICE_NODE_COUNT, PASS_SIZES, PassCosts
from fastdecode.speculative.drafter import NgramDrafter
from fastdecode.speculative.ngram_table import NgramTable
from fastdecode.speculative.tree import DraftTree

PassTimer = Callable[[int, int], float]  # the seconds of a one-row pass, by its token count and context length

_SHORT_CONTEXT, _LONG_CONTEXT, _LONG_CONTEXT_SIZE = 8, 1024, 8
_MAX_MEASURED_COST = 2.0  # relative to a plain step; a larger pass is bound by arithmetic, so its time is extrapolated
_MAX_ROUNDS, _MAX_SECONDS, _DEVICE_STEP_COUNT = 5, 1.0, 8
_MAX_NOISE = 1.15  # the median time over the minimum, above which the machine is too busy for a result to be stored
_RETRY_SECONDS = 300

_costs: dict[Any, tuple[PassCosts, float]] = {}  # with the time at which they expire
_lock = threading.Lock()


def create_timing_runner(model: CausalLM, max_graphs: int) -> tuple[ModelRunner, SequenceState]:
    """A runner of its own, so that a measurement touches no caller's cache."""
    windows, length = model.cache_spec.group_windows, _LONG_CONTEXT + 16 * PASS_SIZES[-1]
    block_counts = [1 + count_blocks(length)] * len(windows)
    options = {"max_rows": 1, "max_candidate_count": 1, "max_graphs": max_graphs and 2 * len(PASS_SIZES)}
    manager = KVCacheManager(windows, block_counts)
    sequence = SequenceState(0, manager.create_tables(), 1, SamplingParams())
    manager.allocate_slots(sequence.block_tables, length, length)
    return create_model_runner(model, block_counts, has_finite_padding=True, **options), sequence


def create_host_timer(model: CausalLM, max_graphs: int) -> PassTimer:
    runner, sequence = create_timing_runner(model, max_graphs)
    drafter, context = (
        NgramDrafter(model.vocab_size, NgramTable.create_empty(), None),
        DraftContext([0], 2**30, 0, 0, 0),
    )

    def time_pass(token_count: int, context_length: int) -> float:
        config = SpeculationConfig(node_count=token_count)
        speculator = HostSpeculator(runner, config, drafter, lambda: PassCosts((), 0, 0), SpeculationStats())
        token_ids = [node % model.vocab_size for node in range(token_count)]
        tree = DraftTree(token_ids, [(node - 1) // 4 for node in range(token_count)])
        sequence.length, start_time = context_length, time.perf_counter()
        if token_count == 1:
            runner.execute_step([ScheduledRow(sequence, 1)])[0].get_result()
        else:
            speculator.add_drafts([ScheduledRow(sequence, 1)], [context])  # only for its time: it may have few nodes
            logits, _ = speculator.execute_forward([ScheduledRow(sequence, token_count, draft=tree)], [context])
            runner.sample_logits([sequence], logits).get_result()
        return time.perf_counter() - start_time

    return time_pass


def create_device_timer(model: CausalLM, max_graphs: int) -> PassTimer:
    """Steps overlap with the host, as in decoding. They accept no token, so the context keeps its length."""
    runner, sequence = create_timing_runner(model, max_graphs)
    speculator = DeviceSpeculator(runner, SpeculationConfig())

    def time_pass(token_count: int, context_length: int) -> float:
        context = DraftContext([0] * (context_length + 1), 0, 0, 0, 0)
        row_count = -(-token_count // MAX_DEVICE_NODE_COUNT)
        speculator.upload_rows([replace(sequence)], [context])
        arguments = (
            [sequence] * row_count,
            [context] * row_count,
            [0] * row_count,
            min(token_count, MAX_DEVICE_NODE_COUNT),
        )
        for index in range(_DEVICE_STEP_COUNT + 1):
            sequence.length = context_length
            if token_count == 1:
                wait_for_step: Callable[[], Any] = runner.execute_step([ScheduledRow(sequence, 1)])[0].get_result
            else:
                wait_for_step = speculator.execute_step(*arguments).host_copy.get_lists
            if not index:
                wait_for_step()
                start_time = time.perf_counter()
        wait_for_step()
        return (time.perf_counter() - start_time) / _DEVICE_STEP_COUNT

    return time_pass


def measure_pass_costs(time_pass: PassTimer, context_limit: int | None, warmup_count: int) -> tuple[PassCosts, bool]:
    """The costs from interleaved rounds, and whether the rounds agree."""
    samples: dict[tuple[int, int], list[float]] = {}

    def add_case(*case: int) -> float:
        for _ in range(warmup_count):
            time_pass(*case)
        samples[case[0], case[1]] = [time_pass(*case)]
        return samples[case[0], case[1]][0]

    for size in PASS_SIZES[:2]:  # compiles the kernels
        time_pass(size, _SHORT_CONTEXT)
    plain_seconds, sizes = add_case(1, _SHORT_CONTEXT), [1]
    for size in PASS_SIZES[1:]:
        sizes.append(size)
        if add_case(size, _SHORT_CONTEXT) > _MAX_MEASURED_COST * plain_seconds and size > _LONG_CONTEXT_SIZE:
            break
    long_context = min(_LONG_CONTEXT, (context_limit or 2**30) - 2 * PASS_SIZES[-1])
    for size in (1, _LONG_CONTEXT_SIZE) if long_context > _LONG_CONTEXT // 4 else ():
        add_case(size, long_context)
    for _ in range(min(_MAX_ROUNDS - 1, 1 + int(_MAX_SECONDS / sum(times[0] for times in samples.values())))):
        for case, times in samples.items():
            times.append(time_pass(*case))

    seconds = list(itertools.accumulate((min(samples[size, _SHORT_CONTEXT]) for size in sizes), max))
    slope = max((seconds[-1] - cost) / (sizes[-1] - size) for size, cost in zip(sizes[:-2], seconds, strict=False))
    seconds += [seconds[-1] + slope * (size - sizes[-1]) for size in PASS_SIZES[len(sizes) :]]
    row_seconds = node_seconds = 0.0
    if (1, long_context) in samples:
        row_seconds, tree_seconds = (
            max(0, min(samples[size, long_context]) - min(samples[size, _SHORT_CONTEXT])) / long_context
            for size in (1, _LONG_CONTEXT_SIZE)
        )
        node_seconds = max(0, tree_seconds - row_seconds) / (_LONG_CONTEXT_SIZE - 1)
    noise = statistics.mean(statistics.median(times) / min(times) for times in samples.values())
    is_plausible = all(cost <= (size + 1) * seconds[0] for size, cost in zip(PASS_SIZES, seconds, strict=True))
    return PassCosts(seconds, row_seconds, node_seconds), is_plausible and noise < _MAX_NOISE


@functools.cache
def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def get_pass_costs(model: CausalLM, max_graphs: int, create_timer: Callable[[CausalLM, int], PassTimer]) -> PassCosts:
    """The costs never change once they are stored, so equal calls choose equal trees. Noisy ones expire."""
    device, config = model.cache_spec.device, model.config
    key = (
        (fastdecode.__version__, str(torch.__version__), create_timer.__name__, bool(max_graphs)),
        (_describe_device(device), torch.get_num_threads() if device.type == "cpu" else None),
        (config.model_type, model.cache_spec, model.vocab_size, repr(getattr(config, "intermediate_size", None))),
        (type(model.fused_layers).__name__, model.decode_layers is model.layers),
    )
    with _lock:
        if key not in _costs or _costs[key][1] < time.monotonic():
            path = get_cache_path("pass_costs", key)
            try:
                seconds, *slopes = json.loads(path.read_bytes())
                seconds = [float(value) for value, _ in zip(seconds, PASS_SIZES, strict=True)]
                costs, is_reliable = PassCosts(seconds, *map(float, slopes)), True
            except (OSError, ValueError, TypeError):
                warmup_count = EAGER_RUN_COUNT + 1 if max_graphs and device.type == "cuda" else 0
                timer, context_limit = create_timer(model, max_graphs), families.get_context_limit(config)
                costs, is_reliable = measure_pass_costs(timer, context_limit, warmup_count)
                if is_reliable:
                    write_json(path, costs)
            _costs[key] = costs, math.inf if is_reliable else time.monotonic() + _RETRY_SECONDS
        return _costs[key][0]
