"""Runs a sample of the tests on the mock CUDA device, so that the GPU's branches are tested without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS_BY_BACKEND = {
    "torch": {
        "mock_cuda/device_checks.py": "device_checks",
        "runtime/test_cuda_graph.py": "finish_early and gemma2-contrastive or every_change or wraps_around",
        "runtime/test_captured_beam_search.py": "reset_beams",
        "engine/test_engine.py": "follow_their_formulas",
        "cli/test_loading.py": "prompt_tuning_directory",
        "grammar/test_generate.py": "give_the_same_valid_output and method2",
        "models/test_named_families.py": "mixed_engine_batch and qwen3_5_moe",
    },
    "triton": {
        "kernels/test_fused_layers.py": "fails_the_self_test",
        "speculative/test_device.py": "never_waits",
    },
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the GPU")
@pytest.mark.parametrize("backend", TESTS_BY_BACKEND)
def test_the_gpu_branches_run_on_a_mock_device(backend):
    pytest.importorskip("triton")
    tests, root = TESTS_BY_BACKEND[backend], Path(__file__).parents[2]
    command = [sys.executable, "-m", "pytest", "-p", "tests.mock_cuda", "-v", "--tb=short"]
    command += [*(f"tests/{path}" for path in tests), "-k", " or ".join(tests.values())]
    environment = os.environ | {"FASTDECODE_BACKEND": backend}
    process = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-2000:]
    assert [path for path in tests if f"tests/{path}::" not in process.stdout] == []
