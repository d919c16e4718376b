"""The selected matmul against `F.linear` on this CPU: `pytest benchmarks/test_matmul.py`."""

import functools

import pytest
import torch
import torch.nn.functional as F

from fastdecode.models.layers import matmul

IMPLEMENTATIONS = {
    "F.linear": lambda weight: functools.partial(F.linear, weight=weight),
    "in place": lambda weight: matmul.select_matmul([weight], [None]),
    "packed": lambda weight: matmul.pack_weight(weight.contiguous(), None)[1],
}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("row_count", [1, 4, 8, 32, 512])
@pytest.mark.parametrize("layout", ["out, in", "in, out"])
def test_matmul(benchmark, layout, row_count, implementation):
    weights = [torch.randn(2304, 768) if layout == "out, in" else torch.randn(768, 2304).t() for _ in range(24)]
    layers, inputs = (
        [IMPLEMENTATIONS[implementation](weight) for weight in weights],
        torch.randn(row_count, 768),
    )  # larger than the CPU cache
    benchmark.group = f"{matmul.get_cpu_family()}, weights [{layout}], {row_count} rows"
    outputs = benchmark(lambda: [layer(inputs) for layer in layers])
    torch.testing.assert_close(outputs[0], inputs @ weights[0].t(), atol=1e-3, rtol=1e-3)
