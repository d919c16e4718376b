"""Tests of the mock device itself. They need the plugin, so only tests/runtime/test_mock_cuda.py collects them."""

import pytest
import torch


def capture_function(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


def test_results_and_views_stay_on_the_device():
    values = torch.arange(4).cuda()
    assert [tensor.is_cuda for tensor in (values[1:], values + 1, values.cpu())] == [True, True, False]


@pytest.mark.parametrize(
    "operation",
    [
        lambda values: values + torch.ones(2),
        lambda values: values.numpy(),
        lambda values: torch.ones(2)[values.long()],
        lambda values: values.uniform_(generator=torch.Generator()),
        lambda values: capture_function(values.tolist),
        lambda values: capture_function(lambda: values[values > 0]),
        lambda values: capture_function(lambda: values[[0]]),
        lambda values: capture_function(lambda: torch.tensor([1], device="cuda")),
    ],
)
def test_an_operation_that_a_gpu_refuses_raises(operation):
    with pytest.raises((RuntimeError, TypeError), match=r"device|cuda:0|capturing"):
        operation(torch.ones(2, device="cuda"))


def test_a_replay_reads_the_memory_of_its_inputs_and_no_python_state():
    inputs = {"values": torch.ones(2, device="cuda"), "factor": 2}
    graph, output = capture_function(lambda: (inputs["values"] * inputs["factor"]).add_(1))
    inputs["values"].fill_(3)
    inputs["factor"] = 5
    graph.replay()
    assert output.tolist() == [7, 7]
    del inputs["values"]
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()
