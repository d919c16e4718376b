"""Backend selection, and the first-use self-test."""

import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch

from fastdecode import ops
from fastdecode.ops import backend, dispatch

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def reset_self_tests(monkeypatch):
    monkeypatch.delenv("FASTDECODE_BACKEND", raising=False)
    monkeypatch.setattr(backend, "_self_test_errors", {})
    monkeypatch.setattr(backend, "_warned_keys", set())


@pytest.fixture
def mock_gpu(monkeypatch):
    """For tests that pass a GPU device and allocate no tensor on it."""
    monkeypatch.setattr(backend, "_is_triton_installed", lambda: True)
    monkeypatch.setattr(backend, "_is_capturing", lambda device: False)


def test_auto_is_triton_on_a_gpu_unless_the_environment_overrides_it(mock_gpu, monkeypatch):
    assert (
        backend.should_use_triton(GPU),
        backend.should_use_triton(CPU),
        backend.should_use_triton(GPU, "torch"),
    ) == (True, False, False)
    monkeypatch.setenv("FASTDECODE_BACKEND", "torch")
    assert (backend.should_use_triton(GPU), backend.should_use_triton(GPU, "triton")) == (False, True)
    monkeypatch.setenv("FASTDECODE_BACKEND", "cuda")
    with pytest.raises(ValueError, match=r"FASTDECODE_BACKEND must be .* got 'cuda'"):
        backend.should_use_triton(GPU)


def test_explicit_triton_rejects_cpu_tensors_without_the_interpreter(mock_gpu, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"the tensors are on cpu.*TRITON_INTERPRET=1"):
        ops.sample(torch.zeros(1, 2), backend="triton")


def test_the_package_works_without_triton_and_without_importing_dynamo():
    script = """
import sys
sys.modules["triton"] = None
import torch
from fastdecode import ops
assert ops.sample(torch.tensor([[0.0, 9.0]]), top_p=0.5).item() == 1
assert "torch._dynamo" not in sys.modules
ops.sample(torch.zeros(1, 2), backend="triton")
"""
    script = f"import sys; sys.path = {sys.path!r}\n{script}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ValueError: backend is 'triton', but Triton is not installed" in result.stderr


def test_self_test_runs_once_under_concurrent_calls(mock_gpu):
    tested_devices, results = [], []

    def run_self_test(device):
        tested_devices.append(device)
        time.sleep(0.05)
        return True

    threads = [
        threading.Thread(target=lambda: results.append(backend.verify_kernel("a", GPU, run_self_test)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (tested_devices, results) == ([GPU], [True] * 4)


@pytest.mark.parametrize(
    ("run_self_test", "cause"), [(lambda _: False, "differs"), (lambda _: 1 / 0, "ZeroDivisionError")]
)
def test_failed_self_test_warns_once_under_auto_and_raises_under_triton(mock_gpu, run_self_test, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backend.verify_kernel("a", GPU, run_self_test) for _ in range(2)] == [False, False]
    assert [cause in str(warning.message) for warning in caught] == [True]
    with pytest.raises(RuntimeError, match=cause):
        backend.verify_kernel("a", GPU, run_self_test, "triton")


def test_self_test_is_deferred_during_stream_capture(mock_gpu, monkeypatch):
    tested_devices = []

    def run_self_test(device):
        tested_devices.append(device)
        return True

    with monkeypatch.context() as capture:
        capture.setattr(backend, "_is_capturing", lambda device: True)
        assert (
            backend.verify_kernel("a", GPU, run_self_test),
            backend.verify_kernel("a", GPU, run_self_test, "triton"),
        ) == (
            False,
            True,
        )
        assert tested_devices == []
    assert backend.verify_kernel("a", GPU, run_self_test)
    monkeypatch.setattr(backend, "_is_capturing", lambda device: True)
    assert backend.verify_kernel("a", GPU, run_self_test)
    assert tested_devices == [GPU]


def test_self_test_detects_a_wrong_kernel_and_preserves_the_generator_state(device, monkeypatch):
    pytest.importorskip("triton")
    launcher = dispatch._import_launcher("max_cosine_similarity")
    monkeypatch.setattr(
        dispatch, "_import_launcher", lambda name: lambda candidates, context, _: launcher(candidates, context, None)
    )
    states, initial_state = torch.ones(1, 1, 16, device=device), torch.get_rng_state()
    with pytest.raises(RuntimeError, match=r"max_cosine_similarity .* differs from PyTorch's"):
        ops.max_cosine_similarity(states, states, backend="triton")
    assert torch.equal(torch.get_rng_state(), initial_state)
