"""Every configuration that a launcher can choose compiles, fits in shared memory, and has no spill or known race.

By default bfloat16 is compiled for sm_90, and a sample of the kernels and dtypes for each of the other GPUs.
FASTDECODE_COMPILE_ALL=1 compiles the full cross product, which takes about half an hour.
"""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

GPUS, DTYPES = ("sm_80", "sm_90", "sm_100"), ("float16", "bfloat16", "float32")
SHARED_BYTES = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "sm_100": 227 * 1024, "gfx942": 64 * 1024}  # sm_86 has 99 KiB
ATTENTION_BUILDERS = ("attention_64", "attention_100", "attention_128", "attention_256")
BASE_BUILDERS = ("aligned", "unaligned", "tiled", "attention_128", "layers")  # "resized" repeats their calls

if os.environ.get("FASTDECODE_COMPILE_ALL") == "1":
    JOBS = [":".join(job) for job in itertools.product(GPUS, DTYPES, ("aligned", "unaligned", "tiled"))]
    JOBS += [":".join(job) for job in itertools.product(SHARED_BYTES, DTYPES, ATTENTION_BUILDERS)]
    JOBS += [f"{gpu}:{dtype}:all_layers" for gpu in SHARED_BYTES for dtype in DTYPES[:2]]
    JOBS += [f"{gpu}:{calls}" for gpu in GPUS for calls in ("bfloat16:all_extended", "float32:unaligned_extended")]
else:
    JOBS = [f"sm_90:bfloat16:{builder}" for builder in (*BASE_BUILDERS, "extended")]
    JOBS += ["sm_80:float16:subset", "sm_80:float32:tiled", "sm_100:float32:subset", "sm_100:bfloat16:tiled"]
    JOBS += [f"{gpu}:bfloat16:largest_layers" for gpu in SHARED_BYTES if gpu != "sm_90"]
    JOBS += ["sm_80:bfloat16:attention_128", "sm_80:float32:attention_64", "gfx942:bfloat16:attention_128"]
    JOBS += ["sm_90:bfloat16:attention_100", "sm_90:float32:attention_256", "sm_100:bfloat16:attention_256"]
JOBS += ["gfx942:bfloat16:subset", "sm_90:float16:degenerate"]
JOBS += ["sm_80:bfloat16:wide_attention", "sm_90:bfloat16:experts"]
JOBS += [f"{gpu}:bfloat16:speculation" for gpu in SHARED_BYTES]


def compile_jobs(*jobs):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, Path(__file__).with_name("offline_compiler.py"), *jobs]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def get_spill_limit(kernel):
    if kernel["kernel"] == "rotary_table_kernel":  # in Triton 3.6, its stack is a table for the sine of large angles
        return 32
    is_float32_dot = ":float32:" in kernel["job"] and kernel["kernel"] in (
        "similarity_kernel",
        "paged_attention_kernel",
    )
    return 24 if is_float32_dot else 0  # ptxas trades these bytes for occupancy


@pytest.mark.parametrize("gpu", SHARED_BYTES)
def test_kernels_compile_within_the_limits_of_the_gpu(gpu):
    jobs = [job for job in JOBS if job.startswith(gpu)]
    kernels = compile_jobs(*jobs)
    assert {kernel["job"] for kernel in kernels} == set(jobs)
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[gpu]] == []
    assert [kernel for kernel in kernels if kernel["races"]] == []
    assert [kernel for kernel in kernels if kernel["spilled"] > get_spill_limit(kernel)] == []
    for kernel in kernels:
        if kernel["kernel"] == "linear_kernel" and gpu in GPUS:  # loads that are not vectorized are not pipelined
            options = kernel["options"]
            buffer_count = min(2, options["num_stages"] - 1)
            assert kernel["shared"] >= buffer_count * 2 * options["BLOCK_N"] * options["BLOCK_K"], kernel


def test_new_batch_sizes_lengths_and_per_row_parameters_compile_nothing():
    kernels = compile_jobs(*(f"sm_90:bfloat16:{builder}" for builder in (*BASE_BUILDERS, "resized")))
    assert kernels
    assert [kernel for kernel in kernels if kernel["job"].endswith("resized")] == []
