"""Compiles the kernels that the launchers launch, for GPU targets that are not present. Prints a JSON line per kernel.

    python tests/kernels/offline_compiler.py sm_90:bfloat16:aligned sm_90:bfloat16:resized ...

Each argument is a target, a dtype and a key of CALL_BUILDERS.

It must run without TRITON_INTERPRET, so the tests start it as a subprocess. The launchers get meta tensors, on which a
host read raises. Only this file depends on Triton's driver interface and on the path of its cuobjdump.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastdecode_kernels import dependent_launch, runtime
from fastdecode_kernels.penalty import degeneration
from fastdecode_kernels.penalty.token_counts import apply_penalties
from fastdecode_kernels.sampling import sampler
from fastdecode_kernels.sampling.candidates import compute_logprobs, select_top_candidates
from tests.kernels.layer_launches import (
    allocate_meta,
    build_attention_calls,
    build_experts_calls,
    build_layer_calls,
    build_wide_attention_calls,
)
from tests.kernels.speculation_launches import build_speculation_calls
from tests.kernels.test_compilation import SHARED_BYTES

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class OfflineDriver:
    """The part of Triton's driver that compilation uses. Triton caches kernels per device, so each target is one."""

    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return TARGETS[self.name]

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0


def set_target(name):
    triton.runtime.driver.set_active(OfflineDriver(name))
    dependent_launch.supports_dependent_launch = lambda device: name in ("sm_90", "sm_100")
    runtime.get_shared_memory_size = lambda device: SHARED_BYTES[name]


def build_sampling_calls(dtype, vocab_size, row_count=128, length=1, is_per_row=False):
    logits = allocate_meta(row_count, length, vocab_size, dtype=dtype)[:, -1]
    integers, floats = allocate_meta(row_count, dtype=torch.int64), allocate_meta(row_count)
    table = allocate_meta(row_count, vocab_size)
    filters = (floats, integers, floats, floats) if is_per_row else (0.7, 50, 0.9, 0.0)
    return [
        partial(sampler.compute_argmax, logits),
        partial(sampler.sample_with_noise, logits, filters, table),
        partial(sampler.sample_with_seeds, logits, filters, integers, integers),
        partial(sampler.filter_logits, logits, filters),
        partial(select_top_candidates, logits, 1 + row_count % 7),
        partial(apply_penalties, logits, integers, table.int(), table, floats, floats, floats),
    ]


def build_extended_calls(dtype, vocab_size=128256):
    """With a token bitmask, with truncation filters, and with both. The first three have every kernel."""
    logits, integers = allocate_meta(4, vocab_size, dtype=dtype), allocate_meta(4, dtype=torch.int64)
    token_bitmask = allocate_meta(4, -(-vocab_size // 32), dtype=torch.int32)
    filters = (0.7, 50, 0.9, 0.0, 0.9, 0.0, 0.0, 1.0)
    calls = [
        partial(sampler.filter_logits, logits, filters[:4], token_bitmask),
        partial(sampler.sample_with_seeds, logits, filters, integers, integers, token_bitmask),
        partial(compute_logprobs, logits, integers[:, None], 5),
        partial(select_top_candidates, logits, 4, token_bitmask),
        partial(sampler.compute_argmax, logits, token_bitmask),
    ]
    for values, mask in ((filters[:4], token_bitmask), (filters, None), (filters, token_bitmask)):
        calls += [
            partial(sampler.filter_logits, logits, values, mask),
            partial(sampler.sample_with_seeds, logits, values, integers, integers, mask),
            partial(sampler.sample_with_noise, logits, values, allocate_meta(4, vocab_size), mask),
        ]
    return calls


def build_penalty_calls(dtype, hidden_size, k, row_count=32, length=2048):
    candidates = allocate_meta(row_count, k, hidden_size, dtype=dtype)
    context = allocate_meta(row_count, length, hidden_size, dtype=dtype)
    probs, mask = allocate_meta(row_count, k), allocate_meta(row_count, length, dtype=torch.bool)
    block_tables = allocate_meta(row_count, -(-length // 16), dtype=torch.int32)
    cache = context.flatten(0, 1), allocate_meta(row_count * length), block_tables, block_tables[:, 0]
    select_and_append = partial(degeneration.select_and_append, probs, candidates, *cache, allocate_meta(row_count))
    return [
        partial(degeneration.max_cosine_similarity, candidates, context, None),
        partial(degeneration.contrastive_select, probs, candidates, context, 0.6, mask),
        partial(select_and_append, None, None),
        partial(select_and_append, allocate_meta(hidden_size), allocate_meta(hidden_size)),
    ]


def build_tiled_calls(dtype):
    """Calls that cover every tile configuration of the penalty launchers."""
    for hidden_size, k in itertools.product((4096, 1000), (8, 100)):
        yield from build_penalty_calls(dtype, hidden_size, k)


def build_resized_calls(dtype):
    """The calls of the other builders at other batch sizes and lengths, and with per-row tensors."""
    for row_count, length in itertools.product((1, 3, 16, 70000), (1, 16, 301, 32768)):
        for vocab_size in (128256, 50257):
            yield from build_sampling_calls(dtype, vocab_size, row_count, length, is_per_row=row_count % 2)
        for hidden_size in (4096, 1000):
            yield from build_penalty_calls(dtype, hidden_size, 8, row_count, length)
        yield from build_attention_calls(dtype, 128, min(row_count, 32), length)
    yield from build_layer_calls(dtype, token_counts=(2, 7, 16, 33))


def build_degenerate_calls(dtype):
    """Sizes of 1, which Triton specializes to constants, mixed dtypes, and a head size that prevents vector loads."""
    return [
        *build_sampling_calls(dtype, 1)[3:],
        *build_penalty_calls(dtype, 1, 1),
        partial(
            degeneration.max_cosine_similarity, allocate_meta(2, 4, 64), allocate_meta(2, 9, 64, dtype=dtype), None
        ),
        *build_attention_calls(dtype, 250, tree_size=100)[:1],
    ]


CALL_BUILDERS = {
    "aligned": partial(build_sampling_calls, vocab_size=128256),
    "unaligned": partial(build_sampling_calls, vocab_size=50257),
    "extended": lambda dtype: build_extended_calls(dtype)[:3],
    "all_extended": build_extended_calls,
    "unaligned_extended": partial(build_extended_calls, vocab_size=50257),
    "speculation": build_speculation_calls,
    "tiled": build_tiled_calls,
    **{f"attention_{size}": partial(build_attention_calls, head_size=size) for size in (64, 100, 128, 256)},
    "wide_attention": build_wide_attention_calls,
    "experts": build_experts_calls,
    "layers": build_layer_calls,
    "largest_layers": partial(build_layer_calls, token_counts=(64,)),
    "all_layers": partial(build_layer_calls, token_counts=(1, 32, 64), is_exhaustive=True),
    "resized": build_resized_calls,
    "degenerate": build_degenerate_calls,
    "subset": lambda dtype: [
        *build_sampling_calls(dtype, 128256)[2::3],
        build_penalty_calls(dtype, 4096, 8)[2],
    ],
}


def count_spilled_bytes(kernel):
    """The stack and local memory of a CUDA kernel, or the scratch memory of an AMD kernel."""
    if "cubin" not in kernel.asm:
        return int(re.search(r"ScratchSize: (\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return sum(int(size) for size in re.findall(r"(?:STACK|LOCAL):(\d+)", usage))


def find_ptx_races(ptx, is_dependent):
    """The races that the interpreter cannot show, and that the order of a kernel's instructions does."""
    before_wait, wait, _ = ptx.partition("griddepcontrol.wait")
    has_register_operand = re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", ptx)
    races = {
        "no wait for the predecessor": is_dependent and not wait,
        "a write before the wait": wait and re.search(r"\b(st|atom|red)\S*\.global", before_wait),
        # Before CUDA 13.3, ptxas can overwrite the operand while it is in use: triton-lang/triton#9433.
        "a pipelined wgmma with a register operand": has_register_operand and re.search(r"wgmma\.wait\S+ [1-9]", ptx),
    }
    return [name for name, is_found in races.items() if is_found]


def record_launches(call):
    """The launches that `call` makes, as functions that compile them."""
    launches = []

    def record_launch(kernel, grid):
        return lambda *args, **options: launches.append(partial(kernel.warmup, *args, grid=grid, **options))

    with mock.patch.object(triton.JITFunction, "__getitem__", record_launch):
        call()
    return launches


def main(jobs):
    reported_hashes = set()
    for job in jobs:
        target, dtype, builder = job.split(":")
        set_target(target)
        calls = CALL_BUILDERS[builder](getattr(torch, dtype))
        for compile_launch in itertools.chain.from_iterable(map(record_launches, calls)):
            kernel = compile_launch()
            if kernel.hash not in reported_hashes:
                reported_hashes.add(kernel.hash)
                options = {name: value for name, value in compile_launch.keywords.items() if name.isupper()}
                options["num_stages"] = compile_launch.keywords.get("num_stages")
                resources = {"shared": kernel.metadata.shared, "spilled": count_spilled_bytes(kernel)}
                resources["races"] = find_ptx_races(kernel.asm.get("ptx", ""), options.get("PDL"))
                print(json.dumps({"job": job, "kernel": kernel.name, "options": options, **resources}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
