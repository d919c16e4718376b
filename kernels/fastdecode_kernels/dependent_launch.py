"""Programmatic dependent launch (PDL) and L2 prefetch, which NVIDIA GPUs have from sm_90.

A kernel that is launched with PDL can start while earlier kernels of its stream run. Until `wait_for_predecessor`
returns, it must write nothing, and read only what no kernel of the chain writes. Every program must wait: that is
what makes the completion of one kernel imply the completion of all earlier ones.
"""

import enum
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Trigger(enum.IntEnum):
    """The point at which a kernel lets its successor start."""

    BEFORE_WAIT = 0
    AFTER_WAIT = 1
    AFTER_LOOP = 2


_BEFORE_WAIT, _AFTER_WAIT = tl.constexpr(Trigger.BEFORE_WAIT.value), tl.constexpr(Trigger.AFTER_WAIT.value)


@functools.cache
def supports_dependent_launch(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)


def get_launch_options(device: torch.device, enabled: bool = True) -> dict[str, Any]:
    """The `PDL` argument of a kernel, and the launch option that goes with it. AMD's backend lacks that option."""
    return {"PDL": True, "launch_pdl": True} if enabled and supports_dependent_launch(device) else {"PDL": False}


@triton.jit
def wait_for_predecessor(trigger: tl.tensor) -> None:
    if trigger == _BEFORE_WAIT:
        gdc_launch_dependents()
    gdc_wait()
    if trigger == _AFTER_WAIT:
        gdc_launch_dependents()


@triton.jit
def trigger_successor() -> None:
    """Has no effect if the program has triggered before."""
    gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(pointers: tl.tensor, byte_counts: tl.tensor) -> None:
    """Addresses and `byte_counts` must be multiples of 16. Give one element per thread: Triton replicates fewer."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r",
        [pointers.to(tl.int64), byte_counts.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
